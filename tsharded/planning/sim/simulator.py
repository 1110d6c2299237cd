"""Runs two training steps through `shard` and `AdamW` as one rank, and measures the second.

The allocator's reserve alone is measured over both steps: the first puts the optimizer's state into
the holes between its tensors, and that decides where later tensors fit.
"""

import math
import random
import warnings
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from tsharded._compat._dispatch import backward
from tsharded._compat._tensors import no_torch_function
from tsharded._compat.foreign import te_class_names
from tsharded.api import shard
from tsharded.config.options import Precision
from tsharded.expert_parallel.select import largest_size
from tsharded.experts.matmuls import has_grouped_kernel
from tsharded.fp8.select import choose, why_no_grouped_matmul
from tsharded.hooks.contexts import no_sync
from tsharded.hooks.module import runtimes_in, state_of
from tsharded.interop import _experts
from tsharded.nf4 import select as nf4_select
from tsharded.optim.adamw import AdamW
from tsharded.params import validate
from tsharded.params.keep_fp32 import choose_kept
from tsharded.params.partition import partition
from tsharded.params.skipped import find_skipped, too_large_for_root
from tsharded.planning.gpus import GpuSpec
from tsharded.planning.hf_models import batch_for, head_of
from tsharded.planning.reserve import CONTEXT_BYTES, nccl_bytes
from tsharded.planning.result import Units, list_units
from tsharded.planning.sim.cuda_ops import AsOnCuda
from tsharded.planning.sim.dispatch_mode import META, CachedResult, SimulatedDevice
from tsharded.planning.sim.fake_comm import fake_mesh
from tsharded.planning.sim.kernels import FakeKernels
from tsharded.planning.sim.meta_model import MetaModel
from tsharded.planning.sim.placement import reserved_bytes
from tsharded.planning.sim.repeated_blocks import RepeatedBlocks, find_repeated_blocks
from tsharded.planning.sim.timeline import Allocation, Kind, Timeline, Totals
from tsharded.pytree import find_tensors, map_tensors
from tsharded.shards.encoded import stored_in
from tsharded_kernels.registry import standing_in


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The arguments of `plan` that the search for alternatives may change."""

    world_size: int
    batch_size: int
    accumulate: int
    precision: Precision
    state: str
    options: Mapping[str, Any]  # The other keywords of `shard`.
    replicas: int
    tensor: int
    stages: int

    @property
    def data_parallel_size(self) -> int:
        """The number of ranks that get different sequences."""
        return self.world_size // (self.tensor * self.stages * self.context_parallel)

    @property
    def expert_parallel(self) -> int:
        return self.options["expert_parallel"]

    @property
    def context_parallel(self) -> int:
        return self.options["context_parallel"]

    @property
    def shard_size(self) -> int:
        """The number of ranks that a weight is sharded over."""
        return self.world_size // (self.tensor * self.stages * self.replicas)

    @property
    def local_batch_size(self) -> int:
        """The first rank's sequences in a step. No other rank has more."""
        return math.ceil(self.batch_size / self.data_parallel_size)

    @property
    def microbatches(self) -> int:
        return min(self.accumulate, self.local_batch_size)

    @property
    def microbatch_size(self) -> int:
        return math.ceil(self.local_batch_size / self.microbatches)


class Estimate(NamedTuple):
    """What a simulation found, for one GPU and one step."""

    memory: dict[Kind, int]  # At the peak.
    reserve: dict[str, int]  # What the GPU spends beside that.
    host_bytes: int
    totals: Totals
    units: list[Units]
    notes: list[str]

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def reserve_bytes(self) -> int:
        return sum(self.reserve.values())

    @property
    def needed_bytes(self) -> int:
        return self.peak_bytes + self.reserve_bytes


