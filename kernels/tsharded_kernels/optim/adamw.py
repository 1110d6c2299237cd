"""AdamW, with the gradients' unscaling and clipping and the skipping of a bad step fused in."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tsharded_kernels.chunks import flat_chunks
from tsharded_kernels.launch import MODEL_ROWS, Kernel, as_cells, upload
from tsharded_kernels.multi_tensor import FP32, locate, pick, read, write
from tsharded_kernels.optim.operands import MOMENTS, Hyperparams, Operands


@triton.jit(do_not_specialize=["count"])
def _count_step(
    steps: tl.tensor,
    count: tl.tensor,
    corrections: tl.tensor,
    skip: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """step += 1; corrections = (1 - beta1 ** step, sqrt(1 - beta2 ** step)), for each tensor.

    Only the device knows whether a step is skipped, so it does the counting. The powers are
    taken in fp64, because 1 - 0.999 ** step cancels three of the seven digits of fp32.
    """
    index = tl.program_id(0) * EDGE + tl.arange(0, EDGE)
    live = index < tl.where(tl.load(skip) == 0, count, 0)
    pointers = tl.load(steps + index, mask=live, other=0).to(tl.pointer_type(tl.float32))
    step = tl.load(pointers, mask=live, other=0) + 1
    # Warps that hold the same index would race on its count; there is one warp.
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
    """The update in `adamw_twin`. 28 bytes move for each element, and none if it is skipped."""
    if tl.load(skip) == 0:
        row, index, start = locate(table, rows, 5, BLOCK)
        addresses = (tl.load(row), pick(grads, index), tl.load(row + 1), tl.load(row + 2))
        count = tl.load(row + 3) - start
        correction = corrections + 2 * tl.load(row + 4)
        step_size = lr / tl.load(correction)
        unbias = 1 / tl.load(correction + 1)
        terms = (tl.load(factor), decay, beta1, gain1, beta2, gain2, eps, step_size, unbias)
        low_bits = (addresses[0] | addresses[1] | addresses[2] | addresses[3]) & 15
        if (count >= BLOCK) & (low_bits == 0):
            _update(addresses, start * 4, count, terms, BLOCK, True)
        else:
            done = 0
            while done < tl.minimum(count, BLOCK):
                _update(addresses, (start + done) * 4, count - done, terms, EDGE, False)
                done += EDGE


COUNT_KERNEL = Kernel(_count_step)
KERNEL = Kernel(_adamw, MODEL_ROWS)


def count_step(steps: Sequence[int], settings: Hyperparams, skip: torch.Tensor) -> torch.Tensor:
    """Add one to the counts at these addresses, and return their bias corrections."""
    device = skip.device
    logs = [math.log(beta) if beta else -math.inf for beta in (settings.beta1, settings.beta2)]
    corrections = torch.empty(2 * len(steps), dtype=torch.float32, device=device)
    grid = (triton.cdiv(len(steps), COUNT_KERNEL.tiling_on(device).edge),)
    table = upload(as_cells(steps), device)
    COUNT_KERNEL.run(device, grid, table, len(steps), corrections, skip, *logs)
    return corrections


def adamw(
    operands: Operands, settings: Hyperparams, factor: torch.Tensor, skip: torch.Tensor
) -> None:
    """Update in place, with every gradient times `factor`, unless `skip` is not zero.

    `factor` and `skip` are fp32 scalars on the device. The gradients are left as they are.
    """
    counts = operands.counts
    params, grads, *moments = (map(torch.Tensor.data_ptr, each) for each in _columns(operands))
    cells = zip(params, *moments, counts, range(len(counts)), strict=True)
    rows = zip(counts, cells, strict=True)
    corrections = count_step(list(map(torch.Tensor.data_ptr, operands.steps)), settings, skip)
    lr, beta1, beta2, eps, weight_decay = settings
    # Differences from 1 are taken here, in fp64.
    terms = (lr, 1 - lr * weight_decay, beta1, 1 - beta1, beta2, 1 - beta2, eps)
    KERNEL(operands.device, rows, [grads], corrections, factor, skip, *terms)


def adamw_twin(
    operands: Operands, settings: Hyperparams, factor: torch.Tensor, skip: torch.Tensor
) -> None:
    """torch's fused AdamW, which makes it quick enough to update offloaded masters."""
    skipped = (skip != 0).float()
    options = {**settings._asdict(), "amsgrad": False, "maximize": False, "found_inf": skipped}
    torch._foreach_add_(list(operands.steps), [1 - skipped] * len(operands.steps))
    for step, *tensors in zip(operands.steps, *_columns(operands), strict=True):
        for param, grad, avg, square in flat_chunks(*tensors):
            # Its own `grad_scale` would change the gradient.
            torch._fused_adamw_([param], [grad * factor], [avg], [square], [], [step], **options)


def _columns(operands: Operands) -> list[Sequence[torch.Tensor]]:
    return [operands.params, operands.grads, *(operands.state[name] for name in MOMENTS)]
