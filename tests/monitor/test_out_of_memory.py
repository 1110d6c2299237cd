"""Real failures of the allocator, in each place where training asks for memory."""

import sys
import traceback
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import tsharded
from tests.models import Block, Stack, loss_of, rows
from tests.monitor.support import HUGE, too_much
from tests.pool import DEVICE
from tsharded.monitor import out_of_memory
from tsharded.optim import adamw
from tsharded.params.param import ShardedParam
from tsharded.runtime.all_gather import AllGatherWork

KIND = torch.OutOfMemoryError if DEVICE == "cuda" else RuntimeError


def explained(work):
    """What tsharded added to the error."""
    with pytest.raises(KIND) as plain:
        too_much()
    with pytest.raises(KIND) as caught:
        work()
    traceback.clear_frames(caught.tb)  # Until then, torch 2.11 keeps a failed checkpoint's hooks.
    assert type(caught.value) is type(plain.value)
    (message,) = caught.value.args
    assert message[:25] == str(plain.value)[:25]
    _, words = message.split("\ntsharded holds on this rank: ")
    assert sys.gettrace() is None
    return words


class Greedy(Block):
    """Has one of torch's own operators ask for too much."""

    fails = None

    def forward(self, x):
        if self.fails == "forward":
            too_much()
        output = super().forward(x)
        if self.fails == "backward":  # The gradient of an index has the size of what it indexes.
            return output + output[0, 0].expand(HUGE)[0]
        return output


@pytest.mark.ranks(2)
@pytest.mark.parametrize("place", ["forward", "backward", "gather", "step"])
def test_the_error_says_what_is_held_and_training_goes_on(place):
    model = tsharded.shard(Stack(Block(), Greedy()), units=[Block], precision="fp32")
    optimizer = tsharded.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        loss_of(model(rows())).backward()
        optimizer.step()

    with {
        "gather": mock.patch.object(AllGatherWork, "finish", too_much),
        "step": mock.patch.object(adamw, "conformed", too_much),
    }.get(place) or mock.patch.object(Greedy, "fails", place):
        words = explained(step)
    shards = sum(param.to_local().nbytes for param in model.parameters())
    assert words.startswith(f"shards {shards / 1000:.2f}kB" if shards > 999 else f"shards {shards}")
    assert ("gathered weights 0 B" in words) == (place == "step")
    assert ("recompute=True" in words) == (place != "step")
    assert "AdamW(state='8bit')" in words
    assert "Precision(master='bf16')" in words
    assert ("offload=True" in words) == (DEVICE == "cuda")
    step()
    assert optimizer.grad_norm.isfinite()


@pytest.mark.cuda
@pytest.mark.ranks(1)
def test_options_that_are_on_are_not_advised():
    options = {"recompute": True, "offload": True, "reshard": False}
    precision = tsharded.Precision(master="bf16")
    model = tsharded.shard(Stack(Greedy()), units=[Block], precision=precision, **options)
    _optimizer = tsharded.AdamW(model.parameters(), state="8bit")
    with mock.patch.object(Greedy, "fails", "forward"):
        words = explained(lambda: model(rows()))
    assert not any(word in words for word in ("recompute", "offload", "bf16", "8bit"))
    assert "reshard=True" in words
    assert "in host memory" in words


@pytest.mark.ranks(1)
def test_shard_counts_the_weights_that_are_still_whole():
    with mock.patch.object(ShardedParam, "allocate", too_much):
        words = explained(lambda: tsharded.shard(torch.nn.Linear(9, 10)))
    assert words.startswith("shards 0 B, weights not yet sharded 400 B.")
    assert "on the meta device" in words


@pytest.mark.ranks(2)
@pytest.mark.parametrize("axis", ["replica", "tp"])
def test_offload_is_advised_with_replicas_but_not_with_tensor_parallelism(axis):
    mesh = init_device_mesh(DEVICE, (2, 1), mesh_dim_names=(axis, "shard"))
    layer = torch.nn.Linear(8, 8, device=DEVICE)
    if axis == "tp":
        parallelize_module(layer, mesh["tp"], ColwiseParallel())
        mesh = mesh["shard"]
    with_a_gpu = mock.Mock(OutOfMemoryError=torch.OutOfMemoryError)  # Its `is_available()` is true.
    with (
        mock.patch.object(ShardedParam, "allocate", too_much),
        mock.patch.object(out_of_memory, "torch", with_a_gpu),
    ):
        words = explained(lambda: tsharded.shard(layer, mesh=mesh))
    assert ("offload=True" in words) == (axis == "replica")


@pytest.mark.ranks(1)
def test_other_errors_are_left_alone():
    def fail(_):
        raise RuntimeError("mine")

    model = tsharded.shard(Stack())
    x = rows().requires_grad_()
    x.register_hook(fail)
    with pytest.raises(RuntimeError, match=r"^mine$"):
        loss_of(model(x)).backward()
    assert sys.gettrace() is None
