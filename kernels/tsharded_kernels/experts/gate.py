"""What experts compute between their two matmuls: weight * gate(hidden + bias[expert]).

`hidden` has a row for each pair of a token and an expert. The pair's routing weight is applied
here, before the second matmul, and not after it. The weight's gradient is then a dot product of
what this kernel's backward reads anyway, so the second matmul's result, which is top_k times as
large as the tokens, need not be saved.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tsharded_kernels._triton import ADD
from tsharded_kernels.access import load_floats, store_floats
from tsharded_kernels.cost import Meter, total_bytes
from tsharded_kernels.experts.sort import Sorting
from tsharded_kernels.experts.tiles import check_shape, floats, tile_of
from tsharded_kernels.fused.gated import Activation, value_and_slope
from tsharded_kernels.launch import Kernel
from tsharded_kernels.registry import register


class Gate(NamedTuple):
    """act(sharpness * gate) / sharpness * (up + offset). Calling it applies it, in torch."""

    activation: Activation
    has_up: bool = True  # If not, `hidden` is all gate, and the last factor is left out.
    interleaved: bool = False  # Whether gate and up alternate, or are the halves of `hidden`.
    limit: float | None = None  # It caps the gate from above, and up from both sides.
    limits_value: bool = False  # Whether it caps the activation's result in place of the gate.
    sharpness: float = 1.0
    offset: float = 0.0

    def __call__(self, hidden: Tensor) -> Tensor:
        if not self.has_up:
            return self._activate(hidden)
        gate, up = self._halves(hidden)
        return self._activate(gate) * self._factor(up)

    def backward(self, grad: Tensor, hidden: Tensor) -> Tensor:
        """Return the gradient of `hidden`, from that of the result."""
        if not self.has_up:
            return self._activate_backward(grad, hidden)
        gate, up = self._halves(hidden)
        grad_gate = self._activate_backward(grad * self._factor(up), gate)
        grad_up = self._through_cap(grad * self._activate(gate), up.abs())
        return torch.stack([grad_gate, grad_up], dim=-1 if self.interleaved else -2).flatten(-2)

    def _halves(self, hidden: Tensor) -> tuple[Tensor, ...]:
        return (hidden[..., ::2], hidden[..., 1::2]) if self.interleaved else hidden.chunk(2, -1)

    def _factor(self, up: Tensor) -> Tensor:
        return self.offset - self._capped(-self._capped(up))

    def _activate(self, gate: Tensor) -> Tensor:
        if not self.limits_value:
            gate = self._capped(gate)
        value = self.activation(self.sharpness * gate) / self.sharpness
        return self._capped(value) if self.limits_value else value

    def _activate_backward(self, grad: Tensor, gate: Tensor) -> Tensor:
        sharpened = self.sharpness * gate
        limited = self.activation(sharpened) / self.sharpness if self.limits_value else gate
        return self._through_cap(self.activation.backward(grad, sharpened), limited)

    def _through_cap(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad if self.limit is None else grad.masked_fill(x > self.limit, 0)

    def _capped(self, x: Tensor) -> Tensor:
        """The gradient passes at the limit itself. With `clamp`, that depends on the version."""
        return x if self.limit is None else torch.where(x > self.limit, self.limit, x)

    def width_after(self, hidden: Tensor) -> int:
        return hidden.shape[1] // 2 if self.has_up else hidden.shape[1]


class _Form(NamedTuple):
    """A `Gate` as a kernel's argument."""

    ACTIVATION: tl.constexpr
    HAS_UP: tl.constexpr
    INTERLEAVED: tl.constexpr
    LIMIT: tl.constexpr
    LIMITS_GATE: tl.constexpr
    LIMITS_VALUE: tl.constexpr
    SHARPNESS: tl.constexpr
    OFFSET: tl.constexpr

    @staticmethod
    def of(gate: Gate) -> "_Form":
        has_limit = gate.limit is not None
        limits_value = has_limit and gate.limits_value
        layout = (gate.activation.value, gate.has_up, gate.has_up and gate.interleaved)
        limits = (gate.limit or 0.0, has_limit and not limits_value, limits_value)
        return _Form(*map(tl.constexpr, (*layout, *limits, gate.sharpness, gate.offset)))


