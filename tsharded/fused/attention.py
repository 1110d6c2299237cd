"""From a block's input to attention's q, k and v: a norm, one stacked matmul, and the rotation.

Note [q, k and v share the product's memory]
They are rotated in place, and returned as strided tensors on the product. Attention saves them, and
nothing here saves them again. Flash and cuDNN attention take any strides whose last is 1, so they
make no copy. The three do not overlap, and backward never reads their columns. So each is a tensor
with a version counter of its own, and not a view: a write to one is as safe as in the model's code.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tsharded._compat import _autograd, _dynamo
from tsharded.fused import norm as norm_layer
from tsharded.fused.norm import Norm, NormSpec, NormStats
from tsharded.fused.projection import Projection, as_requested
from tsharded.fused.saved import saved_inputs
from tsharded.fused.second_order import plain_gradients, plain_if_batched
from tsharded_kernels.fp8.emit import Fp8Operand, Operand
from tsharded_kernels.fused.heads import Angles, HeadNorms, Heads, by_norm, turn_twin
from tsharded_kernels.fused.rotary import ROTARY
from tsharded_kernels.fused.rotary_backward import ROTARY_BACKWARD, NormInputs
from tsharded_kernels.fused.rotary_backward_fp8 import ROTARY_BACKWARD_FP8, fits_fp8_tiles

__all__ = ["Heads", "attention_inputs"]

Gradients = Sequence[Tensor | None]


def attention_inputs(
    x: Tensor,
    norm: Norm | None,
    qkv: Projection,
    heads: Heads,
    q_norm: Norm | None,
    k_norm: Norm | None,
    cos: Tensor | None,
    sin: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return `x` again, and q, k and v as [batch, heads, tokens, size].

    The steps are `norm`, `qkv`, the norms of q and k, `heads.clip`, and the rotation.

    Args:
        x: [batch, tokens, width]. Go on with the returned one, so that the gradient of the residual
            stream is added inside the norm's backward.
        q_norm: Over one head, or over all heads if its weight is that long. So is `k_norm`.
        cos: [batch or 1, tokens, rotated], as is `sin`. They turn a head's first `rotated` columns,
            and get no gradient.
    """
    _check(x, qkv, heads, (q_norm, k_norm), cos, sin)
    if x.dtype != qkv.dtype:  # A residual stream in fp32 is rounded only after its norm.
        normalized = x if norm is None else norm_layer.norm(x, norm, qkv.kernels)
        inputs = normalized.to(qkv.dtype)
        _, q, k, v = attention_inputs(inputs, None, qkv, heads, q_norm, k_norm, cos, sin)
        return x, q, k, v

    if not _kernels_take(q_norm, k_norm, heads):
        unclipped = replace(heads, clip=None)
        x, q, k, v = attention_inputs(x, norm, qkv, unclipped, None, None, None, None)
        normalize = partial(norm_layer.norm, kernels=qkv.kernels)
        q, k, v = _plain_heads((q, k, v), heads, (q_norm, k_norm), _angles(cos, sin), normalize)
        return x, q, k, v

    spec, weight, bias = (None, None, None) if norm is None else norm
    head_spec, q_weight = (None, None) if q_norm is None else q_norm[:2]
    k_weight = None if k_norm is None else k_norm.weight
    setup = _Setup(spec, qkv, heads, head_spec)
    stream, q, k, v = _AttentionInputs.apply(
        setup, cos, sin, x, weight, bias, q_weight, k_weight, *qkv.params
    )
    return stream if x.requires_grad else x, q, k, v


def _check(
    x: Tensor,
    qkv: Projection,
    heads: Heads,
    head_norms: Sequence[Norm | None],
    cos: Tensor | None,
    sin: Tensor | None,
) -> None:
    """Raise for shapes with which a kernel would read outside its tensors."""
    if x.ndim != 3 or x.shape[2] != qkv.inputs:
        raise ValueError(f"attention takes [batch, tokens, {qkv.inputs}], not {list(x.shape)}")
    if heads.size % 2 or heads.width != sum(qkv.widths):
        raise ValueError(f"{heads} need an even size, and {sum(qkv.widths)} columns in all")
    for norm, count in zip(head_norms, heads.counts, strict=False):
        shapes = [(heads.size,), (count * heads.size,)]
        if norm is not None and norm.weight is not None and norm.weight.shape not in shapes:
            raise ValueError(
                f"a norm of q or k needs a weight of shape {shapes[0]} or {shapes[1]}, "
                f"not {tuple(norm.weight.shape)}"
            )
    if cos is None and sin is None:
        return
    if cos is None or sin is None or cos.requires_grad or sin.requires_grad:
        raise ValueError("a fused rotation needs both cos and sin, and gives them no gradient")
    batch, length, _ = x.shape
    fits = cos.ndim == 3 and cos.shape[0] in (1, batch) and cos.shape[1] in (1, length)
    if not (fits and cos.shape == sin.shape and cos.shape[2] in range(2, heads.size + 1, 2)):
        raise ValueError(
            f"cos and sin must be [{batch} or 1, {length}, an even size up to {heads.size}], "
            f"not {list(cos.shape)} and {list(sin.shape)}"
        )
    if cos.device != x.device or sin.device != x.device:
        raise ValueError(f"cos and sin must be on {x.device}, not {cos.device} and {sin.device}")


