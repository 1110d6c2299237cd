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
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from perf.jobs import Benchmark, Call, Job, Shapes
from tsharded_kernels.cost import Role, total_bytes
from tsharded_kernels.fp8 import quantize_groups
from tsharded_kernels.fp8.emit import Fp8Operand, Fp8Request, emit_twin
from tsharded_kernels.fp8.rounding import Scaling
from tsharded_kernels.fp8.scaled_tensor import ScaleGranularity
from tsharded_kernels.fused import (
    cross_entropy,
    gated,
    gated_backward,
    norm_backward,
    norm_forward,
    norm_output,
    rotary,
    rotary_backward,
    rotary_backward_fp8,
)
from tsharded_kernels.fused.heads import Angles, HeadNorms, Heads, turn_twin
from tsharded_kernels.fused.norm import Norm, NormSpec, row_statistics
from tsharded_kernels.launch import Tiling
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


_SPLIT_WIDTH = 16384  # Too wide for one program's registers.


def _norm_operands(shapes: Shapes, split: bool) -> tuple[torch.Tensor, torch.Tensor, Norm]:
    """Two activations and an RMSNorm. With `split`, as many elements in much wider rows."""
    tokens, width, _, _ = sizes(shapes)
    if split:
        tokens = max(tokens * width // _SPLIT_WIDTH, 1)
        width = _SPLIT_WIDTH
    norm = Norm(NormSpec(False, 1e-5), activation(width))
    return activation(tokens, width), activation(tokens, width), norm


def _eager_norm(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    """The operators of transformers' `LlamaRMSNorm`."""
    assert norm.weight is not None
    values = x.float()
    rstd = torch.rsqrt(values.square().mean(-1, keepdim=True) + norm.spec.eps)
    return norm.weight * (values * rstd).to(x.dtype)


def _norm_request(granularity: ScaleGranularity, transposed: bool) -> Fp8Request:
    scaling = Scaling(torch.float8_e4m3fn, granularity is not ScaleGranularity.TENSOR, 1e-12)
    return Fp8Request(granularity, scaling, not transposed, transposed, rebuild_follows=True)


def norm_job(request: Fp8Request | None, shapes: Shapes, world: int, split: bool = False) -> Job:
    x, branch, norm = _norm_operands(shapes, split)

    def eager() -> object:
        output = _eager_norm(x + branch, norm)
        return output if request is None else emit_twin(output.float(), x.dtype, request)

    return job_of(norm_forward.NORMALIZE, (x, branch, 1.0, norm, request), eager)


def norm_rebuild_job(shapes: Shapes, world: int) -> Job:
    """The transposed input of a weight's gradient, with forward's tensorwise amax."""
    x, _, norm = _norm_operands(shapes, split=False)
    request = _norm_request(ScaleGranularity.TENSOR, transposed=True)
    stats = norm_forward.normalize_twin(x, None, 1.0, norm, request).stats
    request = request._replace(amax=stats.amax)
    return job_of(
        norm_output.RENORMALIZE,
        (x, stats, norm, request),
        lambda: emit_twin(_eager_norm(x, norm).float(), x.dtype, request),
    )


def norm_backward_job(shapes: Shapes, world: int, split: bool = False) -> Job:
    x, grad, norm = _norm_operands(shapes, split)
    residual_grad = torch.randn_like(grad)
    assert norm.weight is not None
    leaves = (x.detach().requires_grad_(), norm.weight.detach().requires_grad_())
    output = _eager_norm(leaves[0], Norm(norm.spec, leaves[1]))

    def eager() -> object:
        grad_x, grad_weight = torch.autograd.grad(output, leaves, grad, retain_graph=True)
        return grad_x + residual_grad, grad_weight

    stats = row_statistics(x.float(), norm.spec)
    args = (grad, x, stats, norm, residual_grad, (True, False), True)
    return job_of(norm_backward.NORMALIZE_BACKWARD, args, eager)


def _tilings(blocks: Sequence[int], warps: Sequence[int]) -> list[Tiling]:
    return [Tiling(block, warps=count) for block in blocks for count in warps]


# Wider models than the swept one must not spill: a row of 8,192 needs the registers of 8 warps or
# more, and in backward more registers for each thread than 16 warps are allowed.
FUSED_JOBS["add and norm"] = Benchmark(
    partial(norm_job, None), [norm_forward.KERNEL], tilings=_tilings([4096, 8192], [8, 16])
)
FUSED_JOBS["norm backward"] = Benchmark(
    norm_backward_job,
    [norm_backward.KERNEL, norm_backward.PARAM_KERNEL],
    tilings=_tilings([4096, 8192], [8]),
)
FUSED_JOBS["norm rebuilt in fp8, transposed"] = Benchmark(
    norm_rebuild_job, [norm_output.KERNEL], tilings=_tilings([4096, 8192, 16384], [4, 8])
)
FUSED_JOBS["add and norm into fp8, tensorwise"] = Benchmark(
    partial(norm_job, _norm_request(ScaleGranularity.TENSOR, transposed=False)),
    [norm_forward.KERNEL, norm_output.KERNEL],
)
FUSED_JOBS["add and norm into fp8, blockwise"] = Benchmark(
    partial(norm_job, _norm_request(ScaleGranularity.BLOCK_1x128, transposed=False)),
    [norm_forward.KERNEL],
)
FUSED_JOBS["add and norm, split rows"] = Benchmark(
    partial(norm_job, None, split=True), [norm_forward.SPLIT_KERNEL]
)
FUSED_JOBS["norm backward, split rows"] = Benchmark(
    partial(norm_backward_job, split=True), [norm_backward.SPLIT_KERNEL]
)


def cross_entropy_job(shapes: Shapes, world: int) -> Job:
    """A vocabulary of 32 widths, as Llama 3 has, and the loss as transformers computes it."""
    tokens, width, _, _ = sizes(shapes)
    logits = activation(tokens // 2, 32 * width)
    labels = torch.randint(32 * width, (len(logits),))
    leaf = logits.clone().requires_grad_()

    def eager() -> object:
        return torch.autograd.grad(F.cross_entropy(leaf.float(), labels, reduction="sum"), leaf)

    args = (logits, labels, torch.ones(len(logits)), cross_entropy.LogitTransform(), -100)
    return job_of(cross_entropy.CROSS_ENTROPY, args, eager)


FUSED_JOBS["cross-entropy"] = Benchmark(cross_entropy_job, [cross_entropy.KERNEL], itemsize=2)


def _gated_request(granularity: ScaleGranularity | None, transposed: bool) -> Fp8Request | None:
    if granularity is None:
        return None
    scaling = Scaling(torch.float8_e4m3fn, granularity is not ScaleGranularity.TENSOR, 1e-12)
    return Fp8Request(granularity, scaling, True, transposed, rebuild_follows=not transposed)


def swiglu_job(granularity: ScaleGranularity | None, shapes: Shapes, world: int) -> Job:
    tokens, _, hidden, _ = sizes(shapes)
    gate, up = activation(tokens, 2 * hidden).chunk(2, dim=1)
    args = (gate, up, gated.Activation.SILU, _gated_request(granularity, transposed=False))
    return job_of(gated.ACTIVATE, args, lambda: F.silu(gate) * up)


def swiglu_backward_job(granularity: ScaleGranularity | None, shapes: Shapes, world: int) -> Job:
    """It also rebuilds the product, which eager code has saved."""
    tokens, _, hidden, _ = sizes(shapes)
    hidden += -hidden % 128  # Blockwise gradients need whole blocks.
    gate, up = activation(tokens, 2 * hidden).chunk(2, dim=1)
    grad = activation(tokens, hidden)
    silu = gated.Activation.SILU
    value = silu(gate)
    request = _gated_request(granularity, transposed=True)
    rebuild = None
    if request is not None:
        product = gated.activate_twin(gate, up, silu, request)
        assert isinstance(product, Fp8Operand)
        rebuild = request._replace(plain=False, amax=product.amax)
    args = (grad, gate, up, silu, gated_backward.Wanted(request, True, rebuild))
    return job_of(
        gated_backward.ACTIVATE_BACKWARD,
        args,
        lambda: (silu.backward(grad * up, gate), grad * value),
    )


# A thread takes 16 or 32 elements. Transposed rows of fewer than 32 bytes would waste sectors.
_GATED_TILINGS = [Tiling(32 * warps * each, 1, warps) for warps in (4, 8, 16) for each in (16, 32)]

for _suffix, _granularity in {
    "": None,
    ", fp8 tensorwise": ScaleGranularity.TENSOR,
    ", fp8 rowwise": ScaleGranularity.ROW,
    ", fp8 blockwise": ScaleGranularity.BLOCK_1x128,
}.items():
    FUSED_JOBS[f"SwiGLU{_suffix}"] = Benchmark(
        partial(swiglu_job, _granularity), [gated.KERNEL], tilings=_GATED_TILINGS
    )
    _job = partial(swiglu_backward_job, _granularity)
    FUSED_JOBS[f"SwiGLU backward{_suffix}"] = (
        Benchmark(_job, [gated_backward.BLOCKWISE_KERNEL])
        if _granularity is ScaleGranularity.BLOCK_1x128
        else Benchmark(_job, [gated_backward.KERNEL], tilings=_GATED_TILINGS)
    )


def quantize_groups_job(shapes: Shapes, world: int) -> Job:
    """A gradient's two layouts, for experts of at most 1,024 rows, which share tiles."""
    tokens, width, _, _ = sizes(shapes)
    groups = math.ceil(tokens / 1024) + 1
    ends = (torch.arange(1, groups + 1) * tokens // groups).int()
    grouped = quantize_groups.GroupedRows(activation(tokens, width), ends)
    args = (grouped, True, True, torch.rand(groups, width))
    operation = quantize_groups.QUANTIZE_GROUPS
    return job_of(operation, args, partial(operation.twin, *args))


FUSED_JOBS["experts' rows into fp8"] = Benchmark(
    quantize_groups_job,
    [quantize_groups.AMAX_KERNEL, quantize_groups.KERNEL],
    tilings=[Tiling(block, warps=8) for block in (4096, 8192, 16384)],
)


def _rotary_sizes(shapes: Shapes) -> tuple[int, Heads, Angles]:
    tokens, width, _, kv_width = sizes(shapes)
    size = 128
    heads = Heads(math.ceil(width / size), math.ceil(kv_width / size), size)
    phases = torch.randn(1, tokens, size // 2).repeat(1, 1, 2)
    return tokens, heads, Angles(phases.cos().bfloat16(), phases.sin().bfloat16())


def _head_norms(heads: Heads) -> HeadNorms:
    return HeadNorms(activation(heads.size), activation(heads.size), 1e-6, 0.0)


def _eager_heads(
    parts: Sequence[torch.Tensor], angles: Angles, norms: HeadNorms | None
) -> list[torch.Tensor]:
    """Normalize and rotate q and k, which are [batch, tokens, heads, size], in 16 bits."""
    if norms is not None:
        pairs = zip(parts, (norms.q_weight, norms.k_weight), strict=True)
        parts = [torch.rms_norm(part, weight.shape, weight, norms.eps) for part, weight in pairs]
    return [turn_twin(part, angles, interleaved=False) for part in parts]


def rotary_job(normalized: bool, shapes: Shapes, world: int) -> Job:
    tokens, heads, angles = _rotary_sizes(shapes)
    norms = _head_norms(heads) if normalized else None
    parts = [activation(1, tokens, count, heads.size) for count in heads.counts[:2]]
    args = (activation(1, tokens, heads.width), heads, angles, norms)
    return job_of(rotary.ROTARY, args, partial(_eager_heads, parts, angles, norms))


def rotary_backward_job(
    normalized: bool, request: Fp8Request | None, shapes: Shapes, world: int
) -> Job:
    """The time of the eager operators leaves out fp8's casts."""
    tokens, heads, angles = _rotary_sizes(shapes)
    norms = _head_norms(heads) if normalized else None
    by_token = [activation(1, tokens, count, heads.size) for count in heads.counts]
    parts = [torch.randn_like(grad).requires_grad_() for grad in by_token[:2]]
    outputs = _eager_heads(parts, angles, norms)
    eager = partial(torch.autograd.grad, outputs, parts, by_token[:2], retain_graph=True)
    grads = [grad.transpose(1, 2) for grad in by_token]
    if request is not None:
        operation = rotary_backward_fp8.ROTARY_BACKWARD_FP8
        return job_of(operation, (grads, heads, angles, request, False), eager)
    inputs = None
    if norms is not None:
        inputs = rotary_backward.NormInputs(norms, activation(1, tokens, heads.width), True)
    return job_of(rotary_backward.ROTARY_BACKWARD, (grads, heads, angles, None, inputs), eager)


def _rotary_fp8_benchmark(granularity: ScaleGranularity, tilings: list[Tiling]) -> Benchmark:
    scaling = Scaling(torch.float8_e4m3fn, granularity is not ScaleGranularity.TENSOR, 1e-12)
    build = partial(rotary_backward_job, False, Fp8Request(granularity, scaling, True, True))
    return Benchmark(build, [rotary_backward_fp8.KERNEL], tilings=tilings)


# Blockwise tiles have one shape, which fills the registers of 8 warps.
_ROTARY_FP8_TILINGS = [Tiling(block, warps=8) for block in (4096, 8192)]
FUSED_JOBS |= {
    "rotary": Benchmark(partial(rotary_job, False), [rotary.KERNEL], itemsize=2),
    "rotary, with norms": Benchmark(partial(rotary_job, True), [rotary.KERNEL], itemsize=2),
    "rotary backward": Benchmark(
        partial(rotary_backward_job, False, None), [rotary_backward.KERNEL], itemsize=2
    ),
    "rotary backward, with norms": Benchmark(
        partial(rotary_backward_job, True, None), [rotary_backward.KERNEL], itemsize=2
    ),
    "rotary backward, fp8 tensorwise": _rotary_fp8_benchmark(
        ScaleGranularity.TENSOR, _ROTARY_FP8_TILINGS
    ),
    "rotary backward, fp8 blockwise": _rotary_fp8_benchmark(
        ScaleGranularity.BLOCK_1x128, _ROTARY_FP8_TILINGS
    ),
}
