"""The autograd function of a head and its cross-entropy, which takes the tokens in chunks.

Note [Gradients in forward]
A chunk's logits are gone by backward, and making them again would take a fourth matmul. But the
gradients of a summed loss depend on backward only through one number. So forward computes them
while it has the logits, and keeps them in fp32. Backward scales and rounds them, and reads no
weight, so the head is all-gathered once in a step. Only a loss for each token has to compute the
logits again, since each token's gradient then has a factor of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tsharded._compat import _autograd, _dynamo, _tensors
from tsharded.fp8.activations import ActivationQuantizer
from tsharded.fp8.linear import dequantized
from tsharded.fp8.weight import Fp8Weight
from tsharded.fused.loss.matmuls import ChunkMatmuls, DenseChunkMatmuls, Fp8ChunkMatmuls, Sums
from tsharded.fused.second_order import plain_gradients
from tsharded.precision.function_mode import without_autocast
from tsharded_kernels.fused.cross_entropy import CROSS_ENTROPY, LogitTransform
from tsharded_kernels.registry import KernelSet

# Each chunk reads the head's weight twice, and reads and writes its fp32 gradient. With this many
# tokens the matmuls hide that traffic, and a chunk of Llama 3's logits takes 0.98 GiB.
CHUNK_TOKENS = 4096

# Forward does not know a GradScaler's scale, and most probabilities would underflow in fp16. The
# logits' gradient is at most 1 in size, so it is stored times fp16's largest power of two.
_FP16_HEADROOM = 2.0**15


@dataclass(frozen=True)
class LossSpec:
    transform: LogitTransform
    ignore_index: int
    per_token: bool  # Otherwise the result is the sum over the tokens.

    def plain(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss from all the logits, with differentiable operators."""
        return F.cross_entropy(
            self.transform(logits.float()),
            labels,
            ignore_index=self.ignore_index,
            reduction="none" if self.per_token else "sum",
        )


@dataclass(frozen=True)
class HeadCall:
    """What the function needs of the layer, besides its tensors."""

    path: str
    kernels: KernelSet
    quantizer: ActivationQuantizer | None  # For a head in fp8.
    gather_again: Callable[[], None]  # Backward calls it before it reads the weights.

    def matmuls(self, weight: Tensor, bias: Tensor | None) -> ChunkMatmuls:
        if isinstance(weight, Fp8Weight):
            assert self.quantizer is not None
            return Fp8ChunkMatmuls(weight, bias, self.quantizer)
        return DenseChunkMatmuls(weight, bias)


def chunked_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    spec: LossSpec,
    head: HeadCall,
) -> Tensor:
    """Return the fp32 loss of [tokens, width] `hidden`, which has the dtype of `weight`."""
    # Inside a function's forward, `needs_input_grad` is true under `no_grad` too.
    needs = [
        torch.is_grad_enabled() and tensor is not None and tensor.requires_grad
        for tensor in (hidden, weight, bias)
    ]
    with _exact_dtypes(hidden.device):
        loss: Tensor = _ChunkedLoss.apply(hidden, weight, bias, labels, spec, head, needs)
    return loss


@contextmanager
def _exact_dtypes(device: torch.device) -> Iterator[None]:
    """Keep autocast and the model's own conversions from rounding the fp32 sums."""
    with _autograd.no_function_modes(), without_autocast(device):
        yield


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        spec: LossSpec,
        head: HeadCall,
        needs: Sequence[bool],
    ) -> Tensor:
        factors = None
        sums = Sums(None, None, None)
        ctx.headroom = _FP16_HEADROOM if hidden.dtype == torch.float16 else 1.0
        if any(needs) and not spec.per_token:
            factors = torch.full_like(labels, ctx.headroom, dtype=torch.float32)
            sums = _new_sums(hidden, weight, needs)
        losses = _run_chunks(hidden, weight, bias, labels, factors, sums, spec, head)
        if any(needs):
            # The weights do not go through `save_for_backward`, for the reason in fp8/linear.py.
            ctx.weights = weight, bias
            ctx.versions = _versions(weight, bias)
            ctx.spec = spec
            ctx.head = head
            ctx.save_for_backward(hidden, labels, *sums)
        return losses if spec.per_token else losses.sum()

    @staticmethod
    @_dynamo.skip_all
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, labels, *saved = ctx.saved_tensors
        spec: LossSpec = ctx.spec
        needs = ctx.needs_input_grad[:3]
        with _exact_dtypes(hidden.device):
            if torch.is_grad_enabled():
                gradients = _differentiable(hidden, *_weights(ctx), labels, grad, spec, needs)
            elif spec.per_token:
                weight, bias = _weights(ctx)
                factors = (grad * spec.transform.slope).contiguous()
                sums = _new_sums(hidden, weight, needs)
                _run_chunks(hidden, weight, bias, labels, factors, sums, spec, ctx.head)
                gradients = [None if each is None else each.to(hidden.dtype) for each in sums]
            else:
                factor = grad * (spec.transform.slope / ctx.headroom)
                gradients = [_scaled(each, factor, hidden.dtype) for each in saved]
        return *gradients, None, None, None, None