class Simulator:
    """Simulates one model on one kind of GPU, for any `RunConfig`. It only reads the model."""

    def __init__(
        self,
        model: nn.Module,
        units: Any,
        precision: Precision,
        gpu: GpuSpec,
        seq_len: int | None,
        inputs: Any,
    ) -> None:
        if any(map(state_of, model.modules())):
            raise ValueError("this model is already sharded. Plan it first, or plan its config.")
        if any(map(te_class_names, model.modules())):
            raise ValueError("Transformer Engine's modules need a GPU, so they cannot be planned.")
        validate.check_shardable(model)
        self.gpu = gpu
        self._model = model
        self._seq_len = seq_len
        self._inputs = inputs
        self._partition = partition(model, units)
        # Whether `shard` may choose the meta model's units itself. That model has fewer blocks, so
        # a tower that is too large for the real model's root unit might be put into its root.
        self._auto_units = isinstance(units, str) and not too_large_for_root(find_skipped(model))
        self._fp32 = choose_kept(model, self._partition, precision)
        nf4 = nf4_select.choose(self._partition, precision, self._fp32)
        # A run that does not fuse them leaves the experts in bf16 by itself.
        experts = [] if why_no_grouped_matmul(gpu.capability) else self._partition.paths
        self._fp8 = choose(model, self._partition, precision, self._fp32, nf4, META, experts)
        # Whether the search may try `frozen="nf4"`. It would take fp8's layers away.
        self.can_quantize = precision.fp8 is None and bool(
            nf4_select.quantizable(self._partition, self._fp32)
        )
        self._stacks: dict[int, list[RepeatedBlocks]] = {}  # By the depth of the prefetch.
        self._cache: dict[Hashable, CachedResult] = {}
        if inputs is None:
            batch_for(model, 1, seq_len)  # Raises now if no batch can be made for this model.

    def largest_expert_parallel(self, ranks: int, most: int) -> int:
        return largest_size(self._model, ranks, most)

    def simulate(self, config: RunConfig, in_flight: int = 1) -> Estimate:
        """Simulate a step in which `in_flight` microbatches go forward before any goes backward."""
        # Uploads run ahead of the all-gathers, and so do those of dealt experts.
        prefetch = 2 if config.options["offload"] or config.expert_parallel > 1 else 1
        if prefetch not in self._stacks:
            self._stacks[prefetch] = list(
                find_repeated_blocks(self._model, self._partition, self._fp32, self._fp8, prefetch)
            )
        if self._stacks[prefetch]:
            # A model may fail in any way on a `SkippedBlock`. If skipping blocks was not the
            # cause, the whole model raises the error again below.
            with suppress(Exception):
                return self._simulate(config, self._stacks[prefetch], in_flight)
            self._stacks[prefetch] = []
        return self._simulate(config, [], in_flight)

    def _simulate(
        self, config: RunConfig, stacks: list[RepeatedBlocks], in_flight: int
    ) -> Estimate:
        device = SimulatedDevice(self.gpu, self._cache)
        timeline = device.timeline
        # One microbatch beyond those in flight shows the steady state. The rest repeat it.
        simulated = min(config.microbatches, in_flight + 1)
        with standing_in(FakeKernels(device)):
            meta = MetaModel(self._model, stacks, device)
            model = meta.model
            batch = self._batch(config, device)
            self._shard(meta, config, device)
            if not has_grouped_kernel(self.gpu.capability):  # The meta device cannot show that.
                _experts.hand_back(model)
            uncalled = _watch_optional_blocks(meta.counterparts(self._partition.blocks), model)
            optimizer = AdamW(model.parameters(), state=config.state, max_grad_norm=1.0)
            if not config.options["fuse_loss"]:  # A head that has a hook computes all logits.
                _label_logits(device, model)
            _label_state(device, meta, optimizer, config)

            with device, AsOnCuda(self.gpu):
                # The first step makes the optimizer's state, and teaches the schedule its order.
                _run_microbatches(model, batch, config, timeline, in_flight=1, count=1)
                meta.repeat_periods()
                _label_state(device, meta, optimizer, config)
                optimizer.step()
                optimizer.zero_grad()

                timeline.start_measuring()
                forward_ends = _run_microbatches(
                    model, batch, config, timeline, min(in_flight, simulated), simulated
                )
                meta.repeat_periods()
                _label_state(device, meta, optimizer, config)
                optimizer.step()
                step_end = timeline.position

        memory = timeline.peak_memory(step_end)
        host_bytes = memory.pop(Kind.HOST)
        totals = _step_totals(timeline, forward_ends, step_end, config.microbatches - simulated)
        (runtime,) = runtimes_in(model, "plan")
        copies = {path: meta.copies.get(module, 1) for path, module in model.named_modules()}
        units = list_units([unit.for_calls for unit in runtime.units], copies)
        reserve = {
            "allocator": max(0, reserved_bytes(timeline) - sum(memory.values())),
            "NCCL": _nccl_bytes(self.gpu, config, any(u.transport != "packed" for u in units)),
            "CUDA context": CONTEXT_BYTES,
        }
        return Estimate(memory, reserve, host_bytes, totals, units, _notes(device, model, uncalled))

    def _shard(self, meta: MetaModel, config: RunConfig, device: SimulatedDevice) -> None:
        # `shard` takes a finished `ShardMesh` too, though its signature does not offer that.
        mesh: Any = fake_mesh(device, config.shard_size, config.tensor, config.replicas)
        units: Any = "auto" if self._auto_units else meta.counterparts(self._partition.units)
        precision = meta.precision(config.precision, self._fp32, self._fp8)
        options = dict(config.options)
        if head_of(meta.model) is None and options["fuse_loss"] is True:
            options["fuse_loss"] = False
        if config.tensor > 1 and options["fuse"] is True:  # `shard` cannot see that it is split.
            options["fuse"] = False
        shard(meta.model, mesh=mesh, units=units, precision=precision, **options)

    def _batch(self, config: RunConfig, device: SimulatedDevice) -> Any:
        if self._inputs is None:
            with device:
                return batch_for(self._model, config.microbatch_size, self._seq_len)
        return map_tensors(lambda t: device.upload(t).requires_grad_(t.requires_grad), self._inputs)


