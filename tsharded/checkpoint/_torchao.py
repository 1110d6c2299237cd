"""The 8-bit, 4-bit and fp8 moments of torchao's Adam, as plain tensors. This uses its private API.

Each rank quantizes its own shard in blocks, and only if the shard's size suits. So a moment is
stored twice: as floats, which any number of ranks can read and quantize again, and as each shard's
codes and scales, from which the same ranks go on bit for bit.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from tsharded._compat import _dtensor
from tsharded._compat.foreign import foreign_classes
from tsharded.checkpoint.index import Box

_SIGNED = {"exp_avg": True, "exp_avg_sq": False, "max_exp_avg_sq": False}


def _is_torchaos(value: object) -> bool:
    return bool(foreign_classes(value, "torchao.optim"))


def is_quantized(shard: torch.Tensor) -> bool:
    return type(shard) is not torch.Tensor and _is_torchaos(shard)


def codes_key(key: str, box: Box) -> str:
    """The item that holds the codes of the part `box` of the item `key`."""
    spans = (f"{start}+{size}" for start, size in zip(*box, strict=True))
    return f"codes.{key}[{','.join(spans)}]"


def codes_of(shard: Any) -> dict[str, torch.Tensor]:
    """The tensors inside a quantized shard."""
    names, _ = shard.__tensor_flatten__()
    return {name: getattr(shard, name) for name in names}


def new_moment(optimizer: Any, master: DTensor, name: object) -> DTensor | None:
    """Make the state `name` as the optimizer's first step would, if it is a torchao moment."""
    if hasattr(optimizer, "_new_buffer") and name in _SIGNED and _is_torchaos(optimizer):
        return optimizer._new_buffer(master, _SIGNED[str(name)])
    return None


def fill(moment: DTensor, floats: torch.Tensor, codes: dict[str, torch.Tensor]) -> None:
    """Fill `moment` from `codes` if they have its format and block size, or else from `floats`."""
    shard = _dtensor.shard_in(moment)
    if is_quantized(shard) and _layout(codes_of(shard)) == _layout(codes):
        for name, tensor in codes_of(shard).items():
            tensor.copy_(codes[name])
    else:
        shard.copy_(floats)


def _layout(tensors: dict[str, torch.Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
