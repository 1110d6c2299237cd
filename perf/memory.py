"""Counts the bytes of live tensors, on any device."""

import weakref
from typing import Any, Self
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from perf.operators import Watcher


class Live(Watcher):
    """Follows every storage that an operator returns, or that is resized.

    On a GPU, a weight may be restored, filled by Triton and gathered without any operator's help.
    """

    def __init__(self) -> None:
        super().__init__()
        self._storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.peak = 0

    def __enter__(self) -> Self:
        resize = torch.UntypedStorage.resize_

        def followed(storage: torch.UntypedStorage, size: int) -> Any:
            result = resize(storage, size)
            if storage.device.type != "meta":
                self._storages[id(storage)] = storage
                self.peak = max(self.peak, self.bytes())
            return result

        self._patch = mock.patch.object(torch.UntypedStorage, "resize_", followed)
        self._patch.start()
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._patch.stop()
        super().__exit__(*error)

    def saw(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                storage = tensor.untyped_storage()
                self._storages[id(storage)] = storage
        if not func.is_view:
            self.peak = max(self.peak, self.bytes())

    def bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._storages.values())