def _nccl_bytes(gpu: GpuSpec, config: RunConfig, all_to_all: bool) -> int:
    others = (config.replicas, config.tensor, config.stages)
    # Both kinds of neighbours share a communicator if they are the same ranks.
    neighbours = {config.expert_parallel, config.context_parallel}
    total = nccl_bytes(gpu, config.shard_size, others, all_to_all, neighbours)
    if config.expert_parallel > 1:  # The ranks that gather the same experts have one too.
        total += nccl_bytes(gpu, config.shard_size // config.expert_parallel, (), all_to_all)
    return total


def _run_microbatches(
    model: nn.Module, batch: Any, config: RunConfig, timeline: Timeline, in_flight: int, count: int
) -> list[int]:
    """Run `count` microbatches forward and backward, as `tsharded train` or a 1F1B stage does.

    Returns the timeline's position after the first `in_flight` forwards, and after each later one.
    """
    (runtime,) = runtimes_in(model, "plan")
    with runtime.cache.keep_gathered() if config.stages > 1 else nullcontext():
        losses = deque(_loss(model, batch) for _ in range(in_flight))
        forward_ends = [timeline.position]
        for remaining in reversed(range(count)):
            if remaining:
                with no_sync(model, replicas_only=config.stages == 1):
                    backward(losses.popleft())
            else:
                backward(losses.popleft())
            if len(losses) < remaining:
                losses.append(_loss(model, batch))
                forward_ends.append(timeline.position)
    runtime.cache.end_reuse()
    return forward_ends


def _step_totals(
    timeline: Timeline, forward_ends: list[int], step_end: int, more_microbatches: int
) -> Totals:
    """The totals of the simulated step, with so many more microbatches in the steady state.

    One such microbatch costs what lies between the first and the last of `forward_ends`.
    """
    *after_forwards, after_step = timeline.totals([*forward_ends, step_end])
    columns = zip(after_step, after_forwards[0], after_forwards[-1], strict=True)
    return Totals(*(total + more_microbatches * (end - start) for total, start, end in columns))


def _loss(model: nn.Module, batch: Any) -> torch.Tensor:
    """Run forward. Returns the model's loss, or else a scalar that depends on all its outputs."""
    if isinstance(batch, Mapping):
        output = model(**batch)
    elif isinstance(batch, tuple | list):
        output = model(*batch)
    else:
        output = model(batch)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = [t for t in find_tensors(output if loss is None else loss) if t.requires_grad]
    if not tensors:
        raise ValueError("no output of the model needs a gradient, so there is nothing to train.")
    return sum((tensor.mean().real for tensor in tensors[1:]), tensors[0].mean().real)


def _label_logits(device: SimulatedDevice, model: nn.Module) -> None:
    """Have the output of a language model's head counted as logits."""
    head = head_of(model)
    if head is not None:
        head.register_forward_hook(
            lambda _, __, output: device.label(find_tensors(output), Kind.LOGITS)
        )


def _label_state(
    device: SimulatedDevice, meta: MetaModel, optimizer: AdamW, config: RunConfig
) -> None:
    """Set the kind of each tensor that belongs to a module, and for how many blocks it stands."""
    seen: set[Allocation] = set()
    with no_torch_function():
        for module in meta.model.modules():
            copies = meta.copies.get(module, 1)
            for tensor, kind in _state_of_module(module, optimizer):
                allocation = device.allocation(stored_in(tensor))
                offloaded = config.options["offload"] and kind is not Kind.BUFFERS
                allocation.kind = Kind.HOST if offloaded else kind
                # A tensor that a repeated block shares with another block exists only once.
                allocation.copies = min(copies, allocation.copies) if allocation in seen else copies
                seen.add(allocation)


def _state_of_module(module: nn.Module, optimizer: AdamW) -> Iterator[tuple[torch.Tensor, Kind]]:
    for buffer in module.buffers(recurse=False):
        yield buffer, Kind.BUFFERS
    for param in module.parameters(recurse=False):
        yield param, Kind.SHARDS
        if param.grad is not None:
            yield param.grad, Kind.GRADIENTS
        for tensor in find_tensors(optimizer.state.get(param)):
            yield tensor, Kind.OPTIMIZER


def _watch_optional_blocks(blocks: list[nn.Module], model: nn.Module) -> dict[nn.Module, str]:
    """Return the paths of the blocks that a batch may never call, such as a vision tower's.

    A hook removes each block from the result once it is called.
    """
    optional = find_skipped(model).intersection(blocks)
    uncalled = {module: path for path, module in model.named_modules() if module in optional}

    def note_call(module: nn.Module, _: Any) -> None:
        uncalled.pop(module, None)

    for block in optional:
        block.register_forward_pre_hook(note_call)
    return uncalled


def _notes(device: SimulatedDevice, model: nn.Module, uncalled: dict[nn.Module, str]) -> list[str]:
    """Say what the simulation had to assume."""
    notes = []
    without_grad = [
        path
        for path, param in model.named_parameters()
        if param.requires_grad and param.grad is None
    ]
    if without_grad:
        notes.append(_unreached(without_grad, lack="gradient or optimizer state"))
    elif uncalled:  # They are in the root, and get gradients from the ranks that do call them.
        notes.append(_unreached(list(uncalled.values()), lack="activations"))
    if device.values.guessed:
        notes.append("The model branches on values that a plan cannot know. Zeros stood for them.")
    return notes


def _unreached(paths: list[str], lack: str) -> str:
    others = " and others" if len(paths) > 1 else ""
    return (
        f"The batch does not reach '{paths[0]}'{others}, so they have no {lack} here. In Python, "
        "`inputs` gives a batch that does."
    )


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Isolate a simulation from the caller's random state, autograd settings and default device."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield
