"""Runs two training steps through `shard` and `AdamW` as one rank, and measures the second.

Only the allocator's reserve takes both: the first leaves the optimizer's state in its holes.
"""

import random
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from tsharded._compat._dispatch import backward
from tsharded._compat._dtensor import local
from tsharded._compat._tensors import no_torch_function
from tsharded._compat.foreign import te_class_names
from tsharded.api import no_sync, shard
from tsharded.config.options import Precision
from tsharded.fp8.select import choose
from tsharded.hooks.module import runtimes_in, state_of
from tsharded.optim.adamw import AdamW
from tsharded.params import validate
from tsharded.params.keep_fp32 import choose_kept
from tsharded.params.partition import partition
from tsharded.params.skipped import find_skipped, too_large_for_root
from tsharded.planning.gpus import GpuSpec
from tsharded.planning.hf_models import batch_for, head_of
from tsharded.planning.reserve import CONTEXT, nccl_bytes
from tsharded.planning.result import Units, list_units
from tsharded.planning.sim.cuda_ops import AsOnCuda
from tsharded.planning.sim.dispatch_mode import META, SimulatedDevice
from tsharded.planning.sim.fake_comm import fake_mesh
from tsharded.planning.sim.kernels import FakeKernels
from tsharded.planning.sim.meta_model import MetaModel
from tsharded.planning.sim.placement import reserved_bytes
from tsharded.planning.sim.repeated_blocks import RepeatedBlocks, find_repeated_blocks
from tsharded.planning.sim.timeline import Allocation, Kind, Timeline, Totals
from tsharded.pytree import find_tensors, map_tensors
from tsharded_kernels.registry import standing_in


