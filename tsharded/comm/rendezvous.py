"""Starts a process group in a store that may have served earlier attempts.

torchrun keeps its store when it restarts the ranks. A backend would find its dead peers' addresses
there, and fail or wait for ever. torchrun's count of restarts cannot tell the attempts apart, since
each node has its own.
"""

import secrets
import time

import torch.distributed as dist


def attempt_store(store: dist.Store, rank: int, world: int) -> dist.Store:
    """A part of `store` that no earlier attempt has used. Every rank must call this.

    Each rank asks for its name under a key of its own making, so no old answer can reach it.
    """
    store, own = dist.PrefixStore("tsharded/start", store), secrets.token_hex(8)
    store.set(f"asks/{rank}", own)
    if rank == 0:
        store.set(own, own)
        _answer(store, own, world)
    name = store.get(own).decode()
    store.add(f"heard/{name}", 1)
    return dist.PrefixStore(name, store)


def _answer(store: dist.Store, name: str, world: int) -> None:
    """Until a rank has started, the question under its number may be an old one."""
    answered: set[bytes] = set()
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
    while (heard := store.add(f"heard/{name}", 0)) < world - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"only {heard + 1} of {world} ranks have started in time.")
        asked = set(store.multi_get([f"asks/{rank}" for rank in range(1, world)]))
        for key in asked - answered:
            store.set(key.decode(), name)
        answered |= asked
        time.sleep(0.02)
