"""The ranks that share each sequence, and the one collective between them.

Note [Gradients of shared sequences]
Each of N neighbours starts backward from the whole loss, and a gather's backward sums over them. So
the neighbours' gradients add up to N times that of their batch, and the runtime's mean over all
ranks is the mean over the batches. That holds for any loss that a script computes from whole
outputs. The backward of taking a share keeps that sum, and spreads it evenly: so a whole tensor,
such as the embedding's output, has its true gradient on every neighbour.
"""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tsharded._compat import _dynamo, _tensors
from tsharded.comm.mesh import MeshAxis
from tsharded.runtime.exchange import Exchange, Route
from tsharded.runtime.runtime import Runtime

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # By their bytes.
_PRIME = 2_147_483_647


@dataclass(frozen=True)
class Share:
    """This rank's run of tokens in each sequence. The neighbours' runs differ by at most one."""

    tokens: int  # Of a whole sequence.
    rank: int
    ranks: int

    @property
    def sizes(self) -> list[int]:
        least, left_over = divmod(self.tokens, self.ranks)
        return [least + (rank < left_over) for rank in range(self.ranks)]

    @property
    def start(self) -> int:
        return sum(self.sizes[: self.rank])

    @property
    def size(self) -> int:
        return self.sizes[self.rank]

    def of(self, whole: Tensor, dim: int) -> Tensor:
        """Copy this rank's tokens out of `whole`, whose `dim` has one sequence or all in a row.

        A view would keep all tokens alive for as long as backward needs these.
        """
        dim %= whole.ndim
        own = whole.unflatten(dim, (-1, self.tokens)).narrow(dim + 1, self.start, self.size)
        return own.clone(memory_format=torch.contiguous_format).flatten(dim, dim + 1)


@dataclass(frozen=True)
class Neighbours:
    """All of them must call each method, in the same order. None waits for the device."""

    axis: MeshAxis
    runtime: Runtime

    def share(self, tokens: int) -> Share:
        return Share(tokens, self.axis.rank, self.axis.size)

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send so many rows to each neighbour in turn, and return those that they send."""
        matrix = rows.reshape(len(rows), math.prod(rows.shape[1:]))
        arrived = Exchange(matrix, Route(self.runtime, self.axis, sent, received)).finish()
        return arrived.view(len(arrived), *rows.shape[1:])

    def own(self, whole: Tensor, dim: int, share: Share) -> Tensor:
        """Do `share.of`, and in backward give `whole` the gradient that it has unsharded."""
        if whole.requires_grad and torch.is_grad_enabled():
            return _OwnShare.apply(whole, dim, share, self)
        return share.of(whole, dim)

    def gather(self, part: Tensor, dim: int, share: Share) -> Tensor:
        """Undo `share.of`."""
        dim %= part.ndim
        rows = part.unflatten(dim, (-1, share.size)).movedim(dim + 1, 0)
        whole = self.gather_rows(rows, share)
        return whole.movedim(0, dim + 1).contiguous().flatten(dim, dim + 1)

    def gather_rows(self, rows: Tensor, share: Share) -> Tensor:
        """Join the neighbours' rows, of which each has its share."""
        copies = rows.expand(share.ranks, *rows.shape).flatten(0, 1)
        return self.all_to_all(copies, [share.size] * share.ranks, share.sizes)

    def stack(self, tensor: Tensor) -> Tensor:
        """Return each neighbour's `tensor`, along a new first dimension."""
        return self.gather_rows(tensor[None], self.share(self.axis.size))

    def with_whole_gradient(self, tensor: Tensor) -> Tensor:
        """Return a model's input, whose gradient will be that of all tokens and not of a share."""
        return _MeanGradient.apply(tensor, self) if tensor.requires_grad else tensor

    def check_same(self, tensors: Mapping[str, Tensor]) -> None:
        """Fail unless all neighbours have these very tensors.

        It exchanges two numbers, whatever the shapes. A GPU fails before it starts any later
        exchange, whose sizes might not match.
        """
        device = self.axis.device
        names = sorted(tensors)
        shapes = zlib.crc32(repr([(name, *tensors[name].shape) for name in names]).encode())
        values = torch.zeros((), dtype=torch.int64, device=device)
        for name in names:
            values = values % _PRIME * 3 + _checksum(tensors[name].detach().to(device))
        own = torch.stack([torch.full_like(values, shapes), values])
        is_same = (self.stack(own) == own).all()
        if not self.axis.is_trivial:
            _tensors.assert_on_device(
                is_same,
                f"context_parallel={self.axis.size}: neighbouring ranks passed different batches. "
                f"Give the same batch to all ranks with the same rank // {self.axis.size}.",
            )


def _checksum(tensor: Tensor) -> Tensor:
    """Sum the tensor's bits as integers, with a weight for each place."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    bits = tensor.view(_INTEGERS[tensor.itemsize])
    if bits.ndim > 2:  # Embeddings, pixels and dense masks are too large to widen.
        bits = bits.sum(-1, dtype=torch.int64)
    places = torch.arange(1, bits.numel() + 1, device=bits.device)
    weights = places * places % _PRIME * places % _PRIME
    return (bits.flatten().long() % _PRIME * weights % _PRIME).sum()


class _OwnShare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, dim: int, share: Share, neighbours: Neighbours) -> Tensor:
        ctx.arguments = dim, share, neighbours
        return share.of(whole, dim).detach()  # A view could not be written to.

    @staticmethod
    @_dynamo.skip_all
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dim, share, neighbours = ctx.arguments
        return neighbours.gather(grad / share.ranks, dim, share), None, None, None


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, neighbours: Neighbours) -> Tensor:
        ctx.neighbours = neighbours
        return tensor.clone()  # The model may write to it, which autograd forbids for a view.

    @staticmethod
    @_dynamo.skip_all
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        neighbours: Neighbours = ctx.neighbours
        share = neighbours.share(grad.numel())
        # Each neighbour averages its share of the elements, so that none holds N gradients.
        flat = grad.flatten().to(neighbours.axis.device)
        parts = neighbours.all_to_all(flat, share.sizes, [share.size] * share.ranks)
        mean = neighbours.gather_rows(parts.view(share.ranks, share.size).mean(0), share)
        return mean.view(grad.shape).to(grad.device), None
