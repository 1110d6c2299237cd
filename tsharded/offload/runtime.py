"""Carries out the copies between the masters on the host and the runtime on the device."""

from typing import Any

import torch

from tsharded._compat import _tensors
from tsharded.offload.copies import Copies, OffloadReduction
from tsharded.offload.cpu_mesh import guard_grad
from tsharded.offload.schedule import OffloadSchedule
from tsharded.runtime.formats import GatherLayout
from tsharded.runtime.reduce_scatter import Reduction
from tsharded.runtime.runtime import Runtime
from tsharded.runtime.schedule import Action, Stream, Verb


class OffloadRuntime(Runtime):
    """At most one unit's masters are staged on the device, and one unit's gradients leaving it."""

    _schedule_type, _reduction_type = OffloadSchedule, OffloadReduction
    _staged: Copies | None = None
    _leaving: OffloadReduction | None = None
    _last_upload: Any = None  # Its event. The stream runs the others before it.

    def finish_gradients(self, succeeded: bool) -> None:
        if not succeeded and self._leaving is not None:
            self._leaving.accumulate = False
        super().finish_gradients(succeeded)
        with _tensors.no_torch_function():
            for unit in self.units:
                for master in unit.masters:
                    guard_grad(master)

    def _shards(self, cargo: GatherLayout) -> list[torch.Tensor]:
        assert self._staged is not None
        return self._staged.targets

    def _stage(self, action: Action, _: Any) -> None:
        _, cargo = self._routes[action.unit]
        masters, device = super()._shards(cargo), self.mesh.device
        self._staged = Copies(masters, [torch.empty_like(each, device=device) for each in masters])
        self._events[action[:2]] = self._streams.mark()

    def _upload(self, action: Action, _: Any) -> None:
        assert self._staged is not None
        self._last_upload = self._streams.launch(action.stream, self._staged.start)
        self._events[action[:2]] = self._last_upload

    def _unstage(self, action: Action, _: Any) -> None:
        self._staged = None

    def _deliver(self, action: Action, following: Reduction | None) -> None:
        reduction = self._reduction
        assert isinstance(reduction, OffloadReduction)
        super()._deliver(action, following)
        self._leaving = reduction
        self._events[action[:2]] = self._streams.mark()

    def _download(self, action: Action, _: Any) -> None:
        assert self._leaving is not None
        self._events[action[:2]] = self._streams.launch(action.stream, self._leaving.copies.start)

    def _settle(self, action: Action, _: Any) -> None:
        assert self._leaving is not None
        self._leaving.settle()
        self._leaving = None

    def _wait(self, action: Action, _: Any) -> None:
        if (action.stream, action.after) == (Stream.HOST, Verb.UPLOAD):
            self._streams.wait(Stream.HOST, self._last_upload)
        else:
            super()._wait(action, None)

    def _abandon(self) -> None:
        downloads = [event for (verb, _), event in self._events.items() if verb is Verb.DOWNLOAD]
        for event in (self._last_upload, *downloads):
            if event is not None:
                self._streams.wait(Stream.HOST, event)
        self._staged = self._leaving = None
        super()._abandon()
