"""What a gather of a unit carries, and the memory that it fills. fp8 plugs in here."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from tsharded._compat import _tensors
from tsharded.params.param import ShardedParam, as_real
from tsharded.runtime.identity import IdentitySnapshot
from tsharded.runtime.layout import place
from tsharded_kernels.registry import KernelSet


class Landing(NamedTuple):
    """Bytes that one all-gather fills in place."""

    flat: torch.Tensor
    buffer: torch.Tensor  # The same, with a row for each rank.
    slot: torch.Tensor  # This rank's row.

    @staticmethod
    def over(flat: torch.Tensor, rank: int, world: int) -> "Landing":
        buffer = flat.view(world, -1)
        return Landing(flat, buffer, buffer[rank])


class Landings(tuple[Landing, ...]):
    """One for each span of a cargo: the unit's buffer, or its own if it goes direct."""

    @cached_property
    def slots(self) -> list[torch.Tensor]:
        return [landing.slot for landing in self]

    @cached_property
    def operands(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The outputs and inputs of the all-gathers."""
        distinct = {id(landing): landing for landing in self}.values()
        return [landing.flat for landing in distinct], [landing.slot for landing in distinct]


class GatheredStorage:
    """Of one gathered weight.

    Autograd saves `tensor`, so freeing it means shrinking its storage to nothing, and backward
    refills the very same storage.
    """

    own_landing: Landing | None = None
    editable = True

    def __init__(self, param: ShardedParam, device: torch.device) -> None:
        self.param = param
        self.tensor = torch.empty(param.shape, dtype=param.dtype, device=device)
        self.saved = [self.tensor]  # What a graph may have saved for it.
        self.data = self.tensor.data  # Autograd does not see writes to this.
        storage = _tensors.ResizableStorage(self.tensor, freed_message(param.path))
        self.free: Callable[[], None] = storage.free
        self.restore: Callable[[], None] = storage.restore

    def landing(self, rank: int, world: int) -> Landing | None:
        """Where a direct gather can fill the weight in place."""
        if self.own_landing is None:
            self.own_landing = Landing.over(self.data.view(-1).view(torch.uint8), rank, world)
        return self.own_landing

    def refusal(self) -> RuntimeError:
        """For a write that reached the gathered weight, and cannot be replayed on the master."""
        return RuntimeError(
            f"'{self.param.path}' is gathered in {self.param.dtype}, and was written to in a way "
            "that tsharded cannot repeat on its master: by a torch function, in compiled code or "
            "under tensor parallelism. The master is unchanged. Use the weight's own methods or "
            "its `.data` in eager code, or edit it outside forward and `tsharded.gathered`."
        )


def freed_message(path: str) -> str:
    return (
        f"the gathered weight '{path}' was read after it was freed. Return what its module "
        "computes from it instead of keeping it elsewhere, or run the module inside "
        "`with tsharded.gathered(module):`."
    )


class GatherLayout:
    """Each parameter of a unit, in its compute dtype.

    `layout` has a span for each parameter, and then for whatever else travels.
    """

    def __init__(self, params: Sequence[ShardedParam], world: int) -> None:
        self.params, self.masters = tuple(params), [param.master for param in params]
        self.layout = place([(p.shape, p.dtype.itemsize, p.direct) for p in params], world)
        self.direct = [index for index, param in enumerate(params) if param.direct]
        self._complex = any(param.dtype.is_complex for param in params)
        self._shards = IdentitySnapshot()  # Those that `_cast` was made for.
        self._cast: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cast": None}

    def allocate(self, device: torch.device) -> list[GatheredStorage]:
        """One for each parameter."""
        return [GatheredStorage(param, device) for param in self.params]

    def masters_changed(self) -> None:
        """Forget anything that was derived from the masters earlier in this pass."""

    def pack(self, shards: list[torch.Tensor], landings: Landings, kernels: KernelSet) -> None:
        """`shards` are this rank's masters, or copies of them, on the device."""
        if not self._shards.are(shards):
            self._cast = kernels.cast_pack(list(map(packed_dtype, self.params)), self.layout.spans)
            self._shards = IdentitySnapshot(shards)
        self._cast(list(map(as_real, shards)) if self._complex else shards, landings.slots)

    def unflatten(self, landings: Landings, memories: Sequence[Any], kernels: KernelSet) -> None:
        copies = [
            (landing.buffer, span, memory.data)
            for landing, span, memory in zip(landings, self.layout.spans, memories, strict=True)
            if landing is not memory.own_landing
        ]
        if copies:
            kernels.unflatten(*zip(*copies, strict=True))


def packed_dtype(param: ShardedParam) -> torch.dtype:
    return torch.float32 if param.dtype.is_complex else param.dtype
