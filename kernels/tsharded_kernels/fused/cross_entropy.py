"""Cross-entropy over a chunk of logits, whose gradient takes their place."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tsharded_kernels._triton import ADD, MAX
from tsharded_kernels.access import BF16, CODES, FP16, bf16_bits, widen
from tsharded_kernels.cost import Meter, Role, total_bytes
from tsharded_kernels.launch import Kernel, check_flat
from tsharded_kernels.registry import register

# Triton uses 16-byte accesses only if the distance between rows is a multiple of this.
ROW_ALIGNMENT = 16

_TWIN_ELEMENTS = 1 << 22  # Of the fp32 temporaries that the twin has at one time.


class LogitTransform(NamedTuple):
    """What is done to a logit x before the softmax: scale * x, or cap * tanh(scale * x)."""

    scale: float = 1.0
    cap: float | None = None

    @property
    def slope(self) -> float:
        """The derivative at zero."""
        return self.scale if self.cap is None else self.scale * self.cap

    def times(self, factor: float) -> "LogitTransform":
        """Return this transform, followed by a multiplication."""
        if self.cap is None:
            return LogitTransform(self.scale * factor)
        return LogitTransform(self.scale, self.cap * factor)

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        scaled = logits if self.scale == 1 else logits * self.scale
        return scaled if self.cap is None else self.cap * scaled.tanh()


@triton.jit
def _transformed(
    raw: tl.tensor, scale: tl.tensor, cap: tl.tensor, FORMAT: tl.constexpr, CAPPED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The transformed logits in fp32, and the transform's derivative over its slope at zero."""
    z = widen(raw, FORMAT) * scale
    flattening = 1.0
    if CAPPED:
        tanh = 1.0 - 2.0 / (tl.exp(2.0 * z) + 1.0)
        flattening = 1.0 - tanh * tanh
        z = cap * tanh
    return z, flattening


