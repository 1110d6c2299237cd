"""One projection of all experts on its own, for experts whose other steps are the model's code."""

from typing import Any

import torch
from torch import Tensor

from tsharded._compat import _dynamo
from tsharded.experts.matmuls import GroupedMatmuls
from tsharded.experts.routing import Sorting, is_traced


def grouped_linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None, sorting: Sorting, matmuls: GroupedMatmuls
) -> Tensor:
    """Apply to each of `rows`, of which there is at least one, its expert's weight and bias."""
    output = _GroupedLinear.apply(rows.to(weight.dtype).contiguous(), weight, sorting, matmuls)
    return output if bias is None else output + bias[sorting.experts].to(output.dtype)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, sorting: Sorting, matmuls: GroupedMatmuls
    ) -> Tensor:
        saved_rows = rows if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(saved_rows, matmuls.to_save(weight), *sorting)
        ctx.matmuls = matmuls
        return matmuls.forward(rows, weight, sorting)

    @staticmethod
    @_dynamo.skip_all
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        matmuls: GroupedMatmuls = ctx.matmuls
        rows, weight, *fields = ctx.saved_tensors
        sorting = Sorting(*fields)
        grad = grad.contiguous()
        if is_traced(grad):
            weight = matmuls.differentiable_weight(weight)
            matmuls = matmuls.traced()
        grad = matmuls.gradient_operand(grad, sorting, *ctx.needs_input_grad[:2])
        grad_rows = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_rows = matmuls.input_gradient(grad, weight, sorting)
        if ctx.needs_input_grad[1]:
            grad_weight = matmuls.weight_gradient(grad, rows, sorting)
        return grad_rows, grad_weight, None, None
