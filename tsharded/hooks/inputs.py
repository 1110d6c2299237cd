"""Moves the root's inputs to the GPU, and leaves the caller's containers the objects they are."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakTensorKeyDictionary

from tsharded.pytree import entries_of, find_tensors


class Moves:
    """The moves for one call.

    A list, dict or dataclass holds the moved tensors during the call, so that the model fills the
    caller's own object. Afterwards it gets its own tensors back: a dataset that keeps its batches
    would otherwise end up on the GPU.
    """

    # Those that were put back. A checkpoint that was given their container finds them in backward.
    put_back = WeakTensorKeyDictionary()

    def __init__(self, device: torch.device, only_put_back: bool = False) -> None:
        self._device = device
        self._only_put_back = only_put_back
        self._swaps: list[tuple[Any, dict[int, tuple[Any, Any]]]] = []

    def apply(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            stays = self._only_put_back and value not in self.put_back
            return value if stays else value.to(self._device)
        if isinstance(value, PackedSequence):
            # Its `batch_sizes` must stay on the host.
            return value.to(device=self._device)  # type: ignore[call-arg, unused-ignore]
        entries, put = entries_of(value)
        changes = [(key, old, new) for key, old in entries if (new := self.apply(old)) is not old]
        if not changes:
            return value
        if isinstance(value, tuple):
            moved = {key: new for key, _, new in changes}
            items = [moved.get(key, old) for key, old in entries]
            return getattr(value, "_make", type(value))(items)
        for key, _, new in changes:
            put(value, key, new)
        self._swaps.append((value, {id(new): (old, new) for _, old, new in changes}))
        return value

    def undo(self, output: Any = None) -> None:
        """A container that the model returns is a result, and stays on the GPU."""
        returned = {id(output), *(id(item) for _, item in entries_of(output)[0])}
        swaps, self._swaps = self._swaps, []
        for container, originals in swaps:
            if id(container) in returned:
                continue
            entries, put = entries_of(container)
            for key, value in entries:  # By identity, since the model may have reordered a list.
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
    """Call `method` with its arguments on `device`."""
    moves = Moves(device, only_put_back)
    output = None
    try:
        args = moves.apply(args)
        kwargs = {name: moves.apply(value) for name, value in kwargs.items()}
        output = method(*args, **kwargs)
    finally:
        moves.undo(output)
    return output
