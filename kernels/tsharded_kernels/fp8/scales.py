"""Turns every amax of a model's weights into its scale."""

import torch
import triton
import triton.language as tl

from tsharded_kernels.cost import Meter, Role
from tsharded_kernels.fp8.rounding import Scaling, divide, magnitude, scale_of
from tsharded_kernels.launch import Kernel
from tsharded_kernels.registry import register


@triton.jit(do_not_specialize=["count"])
def _scales(
    values: tl.tensor,
    inverses: tl.tensor,
    count: tl.tensor,
    cap: tl.tensor,
    POWER_OF_TWO: tl.constexpr,
    BLOCK: tl.constexpr,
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
    count = values.numel()
    if not count:
        return
    block = KERNEL.tiling.block
    grid = (triton.cdiv(count, block),)
    constexprs = (scaling.power_of_two, block)
    KERNEL.run(values.device, grid, values, inverses, count, scaling.cap, *constexprs)


def scales_twin(values: torch.Tensor, inverses: torch.Tensor, scaling: Scaling) -> None:
    torch.reciprocal(values.copy_(scaling.scale(values)), out=inverses)


def scales_cost(
    meter: Meter, values: torch.Tensor, inverses: torch.Tensor, scaling: Scaling
) -> None:
    meter.label([values], Role.BUFFER)
    meter.move(2 * values.nbytes + inverses.nbytes)


SCALES = register(scales, scales_twin, scales_cost)
