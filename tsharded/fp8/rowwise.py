"""Rowwise fp8 matmuls, also at the shapes for which cuBLAS has no kernel.

On an H100, torch hands rowwise scales to cuBLASLt and has no fallback: where that finds no kernel,
`torch._scaled_mm` raises CUBLAS_STATUS_NOT_SUPPORTED before it launches anything. Tensorwise scales
work at the shapes that have been reported, so there the scales are applied after the product.
"""

from collections.abc import Callable
from functools import cache

import torch

from tsharded._compat import _autograd

# Reported to fail: 256 rows or fewer at a contraction of 9,216. Reported to work: 257 rows, or a
# contraction of 3,072. The rule is not published, so every other shape is tried once.
_FEW_ROWS = 256
_SHORT_CONTRACTION = 3072

_supported: dict[tuple[object, ...], bool] = {}


def rowwise_mm(
    scaled_mm: Callable[..., torch.Tensor],
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    *,
    bias: torch.Tensor | None,
    fast: bool,
) -> torch.Tensor:
    """Return what `scaled_mm` would for the other arguments, with scales of [M, 1] and [1, N]."""

    def fused() -> torch.Tensor:
        return scaled_mm(a, b, scale_a, scale_b, bias=bias, fast=fast)

    rows, contraction = a.shape
    known_to_fail = rows <= _FEW_ROWS and contraction > _SHORT_CONTRACTION
    problem = (a.device, a.shape, b.shape, bias is None, fast)
    if not known_to_fail and (not a.is_cuda or _is_supported(problem, fused)):
        return fused()

    # The scales are powers of two, so rounding to bf16 before them loses nothing more.
    one = unit_scales(1, a.device)
    unscaled = scaled_mm(a, b, one, one, bias=None, fast=fast)
    product = unscaled * scale_a * scale_b  # Not in place: a selective checkpoint may keep these.
    return (product if bias is None else product + bias).to(torch.bfloat16)


def _is_supported(problem: tuple[object, ...], multiply: Callable[[], torch.Tensor]) -> bool:
    """Return whether cuBLAS has a kernel for `problem`, by calling `multiply` the first time."""
    if problem not in _supported:
        try:
            # A recomputation will not repeat this trial, so a selective checkpoint must not see it.
            with _autograd.unseen_by_checkpoints():
                multiply()
        except RuntimeError as error:
            if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
                raise
            _supported[problem] = False
        else:
            _supported[problem] = True
    return _supported[problem]


@cache
def unit_scales(count: int, device: torch.device) -> torch.Tensor:
    """Return a row of scales that change nothing."""
    return torch.ones((1, count), dtype=torch.float32, device=device)
