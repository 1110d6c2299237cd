"""Treats the meta device as a GPU, and records each operator's memory and modelled time."""

import weakref
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from tsharded._compat import _dispatch
from tsharded._compat._autograd import running_backward
from tsharded._compat._dispatch import Operator
from tsharded._compat._tensors import is_plain
from tsharded.comm.streams import COMPUTE
from tsharded.offload.transfers import DOWNLOAD, UPLOAD
from tsharded.planning.cost_model import (
    HOST_BANDWIDTH,
    MATMULS,
    bytes_of,
    copy_seconds,
    memory_bound_seconds,
    operator_seconds,
)
from tsharded.planning.gpus import GpuSpec
from tsharded.planning.reserve import workspace_bytes
from tsharded.planning.sim.constants import KnownValues, tensors_in
from tsharded.planning.sim.shape_cache import from_template, signature, to_template
from tsharded.planning.sim.timeline import Allocation, Communication, Kind, Timeline, Work
from tsharded.pytree import map_tensors

META = torch.device("meta")
_aten = torch.ops.aten


class _StorageTracker:
    """Keeps an `Allocation` at the size of its storage.

    The runtime frees weights by `storage.resize_(0)`, which is no operator, so a dispatch mode does
    not see it. A tracker therefore takes the place of that method on its storage. Only the storage
    refers to it, so `__del__` runs when the storage is freed.
    """

    def __init__(self, storage: torch.UntypedStorage, timeline: Timeline) -> None:
        self._storage = weakref.ref(storage)
        # The runtime caches a few constant tensors for good. They must not keep a timeline alive.
        self.timeline = weakref.ref(timeline)
        self.allocation = Allocation()
        timeline.resize(self.allocation, storage.nbytes())

    def __call__(self, size: int) -> Any:
        self._record(size)
        return torch.UntypedStorage.resize_(self._storage(), size)  # type: ignore[arg-type]

    def __del__(self) -> None:
        self._record(0)

    def _record(self, size: int) -> None:
        timeline = self.timeline()
        if timeline is not None:
            timeline.resize(self.allocation, size)


class CachedResult(NamedTuple):
    """What an operator gives for all inputs of the same shapes."""

    template: Any  # From `to_template`.
    seconds: float


