"""A transformer block's MLP as one autograd function, with the residual sum and norm before it.

Forward saves the residual sum and the first matmul's result. The inputs of both matmuls are rebuilt
in backward, by kernels that read those two anyway.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tsharded._compat import _dynamo
from tsharded.fused import norm as norms
from tsharded.fused.norm import Norm, NormSpec, NormStats
from tsharded.fused.projection import Projection, as_requested
from tsharded.fused.saved import saved_inputs
from tsharded.fused.second_order import plain_gradients, plain_if_batched
from tsharded_kernels.fp8.emit import Fp8Operand, Fp8Request, Operand, share_zero_fill
from tsharded_kernels.fused.gated import ACTIVATE, Activation, has_dense_rows
from tsharded_kernels.fused.gated_backward import (
    ACTIVATE_BACKWARD,
    Gradients,
    Wanted,
    splits_a_block,
)
from tsharded_kernels.registry import KernelSet

__all__ = ["Activation", "gated", "mlp"]


def gated(gate: Tensor, up: Tensor, activation: Activation, kernels: KernelSet) -> Tensor:
    """Return activation(gate) * up, for an MLP whose layers must be called as they are."""
    alike = (gate.shape, gate.dtype) == (up.shape, up.dtype)
    if not alike or gate.dtype not in (torch.bfloat16, torch.float16) or not gate.numel():
        return activation(gate) * up
    return _Gated.apply(gate, up, activation, kernels)


def mlp(
    x: Tensor,
    branch: Tensor | None,
    branch_scale: float,
    norm: Norm | None,
    first: Projection,
    activation: Activation,
    is_gated: bool,
    second: Projection,
) -> tuple[Tensor, Tensor]:
    """Return h = x + branch_scale * branch, and the MLP's output for norm(h).

    Continue the residual stream from this h, even if there is no branch: its gradient is then added
    inside the norm's backward. If `is_gated`, the outputs of `first` are the gate and then `up`.
    """
    outputs = second.inputs * (2 if is_gated else 1)
    if x.shape[-1] != first.inputs or sum(first.widths) != outputs:
        raise ValueError(
            f"an input of shape {list(x.shape)} does not fit an MLP whose layers map "
            f"{first.inputs} features to {list(first.widths)}, and then take {second.inputs}"
        )
    kernels = first.kernels
    alike = branch is None or (branch.shape, branch.dtype) == (x.shape, x.dtype)
    if norm is not None and alike and x.dtype == first.dtype:
        setup = _Setup(branch_scale, norm.spec, first, activation, is_gated, second)
        return _Mlp.apply(x, branch, norm.weight, norm.bias, setup, *setup.params)

    # There is no norm to carry the sum, or the stream is wider than the matmuls' dtype.
    summed = x if branch is None else norms.add(x, branch, branch_scale, kernels)
    normed = summed if norm is None else norms.norm(summed, norm, kernels)
    setup = _Setup(1.0, None, first, activation, is_gated, second)
    _, output = _Mlp.apply(normed.to(first.dtype), None, None, None, setup, *setup.params)
    return summed, output


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _dense_rows(x: Tensor) -> Tensor:
    matrix = _as_matrix(x)
    return matrix if has_dense_rows(matrix) else matrix.contiguous()


def _unviewed(matrix: Tensor, like: Tensor) -> Tensor:
    """Give a matrix the leading dimensions of `like`.

    `detach` hides that the result is a view, which autograd would forbid writing to.
    """
    return matrix.view(*like.shape[:-1], matrix.shape[1]).detach()


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor, activation: Activation, kernels: KernelSet
    ) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        ctx.kernels = kernels
        product = kernels[ACTIVATE](_dense_rows(gate), _dense_rows(up), activation, None)
        assert isinstance(product, Tensor)
        return _unviewed(product, gate)

    @staticmethod
    @_dynamo.skip_all
    @plain_if_batched
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        if torch.is_grad_enabled():

            def plain(gate: Tensor, up: Tensor) -> Tensor:
                return ctx.activation(gate) * up

            return *plain_gradients(plain, (gate, up), ctx.needs_input_grad[:2], [grad]), None, None

        matrices = map(_dense_rows, (grad, gate, up))
        found = ctx.kernels[ACTIVATE_BACKWARD](
            *matrices, ctx.activation, Wanted(side_by_side=False)
        )
        grad_gate, grad_up = found.grad.view(2, *gate.shape)
        return grad_gate, grad_up, None, None


@dataclass(frozen=True)
class _Setup:
    """The arguments of `_Mlp` that are not tensors."""

    branch_scale: float
    spec: NormSpec | None
    first: Projection
    activation: Activation
    is_gated: bool
    second: Projection

    @property
    def params(self) -> tuple[Tensor, ...]:
        return *self.first.params, *self.second.params

    def norm(self, weight: Tensor | None, bias: Tensor | None) -> Norm | None:
        return None if self.spec is None else Norm(self.spec, weight, bias)

    def gate_and_up(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """Split the first matmul's result, with no copy."""
        if not self.is_gated:
            return hidden, None
        gate, up = hidden.split(self.second.inputs, dim=1)
        return gate, up

    def activate(self, hidden: Tensor, request: Fp8Request | None) -> Operand:
        return self.first.kernels[ACTIVATE](*self.gate_and_up(hidden), self.activation, request)

    def plain_activate(self, hidden: Tensor) -> Tensor:
        gate, up = self.gate_and_up(hidden)
        return self.activation(gate) if up is None else self.activation(gate) * up


