"""RMSNorm, LayerNorm and the residual sums around them, on the fused kernels.

`norm` and `add` are differentiable. `norm_forward`, `norm_rebuild` and `norm_backward` are their
steps, for larger autograd functions: those save a norm's input and statistics, never its output.
"""

from typing import Any

import torch
from torch import Tensor

from tsharded._compat import _dynamo
from tsharded.fused.saved import saved_inputs
from tsharded.fused.second_order import plain_gradients, plain_if_batched
from tsharded_kernels.fp8.emit import Fp8Request, Operand
from tsharded_kernels.fp8.scaled_tensor import ScaleGranularity
from tsharded_kernels.fused.norm import (
    Norm,
    NormSpec,
    NormStats,
    affine_twin,
    row_statistics,
    standardize_twin,
)
from tsharded_kernels.fused.norm_backward import NORMALIZE_BACKWARD, NormGradients
from tsharded_kernels.fused.norm_forward import NORMALIZE, Normalized
from tsharded_kernels.fused.norm_output import RENORMALIZE
from tsharded_kernels.registry import KernelSet

__all__ = [
    "Norm",
    "NormSpec",
    "NormStats",
    "add",
    "add_and_norm",
    "norm",
    "norm_backward",
    "norm_forward",
    "norm_rebuild",
    "plain_norm",
]


def norm(x: Tensor, norm: Norm, kernels: KernelSet) -> Tensor:
    """Normalize the last dimension of `x`. The result has the dtype of `x`."""
    # Attention transposes its heads before some models normalize them. Taking the rows in the order
    # of memory saves a copy, and leaves the result in the layout that eager operators give it.
    order = _memory_order(x)
    if order is None:
        return _Norm.apply(x, None, norm.weight, norm.bias, norm.spec, 1.0, kernels)
    output = _Norm.apply(x.permute(order), None, norm.weight, norm.bias, norm.spec, 1.0, kernels)
    return output.permute([order.index(dim) for dim in range(x.ndim)])


def add(
    x: Tensor, branch: Tensor, scale: float, kernels: KernelSet, norm: Norm | None = None
) -> Tensor:
    """Return x + scale * norm(branch), or without a norm x + scale * branch."""
    if norm is not None:
        x, branch = torch.broadcast_tensors(x, branch) if x.shape != branch.shape else (x, branch)
        return _Norm.apply(branch, x, norm.weight, norm.bias, norm.spec, scale, kernels)
    if scale != 1 and x.is_cpu:  # There `alpha` is rounded to 16 bits, which would bias the sum.
        return x + scale * branch
    return torch.add(x, branch, alpha=scale)


def add_and_norm(
    x: Tensor, branch: Tensor | None, scale: float, layer: Norm | None, kernels: KernelSet
) -> tuple[Tensor, Tensor]:
    """Return h = x + scale * branch, and the norm of h. Without a `layer`, both are h."""
    if (
        layer is not None
        and branch is not None
        and (branch.shape, branch.dtype) == (x.shape, x.dtype)
    ):
        return _AddAndNorm.apply(x, branch, layer.weight, layer.bias, layer.spec, scale, kernels)
    summed = x if branch is None else add(x, branch, scale, kernels)
    return summed, summed if layer is None else norm(summed, layer, kernels)


def plain_norm(x: Tensor, norm: Norm) -> Tensor:
    """`norm` in torch's own operators, which can be differentiated any number of times."""
    return _unrounded_norm(x, norm).to(x.dtype)


def norm_forward(
    x: Tensor,
    branch: Tensor | None,
    branch_scale: float,
    norm: Norm,
    request: Fp8Request | None,
    kernels: KernelSet,
) -> Normalized:
    """Return the matrix x + branch_scale * branch, its norm as `request` says, and its statistics.

    Set `request.rebuild_follows` if backward will call `norm_rebuild`, to spare it an amax pass.
    """
    return kernels[NORMALIZE](x, branch, branch_scale, norm, request)


def norm_rebuild(
    summed: Tensor, stats: NormStats, norm: Norm, request: Fp8Request | None, kernels: KernelSet
) -> Operand:
    """Write the output of `norm_forward` again: in fp8, transposed for a weight's gradient."""
    if request is not None and stats.amax is not None:
        # Of rowwise amaxes, only the columns' are sure to have been taken.
        needs_row_amax = request.plain and request.granularity is ScaleGranularity.ROW
        if not needs_row_amax:
            request = request._replace(amax=stats.amax)
    return kernels[RENORMALIZE](summed, stats, norm, request)


def norm_backward(
    grad: Tensor,
    summed: Tensor,
    stats: NormStats,
    norm: Norm,
    residual_grad: Tensor | None,
    needs: tuple[bool, bool],
    rebuild: bool,
    kernels: KernelSet,
) -> NormGradients:
    """Return the gradients of `summed`, the weight and the bias, and perhaps the 16-bit output.

    Args:
        residual_grad: What the residual stream passes to `summed`. It is added to the norm's part.
        needs: Whether the weight and the bias need a gradient.
        rebuild: Whether to write the output of `norm_forward` again, from the same read.
    """
    return kernels[NORMALIZE_BACKWARD](grad, summed, stats, norm, residual_grad, needs, rebuild)


