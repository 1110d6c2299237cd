"""The head's three matmuls for one chunk of tokens, in 16 bits, fp32 or fp8."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tsharded.fp8 import linear_math
from tsharded.fp8.activations import ActivationQuantizer
from tsharded.fp8.weight import Fp8Weight, fp8_data_of
from tsharded_kernels.fused.cross_entropy import ROW_ALIGNMENT


class Sums(NamedTuple):
    """The gradients in fp32, before their last scaling. One that is not needed is None."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class ChunkMatmuls(Protocol):
    def logits(self, hidden: Tensor) -> Tensor:
        """Return a chunk's logits, in memory of their own."""

    def add_gradients(self, grad: Tensor, hidden: Tensor, sums: Sums, is_first: bool) -> None:
        """Write `sums.hidden`, and add to `sums.weight`. The first chunk overwrites that too."""


class DenseChunkMatmuls(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def logits(self, hidden: Tensor) -> Tensor:
        vocabulary = len(self.weight)
        padded = vocabulary + -vocabulary % ROW_ALIGNMENT
        logits = hidden.new_empty(len(hidden), padded)[:, :vocabulary]
        if self.bias is None:
            return torch.mm(hidden, self.weight.t(), out=logits)
        return torch.addmm(self.bias, hidden, self.weight.t(), out=logits)

    def add_gradients(self, grad: Tensor, hidden: Tensor, sums: Sums, is_first: bool) -> None:
        if sums.hidden is not None:
            _multiply_into(sums.hidden, grad, self.weight, beta=0)
        if sums.weight is not None:
            _multiply_into(sums.weight, grad.t(), hidden, beta=0 if is_first else 1)


def _multiply_into(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    """Set the fp32 `total` to beta * total + left @ right, with no rounding to 16 bits."""
    if left.dtype == torch.float32 or left.is_cpu:  # A CPU's matmul has no `out_dtype`.
        torch.addmm(total, left.float(), right.float(), beta=beta, out=total)
    else:
        torch.addmm(total, left, right, out_dtype=torch.float32, beta=beta, out=total)


class Fp8ChunkMatmuls(NamedTuple):
    """Each chunk has scales of its own. Its products are rounded to bf16, far finer than fp8."""

    weight: Fp8Weight
    bias: Tensor | None
    quantizer: ActivationQuantizer

    def logits(self, hidden: Tensor) -> Tensor:
        plain, _ = self.quantizer.quantize_input(hidden, transposed=False)
        data = fp8_data_of(self.weight)
        return linear_math.forward(hidden, plain, data, self.bias, self.quantizer)

    def add_gradients(self, grad: Tensor, hidden: Tensor, sums: Sums, is_first: bool) -> None:
        if sums.hidden is None and sums.weight is None:
            return
        transposed = None
        if sums.weight is not None:
            _, transposed = self.quantizer.quantize_input(hidden, transposed=True)
        shape = None if sums.hidden is None else hidden.shape
        grad_hidden, grad_weight = linear_math.matmul_gradients(
            grad, transposed, fp8_data_of(self.weight), self.quantizer, shape
        )
        if sums.hidden is not None and grad_hidden is not None:
            sums.hidden.copy_(grad_hidden)
        if sums.weight is not None and grad_weight is not None:
            if is_first:
                sums.weight.copy_(grad_weight)
            else:
                sums.weight.add_(grad_weight)
