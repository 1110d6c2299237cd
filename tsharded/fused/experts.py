"""The experts of a layer as one autograd function, from the tokens to their weighted sums.

Forward saves the tokens and the first matmul's result. Everything else has a row for each of a
token's experts and the model's whole width, so backward rebuilds it or does without.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tsharded._compat import _dynamo
from tsharded.experts.linear import grouped_linear
from tsharded.experts.matmuls import GroupedMatmuls, sum_by_expert
from tsharded.experts.routing import Sorting
from tsharded.fused.second_order import plain_gradients, plain_if_batched
from tsharded_kernels.experts.gate import GATE_ROWS, GATE_ROWS_BACKWARD, Gate
from tsharded_kernels.experts.permute import COMBINE_ROWS, SPREAD_TOKENS
from tsharded_kernels.registry import KernelSet


class Stacked(NamedTuple):
    """One projection of all experts."""

    weight: Tensor
    bias: Tensor | None
    matmuls: GroupedMatmuls

    def __call__(self, rows: Tensor, sorting: Sorting) -> Tensor:
        return grouped_linear(rows, self.weight, self.bias, sorting, self.matmuls)


def experts(
    tokens: Tensor,
    sorting: Sorting,
    top_k_weights: Tensor,
    first: Stacked,
    gate: Gate,
    second: Stacked,
    kernels: KernelSet,
) -> Tensor:
    """Return for each token the weighted sum of second(gate(first(token))) over its experts."""
    setup = _Setup(first.matmuls, gate, second.matmuls, kernels)
    inputs = _Inputs(
        tokens.contiguous(), top_k_weights.contiguous(), first.weight, first.bias, second.weight
    )
    output = _Experts.apply(*inputs, sorting, setup)
    if second.bias is None:
        return output
    # The weighted sum of the biases is a small matmul, which spares a pass over all rows.
    shares = output.new_zeros(len(output), len(second.bias))
    chosen = sorting.experts[sorting.rows].long()
    shares = shares.scatter_add(1, chosen, top_k_weights.to(output.dtype))
    return torch.addmm(output, shares, second.bias.to(output.dtype))


@dataclass(frozen=True)
class _Setup:
    """The arguments of `_Experts` that are not tensors."""

    first: GroupedMatmuls
    gate: Gate
    second: GroupedMatmuls
    kernels: KernelSet


class _Inputs(NamedTuple):
    """The differentiable inputs of `_Experts`, their gradients, or whether those are needed."""

    tokens: Any = None
    top_k_weights: Any = None
    first_weight: Any = None
    first_bias: Any = None
    second_weight: Any = None


_INPUTS = len(_Inputs._fields)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        top_k_weights: Tensor,
        first_weight: Tensor,
        first_bias: Tensor | None,
        second_weight: Tensor,
        sorting: Sorting,
        setup: _Setup,
    ) -> Tensor:
        kernels = setup.kernels
        rows = setup.first.spread(tokens, sorting)
        hidden = setup.first.forward(rows, first_weight, sorting)
        rows = kernels[GATE_ROWS](hidden, first_bias, sorting, top_k_weights, setup.gate)
        rows = setup.second.forward(rows, second_weight, sorting)

        first_saved = setup.first.to_save(first_weight)
        second_saved = setup.second.to_save(second_weight)
        saved = _Inputs(tokens, top_k_weights, first_saved, first_bias, second_saved)
        ctx.save_for_backward(hidden, *saved, *sorting)
        ctx.setup = setup
        return kernels[COMBINE_ROWS](rows, sorting, None)

    @staticmethod
    @_dynamo.skip_all
    @plain_if_batched
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, *tensors = ctx.saved_tensors
        saved = _Inputs(*tensors[:_INPUTS])
        sorting = Sorting(*tensors[_INPUTS:])
        needs = _Inputs(*ctx.needs_input_grad[:_INPUTS])
        if torch.is_grad_enabled():
            found = _plain_backward(grad, saved, sorting, needs, ctx.setup)
        else:
            found = _fused_backward(grad.contiguous(), hidden, saved, sorting, needs, ctx.setup)
        return *found, None, None


def _fused_backward(
    grad: Tensor, hidden: Tensor, saved: _Inputs, sorting: Sorting, needs: _Inputs, setup: _Setup
) -> _Inputs:
    # Each large temporary is dropped after its last use, for this is where a block's backward needs
    # the most memory.
    kernels = setup.kernels
    grad_rows = setup.second.spread(grad, sorting)
    grad_rows = setup.second.gradient_operand(grad_rows, sorting, True, needs.second_weight)
    grad_hidden, grad_top_k_weights, product = kernels[GATE_ROWS_BACKWARD](
        setup.second.input_gradient(grad_rows, saved.second_weight, sorting),
        hidden,
        saved.first_bias,
        sorting,
        saved.top_k_weights,
        setup.gate,
        needs.second_weight,
    )
    found = _Inputs(top_k_weights=grad_top_k_weights if needs.top_k_weights else None)
    if product is not None:
        grad_weight = setup.second.weight_gradient(grad_rows, product, sorting)
        found = found._replace(second_weight=grad_weight)
    del grad_rows, product

    if needs.first_bias:
        found = found._replace(first_bias=sum_by_expert(grad_hidden, sorting, kernels))
    grad_hidden = setup.first.gradient_operand(
        grad_hidden, sorting, needs.tokens, needs.first_weight
    )
    if needs.tokens:
        grad_rows = setup.first.input_gradient(grad_hidden, saved.first_weight, sorting)
        found = found._replace(tokens=kernels[COMBINE_ROWS](grad_rows, sorting, None))
        del grad_rows
    if needs.first_weight:
        rows = setup.first.spread(saved.tokens, sorting)
        found = found._replace(first_weight=setup.first.weight_gradient(grad_hidden, rows, sorting))
    return found


def _plain_backward(
    grad: Tensor, saved: _Inputs, sorting: Sorting, needs: _Inputs, setup: _Setup
) -> _Inputs:
    """Do `_fused_backward` in operators that can be differentiated, for `create_graph`."""

    def plain(*tensors: Tensor) -> Tensor:
        given = _Inputs(*tensors)
        rows = SPREAD_TOKENS.twin(given.tokens, sorting, None)
        hidden = grouped_linear(rows, given.first_weight, None, sorting, setup.first.traced())
        rows = GATE_ROWS.twin(hidden, given.first_bias, sorting, given.top_k_weights, setup.gate)
        rows = grouped_linear(rows, given.second_weight, None, sorting, setup.second.traced())
        return COMBINE_ROWS.twin(rows, sorting, None)

    inputs = saved._replace(
        first_weight=setup.first.differentiable_weight(saved.first_weight),
        second_weight=setup.second.differentiable_weight(saved.second_weight),
    )
    return _Inputs(*plain_gradients(plain, inputs, needs, [grad]))
