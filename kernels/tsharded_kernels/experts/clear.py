"""Zeroes the gradients of the experts that got no row.

For those, the grouped matmul that finds a weight's gradient sums over nothing. torch does not say
what it then writes on a GPU, and the host cannot ask which experts they are without waiting.
"""

import triton
import triton.language as tl
from torch import Tensor

from tsharded_kernels.cost import Meter
from tsharded_kernels.experts.sort import Sorting
from tsharded_kernels.experts.tiles import check_shape, floats
from tsharded_kernels.launch import Kernel
from tsharded_kernels.registry import register

_PROGRAMS = 16  # For each expert. Most return at once, so more would only cost their launch.


@triton.jit
def _clear_unused(
    grad: tl.tensor, ends: tl.tensor, size: tl.tensor, PROGRAMS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """grad[expert] = 0 if the expert has no row. Nothing moves for the others."""
    expert = tl.program_id(0)
    if tl.load(ends + expert) == tl.load(ends + expert - 1, expert > 0, 0):
        block = tl.program_id(1).to(tl.int64)
        while block * BLOCK < size:
            index = block * BLOCK + tl.arange(0, BLOCK)
            tl.store(grad + expert.to(tl.int64) * size + index, 0, index < size)
            block += PROGRAMS


KERNEL = Kernel(_clear_unused)


def clear_unused(grad: Tensor, sorting: Sorting) -> None:
    """`grad` has a first dimension of experts, and is edited in place."""
    check_shape("the gradient", grad, len(sorting.ends), *grad.shape[1:])
    arguments = floats(grad, grad.device), sorting.ends, grad.numel() // len(grad)
    KERNEL.run(grad.device, (len(grad), _PROGRAMS), *arguments, _PROGRAMS, KERNEL.tiling.block)


def clear_unused_twin(grad: Tensor, sorting: Sorting) -> None:
    grad.view(len(grad), -1).masked_fill_(sorting.counts[:, None] == 0, 0)


def clear_unused_cost(meter: Meter, grad: Tensor, sorting: Sorting) -> None:
    """Under an even load no expert is unused, so each program only reads its bounds."""
    meter.move(_PROGRAMS * (2 * sorting.ends.nbytes - sorting.ends.itemsize))


CLEAR_UNUSED = register(clear_unused, clear_unused_twin, clear_unused_cost)