def _new_sums(hidden: Tensor, weight: Tensor, needs: Sequence[bool]) -> Sums:
    def new(shape: Sequence[int], make: Callable[..., Tensor]) -> Tensor:
        return make(shape, dtype=torch.float32, device=hidden.device)

    needs_hidden, needs_weight, needs_bias = needs
    overwritten = torch.empty if len(hidden) else torch.zeros  # By the first chunk, if any.
    return Sums(
        hidden=new(hidden.shape, overwritten) if needs_hidden else None,
        weight=new(weight.shape, overwritten) if needs_weight else None,
        bias=new(weight.shape[:1], torch.zeros) if needs_bias else None,
    )


def _run_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    factors: Tensor | None,
    sums: Sums,
    spec: LossSpec,
    head: HeadCall,
) -> Tensor:
    """Return each token's loss. Given `factors` for the tokens, fill `sums` too."""
    matmuls = head.matmuls(weight, bias)
    cross_entropy = head.kernels[CROSS_ENTROPY]
    losses = [hidden.new_empty(0, dtype=torch.float32)]
    for start in range(0, len(hidden), CHUNK_TOKENS):
        tokens = slice(start, start + CHUNK_TOKENS)
        logits = matmuls.logits(hidden[tokens])
        own_factors = None if factors is None else factors[tokens]
        losses.append(
            cross_entropy(logits, labels[tokens], own_factors, spec.transform, spec.ignore_index)
        )
        if factors is not None:  # The kernel has put the logits' gradient in their place.
            own_sums = sums if sums.hidden is None else sums._replace(hidden=sums.hidden[tokens])
            matmuls.add_gradients(logits, hidden[tokens], own_sums, is_first=start == 0)
            if sums.bias is not None:
                sums.bias.add_(logits.sum(dim=0, dtype=torch.float32))
        del logits  # Before the next chunk's are allocated.
    return torch.cat(losses)


def _scaled(total: Tensor | None, factor: Tensor, dtype: torch.dtype) -> Tensor | None:
    if total is None:
        return None
    return torch.mul(total, factor, out=torch.empty_like(total, dtype=dtype))


def _versions(*weights: Tensor | None) -> list[int]:
    return [
        _tensors.version(weight)
        for weight in weights
        if weight is not None and not weight.is_inference()
    ]


def _weights(ctx: Any) -> tuple[Tensor, Tensor | None]:
    """Return the weight and the bias, with the values that they had in forward."""
    head: HeadCall = ctx.head
    head.gather_again()
    weight, bias = ctx.weights
    if _versions(weight, bias) != ctx.versions:
        raise RuntimeError(
            f"'{head.path}' is needed for a gradient, but has been modified by an inplace "
            "operation since the forward. Run backward before the optimizer's step."
        )
    return weight, bias


def _differentiable(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    grad: Tensor,
    spec: LossSpec,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients for `create_graph`. This holds all logits, as the new graph must."""

    def forward(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return spec.plain(F.linear(hidden, weight, bias), labels)

    values = dequantized(weight) if isinstance(weight, Fp8Weight) else weight
    return plain_gradients(forward, [hidden, values, bias], needs, [grad])
