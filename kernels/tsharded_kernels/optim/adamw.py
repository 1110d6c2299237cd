"""AdamW, with the gradients' unscaling and clipping and the skipping of a bad step fused in."""

import itertools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tsharded_kernels.access import FP32, read, write
from tsharded_kernels.chunks import flat_chunks
from tsharded_kernels.cost import Meter
from tsharded_kernels.launch import Kernel
from tsharded_kernels.multi_tensor import (
    MODEL_ROWS,
    MultiTensorKernel,
    Table,
    as_cells,
    locate,
    pick,
    upload,
)
from tsharded_kernels.optim.operands import MOMENTS, Hyperparams, Operands
from tsharded_kernels.registry import register

# The table's columns. The first three are addresses.
_PARAM = tl.constexpr(0)
_AVG = tl.constexpr(1)
_SQUARE = tl.constexpr(2)
_COUNT = tl.constexpr(3)  # The parameter's elements.
_POSITION = tl.constexpr(4)  # Its place in the whole list, and so in `corrections`.
_COLUMNS = tl.constexpr(5)


@triton.jit(do_not_specialize=["count"])
def _count_step(
    steps: tl.tensor,
    count: tl.tensor,
    corrections: tl.tensor,
    skip: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """step += 1; corrections = (1 - beta1 ** step, sqrt(1 - beta2 ** step)), for each tensor.

    24 bytes move for each tensor. Only the device knows whether a step is skipped, so it does the
    counting. The powers are taken in fp64, because 1 - 0.999 ** step cancels three of the seven
    digits of fp32.
    """
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = index < tl.where(tl.load(skip) == 0, count, 0)
    pointers = tl.load(steps + index, mask=live, other=0).to(tl.pointer_type(tl.float32))
    step = tl.load(pointers, mask=live, other=0) + 1
    # This kernel must have one warp: two that held the same index could both add to its count.
    tl.store(pointers, step, mask=live)
    first = 1 - tl.exp(step.to(tl.float64) * log_beta1)
    second = 1 - tl.exp(step.to(tl.float64) * log_beta2)
    tl.store(corrections + 2 * index, first.to(tl.float32), mask=live)
    tl.store(corrections + 2 * index + 1, tl.sqrt_rn(second.to(tl.float32)), mask=live)


@triton.jit
def _update(
    addresses: tl.tuple,
    offset: tl.tensor,
    count: tl.tensor,
    terms: tl.tuple,
    SIZE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    param_at, grad_at, avg_at, square_at = addresses
    factor, decay, beta1, gain1, beta2, gain2, eps, step_size, unbias = terms
    param = read(param_at + offset, count, FP32, SIZE, WHOLE)
    grad = read(grad_at + offset, count, FP32, SIZE, WHOLE) * factor
    avg = read(avg_at + offset, count, FP32, SIZE, WHOLE)
    square = read(square_at + offset, count, FP32, SIZE, WHOLE)
    avg = avg * beta1 + grad * gain1
    square = square * beta2 + grad * grad * gain2
    param = param * decay - tl.div_rn(avg, tl.sqrt_rn(square) * unbias + eps) * step_size
    write(param_at + offset, param, count, FP32, SIZE, WHOLE)
    write(avg_at + offset, avg, count, FP32, SIZE, WHOLE)
    write(square_at + offset, square, count, FP32, SIZE, WHOLE)


@triton.jit(do_not_specialize=["rows"])
def _adamw(
    table: tl.tensor,
    rows: tl.tensor,
    grads: tl.tuple,
    corrections: tl.tensor,
    factor: tl.tensor,
    skip: tl.tensor,
    lr: tl.tensor,
    decay: tl.tensor,
    beta1: tl.tensor,
    gain1: tl.tensor,
    beta2: tl.tensor,
    gain2: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """One step of AdamW in fp32. 28 bytes move for each element, and none if it is skipped.

    With g = grad * factor, and the bias corrections (first, second) from `_count_step`:

        avg = beta1 * avg + gain1 * g
        square = beta2 * square + gain2 * g * g
        param = decay * param - lr / first * avg / (sqrt(square) / second + eps)
    """
    if tl.load(skip) == 0:
        row, index, start = locate(table, rows, _COLUMNS, BLOCK)
        param_at = tl.load(row + _PARAM)
        grad_at = pick(grads, index)
        avg_at = tl.load(row + _AVG)
        square_at = tl.load(row + _SQUARE)
        addresses = (param_at, grad_at, avg_at, square_at)
        count = tl.load(row + _COUNT) - start
        correction = corrections + 2 * tl.load(row + _POSITION)
        step_size = lr / tl.load(correction)
        unbias = 1 / tl.load(correction + 1)
        terms = (tl.load(factor), decay, beta1, gain1, beta2, gain2, eps, step_size, unbias)
        low_bits = (param_at | grad_at | avg_at | square_at) & 15
        if (count >= BLOCK) & (low_bits == 0):
            _update(addresses, start * 4, count, terms, BLOCK, True)
        else:
            done = 0
            while done < tl.minimum(count, BLOCK):
                _update(addresses, (start + done) * 4, count - done, terms, EDGE, False)
                done += EDGE


COUNT_KERNEL = Kernel(_count_step)
KERNEL = MultiTensorKernel(_adamw, MODEL_ROWS)


def count_step(steps: Sequence[int], hyperparams: Hyperparams, skip: torch.Tensor) -> torch.Tensor:
    """Add one to the counts at these addresses, and return their bias corrections."""
    device = skip.device
    betas = (hyperparams.beta1, hyperparams.beta2)
    logs = [math.log(beta) if beta else -math.inf for beta in betas]
    corrections = torch.empty(2 * len(steps), dtype=torch.float32, device=device)
    block = COUNT_KERNEL.tiling.block
    grid = (triton.cdiv(len(steps), block),)
    table = upload(as_cells(steps), device)
    COUNT_KERNEL.run(device, grid, table, len(steps), corrections, skip, *logs, block)
    return corrections


def adamw(
    operands: Operands, hyperparams: Hyperparams, factor: torch.Tensor, skip: torch.Tensor
) -> None:
    """Update in place, with every gradient times `factor`, unless `skip` is not zero.

    `factor` and `skip` are fp32 scalars on the device. The gradients are left as they are.
    """
    counts = operands.counts
    params, grads, *moments = (map(torch.Tensor.data_ptr, each) for each in _tensor_lists(operands))
    cells = zip(params, *moments, counts, range(len(counts)), strict=True)
    rows = zip(counts, cells, strict=True)
    corrections = count_step(list(map(torch.Tensor.data_ptr, operands.steps)), hyperparams, skip)
    lr, beta1, beta2, eps, weight_decay = hyperparams
    # Differences from 1 are taken here, in fp64.
    terms = (lr, 1 - lr * weight_decay, beta1, 1 - beta1, beta2, 1 - beta2, eps)
    Table(KERNEL, operands.device, rows).launch([grads], corrections, factor, skip, *terms)


def adamw_twin(
    operands: Operands, hyperparams: Hyperparams, factor: torch.Tensor, skip: torch.Tensor
) -> None:
    """Call torch's fused AdamW, which is quick enough to update offloaded masters too."""
    skipped = (skip != 0).float()
    options = {**hyperparams._asdict(), "amsgrad": False, "maximize": False, "found_inf": skipped}
    torch._foreach_add_(list(operands.steps), [1 - skipped] * len(operands.steps))
    for step, *tensors in zip(operands.steps, *_tensor_lists(operands), strict=True):
        for param, grad, avg, square in flat_chunks(*tensors):
            # Passing the factor as torch's `grad_scale` would change the gradient in place.
            torch._fused_adamw_([param], [grad * factor], [avg], [square], [], [step], **options)


def adamw_cost(
    meter: Meter,
    operands: Operands,
    hyperparams: Hyperparams,
    factor: torch.Tensor,
    skip: torch.Tensor,
) -> None:
    updated = [*operands.params, *itertools.chain(*operands.state.values())]
    meter.move_whole_model([*operands.grads, *updated, *updated])  # Read, and then written.


def _tensor_lists(operands: Operands) -> list[Sequence[torch.Tensor]]:
    return [operands.params, operands.grads, *(operands.state[name] for name in MOMENTS)]


ADAMW = register(adamw, adamw_twin, adamw_cost)
