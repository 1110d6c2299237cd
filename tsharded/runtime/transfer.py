"""The interface of transfers, which are the steps of a weight's way to compute and of its way back.

Each unit has two chains of them. Its gather chain ends in `AllGather`, and its reduce chain starts
with `ReduceScatter`. Features add links: offload/transfers.py one to each chain, and hsdp.py one
to the second. A *job* is one trip of one unit along a chain.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, NamedTuple, Self, TypeVar

import torch

from tsharded._compat import _dtensor
from tsharded.comm.streams import Handles
from tsharded.params.param import ShardedParam
from tsharded.runtime.formats import GatherLayout
from tsharded.runtime.gradients import Grads, placed_grad
from tsharded.runtime.tags import CollectiveTagger
from tsharded.runtime.weight_cache import GatheredWeights, WeightCache
from tsharded_kernels.registry import KernelSet


class GatherJob:
    """A unit's weights on their way from the masters to its modules."""

    def __init__(self, layout: GatherLayout) -> None:
        self.layout = layout
        self.unit = layout.unit
        # Set by a transfer whose copies of the masters the next transfer should read.
        self.copies: list[torch.Tensor] | None = None
        # The weights to fill. A prefetch has none until its unit's turn comes, and meanwhile only
        # a guess of whether they will be refillable.
        self.weights: GatheredWeights | None = None
        self.expects_refillable = False

    def shards(self) -> list[torch.Tensor]:
        """This rank's rows of each parameter, as the transfers so far have left them."""
        if self.copies is not None:
            return self.copies
        return list(map(_dtensor.shard_in, self.layout.masters))


class GradJob:
    """A unit's gradients on their way from autograd to the masters."""

    def __init__(
        self, layout: GatherLayout, grads: Grads, accumulate: bool, beside_masters: bool
    ) -> None:
        """`layout` is only to say which unit this is."""
        self.unit = layout.unit
        self.path = layout.path
        self.mesh = layout.mesh
        self.params = list(grads)
        self.whole_grads = grads  # The first transfer takes these, and makes shards of them.
        self.are_fp32_sums = False  # Whether they include what `no_sync` has added up.
        self.accumulate = accumulate  # Whether the result is added to `.grad`, or left in `shards`.
        self.beside_masters = beside_masters  # False while they are on another device.
        self.shards: dict[ShardedParam, torch.Tensor] = {}

    @property
    def in_grad(self) -> bool:
        """Whether transfers work on `.grad` itself, which saves a copy of every gradient."""
        return self.accumulate and self.beside_masters

    def shard_of(self, param: ShardedParam) -> torch.Tensor | None:
        """This rank's rows of the gradient so far, to be changed in place."""
        if not self.in_grad:
            return self.shards.get(param)
        if param.master.grad is None:
            return None
        return _dtensor.local(placed_grad(param.master))

    def set_shard(self, param: ShardedParam, shard: torch.Tensor) -> None:
        if self.in_grad:
            param.master.grad = _dtensor.distribute_like(shard, param.master)
        else:
            self.shards[param] = shard


class Context(NamedTuple):
    """What the runtime offers to its transfers."""

    kernels: KernelSet
    cache: WeightCache
    tagger: CollectiveTagger


class Work(ABC):
    """One transfer of one job. It owns its buffers. See Note [Streams] in schedule.py.

    The runtime calls its methods in the order below, with autograd off, and adds all waits.
    """

    bytes_sent = 0  # By this rank to the others, for `stats`.

    @abstractmethod
    def prepare(self) -> None:
        """Allocate the buffers and fill the inputs. This runs on the compute stream."""

    @abstractmethod
    def launch(self, async_op: bool) -> Handles:
        """Start the collectives or copies, on the transfer's own stream. Allocate nothing."""

    @abstractmethod
    def finish(self) -> None:
        """Hand the result to the job. A wrong prefetch and an error both skip this step."""

    def release(self) -> None:  # noqa: B027
        """Clean up. This always runs, once no stream uses the buffers any more."""


Job = TypeVar("Job", GatherJob, GradJob)


class Transfer(ABC, Generic[Job]):
    """One link of a chain. Units that share this object take turns: see `Schedule`."""

    name: str  # Of its stream. Also of the profiler's range for `launch`.
    prepare_name: str  # Of the profiler's ranges for `prepare` and `finish`.
    finish_name: str
    # If False, there is nothing to wait for. `launch` is skipped, and nothing starts early.
    overlaps = True
    # Whether its stream reads masters, or writes gradients, in host memory. The host then waits
    # for that stream before it touches them.
    uses_host_memory = False

    @abstractmethod
    def new_work(self, job: Job, context: Context) -> Work: ...

    def drained(self) -> None:
        """No more work is coming soon, so free any buffer that is kept from one job to the next."""

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        """A copy of a model starts with no cached buffers or kernels."""
        return type(self), ()


class GatherTransfer(Transfer[GatherJob]):
    """A link of a gather chain."""


class GradTransfer(Transfer[GradJob]):
    """A link of a reduce chain."""

    # Whether running it once on the sum of several backwards gives the same as running it on each.
    # `no_sync(replicas_only=True)` then leaves it, and the rest of the chain, for a later backward.
    can_be_postponed = False

    def __init__(self) -> None:
        # By unit, the parameters whose `.grad` it has yet to run on. Its next work takes them.
        self.postponed: dict[int, dict[ShardedParam, None]] = {}

    def postpone(self, unit: int, params: list[ShardedParam]) -> None:
        self.postponed.setdefault(unit, {}).update(dict.fromkeys(params))

    def after_backward(self, masters: Sequence[torch.Tensor]) -> None:
        """The gradients of a unit's `masters` are about to be seen by the user."""
