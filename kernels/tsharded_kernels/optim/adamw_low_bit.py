"""AdamW for state that is not plain fp32: bf16 masters with a correction, 8-bit moments, or both.

`bf16_correction.py` and `moments_8bit.py` define those formats.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from tsharded_kernels.access import BF16, BYTE, FP32, pointer, widen
from tsharded_kernels.chunks import chunks
from tsharded_kernels.cost import Meter
from tsharded_kernels.multi_tensor import MODEL_ROWS, MultiTensorKernel, Table, locate, pick
from tsharded_kernels.optim.adamw import adamw_cost, count_step
from tsharded_kernels.optim.bf16_correction import (
    add_and_split,
    add_and_split_twin,
    join,
    join_twin,
)
from tsharded_kernels.optim.moments_8bit import GROUP, decode, decode_twin, encode, encode_twin
from tsharded_kernels.optim.operands import CORRECTION, MOMENTS, Hyperparams, Operands, width_of
from tsharded_kernels.optim.rounding_noise import noise, noise_twin
from tsharded_kernels.registry import register

# The table's columns. The first six are addresses, or 0 where the format has no such tensor.
_PARAM = tl.constexpr(0)
_CORRECTION = tl.constexpr(1)
_AVG = tl.constexpr(2)
_SQUARE = tl.constexpr(3)
_AVG_SCALES = tl.constexpr(4)
_SQUARE_SCALES = tl.constexpr(5)
_COUNT = tl.constexpr(6)  # The shard's elements.
_WIDTH = tl.constexpr(7)  # Those in each of its rows. No group spans two rows.
_FIRST = tl.constexpr(8)  # The index of its first element in the whole parameter.
_POSITION = tl.constexpr(9)  # Its place in the whole list, and so in `biases`.
_STEP = tl.constexpr(10)  # The address of its count of steps.
_COLUMNS = tl.constexpr(11)

# The names in the state of the tensors from `_CORRECTION` to `_SQUARE_SCALES`.
_CODED_STATE = (
    CORRECTION,
    "exp_avg_codes",
    "exp_avg_sq_codes",
    "exp_avg_scales",
    "exp_avg_sq_scales",
)
_UNCODED_STATE = (CORRECTION, *MOMENTS, "exp_avg_scales", "exp_avg_sq_scales")

Tensors = dict[str, torch.Tensor]  # Of one parameter, by their names in its state.


@triton.jit
def _load(pointers: tl.tensor, live: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if WHOLE else tl.load(pointers, live, 0)


@triton.jit
def _store(pointers: tl.tensor, values: tl.tensor, live: tl.tensor, WHOLE: tl.constexpr) -> None:
    if WHOLE:
        tl.store(pointers, values)
    else:
        tl.store(pointers, values, live)


@triton.jit
def _update(
    row: tl.tensor,
    grad_address: tl.tensor,
    start: tl.tensor,
    terms: tl.tuple,
    CORRECTED: tl.constexpr,
    CODED: tl.constexpr,
    SIZE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """Update `SIZE` elements, as a tile with one group in each row.

    `start` counts elements as if each row of the shard were padded to whole groups.
    """
    factor, shrink, beta1, gain1, beta2, gain2, eps, step_size, unbias, step = terms
    WEIGHT: tl.constexpr = BF16 if CORRECTED else FP32
    MOMENT: tl.constexpr = BYTE if CODED else FP32
    groups = start // GROUP + tl.arange(0, SIZE // GROUP)[:, None]
    lanes = tl.arange(0, GROUP)[None, :]
    if WHOLE:
        offsets = start + (tl.arange(0, SIZE // GROUP)[:, None] * GROUP + lanes)
        live = True
        live_groups = True
    else:
        count = tl.load(row + _COUNT)
        width = tl.load(row + _WIDTH)
        across = (width + GROUP - 1) // GROUP
        column = groups % across * GROUP
        begins = groups // across * width + column
        offsets = begins + lanes
        live = (column + lanes < width) & (offsets < count)
        live_groups = begins < count

    param_at = pointer(tl.load(row + _PARAM), WEIGHT, WHOLE) + offsets
    grad_at = pointer(grad_address, WEIGHT, WHOLE) + offsets
    low_at = pointer(tl.load(row + _CORRECTION), BYTE, WHOLE) + offsets
    avg_at = pointer(tl.load(row + _AVG), MOMENT, WHOLE) + offsets
    square_at = pointer(tl.load(row + _SQUARE), MOMENT, WHOLE) + offsets
    avg_scale_at = pointer(tl.load(row + _AVG_SCALES), BYTE, False) + groups
    square_scale_at = pointer(tl.load(row + _SQUARE_SCALES), BYTE, False) + groups

    param = _load(param_at, live, WHOLE)
    grad = widen(_load(grad_at, live, WHOLE), WEIGHT) * factor
    avg = _load(avg_at, live, WHOLE)
    square = _load(square_at, live, WHOLE)
    if CORRECTED:
        param = join(param, _load(low_at, live, WHOLE))
    if CODED:
        avg = decode(avg, _load(avg_scale_at, live_groups, WHOLE), True)
        square = decode(square, _load(square_scale_at, live_groups, WHOLE), False)
        square *= square

    avg = avg * beta1 + grad * gain1
    square = square * beta2 + grad * grad * gain2
    # A GPU's quick root and quotient may be two bits off, which the rounding below dwarfs.
    root = tl.sqrt(square)
    change = param * shrink - avg / (root * unbias + eps) * step_size

    for_param, for_avg, for_root = noise(tl.load(row + _FIRST) + offsets, step)
    if CORRECTED:
        param, low = add_and_split(param, change, for_param)
    else:
        param += change
    if CODED:
        avg, avg_scales = encode(avg, for_avg, True)
        square, square_scales = encode(root, for_root, False)
    # Several threads may have loaded an address that one of them now stores to.
    tl.debug_barrier()
    if CORRECTED:
        _store(low_at, low, live, WHOLE)
    if CODED:
        _store(avg_scale_at, avg_scales, live_groups, WHOLE)
        _store(square_scale_at, square_scales, live_groups, WHOLE)
    _store(param_at, param, live, WHOLE)
    _store(avg_at, avg, live, WHOLE)
    _store(square_at, square, live, WHOLE)


@triton.jit(do_not_specialize=["rows"])
def _small_adamw(
    table: tl.tensor,
    rows: tl.tensor,
    grads: tl.tuple,
    biases: tl.tensor,
    factor: tl.tensor,
    skip: tl.tensor,
    lr: tl.tensor,
    shrink: tl.tensor,
    beta1: tl.tensor,
    gain1: tl.tensor,
    beta2: tl.tensor,
    gain2: tl.tensor,
    eps: tl.tensor,
    CORRECTED: tl.constexpr,
    CODED: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """The formula of `_adamw`, with the weight's change computed apart from the weight:

        param += shrink * param - lr / first * avg / (sqrt(square) / second + eps)

    State is decoded to fp32 first, and rounded stochastically afterwards. With `CORRECTED` and
    `CODED`, 12.125 bytes move for each element.
    """
    if tl.load(skip) == 0:
        row, index, start = locate(table, rows, _COLUMNS, BLOCK)
        grad_address = pick(grads, index)
        bias = biases + 2 * tl.load(row + _POSITION)
        step_size = lr / tl.load(bias)
        unbias = 1 / tl.load(bias + 1)
        step = tl.load(tl.load(row + _STEP).to(tl.pointer_type(tl.float32)))
        terms = (tl.load(factor), shrink, beta1, gain1, beta2, gain2, eps, step_size, unbias, step)
        count = tl.load(row + _COUNT)
        width = tl.load(row + _WIDTH)
        low_bits = tl.load(row + _PARAM) | grad_address | tl.load(row + _CORRECTION)
        low_bits = (low_bits | tl.load(row + _AVG) | tl.load(row + _SQUARE)) & 15
        if (count - start >= BLOCK) & (low_bits == 0) & (width % GROUP == 0):
            _update(row, grad_address, start, terms, CORRECTED, CODED, BLOCK, True)
        else:
            padded = (count + width - 1) // width * ((width + GROUP - 1) // GROUP * GROUP)
            first = start
            while first < tl.minimum(padded, start + BLOCK):
                _update(row, grad_address, first, terms, CORRECTED, CODED, EDGE, False)
                first += EDGE


KERNEL = MultiTensorKernel(_small_adamw, MODEL_ROWS)


def adamw_low_bit(
    operands: Operands, hyperparams: Hyperparams, factor: torch.Tensor, skip: torch.Tensor
) -> None:
    """Update in place, with the arguments of `adamw`."""
    form = operands.form
    counts = operands.counts
    group = GROUP.value
    if form.coded:
        names = _CODED_STATE
        widths = [width_of(param.shape) for param in operands.params]
        lengths = [group * scales.numel() for scales in operands.state["exp_avg_scales"]]
    else:
        names = _UNCODED_STATE
        widths = [group] * len(counts)
        lengths = counts
    tensors = [operands.params, *map(operands.state.get, names)]
    addresses = [
        map(torch.Tensor.data_ptr, each) if each else [0] * len(counts) for each in tensors
    ]
    steps = list(map(torch.Tensor.data_ptr, operands.steps))
    columns = (*addresses, counts, widths, operands.firsts, range(len(counts)), steps)
    rows = zip(lengths, zip(*columns, strict=True), strict=True)

    lr, beta1, beta2, eps, weight_decay = hyperparams
    biases = count_step(steps, hyperparams, skip)
    terms = (lr, -lr * weight_decay, beta1, 1 - beta1, beta2, 1 - beta2, eps)
    grads = map(torch.Tensor.data_ptr, operands.grads)
    table = Table(KERNEL, operands.device, rows)
    table.launch([grads], biases, factor, skip, *terms, form.corrected, form.coded)


def adamw_low_bit_twin(
    operands: Operands, hyperparams: Hyperparams, factor: torch.Tensor, skip: torch.Tensor
) -> None:
    skipped = skip != 0
    for i, step in enumerate(operands.steps):
        step += ~skipped
        first = 1 - hyperparams.beta1 ** step.double()
        second = 1 - hyperparams.beta2 ** step.double()
        step_size = torch.full_like(step, hyperparams.lr) / first.float()
        scalars = (factor, step, step_size, 1 / second.float().sqrt())
        tensors = {"param": operands.params[i], "grad": operands.grads[i]}
        tensors |= {name: column[i] for name, column in operands.state.items()}
        for start, old in _pieces(tensors, by_rows=operands.form.coded):
            start += operands.firsts[i]
            shape = old["param"].shape
            index = torch.arange(start, start + shape.numel(), device=step.device).view(shape)
            for name, new in _updated(old, index, hyperparams, *scalars).items():
                torch.where(skipped, old[name], new, out=old[name])


def adamw_low_bit_cost(
    meter: Meter,
    operands: Operands,
    hyperparams: Hyperparams,
    factor: torch.Tensor,
    skip: torch.Tensor,
) -> None:
    if meter.is_on_host(operands.params[0]):
        meter.compute_on_host(sum(param.numel() * meter.copies(param) for param in operands.params))
    else:
        adamw_cost(meter, operands, hyperparams, factor, skip)


ADAMW_LOW_BIT = register(adamw_low_bit, adamw_low_bit_twin, adamw_low_bit_cost)


def recode(source: Tensors, target: Tensors) -> None:
    """Fill the moments in `target` from those in `source`. One of them has codes, and one not."""
    for _, piece in _pieces(source | target, by_rows=True):
        avg, square = _moments({name: piece[name] for name in source})
        if "exp_avg" in target:
            new = {"exp_avg": avg, "exp_avg_sq": square}
        else:
            nearest = avg.new_full((), -(2**31), dtype=torch.int32)
            new = _codes(avg, square.sqrt(), nearest, nearest)
        for name, values in new.items():
            piece[name].copy_(values)


def _pieces(tensors: Tensors, by_rows: bool) -> Iterator[tuple[int, Tensors]]:
    """Cut the tensors alike into matrices, and yield those with the index of their first element.

    The first of `tensors` gives the shape, so it must not be one of scales.
    """
    leader = next(iter(tensors.values()))
    if not leader.numel():
        return
    rows = len(leader) if by_rows else 1
    matrices = {name: tensor.view(rows, -1) for name, tensor in tensors.items()}
    for down, across in chunks(leader.view(rows, -1)):
        groups = slice(across.start // GROUP.value, -(-across.stop // GROUP.value))
        piece = {
            name: matrix[down, groups if name.endswith("_scales") else across]
            for name, matrix in matrices.items()
        }
        yield down.start * (leader.numel() // rows) + across.start, piece


def _moments(state: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    if "exp_avg" in state:
        return state["exp_avg"], state["exp_avg_sq"]
    avg = decode_twin(state["exp_avg_codes"], state["exp_avg_scales"], signed=True)
    root = decode_twin(state["exp_avg_sq_codes"], state["exp_avg_sq_scales"], signed=False)
    return avg, root * root


def _codes(
    avg: torch.Tensor, root: torch.Tensor, for_avg: torch.Tensor, for_root: torch.Tensor
) -> Tensors:
    new = {}
    new["exp_avg_codes"], new["exp_avg_scales"] = encode_twin(avg, for_avg, signed=True)
    new["exp_avg_sq_codes"], new["exp_avg_sq_scales"] = encode_twin(root, for_root, signed=False)
    return new


def _updated(
    old: Tensors,
    index: torch.Tensor,
    hyperparams: Hyperparams,
    factor: torch.Tensor,
    step: torch.Tensor,
    step_size: torch.Tensor,
    unbias: torch.Tensor,
) -> Tensors:
    lr, beta1, beta2, eps, weight_decay = hyperparams
    param = join_twin(old["param"], old[CORRECTION]) if CORRECTION in old else old["param"]
    grad = old["grad"].float() * factor
    avg, square = _moments(old)
    avg = avg * beta1 + grad * (1 - beta1)
    square = square * beta2 + grad * grad * (1 - beta2)
    root = square.sqrt()
    change = param * (-lr * weight_decay) - avg / (root * unbias + eps) * step_size

    for_param, for_avg, for_root = noise_twin(index, step)
    if "exp_avg" in old:
        new = {"exp_avg": avg, "exp_avg_sq": square}
    else:
        new = _codes(avg, root, for_avg, for_root)
    if CORRECTION in old:
        new["param"], new[CORRECTION] = add_and_split_twin(param, change, for_param)
    else:
        new["param"] = param + change
    return new
