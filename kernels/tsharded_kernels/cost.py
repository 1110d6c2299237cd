"""What an operation's cost function reports to.

The planner runs the real runtime on the meta device, and calls each operation's cost function in
place of its launcher. That function takes a `Meter`, and then the launcher's own arguments. It
reports the bytes of the tensors that the kernel reads and writes (leaving out small ones, such as
tables), and returns what the launcher would return, allocated but not filled. The twin cannot serve
for this, because it has temporaries that the kernel has not.
"""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import Protocol

import torch


class Role(Enum):
    """What a tensor's memory counts as in a plan. Memory with no label counts as activations."""

    GATHERED = auto()
    BUFFER = auto()
    GRADIENT = auto()
    LOGITS = auto()


class Meter(Protocol):
    def move(self, nbytes: int) -> None:
        """Count one launch that reads and writes `nbytes` in all."""

    def label(
        self, tensors: Iterable[torch.Tensor | None], role: Role, unless: Role | None = None
    ) -> None:
        """Say what the memory of `tensors` is. Memory that has the role `unless` keeps it."""

    # The rest is for operations over all of a model's parameters. Those may be offloaded, and the
    # planner runs only a few of a model's repeated blocks, which then stand for the others.

    def move_whole_model(self, tensors: Sequence[torch.Tensor]) -> None:
        """Count one launch that reads or writes each of `tensors`, and its `copies`, once."""

    def copies(self, tensor: torch.Tensor) -> int:
        """How many tensors of the real model this one stands for."""

    def is_on_host(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is offloaded, so that the real run would call the twin."""

    def compute_on_host(self, elements: int) -> None:
        """Count a twin whose time goes into arithmetic on each element, and not into memory."""


def total_bytes(tensors: Iterable[torch.Tensor | None]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
