"""How long an operator or a collective takes on a card, from its counted FLOPs and bytes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from tsharded.planning.gpus import GpuSpec

# Shares of the maker's peaks. They are round figures, fitted to no run.
MATMUL, ATTENTION, MEMORY, LINK = 0.7, 0.4, 0.8, 0.8
KERNEL_SECONDS = 2e-6
COLLECTIVE_SECONDS, HOP_SECONDS = 10e-6, 1e-6
NODE = 8  # GPUs.
# One GPU's share of the host: the bytes a second of its memory, and the seconds an element of the
# small optimizer's twin on eight cores.
HOST_BANDWIDTH, HOST_SMALL_ADAMW = 30e9, 4e-9

# Where the two matrices are among the arguments.
MATMULS = dict.fromkeys(("mm", "bmm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm"), 0)
MATMULS |= {"addmm": 1, "baddbmm": 1}
# These read no more than they write.
_LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_backward"}
# These read little or nothing of their first argument.
_SKIP_FIRST = {"copy_", "fill_", "zero_", "nll_loss_forward"}


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    """A broadcast tensor is read only once."""
    return sum(
        t.itemsize * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step)
        for t in tensors
    )


def moving(gpu: GpuSpec, size: float) -> float:
    """The seconds of a kernel that waits for `size` bytes of memory."""
    return KERNEL_SECONDS + size / (gpu.bandwidth * 1e9 * MEMORY)


def operator_seconds(
    gpu: GpuSpec,
    func: Any,
    arguments: dict[str, Any],
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
) -> float:
    """By the roofline: it waits either for its arithmetic or for its memory."""
    name = func.overloadpacket.__name__
    if "empty" in name:
        return 0.0
    if name in _LOOKUPS:
        inputs = outputs
    elif name in _SKIP_FIRST or name.startswith("new_") or name.endswith("_like"):
        inputs = inputs[1:]
    seconds = moving(gpu, bytes_of(inputs) + bytes_of(outputs))

    flops, itemsize, share = 0.0, outputs[0].itemsize if outputs else 4, MATMUL
    if name in MATMULS:
        left, right = list(arguments.values())[MATMULS[name] :][:2]
        flops, itemsize = 2 * left.numel() * right.shape[-1], left.itemsize
        if name == "_grouped_mm" and left.ndim > right.ndim:
            flops /= len(left)
    elif name.startswith("_scaled_dot_product"):
        flops, share = _attention_flops(name, arguments), ATTENTION
    elif name in ("convolution", "convolution_backward"):
        result = outputs[0] if name == "convolution" else outputs
        flops = _convolution_flops(func, list(arguments.values()), result)
    return max(seconds, KERNEL_SECONDS + flops / (gpu.flops(itemsize) * share))


def _attention_flops(name: str, arguments: dict[str, Any]) -> float:
    query, key, value = (arguments[part] for part in ("query", "key", "value"))
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    flops = 2 * scores * (query.shape[-1] + value.shape[-1])
    # Backward has four products, and computes the scores again.
    return flops * (2.5 if "backward" in name else 1) / (2 if arguments.get("is_causal") else 1)


def _convolution_flops(func: Any, args: list[Any], result: Any) -> float:
    if isinstance(result, Sequence):  # The gradients have the shapes of the input and the weight.
        result = args[1], args[2], None
    return flop_registry[func.overloadpacket](*args, out_val=result)


def copy_seconds(gpu: GpuSpec, size: int) -> float:
    """To or from the host."""
    return COLLECTIVE_SECONDS + size / (gpu.host * 1e9 * LINK)


def collective_cost(
    gpu: GpuSpec, world: int, stride: int, size: float, in_ring: bool
) -> tuple[float, float]:
    """The seconds and the bytes sent, for a collective over a whole tensor of `size` bytes.

    Its ranks are `stride` GPUs apart.
    """
    if world == 1:
        return 0.0, 0.0
    sent = size * (world - 1) / world
    seconds = sent / gpu.link
    if world > (near := max(1, NODE // stride)):
        # Rings leave a node by all its network cards at once, and cross each boundary once.
        leaving = sent / near if in_ring else size * (world - near) / world
        seconds = max(seconds, leaving / gpu.network)
    return COLLECTIVE_SECONDS + HOP_SECONDS * (world - 1) + seconds / (1e9 * LINK), sent
