"""Each fp8 kernel's job on one rank, with the ATen operators that eager torchao uses for it."""

from functools import partial

import torch

from perf.jobs import Benchmark, Call, Job, Shapes, returning
from tsharded.runtime.layout import pack
from tsharded_kernels.fp8 import quantize, quantize_pack, shard_amax, unflatten_transposed
from tsharded_kernels.fp8.emit import Fp8Request
from tsharded_kernels.fp8.rounding import Scaling, encode_twin
from tsharded_kernels.fp8.scaled_tensor import SIDE, ScaleGranularity
from tsharded_kernels.fp8.scales import SCALES
from tsharded_kernels.fp8.weight_shard import WeightShard
from tsharded_kernels.registry import KernelSet

_SCALING = Scaling(torch.float8_e4m3fn, power_of_two=False, floor=1e-12)


def _matrices(shapes: Shapes) -> list[tuple[int, ...]]:
    return [shape for shape in shapes if len(shape) == 2]


def _cast(values: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    scale = _SCALING.scale(values.abs().amax(dims, keepdim=True))
    return encode_twin(values.float() * scale, _SCALING.dtype).view(torch.uint8)


def pack_job(shapes: Shapes, world: int) -> Job:
    """Tensorwise, with the amax."""
    shards = [torch.randn(rows // world, columns) for rows, columns in _matrices(shapes)]
    layout, device = pack(tuple((s, 1) for s in _matrices(shapes)), world), shards[0].device

    def call(kernels: KernelSet) -> Call:
        scales, inverses = torch.zeros(2, len(shards), device=device)
        grids = scales.view(-1, 1, 1)
        weights = [
            WeightShard(s, ScaleGranularity.TENSOR, 0, grid)
            for s, grid in zip(shards, grids, strict=True)
        ]
        slot = torch.empty(layout.size, dtype=torch.uint8, device=device)

        def run() -> None:
            scales.zero_()
            kernels[shard_amax.SHARD_AMAX](weights, device)
            kernels[SCALES](scales, inverses, _SCALING)
            kernels[quantize_pack.QUANTIZE_PACK](weights, layout.spans, [slot] * len(weights))

        return returning(slot, run)

    return Job(
        9 * layout.size, call, lambda: torch.cat([_cast(s, (0, 1)).view(-1) for s in shards])
    )


def transpose_job(shapes: Shapes, world: int) -> Job:
    """Of direct gathers, so that ATen has nothing else to copy."""
    wholes = [torch.randint(256, shape, dtype=torch.uint8) for shape in _matrices(shapes)]
    spans = [pack(((whole.shape, 1),), world).spans[0] for whole in wholes]

    def call(kernels: KernelSet) -> Call:
        ours = [whole.new_empty(whole.shape[::-1]) for whole in wholes]
        buffers = [whole.view(world, -1) for whole in wholes]
        return returning(
            ours, kernels[unflatten_transposed.UNFLATTEN_TRANSPOSED], buffers, spans, ours
        )

    size = 2 * sum(whole.numel() for whole in wholes)
    return Job(size, call, lambda: [whole.t().contiguous() for whole in wholes])


def quantize_job(granularity: ScaleGranularity, shapes: Shapes, world: int) -> Job:
    """The MLP's hidden activation in both layouts, at as many tokens as the model is wide."""
    x = torch.randn(max(shapes)[::-1], dtype=torch.bfloat16)

    def call(kernels: KernelSet) -> Call:
        def run() -> object:
            both = kernels[quantize.QUANTIZE](x, Fp8Request(granularity, _SCALING, True, True))[:2]
            return [result.data.view(torch.uint8) for result in both if result is not None]

        return run

    def aten() -> object:
        if granularity is ScaleGranularity.BLOCK_1x128:
            plain = _cast(x.view(len(x), -1, SIDE), (2,))
            other = _cast(x.view(-1, SIDE, x.shape[1]), (1,))
        else:
            plain, other = (
                _cast(x, (0, 1) if granularity is ScaleGranularity.TENSOR else (dim,))
                for dim in (1, 0)
            )
        return [plain.view(x.shape), other.view(x.shape).t().contiguous()]

    return Job((4 if granularity is ScaleGranularity.BLOCK_1x128 else 6) * x.numel(), call, aten)


FP8_JOBS = {
    "fp8 amax and pack": Benchmark(pack_job, [shard_amax.KERNEL, quantize_pack.KERNEL]),
    "fp8 unflatten, transposed": Benchmark(transpose_job, [unflatten_transposed.KERNEL]),
    "fp8 quantize, tensorwise": Benchmark(
        partial(quantize_job, ScaleGranularity.TENSOR), [quantize.KERNEL]
    ),
    "fp8 quantize, rowwise": Benchmark(
        partial(quantize_job, ScaleGranularity.ROW), [quantize.KERNEL]
    ),
    "fp8 quantize, blockwise": Benchmark(
        partial(quantize_job, ScaleGranularity.BLOCK_1x128), [quantize.KERNEL]
    ),
}