@triton.jit
def _load_halves(
    matrix: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    form: tl.tuple,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Tile number `step` of the gate and of up, in some rows of `hidden` or of the bias."""
    columns = (step * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = exists & (columns < width)
    if form.INTERLEAVED:
        both = (step * 2 * COLUMNS + tl.arange(0, 2 * COLUMNS))[None, :]
        values = load_floats(matrix + row * 2 * width + both, exists & (both < 2 * width))
        gate, up = tl.split(tl.reshape(values, (values.shape[0], COLUMNS, 2)))
    elif form.HAS_UP:
        gate = load_floats(matrix + row * 2 * width + columns, live)
        up = load_floats(matrix + row * 2 * width + width + columns, live)
    else:
        gate = load_floats(matrix + row * width + columns, live)
        up = gate
    return gate, up


@triton.jit
def _store_halves(
    matrix: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    form: tl.tuple,
    COLUMNS: tl.constexpr,
) -> None:
    columns = (step * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = exists & (columns < width)
    if form.INTERLEAVED:
        both = (step * 2 * COLUMNS + tl.arange(0, 2 * COLUMNS))[None, :]
        values = tl.reshape(tl.join(gate, up), (gate.shape[0], 2 * COLUMNS))
        store_floats(matrix + row * 2 * width + both, values, exists & (both < 2 * width))
    elif form.HAS_UP:
        store_floats(matrix + row * 2 * width + columns, gate, live)
        store_floats(matrix + row * 2 * width + width + columns, up, live)
    else:
        store_floats(matrix + row * width + columns, gate, live)


@triton.jit
def _product_and_slopes(
    hidden: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    form: tl.tuple,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """A tile of the unweighted product, and of its derivatives by the gate and by up.

    The limits are comparisons, so that a NaN stays one and the optimizer skips the step.
    """
    gate, up = _load_halves(hidden, row, exists, step, width, form, COLUMNS)
    if bias is not None:
        expert = tl.load(experts + row, exists, 0).to(tl.int64)
        gate_bias, up_bias = _load_halves(bias, expert, exists, step, width, form, COLUMNS)
        gate += gate_bias
        up += up_bias
    if form.LIMITS_GATE:
        is_capped = gate > form.LIMIT
        gate = tl.where(is_capped, form.LIMIT, gate)
    value, gate_slope = value_and_slope(gate * form.SHARPNESS, form.ACTIVATION)
    value *= 1 / form.SHARPNESS
    if form.LIMITS_VALUE:
        is_capped = value > form.LIMIT
        value = tl.where(is_capped, form.LIMIT, value)
    up_slope = value
    if form.LIMITS_GATE or form.LIMITS_VALUE:
        gate_slope = tl.where(is_capped, 0.0, gate_slope)
        up_slope = tl.where(tl.abs(up) > form.LIMIT, 0.0, value)
        up = tl.where(up > form.LIMIT, form.LIMIT, tl.where(up < -form.LIMIT, -form.LIMIT, up))
    if form.HAS_UP:
        up += form.OFFSET
        value *= up
        gate_slope *= up
    return value, gate_slope, up_slope


@triton.jit(do_not_specialize=["count"])
def _gate_rows(
    hidden: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    pairs: tl.tensor,
    weights: tl.tensor,
    product: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    form: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """product = weight * gate(hidden + bias). 6 bytes move for each element of the product."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    exists = row < count
    step = tl.program_id(1)
    weight = load_floats(weights + tl.load(pairs + row, exists, 0), exists)
    value, _gate_slope, _up_slope = _product_and_slopes(
        hidden, bias, experts, row, exists, step, width, form, COLUMNS
    )
    columns = (step * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    store_floats(product + row * width + columns, weight * value, exists & (columns < width))


@triton.jit(do_not_specialize=["count"])
def _gate_rows_backward(
    grad: tl.tensor,
    hidden: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    pairs: tl.tensor,
    weights: tl.tensor,
    grad_hidden: tl.tensor,
    grad_weights: tl.tensor,
    product: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    form: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """grad_hidden = weight * grad * gate', grad_weight = grad . gate, and the product again.

    12 bytes move for each element of the product.
    """
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    exists = row < count
    pair = tl.load(pairs + row, exists, 0)
    weight = load_floats(weights + pair, exists)
    dots = tl.full((ROWS, COLUMNS), 0, tl.float32)
    step = 0
    while step * COLUMNS < width:
        columns = (step * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        live = exists & (columns < width)
        grads = load_floats(grad + row * width + columns, live)
        value, gate_slope, up_slope = _product_and_slopes(
            hidden, bias, experts, row, exists, step, width, form, COLUMNS
        )
        dots += grads * value
        if product is not None:
            store_floats(product + row * width + columns, weight * value, live)
        grads *= weight
        grad_gate = grads * gate_slope
        grad_up = grads * up_slope
        _store_halves(grad_hidden, grad_gate, grad_up, row, exists, step, width, form, COLUMNS)
        step += 1
    store_floats(grad_weights + pair, tl.reduce(dots, 1, ADD)[:, None], exists)


KERNEL = Kernel(_gate_rows)
BACKWARD_KERNEL = Kernel(_gate_rows_backward)


def _inputs(
    hidden: Tensor, bias: Tensor | None, sorting: Sorting, weights: Tensor, gate: Gate
) -> tuple[Tensor | None, ...]:
    """Check the inputs that both kernels have, and return them as their arguments."""
    columns = gate.width_after(hidden) * (2 if gate.has_up else 1)
    check_shape("the first matmul's result", hidden, len(sorting.pairs), columns)
    check_shape("the bias", bias, len(sorting.ends), columns)
    check_shape("the routing weights", weights, *sorting.rows.shape)
    device = hidden.device
    indices = sorting.experts, sorting.pairs
    return floats(hidden, device), floats(bias, device), *indices, floats(weights, device)


def _input_bytes(hidden: Tensor, bias: Tensor | None, sorting: Sorting, weights: Tensor) -> int:
    """Each row reads its expert's bias. Most of that will come from the cache."""
    bias_bytes = 0 if bias is None else hidden.numel() * bias.itemsize
    return bias_bytes + total_bytes([hidden, sorting.pairs, weights])


def _new_product(hidden: Tensor, gate: Gate) -> Tensor:
    return hidden.new_empty(len(hidden), gate.width_after(hidden))


def gate_rows(
    hidden: Tensor, bias: Tensor | None, sorting: Sorting, weights: Tensor, gate: Gate
) -> Tensor:
    """Return the second matmul's input. `weights` is [tokens, top_k], as the router gave it."""
    inputs = _inputs(hidden, bias, sorting, weights, gate)
    product = _new_product(hidden, gate)
    count, width = product.shape
    tile = tile_of(KERNEL)
    grid = (triton.cdiv(count, tile[0]), triton.cdiv(width, tile[1]))
    if product.numel():
        output = floats(product, hidden.device)
        KERNEL.run(hidden.device, grid, *inputs, output, count, width, _Form.of(gate), *tile)
    return product


def _by_row(
    hidden: Tensor, bias: Tensor | None, sorting: Sorting, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row with its bias, and a column of the rows' routing weights, in fp32."""
    values = hidden.float()
    if bias is not None:
        values = values + bias.float()[sorting.experts]
    return values, weights.float().reshape(-1, 1)[sorting.pairs]


def gate_rows_twin(
    hidden: Tensor, bias: Tensor | None, sorting: Sorting, weights: Tensor, gate: Gate
) -> Tensor:
    values, row_weights = _by_row(hidden, bias, sorting, weights)
    return (row_weights * gate(values)).to(hidden.dtype)


def gate_rows_cost(
    meter: Meter, hidden: Tensor, bias: Tensor | None, sorting: Sorting, weights: Tensor, gate: Gate
) -> Tensor:
    product = _new_product(hidden, gate)
    meter.move(_input_bytes(hidden, bias, sorting, weights) + product.nbytes)
    return product


class GateGradients(NamedTuple):
    hidden: Tensor
    weights: Tensor  # Of the routing weights.
    product: Tensor | None  # What `gate_rows` returned.


def _new_gradients(hidden: Tensor, weights: Tensor, gate: Gate, rebuild: bool) -> GateGradients:
    product = _new_product(hidden, gate) if rebuild else None
    return GateGradients(torch.empty_like(hidden), torch.empty_like(weights), product)


def gate_rows_backward(
    grad: Tensor,
    hidden: Tensor,
    bias: Tensor | None,
    sorting: Sorting,
    weights: Tensor,
    gate: Gate,
    rebuild: bool,
) -> GateGradients:
    """From the product's gradient, find those of its inputs, and with `rebuild` the product."""
    inputs = _inputs(hidden, bias, sorting, weights, gate)
    check_shape("the gradient", grad, len(hidden), gate.width_after(hidden))
    found = _new_gradients(hidden, weights, gate, rebuild)
    device = hidden.device
    tensors = floats(grad, device), *inputs, *(floats(each, device) for each in found)
    tile = tile_of(BACKWARD_KERNEL)
    if len(grad):
        grid = (triton.cdiv(len(grad), tile[0]),)
        BACKWARD_KERNEL.run(device, grid, *tensors, *grad.shape, _Form.of(gate), *tile)
    return found


def gate_rows_backward_twin(
    grad: Tensor,
    hidden: Tensor,
    bias: Tensor | None,
    sorting: Sorting,
    weights: Tensor,
    gate: Gate,
    rebuild: bool,
) -> GateGradients:
    values, row_weights = _by_row(hidden, bias, sorting, weights)
    product = gate(values)
    return GateGradients(
        gate.backward(row_weights * grad, values).to(hidden.dtype),
        (grad * product).sum(1)[sorting.rows].to(weights.dtype),
        (row_weights * product).to(hidden.dtype) if rebuild else None,
    )


def gate_rows_backward_cost(
    meter: Meter,
    grad: Tensor,
    hidden: Tensor,
    bias: Tensor | None,
    sorting: Sorting,
    weights: Tensor,
    gate: Gate,
    rebuild: bool,
) -> GateGradients:
    found = _new_gradients(hidden, weights, gate, rebuild)
    meter.move(_input_bytes(hidden, bias, sorting, weights) + total_bytes([grad, *found]))
    return found


GATE_ROWS = register(gate_rows, gate_rows_twin, gate_rows_cost)
GATE_ROWS_BACKWARD = register(gate_rows_backward, gate_rows_backward_twin, gate_rows_backward_cost)
