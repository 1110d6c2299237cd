"""How long an operator or a collective takes on a GPU, from its counted FLOPs and bytes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from tsharded._compat._dispatch import Operator
from tsharded.planning.gpus import GpuSpec

# The shares of the maker's peak rates that real work reaches. Round figures, fitted to no run.
_MATMUL_EFFICIENCY = 0.7
_ATTENTION_EFFICIENCY = 0.4
_MEMORY_EFFICIENCY = 0.8
_LINK_EFFICIENCY = 0.8

# On an H100, `_MATMUL_EFFICIENCY` is 87% of the best published rate of a bf16 matmul. These are the
# same share of their own best rates, which docs/plan.md gives.
_FP8_EFFICIENCY = 0.62
_CUDNN_EFFICIENCY = 0.47
_FLASH_2_ON_HOPPER_EFFICIENCY = 0.29

# Latencies: of a kernel, of a collective, and of each further rank in a collective.
_KERNEL_SECONDS = 2e-6
_COLLECTIVE_SECONDS = 10e-6
_HOP_SECONDS = 1e-6

GPUS_PER_NODE = 8

# One GPU's share of the host.
HOST_BANDWIDTH = 30e9  # Bytes a second, of its memory.
HOST_SMALL_ADAMW = 4e-9  # Seconds an element, for the twin of the 8-bit optimizer on eight cores.

# For each matmul, the index of its left matrix among the arguments. The right one follows.
MATMULS = dict.fromkeys(("mm", "bmm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm"), 0)
MATMULS |= {"_scaled_grouped_mm": 0, "addmm": 1, "baddbmm": 1}
# These read no more than they write.
_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_backward"}
# These read little or nothing of their first argument.
_SKIP_FIRST = {"copy_", "fill_", "zero_", "nll_loss_forward"}


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    """The bytes that a kernel reads or writes. A broadcast dimension, of stride 0, adds none."""
    total = 0
    for tensor in tensors:
        dimensions = zip(tensor.shape, tensor.stride(), strict=True)
        total += tensor.itemsize * math.prod(size for size, stride in dimensions if stride)
    return total


def memory_bound_seconds(gpu: GpuSpec, size: float) -> float:
    """The time of a kernel that reads and writes `size` bytes, and computes little."""
    return _KERNEL_SECONDS + size / (gpu.bandwidth * 1e9 * _MEMORY_EFFICIENCY)


def operator_seconds(
    gpu: GpuSpec,
    func: Operator,
    arguments: dict[str, Any],
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
) -> float:
    """An operator's time by the roofline: that of its arithmetic or of its memory, if longer."""
    name = func.overloadpacket.__name__
    if "empty" in name:
        return 0.0
    if name in _LOOKUPS:
        inputs = outputs
    elif name in _SKIP_FIRST or name.startswith("new_") or name.endswith("_like"):
        inputs = inputs[1:]
    memory_seconds = memory_bound_seconds(gpu, bytes_of(inputs) + bytes_of(outputs))

    flops = 0.0
    itemsize = outputs[0].itemsize if outputs else 4
    efficiency = _MATMUL_EFFICIENCY
    if name in MATMULS:
        first = MATMULS[name]
        left, right = list(arguments.values())[first : first + 2]
        itemsize = left.itemsize
        if itemsize == 1:
            efficiency = _FP8_EFFICIENCY
        flops = 2 * left.numel() * right.shape[-1]
        if name == "_grouped_mm" and left.ndim > right.ndim:
            flops /= len(left)  # Each group's matrix meets only its own columns of `right`.
    elif name.startswith("_scaled_dot_product"):
        flops = _attention_flops(name, arguments)
        efficiency = _attention_efficiency(gpu, arguments["query"])
    elif name in ("convolution", "convolution_backward"):
        args = list(arguments.values())
        # Backward's results are gradients, with the shapes of the input and the weight.
        result = outputs[0] if name == "convolution" else (args[1], args[2], None)
        flops = flop_registry[func.overloadpacket](*args, out_val=result)
    return max(memory_seconds, _KERNEL_SECONDS + flops / (gpu.flops(itemsize) * efficiency))


def _attention_efficiency(gpu: GpuSpec, query: torch.Tensor) -> float:
    """The share of the peak for the kernel that torch chooses on this GPU.

    A plan runs flash attention's operators in the place of cuDNN's, which save the same tensors.
    """
    if int(gpu.capability) not in (9, 10) or query.itemsize != 2:
        return _ATTENTION_EFFICIENCY
    head_dim = query.shape[-1]
    if torch.backends.cuda.cudnn_sdp_enabled() and head_dim <= 128 and head_dim % 8 == 0:
        return _CUDNN_EFFICIENCY
    return _FLASH_2_ON_HOPPER_EFFICIENCY


def _attention_flops(name: str, arguments: dict[str, Any]) -> float:
    query = arguments["query"]
    scores = math.prod(query.shape[:-1]) * arguments["key"].shape[-2]
    flops = 2 * scores * (query.shape[-1] + arguments["value"].shape[-1])
    if "backward" in name:
        flops *= 2.5  # It has four products to forward's two, and computes the scores again.
    if arguments.get("is_causal"):
        flops /= 2
    return flops


def copy_seconds(gpu: GpuSpec, size: int) -> float:
    """The time of a copy of `size` bytes to or from the host."""
    return _COLLECTIVE_SECONDS + size / (gpu.host * 1e9 * _LINK_EFFICIENCY)


def collective_cost(
    gpu: GpuSpec, ranks: int, stride: int, size: float, in_ring: bool
) -> tuple[float, float]:
    """A collective's seconds, and the bytes that each rank sends.

    Args:
        stride: Its ranks are this many GPUs apart.
        size: The bytes of the full tensor.
        in_ring: True for an all-gather or a reduce-scatter, and False for an all-to-all.
    """
    if ranks == 1:
        return 0.0, 0.0
    sent = size * (ranks - 1) / ranks
    nanoseconds = sent / gpu.link
    on_this_node = max(1, GPUS_PER_NODE // stride)
    if ranks > on_this_node:
        # Rings leave a node by all its network adapters at once, and cross each boundary once.
        leaving = sent / on_this_node if in_ring else size * (ranks - on_this_node) / ranks
        nanoseconds = max(nanoseconds, leaving / gpu.network)
    latency = _COLLECTIVE_SECONDS + _HOP_SECONDS * (ranks - 1)
    return latency + nanoseconds / (1e9 * _LINK_EFFICIENCY), sent
