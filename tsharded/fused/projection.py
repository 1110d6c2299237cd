"""Linear layers that have the same input, such as q, k and v, as one matmul.

`stack` has their weights gathered side by side, where they are one matrix with no copy. A
`Projection` multiplies by that matrix inside a fused autograd function. It is as right, though
slower, for weights that lie apart, as they do inside `tsharded.gathered`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tsharded._compat import _dynamo, _modules, _tensors
from tsharded.fp8.format import Fp8Format
from tsharded.fp8.joint_matmuls import Fp8Matmuls
from tsharded.fp8.linear import dequantized
from tsharded.fp8.weight import Fp8Weight
from tsharded.nf4.format import Nf4Format
from tsharded.params.param import ShardedParam
from tsharded.runtime.all_gather import PlainFormat, StackedFormat
from tsharded.runtime.formats import ParamFormat
from tsharded.runtime.layout import ALIGNMENT
from tsharded.runtime.unit import Unit
from tsharded.shards.origin import path_of
from tsharded_kernels.fp8.emit import Fp8Operand, Fp8Request, Operand
from tsharded_kernels.fp8.quantize import QUANTIZE
from tsharded_kernels.registry import KernelSet

_16_BITS = (torch.bfloat16, torch.float16)


class Projection:
    """One or several linear layers with the same input, as one matmul. Made in each forward.

    An autograd function takes `params` as inputs, and keeps this object as an attribute of its
    context. The weights do not go through `save_for_backward`, for the reason in fp8/linear.py.

    An operand may always be a 16-bit matrix. In fp8 that costs a pass to quantize it.
    """

    def __init__(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor | None], kernels: KernelSet
    ) -> None:
        self._weights = tuple(weights)
        self._biases = tuple(biases)
        present = [bias for bias in biases if bias is not None]
        self.params = (*weights, *present)
        self.widths = tuple(weight.shape[0] for weight in weights)
        self.inputs = weights[0].shape[1]
        self.dtype = weights[0].dtype  # Of the input and the output.
        self.kernels = kernels

        records = torch.is_grad_enabled()
        self._trains = [records and param.requires_grad for param in self.params]
        self.needs_weight_grad = any(self._trains[: len(weights)])
        self.needs_bias_grad = any(self._trains[len(weights) :])
        self._versions = list(map(_tensors.version, weights)) if records else []
        self._fp8 = None
        if isinstance(weights[0], Fp8Weight):
            self._fp8 = Fp8Matmuls(cast(Sequence[Fp8Weight], weights), kernels)

    @staticmethod
    def of(layers: Sequence[nn.Module], kernels: KernelSet) -> "Projection":
        """Read the gathered weights of `layers`, for which `why_not_projection` gives None."""
        linears = cast(Sequence[nn.Linear], layers)
        weights = [layer.weight for layer in linears]
        return Projection(weights, [layer.bias for layer in linears], kernels)

    def input_request(self, plain: bool, transposed: bool) -> Fp8Request | None:
        """Say how to write the input: `plain` for `forward`, `transposed` for `param_gradients`."""
        if self._fp8 is None:
            return None
        rebuild_follows = self.needs_weight_grad and not transposed
        return self._fp8.input_request(plain, transposed, rebuild_follows)

    def grad_request(self, needs_input_grad: bool) -> Fp8Request | None:
        """Say, in backward, how to write the output's gradient. It may be None in fp8 too."""
        if self._fp8 is None:
            return None
        return self._fp8.grad_request(needs_input_grad, self.needs_weight_grad)

    def sample(self, kind: str, operand: Operand, unquantized: Callable[[], Operand]) -> None:
        """Show `stats` what fp8 has done to a producer's "input" or "gradient" for this matmul.

        `unquantized` runs the producer again with no request. It is called only after `stats` is.
        """
        if self._fp8 is not None and isinstance(operand, Fp8Operand):
            self._fp8.sample(kind, operand, unquantized)

    def forward(self, x: Operand, tokens: int) -> Tensor:
        """Return the layers' outputs side by side, as [tokens, sum(widths)]."""
        if tokens == 0:
            return self._zeros(0, sum(self.widths))
        bias = self._joint_bias(_joined)
        if self._fp8 is not None:
            return self._fp8.forward(x, tokens, bias)
        return F.linear(cast(Tensor, x), _joined(self._weights), bias)

    def input_gradient(self, grad: Operand, tokens: int) -> Tensor:
        """Return the gradient of the input, as [tokens, inputs]."""
        self._check_versions()
        if tokens == 0:
            return self._zeros(0, self.inputs)
        if self._fp8 is not None:
            return self._fp8.input_gradient(grad, tokens)
        return torch.mm(cast(Tensor, grad), _joined(self._weights))

    def param_gradients(
        self, grad: Operand, x: Operand | None, tokens: int, bias_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """Return a gradient for each of `params`, or None for a frozen one.

        `x` is needed if `needs_weight_grad`. `bias_grad` is the sum of the unquantized gradient's
        rows, and is needed if `needs_bias_grad` and `grad` is in fp8.
        """
        weight_grads: Sequence[Tensor | None] = [None] * len(self._weights)
        if self.needs_weight_grad:
            weight_grads = self._weight_gradients(grad, x, tokens)
        return *weight_grads, *self._bias_gradients(grad, bias_grad)

    def differentiable(self, x: Tensor) -> Tensor:
        """Do `forward` in torch's own operators, for `create_graph`. `x` is [..., inputs]."""
        return F.linear(x, self.differentiable_weight(), self._joint_bias(_concatenated))

    def differentiable_weight(self) -> Tensor:
        """Return the weights as one 16-bit matrix that passes its gradient on to them."""
        self._check_versions()
        weights = [dequantized(w) if isinstance(w, Fp8Weight) else w for w in self._weights]
        return _concatenated(weights)

    def _weight_gradients(
        self, grad: Operand, x: Operand | None, tokens: int
    ) -> Sequence[Tensor | None]:
        needed = self._trains[: len(self._weights)]
        if tokens == 0:
            pairs = zip(self.widths, needed, strict=True)
            return [self._zeros(width, self.inputs) if need else None for width, need in pairs]
        assert x is not None
        create_graph = torch.is_grad_enabled() and isinstance(x, Tensor)
        if self._fp8 is not None and not create_graph:
            return self._fp8.weight_gradients(grad, x, needed)
        assert isinstance(grad, Tensor)
        assert isinstance(x, Tensor)
        if all(needed):  # A direct reduction sends these views as they are.
            return torch.mm(grad.t(), x).split(list(self.widths))
        parts = zip(grad.t().split(list(self.widths)), needed, strict=True)
        return [torch.mm(part, x) if need else None for part, need in parts]

    def _bias_gradients(self, grad: Operand, summed: Tensor | None) -> Sequence[Tensor | None]:
        needed = self._trains[len(self._weights) :]
        if not self.needs_bias_grad:
            return [None] * len(needed)
        if summed is None:
            assert isinstance(grad, Tensor)
            summed = grad.sum(0)
        pairs = zip(summed.to(self.dtype).split(list(self.widths)), self._biases, strict=True)
        parts = [part for part, bias in pairs if bias is not None]
        return [part if need else None for part, need in zip(parts, needed, strict=True)]

    def _joint_bias(self, join: Callable[[Sequence[Tensor]], Tensor]) -> Tensor | None:
        if len(self.params) == len(self._weights):
            return None
        pairs = zip(self._biases, self.widths, strict=True)
        return join([self._zeros(width) if bias is None else bias for bias, width in pairs])

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self._weights[0].device)

    def _check_versions(self) -> None:
        for weight, version in zip(self._weights, self._versions, strict=False):
            if _tensors.version(weight) != version:
                raise RuntimeError(
                    f"{_name_of(weight)} is needed for a gradient, but has been modified by an "
                    "inplace operation since the forward. Run backward before the optimizer's step."
                )


