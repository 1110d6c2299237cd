"""How to convert the operands of an operator that refuses floats of several dtypes."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
import torch.nn.functional as F

# Formats of one byte are left out: they are quantized data, which means nothing without its scale.
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Rule(Enum):
    """The dtype to which an operator's operands are converted."""

    MATMUL = auto()  # To the compute dtype, as under autocast.
    ATTENTION = auto()  # The same, and a mask's finite values stay finite.
    NORM = auto()  # To fp32, and the result to the dtype of the input.
    WRITE = auto()  # To the dtype of the tensor that is written.
    PROMOTE = auto()  # To the widest of them.


_LOSSES = " ".join(name for name in vars(F) if name.endswith("_loss"))
_OPERATORS = {
    Rule.MATMUL: """
        linear bilinear matmul __matmul__ __rmatmul__ mm bmm addmm addbmm baddbmm einsum tensordot
        linalg_matmul linalg_multi_dot grouped_mm _grouped_mm conv1d conv2d conv3d conv_tbc
        conv_transpose1d conv_transpose2d conv_transpose3d convolution lstm_cell gru_cell
        rnn_tanh_cell rnn_relu_cell""",
    Rule.ATTENTION: "scaled_dot_product_attention multi_head_attention_forward",
    Rule.NORM: "layer_norm group_norm rms_norm batch_norm instance_norm",
    Rule.WRITE: """
        __setitem__ index_put_ index_add_ index_copy_ index_reduce_ put_ scatter_ scatter_add_
        scatter_reduce_ masked_scatter_ lerp_ addmm_ addmv_ addbmm_ baddbmm_""",
    # Some losses take mixed dtypes in forward, and refuse them only in backward.
    Rule.PROMOTE: f"""
        mv addmv dot vdot inner linalg_vecdot cross linalg_cross cdist lerp prelu grid_sample
        embedding_bag index_put index_add index_copy scatter scatter_add scatter_reduce
        masked_scatter complex polar cross_entropy kl_div binary_cross_entropy
        binary_cross_entropy_with_logits {_LOSSES}""",
}

# By name, so that one entry serves `torch.mm`, `Tensor.mm` and `torch.ops.aten.mm`.
RULES = {name: rule for rule, names in _OPERATORS.items() for name in names.split()}

_MASKS = ("attn_mask", "key_padding_mask")
_MASK_POSITION = 3  # In `scaled_dot_product_attention`.


def floats_in(args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """List the floating tensors among the arguments, and in those that are lists or tuples."""
    found = []
    for value in (*args, *kwargs.values()):
        for item in value if type(value) in (list, tuple) else (value,):
            if isinstance(item, torch.Tensor) and item.dtype in FLOATS:
                found.append(item)
    return found


def are_mixed(floats: list[torch.Tensor]) -> bool:
    for tensor in floats:  # noqa: SIM110  A generator would cost every matmul a microsecond.
        if tensor.dtype != floats[0].dtype:
            return True
    return False


def widest(floats: list[torch.Tensor]) -> torch.dtype:
    """Promote the dtypes of `floats`. As in torch, a scalar does not widen other tensors."""
    ranked = [tensor for tensor in floats if tensor.ndim] or floats
    dtype = ranked[0].dtype
    for tensor in ranked:
        dtype = torch.promote_types(dtype, tensor.dtype)
    return dtype


def converted(value: Any, dtype: torch.dtype) -> Any:
    """Convert a floating tensor, or those in a list or tuple. Return anything else as it is."""
    if type(value) in (list, tuple):
        return type(value)([converted(item, dtype) for item in value])
    is_float = isinstance(value, torch.Tensor) and value.dtype in FLOATS
    return value.to(dtype) if is_float else value


def call_in(dtype: torch.dtype, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `func` with all its floats in `dtype`.

    With `out=`, that tensor's dtype is used instead: a result written to a converted copy of it
    would be lost.
    """
    out = kwargs.get("out")
    if isinstance(out, torch.Tensor) and out.dtype in FLOATS:
        dtype = out.dtype
    named = {name: converted(value, dtype) for name, value in kwargs.items()}
    return func(*converted(tuple(args), dtype), **named)


def with_masks_in(dtype: torch.dtype, name: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Return the arguments of an attention operator, with its additive masks in `dtype`."""
    if name == "scaled_dot_product_attention" and len(args) > _MASK_POSITION:
        args = list(args)
        args[_MASK_POSITION] = _mask_in(dtype, args[_MASK_POSITION])
    masks = {key: _mask_in(dtype, kwargs[key]) for key in _MASKS if key in kwargs}
    return args, {**kwargs, **masks}


def _mask_in(dtype: torch.dtype, mask: torch.Tensor | None) -> torch.Tensor | None:
    """Convert an additive mask so that its finite values stay finite.

    fp32's lowest value would round to -inf, and the softmax of a fully masked row would be NaN.
    """
    if mask is None or mask.dtype not in FLOATS or mask.dtype == dtype:
        return mask
    limits = torch.finfo(dtype)
    narrow = mask.to(dtype)
    return torch.where(mask.isinf(), narrow, narrow.clamp(limits.min, limits.max))


def call_norm(name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Normalise in fp32, and give the result in the dtype of the input."""
    x, *others = floats_in(args, kwargs)
    others_in_fp32 = all(tensor.dtype == torch.float32 for tensor in others)
    if name == "batch_norm" and x.itemsize == 2 and others_in_fp32:
        return func(*args, **kwargs)  # Its kernels take this mixture, without a copy.
    # An update of the running statistics would be lost on a converted copy of them.
    statistics = args[1] if func is F.batch_norm else kwargs.get("running_mean")
    dtype = torch.float32 if statistics is None else statistics.dtype
    return call_in(dtype, func, args, kwargs).to(x.dtype)
