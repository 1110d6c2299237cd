"""The buffer in which the other ranks' direct gradients arrive."""

from collections.abc import Hashable, Sequence

import torch

from tsharded._compat import _tensors
from tsharded.runtime.layout import pack


class AllToAllBuffer:
    """One for a model. It serves each reduction of a backward in turn, and is freed after the last.

    It never shrinks in between. A language model's head comes first, and its embedding, which is
    as large, comes last. By then gradient shards would have split up the head's buffer, so the
    allocator would have to reserve a new one just when memory is fullest.
    """

    def __init__(self) -> None:
        self._flat: torch.Tensor | None = None
        self._size = 0  # While it has memory.
        self._views: dict[Hashable, tuple[int, list[torch.Tensor]]] = {}

    def room_for(self, sent: Sequence[torch.Tensor], plan: Hashable) -> list[torch.Tensor]:
        """Tensors like `sent`, whose shapes and dtypes are the same for the same `plan`.

        No collective may still be using those that the last call gave.
        """
        if plan not in self._views:
            self._views[plan] = self._lay_out(sent)
        size, tensors = self._views[plan]
        self._grow(size)
        return tensors

    def free(self) -> None:
        if self._size:
            self._size = 0
            self._memory.free()

    def _lay_out(self, sent: Sequence[torch.Tensor]) -> tuple[int, list[torch.Tensor]]:
        layout = pack(tuple(((tensor.nbytes,), 1) for tensor in sent), 1)
        if self._flat is None:
            self._flat = torch.empty(layout.size, dtype=torch.uint8, device=sent[0].device)
            self._memory = _tensors.ResizableStorage(
                self._flat, "a reduction's buffer was read after it was freed."
            )
            self._size = layout.size
        self._grow(layout.size)
        flat = self._flat.as_strided((layout.size,), (1,))
        return layout.size, [
            flat[span.offset :][: span.total].view(tensor.dtype).view_as(tensor)
            for tensor, span in zip(sent, layout.spans, strict=True)
        ]

    def _grow(self, size: int) -> None:
        if size > self._size:
            self.free()  # Or both sizes would be held while the contents are copied.
            self._memory.size = size
            self._memory.restore()
            self._size = size
