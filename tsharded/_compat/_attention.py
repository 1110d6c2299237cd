"""torch's attention for sequences of several lengths, whose signature differs between versions."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

# Before that keyword came, fewer key heads than query heads needed no asking.
_GQA = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

_AMPERE = 8
_MAX_HEAD_SIZE = 192  # FlashAttention's backward takes 256 only on some GPUs.
_MAX_HEAD_SIZE_ON_LARGE_GPUS = 256


def has_varlen_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether FlashAttention takes these tensors, which are [tokens, heads, size]."""
    if not query.is_cuda or query.dtype not in (torch.bfloat16, torch.float16):
        return False
    major, minor = torch.cuda.get_device_capability(query.device)
    size = query.shape[-1]
    return (
        major >= _AMPERE
        and query.dtype == key.dtype == value.dtype
        and key.shape[0] == query.shape[0]
        and key.shape[-1] == value.shape[-1] == size
        and size % 8 == 0
        and size <= (_MAX_HEAD_SIZE if minor or major > 10 else _MAX_HEAD_SIZE_ON_LARGE_GPUS)
    )


def causal_varlen_attention(
    *parts: Tensor, bounds: Tensor, longest: int, window: int | None, scale: float | None
) -> Tensor:
    """Attend within each sequence. `parts` are q, k and v, and a `window` includes its query."""
    query, key, value = (part if part.stride(-1) == 1 else part.contiguous() for part in parts)
    left = -1 if window is None else window - 1
    gqa: dict[str, Any] = _GQA if key.shape[1] != query.shape[1] else {}
    output = varlen_attn(
        query,
        key,
        value,
        bounds,
        bounds,
        longest,
        longest,
        scale=scale,
        window_size=(left, 0),
        **gqa,
    )
    assert isinstance(output, Tensor)
    return output
