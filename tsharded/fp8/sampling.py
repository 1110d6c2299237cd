"""Measures what quantizing did to a matrix, for `tsharded.stats`, with no wait for the device."""

import math

import torch

from tsharded_kernels.fp8.quantize_groups import GroupedFp8, GroupedRows
from tsharded_kernels.fp8.scaled_tensor import Quantized

_SAMPLED_ELEMENTS = 2**20  # About as many of an input or a gradient are looked at.

_ALL_BUT_THE_SIGN = 0x7F
_LARGEST_FINITE_BITS = {torch.float8_e4m3fn: 0x7E, torch.float8_e5m2: 0x7B}


def tally(values: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Return five figures about `values`, which `scales` turned into the fp8 `codes`.

    Three count the values that are not zero, that underflowed to zero, and that saturated. The last
    two are the largest scale and the negated smallest, so that one MAX all-reduce combines both.
    """
    magnitudes = codes.view(torch.uint8) & _ALL_BUT_THE_SIGN
    nonzero = values != 0
    underflowed = nonzero & (magnitudes == 0)
    saturated = magnitudes == _LARGEST_FINITE_BITS[codes.dtype]
    counts = [mask.count_nonzero() for mask in (nonzero, underflowed, saturated)]
    return torch.stack([figure.double() for figure in (*counts, scales.max(), -scales.min())])


class Samples:
    """The tallies of one layer's "input" and "gradient".

    `stats` adds those kinds to `wanted`, the layer takes each once, and the next `stats` finds them
    in `taken`. So a run that never calls `stats` pays nothing.
    """

    def __init__(self) -> None:
        self.wanted: set[str] = set()
        self.taken: dict[str, torch.Tensor] = {}

    def take(
        self, kind: str, tensor: torch.Tensor, plain: Quantized | None, transposed: Quantized | None
    ) -> None:
        """Tally evenly spaced tokens of `tensor` if `kind` is wanted. One layout may be None."""
        if kind not in self.wanted:
            return
        self.wanted.remove(kind)
        values = tensor.detach().reshape(-1, tensor.shape[-1])
        if plain is not None:
            codes = plain.data
            inverse_scales = plain.scales[: len(values)]  # Without those of the padding.
        else:
            assert transposed is not None
            codes = transposed.data.t()
            inverse_scales = transposed.scales
        tokens = slice(0, len(values), math.ceil(values.numel() / _SAMPLED_ELEMENTS))
        self.taken[kind] = tally(values[tokens], codes[tokens], inverse_scales.reciprocal())

    def take_grouped(self, kind: str, rows: GroupedRows, plain: GroupedFp8) -> None:
        """Do `take` for the rows of all experts."""
        if kind in self.wanted:
            self.wanted.remove(kind)
            some = slice(None, None, math.ceil(plain.data.numel() / _SAMPLED_ELEMENTS))
            values = rows.sample(some).detach()
            self.taken[kind] = tally(values, plain.data[some], plain.scales.reciprocal())
