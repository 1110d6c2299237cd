"""Turns on expandable segments in torch's CUDA caching allocator, unless the user has set it up.

By default the allocator asks the driver for segments that it can split but never join. Gradient
shards then land in the segments of the logits, and the embedding's gradient needs new ones at the
end of backward, when memory is fullest. An expandable segment is one range of addresses, in which
neighbouring holes join, and whose free pages go back to the driver before an allocation fails.
"""

import ctypes
import os
import platform

import torch

from tsharded._compat import _tensors

_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102  # Of the driver's `CUdevice_attribute`.


def expand_segments(device: torch.device) -> None:
    """It holds for the whole process from now on. Tensors that exist stay where they are."""
    if device.type == "cuda" and not _is_configured() and _can_map_pages(device):
        _tensors.configure_allocator("expandable_segments:True")


def _is_configured() -> bool:
    """New settings would replace the user's, and would mean nothing to another allocator."""
    return any(map(os.environ.get, _SETTINGS)) or _tensors.allocator_settings() != ""


def _can_map_pages(device: torch.device) -> bool:
    """Where the driver cannot, as on some virtual GPUs, every allocation would fail."""
    # Under WSL, drivers before release 615 say that they can, and then fail.
    on_wsl = "microsoft" in platform.release().lower()
    if on_wsl or platform.system() != "Linux" or torch.version.cuda is None:
        return False
    # torch asks NVML how to share pages with other processes, and crashes in a container without.
    if not _has_nvml():
        return False
    supported = ctypes.c_int(0)
    ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(
        ctypes.byref(supported), _VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device.index
    )
    return bool(supported.value)


def _has_nvml() -> bool:
    try:
        return ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2() == 0
    except OSError:
        return False
