"""Turns every amax of a model's weights into its scale."""

import torch
import triton
import triton.language as tl

from tsharded_kernels.fp8.rounding import Scaling, divide, magnitude, scale_of
from tsharded_kernels.launch import Kernel


@triton.jit(do_not_specialize=["count"])
def _scales(
    values: tl.tensor,
    inverses: tl.tensor,
    count: tl.tensor,
    cap: tl.tensor,
    POWER_OF_TWO: tl.constexpr,
    BLOCK: tl.constexpr,
    EDGE: tl.constexpr,
) -> None:
    """values = scale(values); inverses = 1 / values. 12 bytes move for each scale."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = index < count
    scale = scale_of(magnitude(tl.load(values + index, live, 0)), cap, False, POWER_OF_TWO)
    tl.store(values + index, scale, live)
    tl.store(inverses + index, divide(1.0, scale), live)


KERNEL = Kernel(_scales)


def scales(values: torch.Tensor, inverses: torch.Tensor, scaling: Scaling) -> None:
    """Replace each amax in `values` by its e4m3 scale, and put the reciprocals in `inverses`."""
    if count := values.numel():
        grid = (triton.cdiv(count, KERNEL.tiling_on(values.device).block),)
        KERNEL.run(values.device, grid, values, inverses, count, scaling.cap, scaling.power_of_two)


def scales_twin(values: torch.Tensor, inverses: torch.Tensor, scaling: Scaling) -> None:
    torch.reciprocal(values.copy_(scaling.scale(values)), out=inverses)
