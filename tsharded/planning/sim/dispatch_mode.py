"""The meta device as a GPU: each operator's memory and modelled time go on a tape."""

import weakref
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from tsharded._compat import _dispatch
from tsharded._compat._autograd import running_backward
from tsharded._compat._tensors import is_plain
from tsharded.comm.streams import COMPUTE
from tsharded.offload.transfers import DOWNLOAD, UPLOAD
from tsharded.planning.cost_model import (
    HOST_BANDWIDTH,
    MATMULS,
    bytes_of,
    copy_seconds,
    moving,
    operator_seconds,
)
from tsharded.planning.gpus import GpuSpec
from tsharded.planning.reserve import workspace_bytes
from tsharded.planning.sim.constants import KnownValues, tensors_in
from tsharded.planning.sim.shape_cache import describe, make, signature
from tsharded.planning.sim.timeline import Allocation, Communication, Kind, Timeline, Work
from tsharded.pytree import map_tensors

META = torch.device("meta")
_aten = torch.ops.aten


class _Follower:
    """Keeps an allocation at its storage's size. Only the storage refers to this object."""

    def __init__(self, storage: torch.UntypedStorage, timeline: Timeline) -> None:
        # The runtime caches a few constants, which must not keep a tape.
        self._storage, self.timeline = weakref.ref(storage), weakref.ref(timeline)
        self.allocation = Allocation()
        timeline.resize(self.allocation, storage.nbytes())

    def __call__(self, size: int) -> Any:
        self._note(size)
        return torch.UntypedStorage.resize_(self._storage(), size)  # type: ignore[arg-type]

    def __del__(self) -> None:
        self._note(0)

    def _note(self, size: int) -> None:
        if (timeline := self.timeline()) is not None:
            timeline.resize(self.allocation, size)


class _Result(NamedTuple):
    """What an operator gives for all inputs of the same shapes."""

    template: Any  # The result, with a description in place of each tensor.
    seconds: float


