"""The update of `tsharded_kernels.adamw`, for state in any format but plain fp32."""

import torch
import triton
import triton.language as tl

from tsharded_kernels.launch import MODEL_ROWS, Kernel
from tsharded_kernels.multi_tensor import BF16, BYTE, FP32, locate, pick, pointer, widen
from tsharded_kernels.optim.adamw import count_step
from tsharded_kernels.optim.bf16_correction import add_and_split, join
from tsharded_kernels.optim.moments_8bit import GROUP, decode, encode
from tsharded_kernels.optim.operands import CORRECTION, MOMENTS, Hyperparams, Operands, width_of
from tsharded_kernels.optim.rounding_noise import noise

# The table's first columns, after the parameter. A format leaves some at zero.
_COLUMNS = {
    True: (CORRECTION, *(f"{m}_{part}" for part in ("codes", "scales") for m in MOMENTS)),
    False: (CORRECTION, *MOMENTS, "", ""),
}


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
    """A tile with a group in each row. `start` counts rows as if padded to whole groups."""
    factor, shrink, beta1, gain1, beta2, gain2, eps, step_size, unbias, step = terms
    WEIGHT: tl.constexpr = BF16 if CORRECTED else FP32
    MOMENT: tl.constexpr = BYTE if CODED else FP32
    groups = start // GROUP + tl.arange(0, SIZE // GROUP)[:, None]
    lanes = tl.arange(0, GROUP)[None, :]
    if WHOLE:
        offsets = start + (tl.arange(0, SIZE // GROUP)[:, None] * GROUP + lanes)
        live, live_groups = True, True
    else:
        count, width = tl.load(row + 6), tl.load(row + 7)
        across = (width + GROUP - 1) // GROUP
        column = groups % across * GROUP
        begins = groups // across * width + column
        offsets = begins + lanes
        live, live_groups = (column + lanes < width) & (offsets < count), begins < count

    param_at = pointer(tl.load(row), WEIGHT, WHOLE) + offsets
    grad_at = pointer(grad_address, WEIGHT, WHOLE) + offsets
    low_at = pointer(tl.load(row + 1), BYTE, WHOLE) + offsets
    avg_at = pointer(tl.load(row + 2), MOMENT, WHOLE) + offsets
    square_at = pointer(tl.load(row + 3), MOMENT, WHOLE) + offsets
    avg_scale_at = pointer(tl.load(row + 4), BYTE, False) + groups
    square_scale_at = pointer(tl.load(row + 5), BYTE, False) + groups

    param = _load(param_at, live, WHOLE)
    grad = widen(_load(grad_at, live, WHOLE), WEIGHT) * factor
    avg, square = _load(avg_at, live, WHOLE), _load(square_at, live, WHOLE)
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

    for_param, for_avg, for_root = noise(tl.load(row + 8) + offsets, step)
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
    """The update in `small_adamw_twin`. With both options, 12.125 bytes move for each element."""
    if tl.load(skip) == 0:
        row, index, start = locate(table, rows, 11, BLOCK)
        grad_address = pick(grads, index)
        bias = biases + 2 * tl.load(row + 9)
        step_size, unbias = lr / tl.load(bias), 1 / tl.load(bias + 1)
        step = tl.load(tl.load(row + 10).to(tl.pointer_type(tl.float32)))
        terms = (tl.load(factor), shrink, beta1, gain1, beta2, gain2, eps, step_size, unbias, step)
        count, width = tl.load(row + 6), tl.load(row + 7)
        low_bits = tl.load(row) | grad_address | tl.load(row + 1)
        low_bits = (low_bits | tl.load(row + 2) | tl.load(row + 3)) & 15
        if (count - start >= BLOCK) & (low_bits == 0) & (width % GROUP == 0):
            _update(row, grad_address, start, terms, CORRECTED, CODED, BLOCK, True)
        else:
            padded = (count + width - 1) // width * ((width + GROUP - 1) // GROUP * GROUP)
            first = start
            while first < tl.minimum(padded, start + BLOCK):
                _update(row, grad_address, first, terms, CORRECTED, CODED, EDGE, False)
                first += EDGE


KERNEL = Kernel(_small_adamw, MODEL_ROWS)


def small_adamw(
    operands: Operands, settings: Hyperparams, factor: torch.Tensor, skip: torch.Tensor
) -> None:
    """As `adamw`."""
    form, counts, group = operands.form, operands.counts, GROUP.value
    widths, lengths = [group] * len(counts), counts
    if form.coded:
        widths = [width_of(param.shape) for param in operands.params]
        lengths = [group * scales.numel() for scales in operands.state["exp_avg_scales"]]
    tensors = [operands.params, *map(operands.state.get, _COLUMNS[form.coded])]
    addresses = [
        map(torch.Tensor.data_ptr, each) if each else [0] * len(counts) for each in tensors
    ]
    steps = list(map(torch.Tensor.data_ptr, operands.steps))
    columns = (*addresses, counts, widths, operands.firsts, range(len(counts)), steps)
    rows = zip(lengths, zip(*columns, strict=True), strict=True)

    lr, beta1, beta2, eps, weight_decay = settings
    biases = count_step(steps, settings, skip)
    terms = (lr, -lr * weight_decay, beta1, 1 - beta1, beta2, 1 - beta2, eps)
    grads = map(torch.Tensor.data_ptr, operands.grads)
    KERNEL(operands.device, rows, [grads], biases, factor, skip, *terms, *form)
