"""The NF4 kernel's job on one rank, beside the same lookup in ATen's operators."""

import math

import torch

from perf.jobs import Benchmark, Call, Job, Shapes, returning
from tsharded.runtime.layout import pack
from tsharded_kernels.launch import Tiling
from tsharded_kernels.nf4 import expand
from tsharded_kernels.nf4.records import BLOCK_SIZE, CODE_BYTES, LEVELS, RECORD_SIZE, quantize
from tsharded_kernels.registry import KernelSet


def expand_job(shapes: Shapes, world: int) -> Job:
    """A block's matrices, from one buffer into bf16. ATen's records are in order already."""
    matrices = [shape for shape in shapes if len(shape) == 2]
    device = torch.get_default_device()
    wholes = [quantize(torch.randn(math.prod(shape)), device) for shape in matrices]
    layout = pack(tuple((whole.shape, 1) for whole in wholes), world)
    buffer = torch.zeros(world, layout.size, dtype=torch.uint8)
    for whole, span in zip(wholes, layout.spans, strict=True):
        buffer[:, span.offset : span.offset + span.chunk] = whole.view(world, -1)
    levels = torch.tensor(LEVELS)

    def call(kernels: KernelSet) -> Call:
        ours = [buffer.new_empty(shape, dtype=torch.bfloat16) for shape in matrices]
        return returning(ours, kernels[expand.EXPAND_NF4], [buffer] * len(ours), layout.spans, ours)

    def expanded(records: torch.Tensor) -> torch.Tensor:
        pairs = records[:, :CODE_BYTES].int()
        codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).view(-1, BLOCK_SIZE)
        scales = records[:, CODE_BYTES:].contiguous().view(torch.float32)
        return (levels[codes] * scales.view(-1, 1)).bfloat16()

    def aten() -> object:
        return [expanded(whole).view(shape) for whole, shape in zip(wholes, matrices, strict=True)]

    size = sum(whole.nbytes + 2 * RECORD_SIZE * len(whole) for whole in wholes)
    return Job(size, call, aten, traceable=aten)


# Each thread takes the codes of 32 or 64 elements.
_TILINGS = [Tiling(32 * warps * each, 512, warps) for warps in (2, 4, 8) for each in (32, 64)]

NF4_JOBS = {"nf4 expand": Benchmark(expand_job, [expand.KERNEL], tilings=_TILINGS)}
