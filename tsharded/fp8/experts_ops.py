"""One fp8 projection of all experts as two operators, for torch.compile. See ops.py."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tsharded._compat import _dynamo
from tsharded.fp8 import experts_math
from tsharded.fp8.weight import Fp8Weight, Fp8WeightData
from tsharded_kernels.fp8.quantize_groups import GroupedRows


def grouped_linear(rows: Tensor, weight: Fp8Weight, ends: Tensor) -> Tensor:
    """Multiply each of `rows`, which are sorted by expert, by its expert's weight."""
    out_features = weight.shape[2 if weight.inputs_first else 1]
    return _grouped_linear(rows.to(weight.dtype).contiguous(), weight, ends, out_features)


@_dynamo.operator_named("fp8_grouped_linear")
def _grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor, out_features: int) -> Tensor:
    return experts_math.forward(GroupedRows(rows, ends), Fp8WeightData.from_handle(weight))


@_grouped_linear.register_fake
def _(rows: Tensor, weight: Tensor, ends: Tensor, out_features: int) -> Tensor:
    return rows.new_empty((rows.shape[0], out_features))


@_dynamo.operator_named("fp8_grouped_linear_backward")
def _gradients(
    grad: Tensor,
    weight: Tensor,
    ends: Tensor,
    rows: Tensor | None,
    rows_shape: Sequence[int] | None,
    weight_shape: Sequence[int],
) -> list[Tensor]:
    """Return the rows' gradient if given their shape, and then the weight's if given `rows`."""
    data = Fp8WeightData.from_handle(weight)
    needed = (rows_shape is not None, rows is not None)
    quantized = experts_math.quantize_gradient(GroupedRows(grad, ends), data, *needed)
    gradients = []
    if rows_shape is not None:
        gradients.append(experts_math.input_gradient(quantized, data))
    if rows is not None:
        gradients.append(experts_math.weight_gradient(quantized, GroupedRows(rows, ends), data))
    return gradients


@_gradients.register_fake
def _(
    grad: Tensor,
    weight: Tensor,
    ends: Tensor,
    rows: Tensor | None,
    rows_shape: Sequence[int] | None,
    weight_shape: Sequence[int],
) -> list[Tensor]:
    shapes = (rows_shape, None if rows is None else weight_shape)
    return [grad.new_empty(shape) for shape in shapes if shape is not None]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weight, ends, _ = inputs
    ctx.rows_shape = rows.shape if rows.requires_grad else None
    ctx.save_for_backward(weight, ends, rows if weight.requires_grad else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight, ends, rows = ctx.saved_tensors
    found = _gradients(grad.contiguous(), weight, ends, rows, ctx.rows_shape, weight.shape)
    grad_rows = None if ctx.rows_shape is None else found[0]
    return grad_rows, None if rows is None else found[-1], None, None


_grouped_linear.register_autograd(_backward, setup_context=_save_for_backward)
