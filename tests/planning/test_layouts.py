"""Plans with replicas, tensor parallelism and stages, against real runs and byte counts."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tsharded
from perf.llamas import llama
from perf.memory import Live
from perf.plan_memory import build
from tests.models import Block, Stack
from tests.scale.layouts import mesh_for
from tsharded_kernels.launch import Kernel

pytestmark = pytest.mark.cpu

TOKENS = 64


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["replicas", "tensor"])
def test_the_peak_is_that_of_a_real_run(name):
    mesh = mesh_for(1, 2, 2, 1) if name == "replicas" else mesh_for(1, 1, 2, 2)
    model, tokens = build("llama", layers=1).train(), torch.randint(3, 512, (2, TOKENS))
    # Fused twins have temporaries that the kernels have not. A mock would keep its arguments.
    with mock.patch.object(Kernel, "run", lambda *_: None), Live() as live:  # noqa: PT008
        if name == "tensor":
            styles = {"colwise": ColwiseParallel(), "rowwise": RowwiseParallel()}
            plan = {path: styles[style] for path, style in model.config.base_model_tp_plan.items()}
            parallelize_module(model.model, mesh["tp"], plan)
            tsharded.shard(model, mesh=mesh["shard"])  # Which fuses nothing.
        else:
            tsharded.shard(model, mesh=mesh["replica", "shard"], kernels="triton")
        optimizer = tsharded.AdamW(model.parameters())
        for _ in range(2):
            live.peak = 0
            model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    if dist.get_rank() == 0:
        sizes = {"world_size": 4, "seq_len": TOKENS, "batch_size": 4 if name == "tensor" else 8}
        planned = tsharded.plan(build("llama", layers=1), **sizes, **{name: 2})
        assert planned.peak_bytes == pytest.approx(live.peak, rel=0.05)


def test_replicas_add_one_average_a_step():
    config = llama("8B")
    config.num_hidden_layers = 2
    given = {"seq_len": 256, "accumulate": 3}
    alone = tsharded.plan(config, world_size=8, batch_size=24, **given)
    hybrid = tsharded.plan(config, world_size=32, replicas=4, batch_size=96, **given)
    shard = 4 * alone.parameters / 8
    assert hybrid.sent_bytes - alone.sent_bytes == pytest.approx(2 * shard * 3 / 4, rel=1e-3)


def test_offload_is_planned_and_suggested_with_replicas():
    with torch.device("meta"):
        model = Stack(*(Block(8192, 32768) for _ in range(8)), width=8192)
    given = {"inputs": torch.zeros(16, 8192), "gpu": "rtx-4090"}
    alone = tsharded.plan(model, world_size=2, offload=True, **given)
    both = tsharded.plan(model, world_size=4, replicas=2, offload=True, **given)
    shard = 4 * alone.parameters / 2
    assert both.host_bytes == alone.host_bytes >= 3 * shard
    assert both.sent_bytes - alone.sent_bytes == pytest.approx(shard, rel=1e-3)  # One all-reduce.

    on_gpus = tsharded.plan(model, world_size=4, replicas=2, **given)
    suggested = [(each.changes, each.peak_bytes) for each in on_gpus.alternatives]
    assert ({"offload": True}, both.peak_bytes) in suggested


def test_a_stage_holds_its_weights_whole_and_sends_them_once():
    config = llama("8B")
    config.num_hidden_layers = 6

    def planned(microbatches):
        sizes = {"batch_size": 8 * microbatches, "accumulate": microbatches, "seq_len": 1024}
        return tsharded.plan(config, world_size=16, stages=2, **sizes)

    few, many = planned(3), planned(9)
    own = sum(unit.count * unit.parameters for unit in many.units)
    assert own == pytest.approx(many.parameters / 2, rel=1e-3)
    assert many.memory["gathered weights"] == pytest.approx(2 * own, rel=1e-3)
    # One gather in bf16, and one reduce-scatter in fp32.
    assert few.sent_bytes == many.sent_bytes == pytest.approx(6 * own * 7 / 8, rel=1e-3)
    assert few.peak_bytes == many.peak_bytes > 8 * own
    assert many.step_seconds / few.step_seconds == pytest.approx(10 / 4, rel=0.25)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"replicas": 3}, "does not divide 16 GPUs"),
        ({"tensor": 16}, "8 key-value heads"),
        ({"tensor": 2, "offload": True}, "does not go with tensor parallelism"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(sizes, message):
    with pytest.raises(ValueError, match=message):
        tsharded.plan(llama("8B"), world_size=16, seq_len=8, **sizes)
