"""Misuse gets an error that names the cause, on every rank, and the model survives it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import tsharded
from tests.models import WIDTH, Block, Stack, loss_of, rows
from tests.parity import Pair, sharded
from tests.pool import DEVICE

pytestmark = pytest.mark.ranks(2)


def test_sharding_twice():
    pair = Pair(Stack())
    with pytest.raises(ValueError, match="this model is already sharded"):
        tsharded.shard(pair.model)
    with pytest.raises(ValueError, match="already sharded"):
        tsharded.shard(pair.model.blocks[0])
    with pytest.raises(ValueError, match="'0' is already sharded"):
        tsharded.shard(nn.Sequential(pair.model))
    pair.train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "bfloat16"}, "precision='bfloat16' is not supported. Use one of: 'bf16'"),
        ({"precision": torch.bfloat16}, "precision=torch.bfloat16 is not supported"),
        ({"kernels": "cuda"}, "kernels='cuda' is not supported"),
        ({"transport": "fast"}, "transport='fast' is not supported"),
        ({"reshard": "no"}, "reshard='no' is not supported"),
        ({"resharding": False}, "unexpected keyword argument 'resharding'"),
        ({"mesh": 2}, "mesh must be a DeviceMesh"),
        ({"units": "blocks"}, "units='blocks' is not supported"),
        ({"units": ["blocks.0"]}, "'blocks.0', which is neither a module nor a module class"),
        ({"units": [Block()]}, "a Block, which is not in the model"),
        ({"units": [nn.Conv2d]}, "the class Conv2d, which is not in the model"),
        ({"units": [nn.ModuleList]}, "'blocks', a ModuleList, which has no forward"),
    ],
)
def test_bad_options(options, message):
    model = Stack()
    with pytest.raises((TypeError, ValueError), match=message):
        sharded(model, **options)
    Pair(model).train(steps=1)


def test_a_mesh_of_three_dimensions():
    with pytest.raises(ValueError, match="mesh has 3 dimensions"):
        sharded(Stack(), mesh=init_device_mesh(DEVICE, (1, 1, 2)))


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("shape", r"'blocks.1.up.weight' \(torch.float32, shape \[11, 7\]\).*shape \[12, 7\]"),
        ("depth", "rank 0 has nothing more, rank 1 has trainable parameter 'blocks.2.norm.weight'"),
        ("frozen", "rank 1 has frozen parameter 'stem.weight'"),
        ("option", "rank 0 has reshard=True, rank 1 has reshard=False"),
        ("error", "which is not in the model"),
    ],
)
def test_ranks_that_differ(difference, message):
    odd = difference if dist.get_rank() == 1 else None
    model = Stack(Block(), Block(hidden=11 + (odd == "shape")), *[Block()] * (odd == "depth"))
    model.stem.requires_grad_(odd != "frozen")
    with pytest.raises(ValueError, match=message):
        sharded(model, reshard=odd != "option", units=[Block() if odd == "error" else Block])


def test_parameters_that_cannot_be_sharded():
    aliased = Stack().to(DEVICE)
    aliased.blocks[1].up.weight.data = aliased.blocks[0].up.weight.data
    for model, message in [
        (aliased, "'blocks.0.up.weight' and 'blocks.1.up.weight' are two parameters on the same"),
        (Stack(nn.LazyLinear(3)), "'blocks.0.weight' has no shape yet"),
        (Stack(nn.Embedding(3, 3, max_norm=1.0)), "'blocks.0' has max_norm"),
        (nn.ReLU(), "this ReLU has no parameters"),
    ]:
        with pytest.raises(ValueError, match=message):
            sharded(model)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, tsharded.AdamW])
def test_an_optimizer_built_before_sharding(optimizer):
    model = Stack().to(DEVICE)
    early = optimizer(model.parameters())
    loss_of(sharded(model)(rows())).backward()
    with pytest.raises(RuntimeError, match=r"Build the optimizer after tsharded\.shard"):
        early.step()


def test_parameters_added_or_replaced_after_sharding():
    model = sharded(Stack())
    model.blocks[1].up.adapter = nn.Linear(WIDTH, 2)
    with pytest.raises(RuntimeError, match=r"'blocks\.1\.up\.adapter\.weight' was added after"):
        model(rows())
    del model.blocks[1].up.adapter
    model(rows())
    model.head.bias = nn.Parameter(torch.zeros(2))
    with pytest.raises(RuntimeError, match=r"'head\.bias' was replaced"):
        model(rows())


def test_a_weight_read_outside_its_unit():
    model = sharded(Stack())
    message = r"'blocks\.0\.up\.weight' is sharded here.*tsharded\.gathered"
    with pytest.raises(RuntimeError, match=message):
        rows() @ model.blocks[0].up.weight.t()
    with pytest.raises(RuntimeError, match=message):
        model(rows(), call=lambda block, x: nn.functional.linear(x, block.up.weight))


def test_a_step_inside_gathered():
    model = sharded(Stack())
    optimizer = tsharded.AdamW(model.parameters())
    loss_of(model(rows())).backward()
    with tsharded.gathered(model), pytest.raises(RuntimeError, match="would miss this step"):
        optimizer.step()


def test_a_model_that_is_not_sharded():
    with pytest.raises(ValueError, match="full_state_dict got a Stack that is not sharded"):
        tsharded.full_state_dict(Stack())


def test_a_parameter_replaced_inside_gathered():
    pair = Pair(Stack())
    with (
        pytest.raises(RuntimeError, match=r"'head\.bias' was replaced"),
        tsharded.gathered(pair.model),
    ):
        pair.model.head.bias = nn.Parameter(torch.zeros(2))
    pair.train(steps=1)


def test_a_reference_to_a_parameter_from_before_sharding():
    model, other = Stack().to(DEVICE), nn.Linear(WIDTH, 2)
    stale = [model.head.bias]
    other.weight = model.head.weight
    sharded(model)
    with pytest.raises(RuntimeError, match=r"'head\.bias' was used as it was before sharding"):
        loss_of(model(rows()) + stale[0]).backward()
    with pytest.raises(ValueError, match=r"'weight' is also 'head\.weight' of a model"):
        sharded(other)


def test_a_penalty_on_masters_added_to_a_plain_loss():
    model = sharded(Stack())
    penalty = sum(param.square().sum() for param in model.parameters())
    with pytest.raises(RuntimeError, match=r"'stem\.weight' is sharded here.*tsharded\.gathered"):
        loss_of(model(rows())) + 0.1 * penalty
