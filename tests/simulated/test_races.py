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
from tsharded.runtime.runtime import Runtime
from tsharded.runtime.schedule import Stream, Verb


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


def _races_without(stream, after, **options):
    run = Runtime._run

    def run_without_the_wait(runtime, actions, *rest):
        wait = (Verb.WAIT, stream, after)
        kept = [each for each in actions if (each.verb, each.stream, each.after) != wait]
        run(runtime, tuple(kept), *rest)

    with fakegpu.expect_faults() as found, mock.patch.object(Runtime, "_run", run_without_the_wait):
        _train(**options)
    assert all(fault.startswith("race: ") for fault in found), found
    return "\n".join(found)


@pytest.mark.ranks(2)
@pytest.mark.both_transports
def test_gathers_and_reductions_need_both_their_waits():
    assert not _races_without(None, None)
    assert "race: an all-gather on stream" in _races_without(Stream.GATHER, Verb.PACK)
    assert "that an all-gather on stream" in _races_without(Stream.COMPUTE, Verb.GATHER)
    assert "reads memory that" in _races_without(Stream.REDUCE, Verb.PACK_GRADS)
    assert "may still be writing" in _races_without(Stream.COMPUTE, Verb.REDUCE)


@pytest.mark.ranks(2)
def test_offload_needs_its_waits_on_the_device_and_on_the_host():
    assert not _races_without(None, None, offload=True)
    for stream, after, expected in [
        (Stream.UPLOAD, Verb.STAGE, "race: an upload on stream"),
        (Stream.COMPUTE, Verb.UPLOAD, "that an upload on stream"),
        (Stream.HOST, Verb.UPLOAD, "the host writes memory that an upload"),
        (Stream.DOWNLOAD, Verb.DELIVER, "race: a download on stream"),
        (Stream.HOST, Verb.DOWNLOAD, "the host touches memory that a download"),
    ]:
        assert expected in _races_without(stream, after, offload=True), (stream, after)


@pytest.mark.ranks(2)
def test_the_average_over_replicas_needs_both_its_waits():
    mesh = init_device_mesh("cuda", (2, 1))
    assert not _races_without(None, None, mesh=mesh)
    assert "race: an all-reduce" in _races_without(Stream.REPLICAS, Verb.PACK_SHARDS, mesh=mesh)
    assert "that an all-reduce" in _races_without(Stream.COMPUTE, Verb.AVERAGE, mesh=mesh)
