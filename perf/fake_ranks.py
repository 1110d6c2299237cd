"""This process as one rank of torch's fake process group, where nothing is sent."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeProcessGroup, FakeStore

from tsharded._compat import _collectives


@contextmanager
def fake_group(world: int) -> Iterator[None]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def idle_collectives() -> Iterator[None]:
    """torch 2.16's fake group fills each output by a loop in Python. This leaves that out."""
    names = ("all_gather_single", "all_gather_single_coalesced", "all_to_all_single")
    with ExitStack() as stack:
        if hasattr(FakeProcessGroup, "_work"):
            for name in (*names, "reduce_scatter_single"):
                idle = lambda group, output, *_, **__: group._work(output)  # noqa: E731
                stack.enter_context(mock.patch.object(FakeProcessGroup, name, idle))
        yield


@contextmanager
def filled_reductions() -> Iterator[None]:
    """Has each reduction give this rank its own gradients. Some fake groups leave garbage.

    Like the real ones, both stand-ins read all that they are given.
    """

    def scatter(output: torch.Tensor, input: torch.Tensor, *_: Any, **__: Any) -> list[Any]:
        torch.sum(input.view(-1, len(output)), 0, out=output)
        return []

    def exchange(outputs: list[torch.Tensor], inputs: list[torch.Tensor], *_: Any) -> list[Any]:
        for output, tensor in zip(outputs, inputs, strict=True):
            output.copy_(tensor)
        return []

    names = [
        name for name in dir(dist) if name in ("reduce_scatter_tensor", "reduce_scatter_single")
    ]
    for_fsdp2: dict[str, Any] = dict.fromkeys(names, scatter)
    with (
        mock.patch.multiple(dist, **for_fsdp2),
        mock.patch.multiple(_collectives, reduce_scatter=scatter, all_to_all_each=exchange),
    ):
        yield
