"""Each kernel's job on one rank, with the ATen operators that FSDP2 uses for the same job."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from tsharded.runtime.layout import pack
from tsharded_kernels.fsdp import cast_pack, grad_pack, grad_sum, unflatten
from tsharded_kernels.launch import Kernel, Tiling
from tsharded_kernels.optim import adamw, adamw_low_bit, grad_norm
from tsharded_kernels.optim.operands import MOMENTS, Hyperparams, Operands, StateFormat, state_shape
from tsharded_kernels.registry import KernelSet

Shapes = Sequence[tuple[int, ...]]
Call = Callable[[], object]


class Job(NamedTuple):
    """Each call returns its result, in memory of its own, so that they can be compared."""

    bytes: int  # The least that the job can read and write.
    call: Callable[[KernelSet], Call]  # By the kernels, or by their twins.
    aten: Call
    traceable: Call | None = None  # For `torch.compile`, if it cannot trace the twin.
    # Raises AssertionError for a wrong result. Without this, a result must be that of `aten`.
    verify: Callable[[object], None] | None = None


class Benchmark(NamedTuple):
    """`perf.kernels` times its job, and `perf.sweep` tries other tilings of its kernels on it."""

    build: Callable[[Shapes, int], Job]  # For a block's shapes, and a number of ranks.
    kernels: Sequence[Kernel]
    # For a kernel that can take any block size: the bytes of its narrowest elements. Without
    # this, only warps are swept.
    itemsize: int | None = None
    tilings: Sequence[Tiling] = ()  # Or else the very tilings to try.


def _shards(shapes: Shapes, world: int) -> list[torch.Tensor]:
    return [torch.randn(shape[0] // world, *shape[1:]) for shape in shapes]


def _elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def returning(result: object, function: Callable[..., object], *args: object) -> Call:
    def call() -> object:
        function(*args)
        return result

    return call


def cast_job(shapes: Shapes, world: int) -> Job:
    shards, layout = _shards(shapes, world), pack(tuple((s, 2) for s in shapes), world)
    flat = torch.zeros(layout.size, dtype=torch.uint8)
    targets = [flat[s.offset : s.offset + s.chunk].view(torch.bfloat16) for s in layout.spans]

    def call(kernels: KernelSet) -> Call:
        slot = torch.zeros_like(flat)
        spec = cast_pack.CastPackSpec([torch.bfloat16] * len(shards), layout.spans)
        return returning(slot, kernels[cast_pack.CAST_PACK], spec, shards, [slot] * len(shards))

    aten = returning(flat, torch._foreach_copy_, targets, [shard.view(-1) for shard in shards])
    return Job(6 * _elements(shapes) // world, call, aten)


def unflatten_job(shapes: Shapes, world: int) -> Job:
    layout = pack(tuple((shape, 2) for shape in shapes), world)
    buffer = torch.randint(256, (world, layout.size), dtype=torch.uint8)
    sizes = [span.chunk for span in layout.spans]
    theirs = [buffer.new_empty(world, size) for size in sizes]

    def call(kernels: KernelSet) -> Call:
        ours = list(map(torch.empty_like, theirs))
        return returning(
            ours, kernels[unflatten.UNFLATTEN], [buffer] * len(ours), layout.spans, ours
        )

    aten = returning(theirs, lambda: torch.split_with_sizes_copy(buffer, sizes, 1, out=theirs))
    return Job(4 * _elements(shapes), call, aten)


def grad_pack_job(shapes: Shapes, world: int) -> Job:
    layout = pack(tuple((shape, 4) for shape in shapes), world)
    grads = [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]
    theirs = torch.empty(world, layout.size // 4)

    def call(kernels: KernelSet) -> Call:
        ours = torch.empty_like(theirs)
        # FSDP2 leaves its scaling to NCCL.
        return returning(ours, kernels[grad_pack.GRAD_PACK], grads, layout.spans, 1.0, ours)

    return Job(6 * _elements(shapes), call, lambda: torch._chunk_cat(grads, 0, world, out=theirs))


def grad_sum_job(shapes: Shapes, world: int) -> Job:
    """FSDP2 leaves this sum to NCCL, so it stands beside ATen's."""
    theirs = _shards(shapes, world)
    received = [torch.randn(world, *shard.shape, dtype=torch.bfloat16) for shard in theirs]

    def call(kernels: KernelSet) -> Call:
        ours = list(map(torch.empty_like, theirs))
        spec = grad_sum.GradSumSpec(world, 1.0)
        adds = [False] * len(ours)
        return returning(ours, kernels[grad_sum.GRAD_SUM], spec, received, ours, adds)

    def aten() -> object:
        pairs = zip(received, theirs, strict=True)
        return [torch.sum(parts, 0, dtype=torch.float32, out=out) for parts, out in pairs]

    return Job(2 * _elements(shapes) + 4 * _elements(shapes) // world, call, aten)


def norm_job(shapes: Shapes, world: int) -> Job:
    grads = _shards(shapes, world)

    def call(kernels: KernelSet) -> Call:
        sum_squares = kernels[grad_norm.SUM_SQUARES]
        return lambda: sum_squares(grads, grads[0].device).sqrt().float()

    return Job(4 * _elements(shapes) // world, call, lambda: torch.nn.utils.get_total_norm(grads))


SETTINGS = Hyperparams(lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.1)


def fresh_operands(
    params: Sequence[torch.Tensor], grads: Sequence[torch.Tensor], form: StateFormat
) -> Operands:
    """Copies of the tensors, with the state of a new optimizer."""
    dtype = torch.bfloat16 if form.corrected else torch.float32
    copies = ([tensor.to(dtype, copy=True) for tensor in each] for each in (params, grads))
    state = {
        name: [p.new_zeros(state_shape(name, p.shape), dtype=kind) for p in params]
        for name, kind in form.dtypes().items()
    }
    steps = [param.new_zeros((), dtype=torch.float32) for param in params]
    return Operands(form, next(copies), next(copies), steps, state)


def _columns(operands: Operands) -> list[list[torch.Tensor]]:
    moments = map(operands.state.__getitem__, MOMENTS)
    return list(map(list, (operands.params, operands.grads, *moments, operands.steps)))


def _fused_adamw(operands: Operands, factor: torch.Tensor) -> Call:
    params, grads, avgs, squares, steps = _columns(operands)

    def aten() -> object:
        torch._foreach_mul_(grads, factor)
        torch._foreach_add_(steps, 1)
        options = {**SETTINGS._asdict(), "amsgrad": False, "maximize": False}
        torch._fused_adamw_(params, grads, avgs, squares, [], steps, **options)
        return params

    return aten


def low_bit_adamw_job(shapes: Shapes, world: int) -> Job:
    """bf16 masters and 8-bit moments, beside ATen's step in fp32. Vectors are left out."""
    shapes = [shape for shape in shapes if len(shape) > 1]
    factor, skip = torch.ones(()), torch.zeros(())
    # Weights of zero, whose first update bf16 holds to within the comparison's tolerance.
    grads = [grad.bfloat16() for grad in _shards(shapes, world)]
    start = list(map(torch.zeros_like, grads))

    def call(kernels: KernelSet) -> Call:
        operands = fresh_operands(start, grads, StateFormat(corrected=True, coded=True))
        update = kernels[adamw_low_bit.ADAMW_LOW_BIT]
        return returning(operands.params, update, operands, SETTINGS, factor, skip)

    aten = _fused_adamw(fresh_operands(start, grads, StateFormat()), factor)
    return Job(97 * _elements(shapes) // world // 8, call, aten)


def adamw_job(shapes: Shapes, world: int) -> Job:
    """A clipped step, given the factor that clips."""
    factor, skip = torch.ones(()), torch.zeros(())
    start, gradients = _shards(shapes, world), _shards(shapes, world)

    def fresh() -> Operands:
        return fresh_operands(start, gradients, StateFormat())

    def call(kernels: KernelSet) -> Call:
        operands = fresh()
        return returning(operands.params, kernels[adamw.ADAMW], operands, SETTINGS, factor, skip)

    traced = list(zip(*_columns(fresh()), strict=True))

    def traceable() -> None:
        lr, beta1, beta2, eps, weight_decay = SETTINGS
        for param, grad, avg, square, step in traced:
            step += 1
            avg.lerp_(grad * factor, 1 - beta1)
            square.lerp_((grad * factor).square(), 1 - beta2)
            change = avg / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
            param.mul_(1 - lr * weight_decay).sub_(lr * change)

    return Job(28 * _elements(shapes) // world, call, _fused_adamw(fresh(), factor), traceable)


JOBS = {
    "cast and pack": Benchmark(cast_job, [cast_pack.KERNEL], itemsize=2),
    "unflatten": Benchmark(unflatten_job, [unflatten.KERNEL], itemsize=1),
    "gradient pack": Benchmark(grad_pack_job, [grad_pack.KERNEL], itemsize=2),
    "gradient sum": Benchmark(grad_sum_job, [grad_sum.KERNEL], itemsize=2),
    "gradient norm": Benchmark(norm_job, [grad_norm.KERNEL], itemsize=4),
    "AdamW": Benchmark(adamw_job, [adamw.KERNEL], itemsize=4),
    "small AdamW": Benchmark(low_bit_adamw_job, [adamw_low_bit.KERNEL], itemsize=2),
}
