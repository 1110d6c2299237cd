"""`offload=True` on a mesh with replicas, which no code is written for but its mesh."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import tsharded
from tests.hsdp.support import counting_averages
from tests.models import Block, Stack, loss_of
from tests.parity import Pair, assert_close, plain_step, whole
from tests.pool import DEVICE
from tests.runtime.test_schedule import SCENARIOS

pytestmark = pytest.mark.ranks(4)

_meshes = {}


def offloaded(model, shape=(2, 2), **options):
    if shape not in _meshes:
        _meshes[shape] = dist.init_device_mesh(DEVICE, shape)
    return Pair(model, mesh=_meshes[shape], offload=True, **options)


@pytest.mark.slow
@pytest.mark.both_transports
def test_every_use_of_autograd_trains_as_unsharded():
    for name, step in SCENARIOS.items():
        if name not in ("held_back", "interrupted"):
            offloaded(Stack()).train(step, steps=2)


class Branching(Block):
    def __init__(self):
        super().__init__()
        self.rare, self.never = (torch.nn.Parameter(torch.ones(7)) for _ in range(2))

    def forward(self, x, rare):
        return super().forward(x * self.rare if rare else x)


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(2, 2), (4, 1)], ids=["sharded", "only replicated"])
def test_repeated_units_and_a_gradient_that_one_rank_has_train_as_unsharded(shape):
    def step(model, batch):
        loss_of(model(batch.x, [0, 1, 1, 0], lambda block, x: block(x, batch.rank == 3))).backward()

    pair = offloaded(Stack(Branching(), Branching()), shape).train(step)
    assert all(param.to_local().is_cpu for param in pair.model.parameters())


@pytest.mark.parametrize(("replicas_only", "early"), [(False, 0), (True, 4)])
def test_gradients_on_the_host_never_wait_for_their_all_reduce(replicas_only, early):
    def step(model, batch):
        ours = model is pair.model
        with tsharded.no_sync(model, replicas_only=replicas_only) if ours else nullcontext():
            plain_step(model, batch)
        if ours:
            assert averages.call_count == early
        loss_of(model(batch.x, order=[0, 2])).backward()

    pair = offloaded(Stack())
    with counting_averages() as averages:
        pair.train(step, steps=1)


@pytest.mark.cuda
def test_adamw_clips_by_the_whole_norm_and_a_checkpoint_resumes(tmp_path):
    def start():
        pair = offloaded(Stack())
        pair.optimizers = [
            tsharded.AdamW(pair.model.parameters(), eps=1e-3, max_grad_norm=0.1),
            torch.optim.AdamW(pair.reference.parameters(), eps=1e-3),
        ]
        return pair

    def step(pair):
        pair.backward()
        norm = torch.nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.1)
        pair.step()
        assert norm > 0.1
        assert_close(pair.optimizers[0].grad_norm, norm)

    pair, resumed = start(), start()
    step(pair)
    tsharded.save(tmp_path, pair.model, pair.optimizers[0])
    tsharded.load(tmp_path, resumed.model, resumed.optimizers[0])
    pair.model, pair.optimizers[0] = resumed.model, resumed.optimizers[0]
    step(pair)
    pair.check_weights()
    assert tsharded.stats(pair.model)["drifted"] == []
    assert whole(pair.model.stem.weight).is_cpu