class SimulatedDevice(_dispatch.DispatchMode):
    def __init__(self, gpu: GpuSpec, results: dict[Any, _Result]) -> None:
        """`results` may be shared by all devices of one card: meta operators are slow."""
        super().__init__()
        self.gpu, self.timeline, self.values, self._results = (
            gpu,
            Timeline(),
            KnownValues(),
            results,
        )
        self.stream = COMPUTE
        self._workspace = Allocation(kind=Kind.SCRATCH)  # cuBLAS's, from the first matmul on.

    def allocation(self, tensor: torch.Tensor) -> Allocation:
        storage = tensor.untyped_storage()
        # No operator announces `resize_`, which is how the runtime frees weights.
        follower = vars(storage).get("resize_")
        if follower is None or follower.timeline() is not self.timeline:
            follower = vars(storage)["resize_"] = _Follower(storage, self.timeline)
        return follower.allocation

    def label(self, tensors: Iterable[torch.Tensor | None], kind: Kind) -> None:
        for tensor in tensors:
            if tensor is not None:
                self.allocation(tensor).kind = kind

    def is_on_host(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta or self.allocation(tensor).kind is Kind.HOST

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on this device. Its values are known if it is small and comes from the CPU."""
        twin = torch.empty_like(tensor, device=META)
        self.allocation(twin)
        if tensor.is_cpu:
            self.values.set(twin, tensor.detach())
        return twin

    def move(self, size: float) -> None:
        """A kernel reads and writes so many bytes."""
        self.timeline.records.append(Work(moving(self.gpu, size)))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _dispatch.inferring_shapes():
            return func(*args, **kwargs)
        with _dispatch.no_function_modes():
            if func is _aten.index.Tensor and args[0].is_meta:
                args = args[0], self._positions(args[1])
            inputs: list[torch.Tensor] = []
            key = func, signature(args, inputs), signature(kwargs.items(), inputs)
            if types and not all(map(is_plain, inputs)):
                return NotImplemented  # The subclass turns it into plain operators.
            if _dispatch.only_reshapes(func):
                return func(*args, **kwargs)
            place = kwargs.get("device") or (META if any(t.is_meta for t in inputs) else None)
            if place is None or place.type == "cpu":
                return self._on_host(func, args, kwargs)
            if "device" in kwargs:  # The model may name a GPU itself.
                kwargs = kwargs | {"device": META}
            if _needs_values(func):
                result = self.values.run(func, args, kwargs)
                return map_tensors(self.upload, result)
            return self._on_device(func, args, kwargs, key, inputs)

    def _on_host(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.values.run(func, args, kwargs)
        # LayerDrop skips a layer if this is small, and the peak is that of a step that skips none.
        return result.fill_(0.999) if func is _aten.rand.default else result

    def _positions(self, indices: Sequence[Any]) -> list[Any]:
        """`indices`, with each mask as the positions that it selects."""
        result: list[Any] = []
        for index in indices:
            if _is_mask(index):
                result += map(self.upload, self.values.get(index).nonzero().unbind(1))
            else:
                result.append(index)
        return result

    def _on_device(
        self, func: Any, args: Any, kwargs: dict[str, Any], key: Any, inputs: list[torch.Tensor]
    ) -> Any:
        if (known := self._results.get(key)) is not None:
            result = make(known.template, inputs)
        else:
            result = (_grouped_mm if func is _dispatch.GROUPED_MM else func)(*args, **kwargs)
        outputs = tensors_in(result)
        self._account(inputs, outputs)
        if func.overloadpacket.__name__ in MATMULS:
            self.timeline.resize(self._workspace, workspace_bytes(self.gpu))
        elif func is _aten.add.Tensor and _sums_gradients(inputs):
            self.allocation(result).adds_to = self.allocation(inputs[0])
        if written := _dispatch.written_arguments(func):
            arguments = _dispatch.named_arguments(func, args, kwargs)
            outputs = tensors_in([arguments.get(name) for name in written])
        if known is None:
            arguments = _dispatch.named_arguments(func, args, kwargs)
            seconds = operator_seconds(self.gpu, func, arguments, inputs, outputs)
            known = _Result(describe(result, inputs), seconds)
            if "out" not in kwargs:  # That may have been resized.
                self._results[key] = known
        if self.stream in (UPLOAD, DOWNLOAD):
            self._copy(*inputs)
        elif known.seconds and outputs and self.is_on_host(outputs[0]):
            self.timeline.records.append(Work(bytes_of([*inputs, *outputs]) / HOST_BANDWIDTH, True))
        elif known.seconds:
            self.timeline.records.append(Work(known.seconds))
        if outputs:
            self.values.follow(func, args, kwargs, inputs, outputs)
        return result

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if self.stream == UPLOAD:
            self.label([target], Kind.SHARDS)
        else:
            self.label([source], Kind.GRADIENTS)
            self.label([target], Kind.HOST)
        self.timeline.records.append(
            Communication(self.stream, copy_seconds(self.gpu, source.nbytes), None)
        )

    def _account(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """What is made from the logits and is about as large counts as logits too."""
        logits = [t for t in inputs if t.is_meta and self.allocation(t).kind is Kind.LOGITS]
        for output in outputs:
            if output.is_meta:
                allocation = self.allocation(output)
                if logits and 0.8 < output.numel() / max(1, logits[0].numel()) < 1.25:
                    allocation.kind = Kind.LOGITS


def _sums_gradients(terms: Sequence[torch.Tensor]) -> bool:
    """Whether autograd could have added them in place, which it never does to meta tensors."""
    in_backward = running_backward() is not None and not torch.is_grad_enabled()
    return in_backward and len(terms) == 2 and terms[0].is_meta and not _dispatch.is_view(terms[0])


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@cache
def _needs_values(func: Any) -> bool:
    """Whether the result, or its shape, cannot be found from shapes."""
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return func is not _aten.index.Tensor and not tags.isdisjoint(func.tags)


def _grouped_mm(left: torch.Tensor, right: torch.Tensor, offs: Any = None, *_: Any) -> torch.Tensor:
    """torch's meta version takes only bf16, though a GPU takes all formats."""
    groups = () if left.ndim != right.ndim else (len(left if offs is None else offs),)
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]))
