"""Each fused kernel's job, with the eager operators that a model's own code uses for it.

Every kernel needs a `Benchmark` here, so that `make gpu` times it and sweeps its tiling:

    def swiglu_job(shapes: Shapes, world: int) -> Job:
        tokens, width, hidden, kv_width = sizes(shapes)
        gate, up = activation(tokens, hidden), activation(tokens, hidden)
        return job_of(swiglu.SWIGLU, (gate, up), lambda: F.silu(gate) * up)

    FUSED_JOBS["SwiGLU"] = Benchmark(swiglu_job, [swiglu.KERNEL], itemsize=2)

List each `Kernel` that the job launches. The sweep sets `KERNEL.tiling`, so a launcher must read
that at every call. `Benchmark` says how to choose the tilings that are tried. A job that needs
fp8 has "fp8" in its name.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from perf.jobs import Benchmark, Call, Job, Shapes
from tsharded_kernels.cost import Role, total_bytes
from tsharded_kernels.registry import KernelSet, Operation

FUSED_JOBS: dict[str, Benchmark] = {}

# Of a tensor's norm. A kernel and its twin round only a few elements to different neighbours.
_TOLERANCE = 2**-6


class Sizes(NamedTuple):
    tokens: int
    width: int
    hidden: int
    kv_width: int


def sizes(shapes: Shapes) -> Sizes:
    """A block's sizes, with as many tokens as it is wide."""
    (width, _), (kv_width, _), _, _, (hidden, _), *_ = shapes
    return Sizes(width, width, hidden, kv_width)


def activation(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def job_of(operation: Operation[..., Any], args: Sequence[object], eager: Call) -> Job:
    """The job of one call of `operation`, which may write into `args`.

    Its bytes are those of the operation's cost, and its result is checked against the twin's.
    `eager` rounds after every operator, so it is only timed.
    """
    meter = _ByteMeter()
    operation.cost(meter, *copy.deepcopy(args))

    def call(kernels: KernelSet) -> Call:
        own = copy.deepcopy(args)
        return lambda: (kernels[operation](*own), own)

    def verify(result: object) -> None:
        own = copy.deepcopy(args)
        expected = (operation.twin(*own), own)
        for found, wanted in zip(tree_leaves(result), tree_leaves(expected), strict=True):
            if isinstance(wanted, torch.Tensor):
                error = (found.float() - wanted.float()).norm()
                if not error <= _TOLERANCE * wanted.float().norm():
                    raise AssertionError(f"a {wanted.dtype} {wanted.shape} is off by {error:.3g}")

    return Job(meter.bytes, call, eager, verify=verify)


class _ByteMeter:
    """A `Meter` that adds up bytes."""

    def __init__(self) -> None:
        self.bytes = 0

    def move(self, nbytes: int) -> None:
        self.bytes += nbytes

    def move_whole_model(self, tensors: Sequence[torch.Tensor]) -> None:
        self.bytes += total_bytes(tensors)

    def label(
        self, tensors: Iterable[torch.Tensor | None], role: Role, unless: Role | None = None
    ) -> None:
        pass

    def copies(self, tensor: torch.Tensor) -> int:
        return 1

    def is_on_host(self, tensor: torch.Tensor) -> bool:
        return False

    def compute_on_host(self, elements: int) -> None:
        pass