class SimulatedDevice(_dispatch.DispatchMode):
    def __init__(self, gpu: GpuSpec, cache: dict[Hashable, CachedResult]) -> None:
        """Start an empty timeline. All simulations of one kind of GPU may share one `cache`."""
        super().__init__()
        self.gpu = gpu
        self.timeline = Timeline()
        self.values = KnownValues()
        self.stream = COMPUTE  # The current one.
        self._cache = cache
        self._workspace = Allocation(kind=Kind.SCRATCH)  # cuBLAS's, from the first matmul on.

    def allocation(self, tensor: torch.Tensor) -> Allocation:
        """The allocation behind `tensor`. The first call for a storage puts it on the timeline."""
        storage = tensor.untyped_storage()
        tracker = vars(storage).get("resize_")
        if tracker is None or tracker.timeline() is not self.timeline:
            tracker = _StorageTracker(storage, self.timeline)
            vars(storage)["resize_"] = tracker
        return tracker.allocation

    def label(self, tensors: Iterable[torch.Tensor | None], kind: Kind) -> None:
        """Say what the memory of `tensors` is used for."""
        for tensor in tensors:
            if tensor is not None:
                self.allocation(tensor).kind = kind

    def is_on_host(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta or self.allocation(tensor).kind is Kind.HOST

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on this device. Its values are known if it is small and comes from the CPU."""
        copy = torch.empty_like(tensor, device=META)
        self.allocation(copy)
        if tensor.is_cpu:
            self.values.set(copy, tensor.detach())
        return copy

    def move(self, size: float) -> None:
        """Record a kernel that reads and writes `size` bytes in all."""
        self.timeline.records.append(Work(memory_bound_seconds(self.gpu, size)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _dispatch.inferring_shapes():
            return func(*args, **kwargs)
        with _dispatch.no_function_modes():
            if func is _aten.index.Tensor and args[0].is_meta:
                args = (args[0], self._masks_as_indices(args[1]))
            inputs: list[torch.Tensor] = []
            key = (func, signature(args, inputs), signature(kwargs.items(), inputs))
            if types and not all(map(is_plain, inputs)):
                return NotImplemented  # The subclass turns it into plain operators.
            if _dispatch.only_reshapes(func):
                return func(*args, **kwargs)
            if _runs_on_host(inputs, kwargs.get("device")):
                return self._run_on_host(func, args, kwargs)
            if "device" in kwargs:  # The model may name a GPU itself.
                kwargs = kwargs | {"device": META}
            if _needs_values(func):
                result = self.values.run_on_cpu(func, args, kwargs)
                return map_tensors(self.upload, result)
            return self._run_on_device(func, args, kwargs, key, inputs)

    def _run_on_host(self, func: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.values.run_on_cpu(func, args, kwargs)
        if func is _aten.rand.default:
            # LayerDrop skips a layer if this is small. The peak is that of a step that skips none.
            result.fill_(0.999)
        return result

    def _masks_as_indices(self, indices: Sequence[Any]) -> list[Any]:
        """`indices`, with each mask as the positions that it selects."""
        result: list[Any] = []
        for index in indices:
            if _is_mask(index):
                result += map(self.upload, self.values.get(index).nonzero().unbind(1))
            else:
                result.append(index)
        return result

    def _run_on_device(
        self,
        func: Operator,
        args: Any,
        kwargs: dict[str, Any],
        key: Hashable,
        inputs: list[torch.Tensor],
    ) -> Any:
        cached = self._cache.get(key)
        if cached is not None:
            result = from_template(cached.template, inputs)
        elif func is _dispatch.GROUPED_MM:
            result = _grouped_mm(*args, **kwargs)
        elif func is _aten.addmm.dtype_out:  # On the meta device, torch 2.11 raises.
            result = kwargs["out"]
        else:
            result = func(*args, **kwargs)

        outputs = tensors_in(result)
        is_matmul = func.overloadpacket.__name__ in MATMULS
        # The head's gradient is made from the logits, and may happen to be as large.
        self._record_outputs([] if is_matmul else inputs, outputs)
        if is_matmul:
            self.timeline.resize(self._workspace, workspace_bytes(self.gpu))
        elif func is _aten.add.Tensor and _sums_gradients(inputs):
            self.allocation(result).adds_to = self.allocation(inputs[0])

        written = _dispatch.written_arguments(func)
        if written:
            arguments = _dispatch.named_arguments(func, args, kwargs)
            outputs = tensors_in([arguments.get(name) for name in written])
        if cached is None:
            arguments = _dispatch.named_arguments(func, args, kwargs)
            seconds = operator_seconds(self.gpu, func, arguments, inputs, outputs)
            cached = CachedResult(to_template(result, inputs), seconds)
            if "out" not in kwargs:  # The operator may resize `out`, which a template would not.
                self._cache[key] = cached
        self._record_time(cached.seconds, inputs, outputs)
        if outputs:
            self.values.propagate(func, args, kwargs, inputs, outputs)
        return result

    def _record_outputs(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> None:
        """Put the outputs' memory on the timeline.

        An output that is made from the logits and is about as large counts as logits too.
        """
        logits = [t for t in inputs if t.is_meta and self.allocation(t).kind is Kind.LOGITS]
        for output in outputs:
            if output.is_meta:
                allocation = self.allocation(output)
                if logits and 0.8 < output.numel() / max(1, logits[0].numel()) < 1.25:
                    allocation.kind = Kind.LOGITS

    def _record_time(
        self, seconds: float, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> None:
        """Record an operator that takes `seconds` if it runs on the GPU's compute stream."""
        if self.stream in (UPLOAD, DOWNLOAD):
            self._record_copy(*inputs)
        elif seconds and outputs and self.is_on_host(outputs[0]):
            host_seconds = bytes_of([*inputs, *outputs]) / HOST_BANDWIDTH
            self.timeline.records.append(Work(host_seconds, on_host=True))
        elif seconds:
            self.timeline.records.append(Work(seconds))

    def _record_copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Record offload's upload of a shard, or its download of a gradient."""
        if self.stream == UPLOAD:
            self.label([target], Kind.SHARDS)
        else:
            self.label([source], Kind.GRADIENTS)
            self.label([target], Kind.HOST)
        seconds = copy_seconds(self.gpu, source.nbytes)
        self.timeline.records.append(Communication(self.stream, seconds, sent_bytes=None))


def _runs_on_host(inputs: Sequence[torch.Tensor], device: torch.device | None) -> bool:
    if device is not None:
        return device.type == "cpu"
    return not any(tensor.is_meta for tensor in inputs)


def _sums_gradients(terms: Sequence[torch.Tensor]) -> bool:
    """Whether autograd could have added `terms` in place, which it never does to meta tensors."""
    in_backward = running_backward() is not None and not torch.is_grad_enabled()
    return in_backward and len(terms) == 2 and terms[0].is_meta and not _dispatch.is_view(terms[0])


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@cache
def _needs_values(func: Operator) -> bool:
    """Whether the result, or its shape, cannot be found from shapes."""
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return func is not _aten.index.Tensor and not tags.isdisjoint(func.tags)


def _grouped_mm(left: torch.Tensor, right: torch.Tensor, offs: Any = None, *_: Any) -> torch.Tensor:
    """The result's shape. torch's meta version takes only bf16, though a GPU takes all dtypes."""
    groups = () if left.ndim != right.ndim else (len(left if offs is None else offs),)
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]))