class _Needs(NamedTuple):
    """Which gradients backward must find. The projections know those of their parameters."""

    summed: bool
    weight: bool  # Of the norm.
    bias: bool
    normed: bool
    hidden: bool

    @staticmethod
    def of(ctx: Any, first: Projection) -> "_Needs":
        x, branch, weight, bias = ctx.needs_input_grad[:4]
        normed = x or branch or weight or bias
        hidden = normed or first.needs_weight_grad or first.needs_bias_grad
        return _Needs(x or branch, weight, bias, normed, hidden)


class _Saved(NamedTuple):
    """What forward saves. Anything that no gradient needs is None."""

    hidden: Tensor | None = None  # The first matmul's result.
    product_amax: Tensor | None = None
    summed: Tensor | None = None
    weight: Tensor | None = None  # Of the norm.
    bias: Tensor | None = None
    mean: Tensor | None = None
    rstd: Tensor | None = None
    normed_amax: Tensor | None = None


# Of the sum, of the norm's weight and bias, and then perhaps of the projections' parameters.
_Gradients = tuple[Tensor | None, ...]


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        branch: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        setup: _Setup,
        *params: Tensor,
    ) -> tuple[Tensor, Tensor]:
        first = setup.first
        second = setup.second
        matrix = _as_matrix(x)
        tokens = len(matrix)
        wanted = [(each.input_request(True, False), each.inputs) for each in (first, second)]
        normed_request, product_request = share_zero_fill(wanted, tokens, x.device)

        norm = setup.norm(weight, bias)
        summed, hidden, statistics = _first_forward(matrix, branch, norm, normed_request, setup)
        product = setup.activate(hidden, product_request)
        second.sample("input", product, lambda: setup.activate(hidden, None))
        output = second.forward(product, tokens)

        # The sum is saved as this function's output, so that a second-order gradient can get from
        # it back to `x` and `branch`.
        summed = _unviewed(summed, x) if branch is not None else x.detach()
        needs = _Needs.of(ctx, first)
        if needs.hidden:
            ctx.save_for_backward(hidden, _amax_of(product), summed, weight, bias, *statistics)
        elif second.needs_weight_grad:
            ctx.save_for_backward(hidden, _amax_of(product))
        if not needs.summed:
            ctx.mark_non_differentiable(summed)
        ctx.set_materialize_grads(False)
        ctx.setup = setup
        ctx.input_shape = x.shape
        return summed, _unviewed(output, x)

    @staticmethod
    @_dynamo.skip_all
    @plain_if_batched
    def backward(
        ctx: Any, residual_grad: Tensor | None, grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        setup: _Setup = ctx.setup
        needs = _Needs.of(ctx, setup.first)
        if residual_grad is not None:
            residual_grad = _as_matrix(residual_grad)
        if grad is None:
            found = (residual_grad, None, None, *[None] * len(setup.params))
        else:
            # This may recompute a checkpointed block, so it comes before any copies are made.
            saved = _Saved(*saved_inputs(ctx))
            backward = _plain_backward if torch.is_grad_enabled() else _fused_backward
            found = backward(_as_matrix(grad), residual_grad, saved, needs, setup)

        grad_summed, grad_weight, grad_bias, *param_grads = found
        grad_x = grad_branch = None
        if grad_summed is not None:
            grad_summed = grad_summed.reshape(ctx.input_shape)
            if ctx.needs_input_grad[0]:
                grad_x = grad_summed
            if ctx.needs_input_grad[1]:
                scale = setup.branch_scale
                grad_branch = grad_summed if scale == 1 else scale * grad_summed
        return grad_x, grad_branch, grad_weight, grad_bias, None, *param_grads


def _first_forward(
    x: Tensor, branch: Tensor | None, norm: Norm | None, request: Fp8Request | None, setup: _Setup
) -> tuple[Tensor, Tensor, tuple[Tensor | None, ...]]:
    """Return the sum, the first matmul's result, and the last three fields of `_Saved`."""
    first = setup.first
    kernels = first.kernels
    if norm is None:
        operand = as_requested(x, request, kernels)
        first.sample("input", operand, lambda: x)
        return x, first.forward(operand, len(x)), (None, None, _amax_of(operand))
    if branch is not None:
        branch = _as_matrix(branch)
    summed, operand, stats = norms.norm_forward(
        x, branch, setup.branch_scale, norm, request, kernels
    )
    first.sample("input", operand, lambda: norms.norm_rebuild(summed, stats, norm, None, kernels))
    return summed, first.forward(operand, len(x)), (stats.mean, stats.rstd, stats.amax)


def _fused_backward(
    grad: Tensor, residual_grad: Tensor | None, saved: _Saved, needs: _Needs, setup: _Setup
) -> _Gradients:
    first = setup.first
    second = setup.second
    tokens = len(grad)
    wanted = [
        (second.grad_request(needs.hidden), sum(second.widths)),
        (first.grad_request(needs.normed), sum(first.widths)),
    ]
    output_request, hidden_request = share_zero_fill(wanted, tokens, grad.device)

    grad_output = as_requested(grad, output_request, first.kernels)
    second.sample("gradient", grad_output, lambda: grad)
    bias_grad = grad.sum(0) if second.needs_bias_grad else None
    product_request = _rebuild_request(second, saved.product_amax)
    if not needs.hidden:
        product = None if saved.hidden is None else setup.activate(saved.hidden, product_request)
        second_grads = second.param_gradients(grad_output, product, tokens, bias_grad)
        return None, None, None, *[None] * len(first.params), *second_grads

    # From here on each large temporary is dropped after its last use, for this is where a block's
    # backward needs the most memory.
    grad_product = second.input_gradient(grad_output, tokens)
    grad_output = _without_plain(grad_output)
    request = Wanted(
        hidden_request, second.needs_weight_grad, product_request, first.needs_bias_grad
    )
    assert saved.hidden is not None
    grad_hidden, product, column_sums = _activate_backward(
        grad_product, saved.hidden, request, setup
    )
    del grad_product
    second_grads = second.param_gradients(grad_output, product, tokens, bias_grad)
    del grad_output, product

    grad_normed = first.input_gradient(grad_hidden, tokens) if needs.normed else None
    grad_hidden = _without_plain(grad_hidden)
    norm_grads, normed = _norm_backward(grad_normed, residual_grad, saved, needs, setup)
    del grad_normed
    first_grads = first.param_gradients(grad_hidden, normed, tokens, column_sums)
    return *norm_grads, *first_grads, *second_grads


def _activate_backward(grad: Tensor, hidden: Tensor, wanted: Wanted, setup: _Setup) -> Gradients:
    first = setup.first
    gate, up = setup.gate_and_up(hidden)

    def run(wanted: Wanted) -> Gradients:
        return first.kernels[ACTIVATE_BACKWARD](grad, gate, up, setup.activation, wanted)

    if splits_a_block(wanted.grad_request, up):
        found = run(wanted._replace(grad_request=None))
        assert isinstance(found.grad, Tensor)
        found = found._replace(grad=as_requested(found.grad, wanted.grad_request, first.kernels))
    else:
        found = run(wanted)
    first.sample("gradient", found.grad, lambda: run(Wanted()).grad)
    return found


def _norm_backward(
    grad: Tensor | None, residual_grad: Tensor | None, saved: _Saved, needs: _Needs, setup: _Setup
) -> tuple[_Gradients, Operand | None]:
    """Return the gradients of the norm's three inputs, and its output if `first` needs that."""
    first = setup.first
    kernels = first.kernels
    assert saved.summed is not None
    summed = _as_matrix(saved.summed)
    norm = setup.norm(saved.weight, saved.bias)
    request = _rebuild_request(first, saved.normed_amax)
    if norm is None:
        rebuilt = as_requested(summed, request, kernels) if first.needs_weight_grad else None
        return (_sum(grad, residual_grad), None, None), rebuilt

    assert saved.rstd is not None
    stats = NormStats(saved.mean, saved.rstd, saved.normed_amax)
    gradients: _Gradients = (None, None, None)
    normed: Operand | None = None
    if grad is not None:
        in_16_bits = first.needs_weight_grad and request is None
        found = norms.norm_backward(
            grad,
            summed,
            stats,
            norm,
            residual_grad,
            (needs.weight, needs.bias),
            in_16_bits,
            kernels,
        )
        gradients = found[:3]
        normed = found[3]
    if first.needs_weight_grad and normed is None:
        normed = norms.norm_rebuild(summed, stats, norm, request, kernels)
    return gradients, normed


def _plain_backward(
    grad: Tensor, residual_grad: Tensor | None, saved: _Saved, needs: _Needs, setup: _Setup
) -> _Gradients:
    """Do `_fused_backward` in torch's own operators, for `create_graph`."""
    first = setup.first
    second = setup.second
    tokens = len(grad)
    if saved.summed is None:
        product = None if saved.hidden is None else setup.plain_activate(saved.hidden)
        second_grads = second.param_gradients(grad, product, tokens, None)
        return None, None, None, *[None] * len(first.params), *second_grads

    def normalize(summed: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        norm = setup.norm(weight, bias)
        return summed if norm is None else norms.plain_norm(summed, norm)

    # The saved `hidden` has no graph behind it, so it is computed again.
    inputs = (_as_matrix(saved.summed), saved.weight, saved.bias)
    normed = normalize(*inputs)
    hidden = first.differentiable(normed)
    product = setup.plain_activate(hidden) if second.needs_weight_grad else None
    second_grads = second.param_gradients(grad, product, tokens, None)
    grad_product = grad @ second.differentiable_weight()
    (grad_hidden,) = plain_gradients(setup.plain_activate, [hidden], [True], [grad_product])
    assert grad_hidden is not None
    first_grads = first.param_gradients(grad_hidden, normed, tokens, None)
    grad_normed = grad_hidden @ first.differentiable_weight() if needs.normed else None
    needed = (needs.summed, needs.weight, needs.bias)
    grad_summed, *norm_grads = plain_gradients(normalize, inputs, needed, [grad_normed])
    return _sum(grad_summed, residual_grad), *norm_grads, *first_grads, *second_grads


def _amax_of(operand: Operand) -> Tensor | None:
    return operand.amax if isinstance(operand, Fp8Operand) else None


def _rebuild_request(projection: Projection, amax: Tensor | None) -> Fp8Request | None:
    """Say how to write a projection's input again for its weight's gradient, if it has one."""
    request = projection.input_request(False, True) if projection.needs_weight_grad else None
    return None if request is None else request._replace(amax=amax)


def _without_plain(operand: Operand) -> Operand:
    return operand._replace(plain=None) if isinstance(operand, Fp8Operand) else operand


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first + second
