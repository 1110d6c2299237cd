"""What a GPU spends beside its tensors. docs/plan.md gives the sources."""

from collections.abc import Iterable
from typing import NamedTuple

from tsharded.planning.cost_model import GPUS_PER_NODE
from tsharded.planning.gpus import GIB, MIB, GpuSpec

CONTEXT_BYTES = GIB  # The CUDA context, with the code of the kernels that a run loads.

# NCCL's buffers for one channel to one peer: 10 MiB to receive, and 2 MiB to send.
CONNECTION_BYTES = 12 * MIB
COLLECTIVE_CONNECTIONS = 4  # On each channel: one in the ring, and up to three in the tree.
SWITCH_BYTES = 256 * MIB  # For sums in an NVSwitch, from compute capability 9 on.
FASTEST_PCIE = 64  # GB/s. A faster link is NVLink.


class Channels(NamedTuple):
    collective: int
    to_each_peer: int


OVER_NVLINK = Channels(collective=24, to_each_peer=32)
OVER_PCIE = Channels(collective=4, to_each_peer=2)


def workspace_bytes(gpu: GpuSpec) -> int:
    """What torch sets aside for cuBLAS, through the caching allocator."""
    return 32 * MIB if gpu.capability >= 9 else 8 * MIB


def nccl_bytes(
    gpu: GpuSpec,
    shards: int,
    others: tuple[int, ...],
    all_to_all: bool,
    neighbours: Iterable[int] = (),
) -> int:
    """NCCL's buffers if it connects every channel that it may, as it does by default.

    Args:
        shards: The number of ranks that a weight is sharded over.
        others: The sizes of the mesh's other dimensions.
        all_to_all: Whether any gradient goes direct.
        neighbours: The sizes of the groups that exchange tokens, and do nothing else.
    """
    has_nvlink = gpu.link > FASTEST_PCIE
    channels = OVER_NVLINK if has_nvlink else OVER_PCIE
    communicators = sum(size > 1 for size in (shards, *others))
    if communicators > 1:
        communicators += 1  # That of all ranks.
    connections = COLLECTIVE_CONNECTIONS
    if shards <= GPUS_PER_NODE and communicators == 1:
        connections -= 1  # Within a node the tree is a chain, so a rank has one neighbour less.
    per_communicator = channels.collective * connections * CONNECTION_BYTES
    if has_nvlink and gpu.capability >= 9:
        per_communicator += SWITCH_BYTES
    peers = min(shards, GPUS_PER_NODE) - 1 if all_to_all else 0
    peers += sum(min(size, GPUS_PER_NODE) - 1 for size in neighbours)
    return communicators * per_communicator + peers * channels.to_each_peer * CONNECTION_BYTES
