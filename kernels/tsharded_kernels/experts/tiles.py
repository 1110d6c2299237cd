"""What the experts' kernels share: tiles of dense matrices in bf16, fp16 or fp32."""

import torch
from torch import Tensor

from tsharded_kernels.fp8.emit import as_bits
from tsharded_kernels.launch import Kernel, check_dense

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_WIDEST_TILE = 256  # Wider ones would be half empty at the widths that experts have, such as 768.


def floats(tensor: Tensor | None, device: torch.device) -> Tensor | None:
    """Check a tensor, and return it as a kernel's argument."""
    if tensor is None:
        return None
    if tensor.dtype not in DTYPES:
        raise ValueError(f"this kernel takes bf16, fp16 or fp32, not {tensor.dtype}")
    check_dense(tensor, device)
    return as_bits(tensor)


def check_shape(name: str, tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {list(shape)}, not {list(tensor.shape)}")


def tile_of(kernel: Kernel) -> tuple[int, int]:
    """The rows and columns of a program's tile."""
    columns = min(_WIDEST_TILE, kernel.tiling.block)
    return kernel.tiling.block // columns, columns
