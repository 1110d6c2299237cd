"""Gives each neighbour dropout masks of its own, even if the script has seeded all ranks alike."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def own_random_numbers(device: torch.device, rank: int) -> Iterator[None]:
    """Within the block, draw from a seed that follows from the present state and from `rank`.

    Otherwise every share of a sequence would lose the same elements. Afterwards the state has moved
    on by one draw if any was made, so neighbours stay in step however their shares differ in size.
    """
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
    else:
        generator = torch.default_generator
    before = generator.get_state()
    digest = hashlib.blake2b(_as_bytes(before), digest_size=7, key=str(rank).encode()).digest()
    seeded = _as_bytes(generator.manual_seed(int.from_bytes(digest)).get_state())
    try:
        yield
    finally:
        has_drawn = _as_bytes(generator.get_state()) != seeded
        generator.set_state(before)
        if has_drawn:
            torch.rand(1, generator=generator, device=generator.device)


def _as_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()