@triton.jit
def _add_block(z: tl.tensor, most: tl.tensor, sums: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Take `z` into the running maximum, and into each lane's sum of exp(z - maximum)."""
    new_most = tl.maximum(most, tl.reduce(z, 0, MAX))
    return new_most, sums * tl.exp(most - new_most) + tl.exp(z - new_most)


@triton.jit
def _gradient(
    z: tl.tensor,
    is_label: tl.tensor,
    most: tl.tensor,
    inverse_total: tl.tensor,
    factor: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """factor * (softmax(z) - is_label), rounded for a store."""
    probabilities = tl.exp(z - most) * inverse_total
    values = factor * tl.where(is_label, probabilities - 1.0, probabilities)
    if FORMAT == BF16:
        values = bf16_bits(values)
    elif FORMAT == FP16:
        values = values.to(tl.float16)
    return values


# Triton 3.6 crashes on a loop that it knows to be empty, as it would for a vocabulary of one.
@triton.jit(do_not_specialize=["whole_blocks", "ignore_index"])
def _cross_entropy(
    logits: tl.tensor,
    labels: tl.tensor,
    factors: tl.tensor,
    losses: tl.tensor,
    vocabulary: tl.tensor,
    whole_blocks: tl.tensor,
    row_stride: tl.tensor,
    ignore_index: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    FORMAT: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """loss = logsumexp(z) - z[label], and logits = factor * (softmax(z) - onehot) * (1 - tanh^2).

    A program takes one token. A 16-bit logit moves 6 bytes: it is read for the logsumexp, then read
    again and written. Without `factors` it moves 2. Only the last block of a row is masked, so the
    others have 16-byte accesses whatever the vocabulary's size.
    """
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * row_stride
    lanes = tl.arange(0, BLOCK)
    tail = whole_blocks * BLOCK + lanes
    in_tail = tail < vocabulary

    label = tl.load(labels + token)
    is_valid = (label >= 0) & (label < vocabulary)
    # This load must come before the reductions, whose barriers order it before every store.
    raw_target = tl.load(row + tl.where(is_valid, label, 0))
    target, _ = _transformed(raw_target, scale, cap, FORMAT, CAPPED)

    # The maximum starts finite: after a block of -inf, a logit less the maximum would be NaN.
    most = tl.full((), -3e38, tl.float32)
    sums = tl.full((BLOCK,), 0.0, tl.float32)
    block = 0
    while block < whole_blocks:
        raw = tl.load(row + block * BLOCK + lanes)
        most, sums = _add_block(_transformed(raw, scale, cap, FORMAT, CAPPED)[0], most, sums)
        block += 1
    tail_z, tail_flattening = _transformed(
        tl.load(row + tail, in_tail, 0), scale, cap, FORMAT, CAPPED
    )
    tail_z = tl.where(in_tail, tail_z, float("-inf"))
    most, sums = _add_block(tail_z, most, sums)
    total = tl.reduce(sums, 0, ADD)

    loss = tl.where(is_valid, (most - target) + tl.log(total), float("nan"))
    tl.store(losses + token, tl.where(label == ignore_index, 0.0, loss))

    if factors is not None:
        factor = tl.where(label == ignore_index, 0.0, tl.load(factors + token))
        column = label.to(tl.int32)
        inverse_total = 1.0 / total
        tail_values = _gradient(
            tail_z, tail == column, most, inverse_total, factor * tail_flattening, FORMAT
        )
        tl.store(row + tail, tail_values, in_tail)
        # Backwards, since the blocks that were read last are the likeliest to be in the cache.
        while block > 0:
            block -= 1
            columns = block * BLOCK + lanes
            z, flattening = _transformed(tl.load(row + columns), scale, cap, FORMAT, CAPPED)
            values = _gradient(
                z, columns == column, most, inverse_total, factor * flattening, FORMAT
            )
            tl.store(row + columns, values)


KERNEL = Kernel(_cross_entropy, fuse_multiply_add=True)


def cross_entropy(
    logits: torch.Tensor,
    labels: torch.Tensor,
    factors: torch.Tensor | None,
    transform: LogitTransform,
    ignore_index: int,
) -> torch.Tensor:
    """Return each token's loss in fp32: 0 if its label is ignored, and NaN if that is out of range.

    Args:
        logits: [tokens, vocabulary]. Rows may be further apart than they are long.
        factors: One in fp32 for each token. If given, each row of `logits` is overwritten with its
            loss's gradient, times its factor and divided by `transform.slope`.
    """
    tokens, vocabulary = logits.shape
    device = logits.device
    if logits.stride(1) != 1 or logits.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError("this kernel takes bf16, fp16 or fp32 logits whose rows are contiguous")
    check_flat([labels], torch.int64, device, [tokens])
    if factors is not None:
        check_flat([factors], torch.float32, device, [tokens])
    losses = torch.empty(tokens, dtype=torch.float32, device=device)
    if tokens:
        block = KERNEL.tiling.block
        KERNEL.run(
            device,
            (tokens,),
            logits.view(torch.uint16) if logits.dtype == torch.bfloat16 else logits,
            *(labels, factors, losses, vocabulary, vocabulary // block),
            *(logits.stride(0), ignore_index),
            *(float(transform.scale), float(transform.cap or 0)),
            *(CODES[logits.dtype], transform.cap is not None, block),
        )
    return losses


def cross_entropy_twin(
    logits: torch.Tensor,
    labels: torch.Tensor,
    factors: torch.Tensor | None,
    transform: LogitTransform,
    ignore_index: int,
) -> torch.Tensor:
    tokens, vocabulary = logits.shape
    is_ignored = labels == ignore_index
    is_valid = (labels >= 0) & (labels < vocabulary)
    columns = labels.where(is_valid, 0)[:, None]
    losses = torch.empty(tokens, dtype=torch.float32, device=logits.device)
    step = max(1, _TWIN_ELEMENTS // vocabulary)
    for start in range(0, tokens, step):
        rows = slice(start, start + step)
        log_probabilities = transform(logits[rows].float()).log_softmax(dim=1)
        losses[rows] = -log_probabilities.gather(1, columns[rows])[:, 0]
        if factors is not None:
            gradient = log_probabilities.exp_()
            gradient.scatter_add_(1, columns[rows], -is_valid[rows, None].float())
            if transform.cap is not None:
                gradient *= 1 - (logits[rows].float() * transform.scale).tanh().square()
            gradient *= factors[rows].masked_fill(is_ignored[rows], 0)[:, None]
            logits[rows] = gradient
    return losses.masked_fill_(~is_valid, torch.nan).masked_fill_(is_ignored, 0)


def cross_entropy_cost(
    meter: Meter,
    logits: torch.Tensor,
    labels: torch.Tensor,
    factors: torch.Tensor | None,
    transform: LogitTransform,
    ignore_index: int,
) -> torch.Tensor:
    tokens, vocabulary = logits.shape
    losses = torch.empty(tokens, dtype=torch.float32, device=logits.device)
    accesses = vocabulary
    if factors is not None:  # A row's last block stays in registers between the two passes.
        accesses = 3 * vocabulary - vocabulary % KERNEL.tiling.block
    meter.label([logits], Role.LOGITS)
    meter.move(tokens * accesses * logits.itemsize + total_bytes([labels, factors, losses]))
    return losses


CROSS_ENTROPY = register(cross_entropy, cross_entropy_twin, cross_entropy_cost)