def _kernels_take(q_norm: Norm | None, k_norm: Norm | None, heads: Heads) -> bool:
    """Whether the rotary kernels can do these norms: none, or two RMS norms of one kind."""
    if q_norm is None or k_norm is None:
        return q_norm is k_norm
    if q_norm.spec != k_norm.spec or q_norm.spec.centered:
        return False
    if q_norm.bias is not None or k_norm.bias is not None:
        return False
    if q_norm.weight is None or k_norm.weight is None:
        return False
    sizes = (len(q_norm.weight), len(k_norm.weight))
    return sizes in [(heads.size,) * 2, (heads.queries * heads.size, heads.keys * heads.size)]


def _angles(cos: Tensor | None, sin: Tensor | None) -> Angles | None:
    if cos is None or sin is None:
        return None
    if cos.stride() == sin.stride() and cos.stride(2) == 1:
        return Angles(cos, sin)
    return Angles(cos.contiguous(), sin.contiguous())


def _split_heads(columns: Tensor, counts: Sequence[int], size: int) -> Sequence[Tensor]:
    """Return views of [batch, tokens, columns] as [batch, count, tokens, size], for each count."""
    return columns.unflatten(2, (sum(counts), size)).transpose(1, 2).split(list(counts), 1)


def _plain_heads(
    parts: Sequence[Tensor],
    heads: Heads,
    head_norms: Sequence[Norm | None],
    angles: Angles | None,
    normalize: Callable[[Tensor, Norm], Tensor],
) -> list[Tensor]:
    """Do to q, k and v what the rotary kernel does, in differentiable operators."""
    results = []
    for part, norm, turn in zip(parts, (*head_norms, None), (angles, angles, None), strict=True):
        values = part.transpose(1, 2)
        if norm is not None:
            rows = values if norm.weight is None else by_norm(values, norm.weight)
            values = normalize(rows, norm).reshape(values.shape)
        if heads.clip is not None:
            values = values.clamp(-heads.clip, heads.clip)
        if turn is not None:
            values = turn_twin(values.float(), turn, heads.interleaved).to(part.dtype)
        results.append(values.transpose(1, 2))
    return results


class _Setup(NamedTuple):
    """The arguments of `_AttentionInputs` that are not tensors."""

    spec: NormSpec | None
    qkv: Projection
    heads: Heads
    head_spec: NormSpec | None  # Of the norms of q and k.

    @property
    def heads_are_linear(self) -> bool:
        """Whether nothing but the rotation follows the matmul."""
        return self.head_spec is None and self.heads.clip is None

    def norm(self, weight: Tensor | None, bias: Tensor | None) -> Norm | None:
        return None if self.spec is None else Norm(self.spec, weight, bias)

    def head_norms(self, q_weight: Tensor | None, k_weight: Tensor | None) -> HeadNorms | None:
        spec = self.head_spec
        if spec is None or q_weight is None or k_weight is None:
            return None
        return HeadNorms(q_weight.contiguous(), k_weight.contiguous(), spec.eps, spec.weight_offset)


