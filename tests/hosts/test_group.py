"""Results and errors reach every rank, over the mesh's groups and over a background save's."""

import pytest
import torch.distributed as dist
from torch import nn

from tsharded.hosts.group import BackgroundHostGroup, HostGroup
from tsharded.hosts.startup import find_mesh

pytestmark = pytest.mark.ranks(3)


class Kept(ValueError):
    pass


class Unpicklable(Exception):
    def __reduce__(self):
        raise AssertionError("This must not be sent as it is.")


def world_mesh():
    return find_mesh(nn.Module(), None)


def raise_by_rank(*errors):
    if errors[dist.get_rank()] is not None:
        raise errors[dist.get_rank()]


@pytest.mark.parametrize("background", [False, True])
def test_results_go_where_each_method_says(background):
    hosts = BackgroundHostGroup(world_mesh()) if background else HostGroup(world_mesh(), "testing")
    assert hosts.run_and_gather(dist.get_rank) == [0, 1, 2]
    assert hosts.run_all(dist.get_rank) == dist.get_rank()
    assert hosts.run_on_rank0(lambda: 1 / (dist.get_rank() == 0)) == 1


def test_every_rank_raises_the_error_of_the_lowest_that_failed():
    hosts = HostGroup(world_mesh(), "testing", keep=(Kept,))
    with pytest.raises(Kept, match="first") as caught:
        hosts.run_all(lambda: raise_by_rank(None, Kept("first"), TypeError("second")))
    notes = getattr(caught.value, "__notes__", [])
    assert notes == ([] if hosts.rank == 1 else ["This happened on rank 1."])
    with pytest.raises(Unpicklable if hosts.rank == 0 else RuntimeError, match="odd"):
        hosts.run_on_rank0(lambda: raise_by_rank(Unpicklable("odd")))


def test_a_reworded_error_is_for_the_ranks_that_did_not_fail():
    hosts = HostGroup(world_mesh(), reword=lambda rank, error: OSError(f"rank {rank}: {error}"))
    kind, message = [(OSError, "^rank 1: a"), (ValueError, "^a"), (TypeError, "^b")][hosts.rank]
    with pytest.raises(kind, match=message):
        hosts.run_all(lambda: raise_by_rank(None, ValueError("a"), TypeError("b")))


def test_a_value_that_differs_is_explained_on_every_rank():
    hosts = HostGroup(world_mesh())

    def explain(first, rank, other):
        return ValueError(f"{first}, but {other} on rank {rank}")

    assert hosts.assert_same(lambda: "same", explain) == "same"
    with pytest.raises(ValueError, match="a, but b on rank 2"):
        hosts.assert_same(lambda: "aab"[hosts.rank], explain)