@dataclass(frozen=True)
class RunConfig:
    """What a search may change."""

    world_size: int
    batch_size: int
    accumulate: int
    precision: Precision
    state: str
    options: Mapping[str, Any]  # The rest of `shard`'s.
    replicas: int = 1
    tensor: int = 1
    stages: int = 1

    @property
    def readers(self) -> int:
        """The ranks that have different rows."""
        return self.world_size // (self.tensor * self.stages)

    @property
    def rows(self) -> int:
        """Of the first rank, in a step."""
        return -(-self.batch_size // self.readers)

    @property
    def parts(self) -> int:
        return min(self.accumulate, self.rows)


class Estimate(NamedTuple):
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
    """Of one model on one card. The model itself is only read."""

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
        self.gpu, self._model, self._seq_len, self._inputs = gpu, model, seq_len, inputs
        self._partition = partition(model, units)
        # The double has fewer blocks, so a tower that is too large for the root might fit there.
        self._auto = isinstance(units, str) and not too_large_for_root(find_skipped(model))
        self._kept = choose_kept(model, self._partition, precision)
        self._fp8 = choose(model, self._partition, precision, self._kept, META)
        self._runs: dict[int, list[RepeatedBlocks]] = {}
        self._results: dict[Any, Any] = {}
        if inputs is None:
            batch_for(model, 1, seq_len)  # Its errors are the caller's to fix.

    def __call__(self, config: RunConfig, in_flight: int = 1) -> Estimate:
        """`in_flight` parts of the batch go forward before the first goes backward."""
        ahead = 2 if config.options["offload"] else 1
        if ahead not in self._runs:
            self._runs[ahead] = list(
                find_repeated_blocks(self._model, self._partition, self._kept, self._fp8, ahead)
            )
        if self._runs[ahead]:
            # If skipping blocks was not the cause, the whole model raises the error again.
            with suppress(Exception):
                return self._simulate(config, self._runs[ahead], in_flight)
            self._runs[ahead] = []
        return self._simulate(config, [], in_flight)

    def _simulate(self, config: RunConfig, runs: list[RepeatedBlocks], in_flight: int) -> Estimate:
        device = SimulatedDevice(self.gpu, self._results)
        timeline = device.timeline
        with standing_in(FakeKernels(device).suite()):
            mesh: Any = fake_mesh(
                device, config.readers // config.replicas, config.tensor, config.replicas
            )
            meta, batch = MetaModel(self._model, runs, device), self._batch(config, device)
            model = meta.model
            units: Any = "auto" if self._auto else meta.kept(self._partition.units)
            precision = meta.precision(config.precision, self._kept, self._fp8)
            shard(model, mesh=mesh, units=units, precision=precision, **config.options)
            uncalled = _watch_skipped_blocks(meta.kept(self._partition.blocks), model)
            optimizer = AdamW(model.parameters(), state=config.state, max_grad_norm=1.0)
            if (head := head_of(model)) is not None and not isinstance(head, nn.Identity):
                head.register_forward_hook(
                    lambda _, __, output: device.label(find_tensors(output), Kind.LOGITS)
                )
            _label(device, meta, optimizer, config.options["offload"])

            with device, AsOnCuda(self.gpu):
                # The first step makes the optimizer's state, and teaches the schedule its order.
                _train(model, batch, config, timeline, 1, 1)
                for marks in meta.marks:
                    marks.extend()
                _label(device, meta, optimizer, config.options["offload"])
                optimizer.step()
                optimizer.zero_grad()
                timeline.start_measuring()
                count = min(config.parts, in_flight + 1)  # The rest are like the one between laps.
                laps = _train(model, batch, config, timeline, min(in_flight, count), count)
                for marks in meta.marks:
                    marks.extend()
                _label(device, meta, optimizer, config.options["offload"])
                optimizer.step()
                laps.append(len(timeline.records))

        memory, (*parts, whole) = timeline.replay(laps)
        sums, more = zip(whole, parts[0], parts[-1], strict=True), config.parts - count
        totals = Totals(*(total + more * (end - start) for total, start, end in sums))
        (runtime,) = runtimes_in(model, "plan")
        copies = {path: meta.copies.get(module, 1) for path, module in model.named_modules()}
        on_host, listed = memory.pop(Kind.HOST), list_units(runtime.units, copies)
        reserve = {
            "allocator": max(0, reserved_bytes(timeline) - sum(memory.values())),
            "NCCL": nccl_bytes(
                self.gpu,
                shards=mesh.shard.size,
                others=(config.replicas, config.tensor, config.stages),
                all_to_all=any(units.transport != "packed" for units in listed),
            ),
            "CUDA context": CONTEXT,
        }
        return Estimate(memory, reserve, on_host, totals, listed, _notes(device, meta, uncalled))

    def _batch(self, config: RunConfig, device: SimulatedDevice) -> Any:
        if self._inputs is None:
            with device:
                return batch_for(self._model, -(-config.rows // config.parts), self._seq_len)
        return map_tensors(lambda t: device.upload(t).requires_grad_(t.requires_grad), self._inputs)


def _train(
    model: nn.Module, batch: Any, config: RunConfig, timeline: Timeline, ahead: int, count: int
) -> list[int]:
    """Take `count` parts, as `tsharded train` or a pipeline stage does.

    Returns where on the tape each forward ended, from number `ahead` on.
    """
    (runtime,) = runtimes_in(model, "plan")
    runtime.keeping = config.stages > 1
    losses = deque(_loss(model, batch) for _ in range(ahead))
    laps = [len(timeline.records)]
    for left in reversed(range(count)):
        with no_sync(model, replicas_only=config.stages == 1) if left else nullcontext():
            backward(losses.popleft())
        if len(losses) < left:
            losses.append(_loss(model, batch))
            laps.append(len(timeline.records))
    runtime.keeping = False
    runtime.drop_recent()
    return laps


def _loss(model: nn.Module, batch: Any) -> torch.Tensor:
    """The model's own, or else one that reaches all its outputs and takes no memory."""
    if isinstance(batch, Mapping):
        output = model(**batch)
    else:
        output = model(*batch) if isinstance(batch, tuple | list) else model(batch)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = [t for t in find_tensors(output if loss is None else loss) if t.requires_grad]
    if not tensors:
        raise ValueError("no output of the model needs a gradient, so there is nothing to train.")
    return sum((tensor.mean().real for tensor in tensors[1:]), tensors[0].mean().real)


def _label(device: SimulatedDevice, meta: MetaModel, optimizer: AdamW, offload: bool) -> None:
    """Say what the tensors are that belong to a module, and for how many modules they stand."""
    copies: dict[Allocation, int] = {}
    with no_torch_function():
        for module in meta.model.modules():
            owned: list[Any] = [(buffer, Kind.BUFFERS) for buffer in module.buffers(recurse=False)]
            for param in module.parameters(recurse=False):
                owned += [(param, Kind.SHARDS), (param.grad, Kind.GRADIENTS)]
                owned += [(t, Kind.OPTIMIZER) for t in find_tensors(optimizer.state.get(param))]
            for tensor, kind in owned:
                if tensor is not None:
                    allocation = device.allocation(local(tensor))
                    # What a block shares with another block is held once.
                    own = meta.copies.get(module, 1)
                    copies[allocation] = min(own, copies.get(allocation, own))
                    allocation.copies = copies[allocation]
                    allocation.kind = Kind.HOST if offload and kind is not Kind.BUFFERS else kind


def _watch_skipped_blocks(blocks: list[nn.Module], model: nn.Module) -> dict[nn.Module, str]:
    """The paths of the blocks that a batch may pass by. Each is removed once it is called."""
    watched = find_skipped(model).intersection(blocks)
    uncalled = {module: path for path, module in model.named_modules() if module in watched}

    def note_call(module: nn.Module, _: Any) -> None:
        uncalled.pop(module, None)

    for block in watched:
        block.register_forward_pre_hook(note_call)
    return uncalled


def _notes(device: SimulatedDevice, meta: MetaModel, uncalled: dict[nn.Module, str]) -> list[str]:
    notes = []
    idle = [
        path
        for path, param in meta.model.named_parameters()
        if param.requires_grad and param.grad is None
    ]
    if idle:
        notes.append(
            f"The batch does not reach '{idle[0]}'{' and others' * (len(idle) > 1)}, so they have "
            "no gradient or optimizer state here. In Python, `inputs` gives a batch that does."
        )
    elif uncalled:  # They are in the root, and get gradients from the ranks that do call them.
        notes.append(
            f"The batch does not reach '{next(iter(uncalled.values()))}'"
            f"{' and others' * (len(uncalled) > 1)}, so they have no activations here. In Python, "
            "`inputs` gives a batch that does."
        )
    if device.values.guessed:
        notes.append("The model branches on values that a plan cannot know. Zeros stood for them.")
    return notes


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """The caller's random state, autograd settings and default device neither matter nor change."""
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