class _Saved(NamedTuple):
    """What goes through `save_for_backward`, before the fields of the norm's statistics."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    product: Tensor | None  # Only for the norms of q and k, which leave it as it was.
    unclipped: Tensor | None
    amax: Tensor | None  # Of the matmul's input in fp8.


class _Needs(NamedTuple):
    """Which inputs need a gradient. The projection knows that of its own parameters."""

    x: bool
    weight: bool
    bias: bool
    q_weight: bool
    k_weight: bool

    @property
    def matmul_input(self) -> bool:
        return self.x or self.weight or self.bias


class _AttentionInputs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        setup: _Setup,
        cos: Tensor | None,
        sin: Tensor | None,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        *params: Tensor,
    ) -> tuple[Tensor, ...]:
        _, qkv, heads, _ = setup
        norm = setup.norm(weight, bias)
        head_norms = setup.head_norms(q_weight, k_weight)
        product, stats, amax = _project(x, norm, qkv)
        if _autograd.in_selective_checkpoint():
            # It may keep a matmul's result for the recomputation, which would rotate that again.
            with _autograd.unseen_by_checkpoints():
                product = product.clone()
        normalized, unclipped = qkv.kernels[ROTARY](product, heads, _angles(cos, sin), head_norms)
        q, k, v = _split_heads(product, heads.counts, heads.size)
        if normalized is not None:
            q, k = _split_heads(normalized, heads.counts[:2], heads.size)

        saves_x = norm is not None or qkv.needs_weight_grad or not setup.heads_are_linear
        saved = _Saved(
            x=x if saves_x else None,
            weight=weight,
            bias=bias,
            q_weight=q_weight,
            k_weight=k_weight,
            cos=cos,
            sin=sin,
            product=None if head_norms is None else product,
            unclipped=unclipped,
            amax=amax,
        )
        ctx.save_for_backward(*saved, *(stats or ()))
        ctx.set_materialize_grads(False)
        ctx.setup = setup
        ctx.input_shape = x.shape
        # See Note [q, k and v share the product's memory].
        return x.detach(), q.data, k.data, v.data

    @staticmethod
    @_dynamo.skip_all
    @plain_if_batched
    def backward(
        ctx: Any, residual_grad: Tensor | None, *head_grads: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        setup: _Setup = ctx.setup
        if all(grad is None for grad in head_grads):
            unreached = [None] * (len(ctx.needs_input_grad) - 4)
            return None, None, None, residual_grad, *unreached
        tensors = saved_inputs(ctx)
        saved = _Saved(*tensors[: len(_Saved._fields)])
        stats = None if setup.spec is None else NormStats(*tensors[len(saved) :])
        needs = _Needs(*ctx.needs_input_grad[3:8])
        grads = _readable(head_grads, setup.heads)
        if torch.is_grad_enabled():  # `create_graph`
            found = _plain_backward(setup, saved, needs, grads, residual_grad)
        else:
            found = _fused_backward(setup, saved, stats, needs, grads, residual_grad)
        grad_x, *others = found
        grad_x = grad_x.view(ctx.input_shape) if grad_x is not None and needs.x else None
        return None, None, None, grad_x, *others


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _project(
    x: Tensor, norm: Norm | None, qkv: Projection
) -> tuple[Tensor, NormStats | None, Tensor | None]:
    """Return the product as [batch, tokens, columns], and the norm's statistics or else an amax."""
    matrix = _as_matrix(x)
    request = qkv.input_request(True, False)
    stats = amax = None
    if norm is None:
        operand = as_requested(matrix, request, qkv.kernels)
        amax = operand.amax if isinstance(operand, Fp8Operand) else None
        qkv.sample("input", operand, lambda: matrix)
    else:
        _, operand, stats = norm_layer.norm_forward(matrix, None, 1.0, norm, request, qkv.kernels)
        unquantized = partial(norm_layer.norm_rebuild, matrix, stats, norm, None, qkv.kernels)
        qkv.sample("input", operand, unquantized)
    return qkv.forward(operand, len(matrix)).unflatten(0, x.shape[:2]), stats, amax


def _readable(grads: Gradients, heads: Heads) -> list[Tensor]:
    """Return the gradients of q, k and v with a last stride of 1, and zeros for a missing one."""
    some = next(grad for grad in grads if grad is not None)
    batch, _, length, size = some.shape
    result = []
    for grad, count in zip(grads, heads.counts, strict=True):
        if grad is None:
            result.append(some.new_zeros(size).expand(batch, count, length, size))
        elif grad.stride(3) != 1:  # Eager attention gives k's gradient transposed.
            result.append(grad.clone(memory_format=torch.contiguous_format))
        else:
            result.append(grad)
    return result


def _fused_backward(
    setup: _Setup,
    saved: _Saved,
    stats: NormStats | None,
    needs: _Needs,
    grads: Sequence[Tensor],
    residual_grad: Tensor | None,
) -> Gradients:
    """Return the gradients that `_Needs` lists, x's as a matrix, and then the projection's."""
    qkv = setup.qkv
    kernels = qkv.kernels
    tokens = grads[0].shape[0] * grads[0].shape[2]
    norm = setup.norm(saved.weight, saved.bias)
    x = None if saved.x is None else _as_matrix(saved.x)
    residual_grad = None if residual_grad is None else _as_matrix(residual_grad)
    grad, column_sums, head_weight_grads = _product_gradient(setup, saved, needs, grads)

    request = qkv.input_request(False, True)
    grad_x = grad_weight = grad_bias = None
    matmul_input: Operand | None = None
    if needs.matmul_input:
        grad_x = qkv.input_gradient(grad, tokens)
        if norm is not None:
            assert x is not None
            assert stats is not None
            rebuild = qkv.needs_weight_grad and request is None
            grad_x, grad_weight, grad_bias, matmul_input = norm_layer.norm_backward(
                grad_x, x, stats, norm, residual_grad, (needs.weight, needs.bias), rebuild, kernels
            )
        elif residual_grad is not None:
            grad_x = grad_x + residual_grad

    if qkv.needs_weight_grad and matmul_input is None:
        assert x is not None
        if norm is None:
            request = None if request is None else request._replace(amax=saved.amax)
            matmul_input = as_requested(x, request, kernels)
        else:
            assert stats is not None
            matmul_input = norm_layer.norm_rebuild(x, stats, norm, request, kernels)
    param_grads = qkv.param_gradients(grad, matmul_input, tokens, column_sums)
    return grad_x, grad_weight, grad_bias, *head_weight_grads, *param_grads


def _product_gradient(
    setup: _Setup, saved: _Saved, needs: _Needs, grads: Sequence[Tensor]
) -> tuple[Operand, Tensor | None, Gradients]:
    """Return the product's gradient, its column sums for a bias, and those of q's and k's norms."""
    _, qkv, heads, _ = setup
    kernels = qkv.kernels
    angles = _angles(saved.cos, saved.sin)
    request = qkv.grad_request(needs.matmul_input)
    if request is not None and setup.heads_are_linear and fits_fp8_tiles(heads, angles, request):
        emit = kernels[ROTARY_BACKWARD_FP8]
        grad, column_sums = emit(grads, heads, angles, request, qkv.needs_bias_grad)
        unquantized = partial(kernels[ROTARY_BACKWARD], grads, heads, angles, None, None)
        qkv.sample("gradient", grad, lambda: unquantized()[0])
        return grad, column_sums, (None, None)

    # A saved-tensor hook may give a tensor back with other strides.
    unclipped = None if saved.unclipped is None else saved.unclipped.contiguous()
    norms = setup.head_norms(saved.q_weight, saved.k_weight)
    inputs = None
    if norms is not None and saved.product is not None:
        inputs = NormInputs(norms, saved.product.contiguous(), needs.q_weight or needs.k_weight)
    stacked, sums = kernels[ROTARY_BACKWARD](grads, heads, angles, unclipped, inputs)
    weight_grads: Gradients = (None, None)
    if norms is not None and sums is not None:
        dtype = torch.promote_types(norms.q_weight.dtype, norms.k_weight.dtype)
        for_q, for_k = sums.to(dtype).split([len(norms.q_weight), len(norms.k_weight)])
        weight_grads = (for_q if needs.q_weight else None, for_k if needs.k_weight else None)
    grad = as_requested(stacked, request, kernels)
    qkv.sample("gradient", grad, lambda: stacked)
    return grad, stacked.sum(0) if qkv.needs_bias_grad else None, weight_grads


def _plain_backward(
    setup: _Setup,
    saved: _Saved,
    needs: _Needs,
    grads: Sequence[Tensor],
    residual_grad: Tensor | None,
) -> Gradients:
    """As `_fused_backward`, in operators that can be differentiated again."""
    _, qkv, heads, head_spec = setup
    batch, _, length, _ = grads[0].shape
    angles = _angles(saved.cos, saved.sin)

    def normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        norm = setup.norm(weight, bias)
        return x if norm is None else norm_layer.plain_norm(x, norm)

    def finish(product: Tensor, *weights: Tensor | None) -> list[Tensor]:
        norms = [None if head_spec is None else Norm(head_spec, weight) for weight in weights]
        parts = _split_heads(product.unflatten(0, (batch, length)), heads.counts, heads.size)
        return _plain_heads(parts, heads, norms, angles, norm_layer.plain_norm)

    x = None if saved.x is None else _as_matrix(saved.x)
    matmul_input = None if x is None else normalize(x, saved.weight, saved.bias)
    if setup.heads_are_linear:  # Then their gradient is the same for any product.
        # `new_zeros` of a batched gradient would be batched too.
        product = torch.zeros(batch * length, heads.width, dtype=qkv.dtype, device=grads[0].device)
    else:
        assert matmul_input is not None
        product = qkv.differentiable(matmul_input)
    inputs = (product.requires_grad_(), saved.q_weight, saved.k_weight)
    needed = (True, needs.q_weight, needs.k_weight)
    grad, *head_weight_grads = plain_gradients(finish, inputs, needed, grads)
    assert grad is not None

    grad_x = grad_weight = grad_bias = None
    if needs.matmul_input:
        grad_x = grad @ qkv.differentiable_weight()
        if setup.spec is not None:
            grad_x, grad_weight, grad_bias = plain_gradients(
                normalize, (x, saved.weight, saved.bias), needs[:3], [grad_x]
            )
    if grad_x is not None and residual_grad is not None:
        grad_x = grad_x + _as_matrix(residual_grad)
    param_grads = qkv.param_gradients(grad, matmul_input, batch * length, None)
    return grad_x, grad_weight, grad_bias, *head_weight_grads, *param_grads
