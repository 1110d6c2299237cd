"""Turns a collective call that only some ranks make into an error, where it would be a hang."""

from datetime import timedelta

from tsharded.comm.mesh import ShardMesh

# The first rank is the one that scripts send alone into a save, so it gives up early. It is also
# the one that logs and uploads, so the others give it as long as a collective would.
FIRST_RANK_WAITS = timedelta(minutes=2)
OTHERS_WAIT = timedelta(minutes=30)


def meet(mesh: ShardMesh, call: str) -> None:
    """Wait until every rank has reached `call`. Only the group's store is used, on the host."""
    if mesh.is_trivial:
        return
    store = mesh.store()
    count = f"tsharded/meetings/{mesh.rank}"
    number = store.add(count, 1)
    keys = [f"tsharded/meeting/{number}/{rank}" for rank in range(mesh.size)]
    patience = OTHERS_WAIT if mesh.rank else FIRST_RANK_WAITS
    store.set(keys[mesh.rank], "here")
    try:
        store.wait(keys, patience)
    except RuntimeError as error:
        store.delete_key(keys[mesh.rank])
        store.add(count, -1)
        raise RuntimeError(
            f"rank {mesh.rank} called {call}, and not all other ranks followed within "
            f"{patience.total_seconds():g} s. Each holds a part of the weights, so make this call "
            "on every rank, not under a test for the main process."
        ) from error
    store.delete_key(f"tsharded/meeting/{number - 1}/{mesh.rank}")  # All have left that one.
