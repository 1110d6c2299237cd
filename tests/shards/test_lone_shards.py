"""One rank's shards are neither saved nor loaded as if they were the whole tensors."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh

import tsharded
from tests.checkpoint.runs import Run, assert_same
from tests.models import Stack, loss_of, rows
from tests.parity import sharded
from tests.pool import DEVICE
from tests.ranks import everyones

pytestmark = pytest.mark.ranks(2)

BOTH_OPTIMIZERS = pytest.mark.parametrize("kind", [tsharded.AdamW, torch.optim.AdamW])


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    assert b"tsharded" not in file.getvalue()
    file.seek(0)
    return torch.load(file, weights_only=True)


def stepped(kind=torch.optim.AdamW, **options):
    model = sharded(Stack(), **options)
    optimizer = kind(model.parameters())
    loss_of(model(rows())).backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


@pytest.mark.cuda
@BOTH_OPTIMIZERS
def test_saving_shards_with_torch_is_refused_on_the_rank_that_tries(kind):
    model, optimizer = stepped(kind)
    if dist.get_rank() != 0:
        return
    state = model.state_dict()
    for value in (
        model,
        model.blocks[1].state_dict(),
        {"step": 1, "model": state},
        copy.deepcopy(state),
        {key: tensor.detach().clone() for key, tensor in state.items()},
        {key: tensor.bfloat16() for key, tensor in state.items()},
        optimizer,
        optimizer.state_dict(),
        copy.deepcopy(optimizer.state_dict()),
    ):
        for save in (through_a_file, pickle.dumps):
            with pytest.raises(RuntimeError, match=r"is sharded, so torch\.save.*tsharded\.save"):
                save(value)
    with pytest.raises(RuntimeError, match=r"'stem\.weight' is sharded.*tsharded\.export"):
        safetensors.torch.save(state)


def test_state_that_was_loaded_and_has_not_stepped_is_refused_too(tmp_path):
    Run().train(range(1)).save(tmp_path)
    (run := Run()).load(tmp_path)
    with pytest.raises(RuntimeError, match="the optimizer's state is sharded"):
        through_a_file(run.optimizer.state_dict())


def test_what_is_not_split_saves_and_loads_with_torch():
    mesh = init_device_mesh(DEVICE, (2, 1), mesh_dim_names=("copies", "shards"))
    for alone in (mesh, mesh["shards"]):
        source, optimizer = stepped(mesh=alone)
        target, other = stepped(mesh=alone)
        target.load_state_dict(through_a_file(source.state_dict()))
        other.load_state_dict(through_a_file(optimizer.state_dict()))
        assert torch.equal(target(rows()), source(rows()))
        moments = [each.state_dict()["state"][0]["exp_avg"] for each in (optimizer, other)]
        assert torch.equal(moments[0].to_local(), moments[1].to_local())


@pytest.mark.parametrize("how", ["save", "async_save", "whole"])
def test_torchs_distributed_checkpoints_still_work(how, tmp_path):
    (source, optimizer), (target, other) = stepped(), stepped()
    options = StateDictOptions(full_state_dict=how == "whole")
    state = dict(enumerate(get_state_dict(source, optimizer, options=options)))
    if how == "whole":
        loaded = through_a_file(state)
    else:
        group = dist.new_group(backend="gloo")
        saving = getattr(dcp, how)(state, checkpoint_id=tmp_path, process_group=group)
        if how == "async_save":
            saving.result()
        loaded = dict(enumerate(get_state_dict(target, other)))
        dcp.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(
        target, other, model_state_dict=loaded[0], optim_state_dict=loaded[1], options=options
    )
    assert torch.equal(target(rows()), source(rows()))
    moments = [each.state_dict()["state"][0]["exp_avg"] for each in (optimizer, other)]
    assert torch.equal(moments[0].to_local(), moments[1].to_local())


@BOTH_OPTIMIZERS
def test_another_ranks_shards_are_not_loaded(kind):
    run, fresh = Run(kind).train(range(1)), Run(kind)
    before = run.state()
    states = everyones((run.model.state_dict(), run.optimizer.state_dict()))
    weights, moments = states[1 - dist.get_rank()]
    with pytest.raises(ValueError, match=r"'frozen' is another rank's shard"):
        run.model.load_state_dict({"frozen": weights["frozen"]}, strict=False)
    with pytest.raises(ValueError, match=r"'weight' is another rank's shard"):
        run.model.blocks[0].load_state_dict({"weight": weights["blocks.0.weight"]}, strict=False)
    with pytest.raises(ValueError, match="another rank's shard"):
        run.optimizer.load_state_dict(moments)

    def resume():
        fresh.optimizer.load_state_dict(moments)
        fresh.optimizer.step()

    with pytest.raises(ValueError, match=r"tsharded\.load"):
        resume()
    weights, moments = states[dist.get_rank()]
    run.model.load_state_dict(weights)
    run.optimizer.load_state_dict(moments)
    assert_same(run.state(), before)
