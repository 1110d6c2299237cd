"""InputMover the root's inputs to the GPU, without replacing the caller's containers."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakTensorKeyDictionary

from tsharded.pytree import find_tensors, items_of


class InputMover:
    """InputMover the tensors in the arguments of one call to a device.

    A list, dict or dataclass holds the moved tensors during the call, so that a model that adds
    results to it fills the caller's own object. Afterwards it gets its own tensors back: a dataset
    that keeps its batches would otherwise end up on the GPU.
    """

    # The host tensors that have been put back. If activation checkpointing was given their
    # container, its recomputation finds them there, and they must be moved again.
    put_back = WeakTensorKeyDictionary()

    def __init__(self, device: torch.device, only_put_back: bool = False) -> None:
        self._device = device
        self._only_put_back = only_put_back
        # Each changed container, with its (original, moved) items by the id of the moved one.
        self._swaps: list[tuple[Any, dict[int, tuple[Any, Any]]]] = []

    def apply(self, value: Any) -> Any:
        """Return `value` with its tensors on the device. Mutable containers change in place."""
        if isinstance(value, torch.Tensor):
            stays = self._only_put_back and value not in self.put_back
            return value if stays else value.to(self._device)
        if isinstance(value, PackedSequence):
            # Its `batch_sizes` must stay on the host.
            return value.to(device=self._device)  # type: ignore[call-arg, unused-ignore]
        items, put = items_of(value)
        changes = []
        for key, old in items:
            new = self.apply(old)
            if new is not old:
                changes.append((key, old, new))
        if not changes:
            return value
        if isinstance(value, tuple):
            moved = {key: new for key, _, new in changes}
            members = [moved.get(key, old) for key, old in items]
            return getattr(value, "_make", type(value))(members)
        for key, _, new in changes:
            put(value, key, new)
        self._swaps.append((value, {id(new): (old, new) for _, old, new in changes}))
        return value

    def undo(self, output: Any = None) -> None:
        """Put the original tensors back, except in a container that the model has returned."""
        returned = {id(output), *(id(item) for _, item in items_of(output)[0])}
        swaps = self._swaps
        self._swaps = []
        for container, originals in swaps:
            if id(container) in returned:
                continue
            items, put = items_of(container)
            for key, value in items:  # By identity, since the model may have reordered a list.
                if id(value) in originals:
                    original, _ = originals[id(value)]
                    put(container, key, original)
                    for tensor in find_tensors(original):
                        self.put_back[tensor] = None


def call_on(
    device: torch.device,
    only_put_back: bool,
    method: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call `method` with its arguments on `device`, or only with those in `InputMover.put_back`."""
    moves = InputMover(device, only_put_back)
    output = None
    try:
        args = moves.apply(args)
        kwargs = {name: moves.apply(value) for name, value in kwargs.items()}
        output = method(*args, **kwargs)
    finally:
        moves.undo(output)
    return output