def _unrounded_norm(x: Tensor, norm: Norm) -> Tensor:
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    return affine_twin(standardize_twin(values, row_statistics(values, norm.spec)), norm)


def _memory_order(x: Tensor) -> list[int] | None:
    """The dimensions from the outermost in memory to the last one, or None if they are in order."""
    if x.is_contiguous():
        return None
    leading = list(range(x.ndim - 1))
    order = sorted(leading, key=x.stride, reverse=True)
    return None if order == leading else [*order, x.ndim - 1]


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _unviewed(matrix: Tensor, shape: torch.Size) -> Tensor:
    """Reshape a new matrix. Autograd forbids writes to a view that a custom function returns."""
    return matrix.view(shape).detach()


class _Norm(torch.autograd.Function):
    """norm(x), or residual + scale * norm(x)."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        spec: NormSpec,
        scale: float,
        kernels: KernelSet,
    ) -> Tensor:
        stream = None if residual is None else _as_matrix(residual)
        norm = Norm(spec, weight, bias)
        _, output, stats = kernels[NORMALIZE](_as_matrix(x), None, scale, norm, None, stream)
        assert isinstance(output, Tensor)
        ctx.save_for_backward(x, weight, bias, *stats)
        ctx.spec = spec
        ctx.scale = scale
        ctx.kernels = kernels
        return _unviewed(output, x.shape)

    @staticmethod
    @_dynamo.skip_all
    @plain_if_batched
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, *stats = saved_inputs(ctx)
        needs_x, needs_residual, needs_weight, needs_bias = ctx.needs_input_grad[:4]
        needed = (needs_x, needs_weight, needs_bias)
        grad_x = grad_weight = grad_bias = None
        if torch.is_grad_enabled():

            def plain(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
                return ctx.scale * _unrounded_norm(x, Norm(ctx.spec, weight, bias))

            inputs = (x, weight, bias)
            grad_x, grad_weight, grad_bias = plain_gradients(plain, inputs, needed, [grad])
        elif any(needed):
            grad_matrix, grad_weight, grad_bias, _ = ctx.kernels[NORMALIZE_BACKWARD](
                _as_matrix(grad),
                _as_matrix(x),
                NormStats(*stats),
                Norm(ctx.spec, weight, bias),
                residual_grad=None,
                needs=(needs_weight, needs_bias),
                rebuild=False,
                scale=ctx.scale,
            )
            grad_x = grad_matrix.view(x.shape) if needs_x else None
        grad_residual = grad if needs_residual else None
        return grad_x, grad_residual, grad_weight, grad_bias, None, None, None


class _AddAndNorm(torch.autograd.Function):
    """h = x + scale * branch, and norm(h). The gradients of both meet in the norm's backward."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        branch: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        spec: NormSpec,
        scale: float,
        kernels: KernelSet,
    ) -> tuple[Tensor, Tensor]:
        norm = Norm(spec, weight, bias)
        matrices = _as_matrix(x), _as_matrix(branch)
        summed, output, stats = norm_forward(*matrices, scale, norm, None, kernels)
        assert isinstance(output, Tensor)
        # Saved as an output, it lets a second-order gradient get back to `x` and `branch`.
        summed = _unviewed(summed, x.shape)
        ctx.save_for_backward(summed, weight, bias, *stats)
        ctx.spec = spec
        ctx.scale = scale
        ctx.kernels = kernels
        return summed, _unviewed(output, x.shape)

    @staticmethod
    @_dynamo.skip_all
    @plain_if_batched
    def backward(ctx: Any, residual_grad: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        summed, weight, bias, *stats = saved_inputs(ctx)
        needs_x, needs_branch, needs_weight, needs_bias = ctx.needs_input_grad[:4]
        if torch.is_grad_enabled():

            def plain(h: Tensor, weight: Tensor | None, bias: Tensor | None) -> list[Tensor]:
                return [h, plain_norm(h, Norm(ctx.spec, weight, bias))]

            needed = (True, needs_weight, needs_bias)
            grad_summed, grad_weight, grad_bias = plain_gradients(
                plain, (summed, weight, bias), needed, [residual_grad, grad]
            )
        else:
            grad_summed, grad_weight, grad_bias, _ = norm_backward(
                _as_matrix(grad),
                _as_matrix(summed),
                NormStats(*stats),
                Norm(ctx.spec, weight, bias),
                _as_matrix(residual_grad),
                needs=(needs_weight, needs_bias),
                rebuild=False,
                kernels=ctx.kernels,
            )
        assert grad_summed is not None
        grad_summed = grad_summed.reshape(summed.shape)
        grad_branch = None
        if needs_branch:
            grad_branch = grad_summed if ctx.scale == 1 else ctx.scale * grad_summed
        grad_x = grad_summed if needs_x else None
        return grad_x, grad_branch, grad_weight, grad_bias, None, None, None