def _name_of(weight: Tensor) -> str:
    master = vars(weight).get("_master")
    return "a weight" if master is None else f"'{path_of(master)}'"


def _concatenated(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate `tensors` outside autograd, with no copy if each starts where the last ends."""
    first = tensors[0]
    if len(tensors) == 1:
        return first
    storage = _tensors.storage_id(first)
    offset = first.storage_offset()
    for tensor in tensors:
        in_place = _tensors.storage_id(tensor) == storage and tensor.storage_offset() == offset
        if not (in_place and tensor.is_contiguous()):
            return _concatenated(tensors)
        offset += tensor.numel()
    rows = sum(len(tensor) for tensor in tensors)
    shape = (rows, *first.shape[1:])
    return first.as_strided(shape, (*shape[1:], 1))  # The strides of a matrix or a vector.


def project(x: Tensor, projection: Projection) -> Tensor:
    """Apply `projection` to the last dimension of `x`. It saves `x`, and never its fp8 copy.

    That suits an input that is saved anyway, as attention's output is.
    """
    return _Project.apply(x.to(projection.dtype), projection, *projection.params)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Projection, *params: Tensor) -> Tensor:
        matrix = x.reshape(-1, x.shape[-1])
        operand = as_requested(matrix, projection.input_request(True, False), projection.kernels)
        projection.sample("input", operand, lambda: matrix)
        output = projection.forward(operand, len(matrix))
        ctx.projection = projection
        ctx.input_shape = x.shape
        if projection.needs_weight_grad:
            ctx.save_for_backward(x, operand.amax if isinstance(operand, Fp8Operand) else None)
        # `detach` hides that this is a view, which autograd would forbid writing to.
        return output.view(*x.shape[:-1], output.shape[1]).detach()

    @staticmethod
    @_dynamo.skip_all
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        projection: Projection = ctx.projection
        kernels = projection.kernels
        needs_x = ctx.needs_input_grad[0]
        x = amax = None
        if projection.needs_weight_grad:
            # This may recompute a checkpointed block, so it comes before any copies are made.
            x, amax = ctx.saved_tensors
            x = x.reshape(-1, projection.inputs)
        matrix = grad_output.reshape(-1, grad_output.shape[-1])
        tokens = len(matrix)

        if torch.is_grad_enabled():  # `create_graph`
            grad_x = grad_output @ projection.differentiable_weight() if needs_x else None
            return grad_x, None, *projection.param_gradients(matrix, x, tokens, None)

        grad_request = projection.grad_request(needs_x)
        grad = as_requested(matrix, grad_request, kernels)
        projection.sample("gradient", grad, lambda: matrix)
        grad_x = projection.input_gradient(grad, tokens).view(ctx.input_shape) if needs_x else None
        input_request = projection.input_request(False, True)
        if x is not None and input_request is not None:
            x = as_requested(x, input_request._replace(amax=amax), kernels)
        bias_grad = matrix.sum(0) if projection.needs_bias_grad else None
        return grad_x, None, *projection.param_gradients(grad, x, tokens, bias_grad)


def as_requested(matrix: Tensor, request: Fp8Request | None, kernels: KernelSet) -> Operand:
    """Return a 16-bit matrix as a matmul wants it: quantized, or without a request as it is."""
    return matrix if request is None else kernels[QUANTIZE](matrix.contiguous(), request)


def why_not_projection(layers: Sequence[nn.Module], units: Sequence[Unit]) -> str | None:
    """Return why these layers of a model that is being sharded cannot be one `Projection`, or None.

    It looks at their parameters, after fp8's conversion. Whether a layer's call does anything more
    than `F.linear`, by a hook or a `forward` of its own, is for the caller to check.
    """
    if not all(isinstance(layer, nn.Linear) for layer in layers):
        return "a projection is not an nn.Linear"
    unit = _unit_of(layers[0], units)
    if unit is None:
        return "a projection's weight is not a sharded parameter"
    formats = _formats_in(unit)
    weights = _params_of(layers, "weight", unit)
    biases = _params_of(layers, "bias", unit)
    with_bias = [
        layer for layer in layers if _modules.own_parameters(layer).get("bias") is not None
    ]
    if len(weights) < len(layers) or len(biases) < len(with_bias):
        return f"'{weights[0].path}' and the parameters that share its input are in several units"
    for param in (*weights, *biases):
        if param.split is not None:
            return f"'{param.path}' is split for tensor parallelism"
        if len(param.places) > 1:
            return f"'{param.path}' is tied"
        if param.dtype not in _16_BITS:
            return f"'{param.path}' is gathered in {param.dtype}"
        if type(formats[param]) not in (PlainFormat, StackedFormat, Fp8Format, Nf4Format):
            return f"'{param.path}' has a format of its own"
    in_fp8 = [isinstance(formats[weight], Fp8Format) for weight in weights]
    if any(in_fp8) and not all(in_fp8):
        one, other = (weights[in_fp8.index(value)].path for value in (True, False))
        return f"'{one}' is in fp8, but '{other}' is not"
    if len(set(weights)) < len(weights) or len({weight.shape[1:] for weight in weights}) > 1:
        return f"'{weights[0].path}' and its neighbours are not distinct layers with one input"
    return None


def stack(layers: Sequence[nn.Module], units: Sequence[Unit]) -> None:
    """Have the weights of `layers`, and their biases, gathered side by side where they can be.

    Call it after fp8's conversion, on every rank. `Projection` does not depend on it to be right.
    """
    if len(layers) < 2 or why_not_projection(layers, units) is not None:
        return
    unit = cast(Unit, _unit_of(layers[0], units))
    formats = _formats_in(unit)
    for name in ("weight", "bias"):
        params = _params_of(layers, name, unit)
        if len(params) < len(layers):
            continue
        format = formats[params[0]]
        if isinstance(format, Fp8Format):
            format.stack(params)
        elif _stay_aligned(params):
            if isinstance(format, Nf4Format) and all(formats[param] is format for param in params):
                format.stack(params)
            elif all(type(formats[param]) is PlainFormat for param in params):
                unit.set_formats(dict.fromkeys(params, StackedFormat(params)))


def _stay_aligned(params: Sequence[ShardedParam]) -> bool:
    """Whether each would start at an address that kernels and collectives take, if stacked."""
    sizes = [math.prod(param.shape) * param.dtype.itemsize for param in params[:-1]]
    return all(size % ALIGNMENT == 0 for size in sizes)


def _unit_of(layer: nn.Module, units: Sequence[Unit]) -> Unit | None:
    return next((unit for unit in units if _params_of([layer], "weight", unit)), None)


def _params_of(layers: Sequence[nn.Module], name: str, unit: Unit) -> list[ShardedParam]:
    """Return the parameter `name` of each of `layers` that has it in `unit`."""
    return [param for layer in layers for param in unit.params if (layer, name) in param.places]


def _formats_in(unit: Unit) -> dict[ShardedParam, ParamFormat]:
    return dict(zip(unit.params, unit.compute_layout.formats, strict=True))
