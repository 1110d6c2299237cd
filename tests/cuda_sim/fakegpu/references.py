"""Values for the operators that have no CPU kernel, or whose CPU kernel takes other dtypes.

Each takes CPU tensors, and may return wider dtypes: the results are copied into the outputs that
the CUDA host code has made. None leaves an output as that code made it.
"""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F

from . import attention

aten = torch.ops.aten

_BLOCK = 128  # Of blockwise fp8 scales.


def _wide(value):
    is_narrow = isinstance(value, torch.Tensor) and value.dtype in (torch.bfloat16, torch.half)
    return value.float() if is_narrow else value


def _in_fp32(op, *args, **kwargs):
    """CUDA keeps the statistics of 16-bit inputs in fp32, and so mixes dtypes where a CPU can't."""
    return op(*map(_wide, args), **kwargs)


def _softmax(op, tensor, dim, half_to_float):
    return op(_wide(tensor), dim, False)


def _softmax_backward(op, grad, output, dim, input_dtype):
    return op(_wide(grad), _wide(output), dim, _wide(output).dtype)


def _rms_norm(tensor, shape, weight, eps):
    wide = _wide(tensor)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    scale = torch.rsqrt(wide.square().mean(tuple(range(-len(shape), 0)), keepdim=True) + eps)
    return wide * scale * (1 if weight is None else weight), scale


def _rms_norm_backward(grad, tensor, shape, scale, weight, wanted):
    dims = tuple(range(-len(shape), 0))
    normed = _wide(tensor) * scale
    weighted = _wide(grad) * (1 if weight is None else weight)
    for_input = scale * (weighted - normed * (weighted * normed).mean(dims, keepdim=True))
    for_weight = (grad * normed).reshape(-1, *shape).sum(0)
    return for_input if wanted[0] else None, for_weight if wanted[1] else None


def _scaled_mm(a, b, scale_a, scale_b, bias=None, *_):
    product = (a.float() * scale_a) @ (b.float() * scale_b)
    return product if bias is None else product + bias


def _scaled_mm_v2(a, b, scales_a, recipes_a, _, scales_b, recipes_b, __, bias=None, *___):
    kinds = F.ScalingType
    (scale_a,), (recipe_a,), (scale_b,), (recipe_b,) = scales_a, recipes_a, scales_b, recipes_b
    depth, width = b.shape
    if recipe_a == kinds.BlockWise1x128.value:
        scale_a = scale_a.repeat_interleave(_BLOCK, 1)[:, :depth]
    elif recipe_a not in (kinds.TensorWise.value, kinds.RowWise.value):
        raise NotImplementedError(f"the simulator does not know scales {kinds(recipe_a)} for A")
    if recipe_b == kinds.BlockWise1x128.value:
        scale_b = scale_b.t().repeat_interleave(_BLOCK, 0)[:depth]
    elif recipe_b == kinds.BlockWise128x128.value:
        scale_b = scale_b.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)[:depth, :width]
    elif recipe_b not in (kinds.TensorWise.value, kinds.RowWise.value):
        raise NotImplementedError(f"the simulator does not know scales {kinds(recipe_b)} for B")
    return _scaled_mm(a, b, scale_a, scale_b, bias)


def _grouped_mm(a, b, offs=None, *_):
    """CUDA's host code has checked the layouts. This adds what its kernel asserts of the groups.

    Rows that are in no group are left as NaNs, as the kernel does not write them.
    """
    if offs is None:
        return a.float() @ b.float()
    bounds = [0, *offs.tolist()]
    groups = [slice(start, end) for start, end in pairwise(bounds)]
    # Each matrix that the groups divide, with the dimension that they divide.
    divided = {(2, 2): [(a, 1), (b, 0)], (2, 3): [(a, 0)], (3, 2): [(b, 1)]}[a.ndim, b.ndim]
    for matrix, dim in divided:
        if bounds != sorted(bounds) or bounds[-1] > matrix.shape[dim]:
            raise RuntimeError(f"the offsets {bounds[1:]} do not divide {matrix.shape[dim]} rows")
        # If groups divide the output's columns, those must be aligned too, and they are dense.
        step = matrix.itemsize * (1 if a.ndim == 3 else matrix.stride(dim))
        if any(start * step % 16 for start in bounds[:-1]):
            raise RuntimeError(f"with the offsets {bounds[1:]}, a group is not aligned to 16 bytes")
    if a.ndim == b.ndim:
        return torch.stack([a[:, group].float() @ b[group].float() for group in groups])
    product = torch.full((a.shape[-2], b.shape[-1]), torch.nan, device=a.device)
    for index, group in enumerate(groups):
        if a.ndim == 2:
            product[group] = a[group].float() @ b[index].float()
        else:
            product[:, group] = a[index].float() @ b[:, group].float()
    return product


