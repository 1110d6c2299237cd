"""Every kind of wait in the schedule is needed, and the race check sees it if one is deleted.

That the runtime has no race is checked by all tests on the simulator: see `conftest.py`.
"""

from unittest import mock

import fakegpu
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import tsharded
from tests.models import Stack, loss_of, rows
from tests.parity import sharded
from tsharded.comm.streams import CudaStreams
from tsharded.runtime.runtime import Runtime


def _train(**options):
    model = sharded(Stack(), **options)
    optimizer = tsharded.AdamW(model.parameters())
    batch = rows()
    for _ in range(2):
        loss_of(model(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():  # With no backward, nothing else makes the host wait for an upload.
        model(batch)
        for param in model.parameters():
            param.mul_(0.5)
    torch.cuda.synchronize()


def _races_without(stream, transfer, **options):
    """The races that there are if `stream` never waits on account of `transfer`."""
    perform, wait, current = Runtime._perform, CudaStreams.wait, []

    def note_transfer(runtime, action):
        current[:] = [action.transfer.name]
        perform(runtime, action)

    def wait_unless_deleted(streams, waiting, event):
        if (waiting, *current) != (stream, transfer):
            wait(streams, waiting, event)

    with (
        fakegpu.expect_faults() as found,
        mock.patch.object(Runtime, "_perform", note_transfer),
        mock.patch.object(CudaStreams, "wait", wait_unless_deleted),
    ):
        _train(**options)
    assert all(fault.startswith("race: ") for fault in found), found
    return "\n".join(found)


@pytest.mark.ranks(2)
@pytest.mark.both_transports
def test_gathers_and_reductions_need_both_their_waits():
    assert not _races_without(None, None)
    assert "race: an all-gather on stream" in _races_without("gather", "gather")
    assert "that an all-gather on stream" in _races_without("compute", "gather")
    assert "reads memory that" in _races_without("reduce", "reduce")
    assert "may still be writing" in _races_without("compute", "reduce")


@pytest.mark.ranks(2)
def test_offload_needs_its_waits_on_the_device_and_on_the_host():
    assert not _races_without(None, None, offload=True)
    for stream, transfer, expected in [
        ("upload", "upload", "race: an upload on stream"),
        ("compute", "upload", "that an upload on stream"),
        ("host", "upload", "the host writes memory that an upload"),
        ("download", "download", "race: a download on stream"),
        ("host", "download", "the host touches memory that a download"),
    ]:
        assert expected in _races_without(stream, transfer, offload=True), (stream, transfer)


@pytest.mark.ranks(2)
def test_the_average_over_replicas_needs_both_its_waits():
    mesh = init_device_mesh("cuda", (2, 1))
    assert not _races_without(None, None, mesh=mesh)
    assert "race: an all-reduce" in _races_without("average", "average", mesh=mesh)
    assert "that an all-reduce" in _races_without("compute", "average", mesh=mesh)


@pytest.mark.ranks(4)
def test_offload_with_replicas_has_no_race():
    assert not _races_without(None, None, mesh=init_device_mesh("cuda", (2, 2)), offload=True)
