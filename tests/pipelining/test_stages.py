"""What pipeline parallelism adds."""

from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor

import tsharded
from tests.fp8.support import needs_fp8
from tests.parity import assert_close
from tests.scale.layouts import Layout, Run, batch, make_model, mesh_for
from tsharded.hooks.module import state_of
from tsharded.pipelining import PipelineStage
from tsharded.runtime.all_gather import AllGatherWork
from tsharded.runtime.reduce_scatter import ReduceScatterWork

pytestmark = [pytest.mark.ranks(4), pytest.mark.each_value]

SCHEDULES = ["ScheduleGPipe", "Schedule1F1B", "ScheduleInterleaved1F1B"]


def counting(kind, name):
    return mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))


def holds_no_weights(run):
    caches = [state_of(part).runtime.cache for part in run.parts]
    freed = all(weights._freed for cache in caches for weights in cache._alive)
    return freed and all(isinstance(param, DTensor) for param in run.params)


@pytest.mark.both_transports
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_unit_is_gathered_once_and_reduced_once_in_a_step(schedule):
    run = Run(Layout(stages=2, shards=2, schedule=schedule), make_model(32, 64))
    units = sum(len(state_of(part).runtime.units) for part in run.parts)
    run.step()
    for _ in range(2):
        with (
            counting(AllGatherWork, "launch") as gather,
            counting(ReduceScatterWork, "launch") as reduce,
        ):
            run.step()
        assert (gather.call_count, reduce.call_count) == (units, units)
        assert holds_no_weights(run)


def test_evaluation_uses_the_present_weights_and_leaves_none_gathered():
    run = Run(Layout(stages=2, shards=2), reference := make_model())
    run.step()
    for part in run.parts:
        own = {key: reference.state_dict()[key] for key in part.state_dict()}
        tsharded.load_full_state_dict(part, own)
    tokens, targets = batch(0, 0)
    with torch.no_grad():
        if run.parts[0].head is None:
            run.schedule.eval(tokens)
        else:
            assert_close(run.schedule.eval(target=targets, losses=[]), reference(tokens))
    assert not state_of(run.parts[0]).runtime.cache._reuse_holds


def test_a_frozen_stage_takes_part_in_the_norm():
    model = make_model()
    for module in (model.embedding, model.layers["0"], model.layers["1"]):
        module.requires_grad_(False)
    run = Run(Layout(stages=2, shards=2), model, tsharded.AdamW)
    if run.parts[0].head is not None:
        for param in run.params:
            param.grad = torch.ones_like(param)
    expected = sum(p.numel() for p in model.parameters() if p.requires_grad) ** 0.5
    assert tsharded.clip_grad_norm_(run.parts, 1e9).item() == pytest.approx(expected)
    run.optimizer.step()
    assert run.optimizer.grad_norm.item() == pytest.approx(expected)


def test_misuse_is_refused(tmp_path):
    run = Run(Layout(stages=2, shards=2, schedule=SCHEDULES[2]), make_model())
    with pytest.raises(ValueError, match="got 1 of this rank's 2 pipeline stages"):
        tsharded.clip_grad_norm_(run.parts[0], 1.0)
    with pytest.raises(ValueError, match="got 1 of this rank's 2 pipeline stages"):
        tsharded.save(tmp_path, run.parts[0])

    mesh = mesh_for(2, 1, 2, 1)
    place = mesh["pp"].get_local_rank(), 2, run.params[0].device
    with pytest.raises(ValueError, match="run different stages, but this one is sharded over them"):
        PipelineStage(tsharded.shard(make_model()), *place, group=mesh.get_group("pp"))
    unnamed = tsharded.shard(make_model(), mesh=mesh["shard"])
    PipelineStage(unnamed, *place, group=mesh.get_group("pp"))
    for call in (tsharded.save, tsharded.export):
        with pytest.raises(ValueError, match=r"two pipeline stages both have 'embedding.weight'"):
            call(tmp_path, unnamed)


@needs_fp8
def test_a_stage_without_the_head_has_all_its_layers_in_fp8():
    (part,) = Run(Layout(stages=2, shards=2), make_model(32, 64), precision="fp8").parts
    assert list(tsharded.bf16_layers(part)) == ([] if part.head is None else ["head"])
