"""Where a tensor lies in a rank-major buffer: a row of equal slots, one for each rank."""

from typing import NamedTuple


class Span(NamedTuple):
    """One tensor's place in every slot. All sizes are in bytes of the buffer."""

    offset: int  # From the start of the slot.
    chunk: int  # The most that one slot holds of the tensor.
    total: int  # The whole tensor.
    stride: int  # From one slot's part of the tensor to the next; 0 if all hold the same part.

    def part(self, slot: int) -> tuple[int, int]:
        """The start and length of the part of the tensor that belongs in `slot`."""
        start = min(slot * self.stride, self.total)
        return start, min(self.chunk, self.total - start)