def _scaled_grouped_mm(a, b, scale_a, scale_b, ends, *_):
    """For a 2-D `a`. The kernel that prepares the groups asserts what is checked here."""
    sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
    used = sum(sizes)
    if b.ndim == 3:
        groups = zip(
            a[:used].split(sizes), b, scale_a[:used, None].split(sizes), scale_b, strict=True
        )
        unwritten = torch.full((len(a) - used, b.shape[-1]), torch.nan)
        return torch.cat([*(_scaled_mm(*group) for group in groups), unwritten])
    if any(size <= 0 or size % 16 for size in sizes):
        raise RuntimeError(f"groups of the contraction must be positive multiples of 16: {sizes}")
    scales = scale_a.view(len(sizes), -1, 1), scale_b.view(len(sizes), -1)
    groups = zip(a[:, :used].split(sizes, 1), b[:used].split(sizes), *scales, strict=True)
    return torch.stack([_scaled_mm(*group) for group in groups])


def _addmm_in_fp32(total, a, b, out_dtype, **factors):
    return torch.addmm(total.float(), a.float(), b.float(), **factors)


def _into_out(function, *args, out, **kwargs):
    return out.copy_(function(*args, **kwargs))


def _depthwise_convolution(tensor, weight, kernel_size, bias, stride, padding, dilation):
    return F.conv2d(tensor, weight, bias, stride, padding, dilation, groups=tensor.shape[1])


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _wide(input_gates) + hidden_gates
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    enter, forget, candidate, leave = gates.chunk(4, 1)
    opened = enter.sigmoid(), forget.sigmoid(), candidate.tanh(), leave.sigmoid()
    cell = opened[1] * cell + opened[0] * opened[2]
    return opened[3] * cell.tanh(), cell, torch.cat(opened, 1)


def _lstm_cell_backward(for_hidden, for_cell, old_cell, cell, opened, has_bias):
    enter, forget, candidate, leave = _wide(opened).chunk(4, 1)
    for_hidden = 0 if for_hidden is None else _wide(for_hidden)
    squashed = _wide(cell).tanh()
    for_cell = for_hidden * leave * (1 - squashed**2) + (0 if for_cell is None else for_cell)
    for_gates = torch.cat(
        [
            for_cell * candidate * enter * (1 - enter),
            for_cell * old_cell * forget * (1 - forget),
            for_cell * enter * (1 - candidate**2),
            for_hidden * squashed * leave * (1 - leave),
        ],
        1,
    )
    return for_gates, for_cell * forget, for_gates.sum(0) if has_bias else None


_IN_FP32 = (
    *("native_layer_norm", "native_layer_norm_backward"),
    *("native_group_norm", "native_group_norm_backward"),
    *("_weight_norm_interface", "_weight_norm_interface_backward"),
    "native_batch_norm_backward",
)

REFERENCES = {
    **{name: partial(_in_fp32, getattr(aten, name)) for name in _IN_FP32},
    "_softmax": partial(_softmax, aten._softmax),
    "_log_softmax": partial(_softmax, aten._log_softmax),
    "_softmax_backward_data": partial(_softmax_backward, aten._softmax_backward_data),
    "_log_softmax_backward_data": partial(_softmax_backward, aten._log_softmax_backward_data),
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_scaled_mm": _scaled_mm,
    "_scaled_mm.out": partial(_into_out, _scaled_mm),
    "_scaled_mm_v2": _scaled_mm_v2,
    "_scaled_mm_v2.out": partial(_into_out, _scaled_mm_v2),
    "_grouped_mm": _grouped_mm,
    "_scaled_grouped_mm": _scaled_grouped_mm,
    "mm.dtype": lambda a, b, out_dtype: a.float() @ b.float(),
    "addmm.dtype_out": partial(_into_out, _addmm_in_fp32),
    "bmm.dtype": lambda a, b, out_dtype: a.float() @ b.float(),
    "histc": lambda tensor, *bins: torch.histc(tensor.double(), *bins),
    "_conv_depthwise2d": _depthwise_convolution,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_scaled_dot_product_flash_attention": attention.flash,
    "_scaled_dot_product_flash_attention_backward": attention.flash_backward,
    "_flash_attention_forward": attention.varlen,
    "_flash_attention_backward": attention.varlen_backward,
    "_scaled_dot_product_efficient_attention": attention.efficient,
    "_scaled_dot_product_efficient_attention_backward": attention.efficient_backward,
}
