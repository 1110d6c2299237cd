"""Where torch chooses an operator by the device, this makes CUDA's choice for meta tensors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tsharded._compat import _dispatch
from tsharded.planning.gpus import GpuSpec
from tsharded.planning.sim.dispatch_mode import META


class AsOnCuda(TorchFunctionMode):
    def __init__(self, gpu: GpuSpec) -> None:
        super().__init__()
        self._has_flash = gpu.capability >= 8
        self._replacements: dict[Any, Any] = {
            F.scaled_dot_product_attention: self._attention,
            F.dropout: _dropout,
            F.rms_norm: _rms_norm,
            torch.rms_norm: _rms_norm,
            torch.Tensor.__format__: _format,
            torch.Tensor.cuda: lambda tensor, *_, **__: tensor.to(META),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward and _dispatch.redispatch:
            with self:  # The mode must stay on for the attention that it calls inside.
                return _dispatch.redispatch(func, types, args, kwargs)
        if (func is torch.tensor or func is torch.as_tensor) and kwargs.get("device") == META:
            data = args[0] if args else kwargs["data"]
            if not isinstance(data, torch.Tensor):  # On the meta device, its values would be lost.
                return func(*args, **kwargs | {"device": "cpu"}).to(META)
        return self._replacements.get(func, func)(*args, **kwargs)

    def _attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        """Choose among flash, memory-efficient and unfused attention, as CUDA does."""
        tensors = (query, key, value)
        head_dim = query.shape[-1]
        fused = query.is_meta and all(tensor.ndim == 4 for tensor in tensors)
        suits_flash = (
            attn_mask is None and query.itemsize == 2 and value.shape[-1] == head_dim <= 256
        )
        if fused and self._has_flash and suits_flash:
            return _dispatch.flash_attention(*tensors, dropout_p, is_causal, scale=scale)
        grouped = fused and query.shape[1] != key.shape[1]
        if not fused or (grouped and _dispatch.GROUPED_QUERIES_NEED_FLASH):
            return F.scaled_dot_product_attention(
                *tensors, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        if attn_mask is not None:
            if attn_mask.dtype is torch.bool:
                attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
            attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
        return _dispatch.efficient_attention(*tensors, attn_mask, dropout_p, is_causal, scale=scale)


def _format(tensor: torch.Tensor, spec: str) -> str:
    """Format a scalar as its number. torch does not for a meta tensor, so f"{loss:.3f}" fails."""
    return format(str(tensor) if tensor.ndim else tensor.item(), spec)


def _dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    """Dropout that saves for backward what CUDA's does: a mask of one byte an element."""
    if training and 0 < p < 1 and not inplace and input.numel():
        return torch.native_dropout(input, p, True)[0]
    return F.dropout(input, p, training, inplace)


def _rms_norm(
    input: torch.Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> torch.Tensor:
    """RMSNorm that saves for backward what CUDA's does: the input, and no fp32 copy of it."""
    return _RmsNorm.apply(input, weight)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(input, weight)
        return input.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        input, weight = ctx.saved_tensors
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        return grad * input, grad_weight
