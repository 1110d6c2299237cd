"""What quantizing did to one matrix, as five numbers that stay on the device."""

import torch

from tsharded_kernels.fp8.scaled_tensor import Quantized

_ELEMENTS = 2**20  # About as many of an input or a gradient are looked at.


def tally(values: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Counts of the values that are not zero, that became zero, and that became the largest code.

    Then the largest scale and the negated smallest, so that both combine as a maximum.
    """
    live, sizes = values != 0, codes.view(torch.uint8) & 0x7F
    largest = 0x7B if codes.dtype is torch.float8_e5m2 else 0x7E
    counts = [mask.count_nonzero() for mask in (live, live & (sizes == 0), sizes == largest)]
    return torch.stack([figure.double() for figure in (*counts, scales.max(), -scales.min())])


class Samples:
    """Of one layer. Each kind that is `wanted` is taken once, from evenly spaced tokens."""

    def __init__(self) -> None:
        self.wanted: set[str] = set()
        self.taken: dict[str, torch.Tensor] = {}

    def take(
        self, kind: str, tensor: torch.Tensor, plain: Quantized | None, flipped: Quantized | None
    ) -> None:
        """`plain` and `flipped` are its two layouts, of which one may be missing."""
        if kind not in self.wanted:
            return
        self.wanted.remove(kind)
        values = tensor.detach().reshape(-1, tensor.shape[-1])
        if plain is not None:  # Its rows are padded.
            codes, inverses = plain.data, plain.scales[: len(values)]
        else:
            assert flipped is not None
            codes, inverses = flipped.data.t(), flipped.scales
        rows = slice(0, len(values), -(-values.numel() // _ELEMENTS))
        self.taken[kind] = tally(values[rows], codes[rows], inverses.reciprocal())
