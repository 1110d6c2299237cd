"""For tests that run on every rank: sharing values, and work that only one rank may do."""

import torch.distributed as dist


def everyones(value):
    """Each rank's `value`, in the order of the ranks."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_first(work, *arguments):
    """Rank 0 does the work once all ranks are here, and all get its result."""
    if not dist.is_initialized():
        return work(*arguments)
    dist.barrier()
    result = [work(*arguments) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(result)
    return result[0]
