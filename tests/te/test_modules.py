"""A model of Transformer Engine's modules, sharded, under TE's own autocast."""

import copy

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import tsharded
from tests.models import loss_of
from tests.parity import Pair, assert_close, sharded
from tests.pool import DEVICE
from tests.te.models import WIDTH, Net, fp8_step, layers, net, recipes, tokens

pytestmark = pytest.mark.each_value

KINDS = ["Linear", "split", "LayerNormLinear", "LayerNormMLP", "ops"]


def kinds(*quick, slow):
    """Runs a test for these kinds of layer. Those in `slow` are left to `make test-all`."""
    rest = [pytest.param(kind, marks=pytest.mark.slow) for kind in slow]
    return pytest.mark.parametrize("kind", [*quick, *rest])


@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_training_matches_the_unsharded_model(te, kind, reshard):
    pair = Pair(net(te, kind), reshard=reshard).train(fp8_step(te), steps=4)
    with te.autocast(recipe=recipes().Float8CurrentScaling()):
        in_fp8 = pair.model(tokens())
    assert 1e-4 < (in_fp8 - pair.model(tokens())).abs().max() < 1, "fp8 was not in use"


@kinds("LayerNormLinear", slow=["Linear", "split", "LayerNormMLP", "ops"])
def test_training_in_bf16_matches_fp32_masters_that_are_cast_for_each_step(te, kind):
    pair = Pair(net(te, kind), precision="bf16")

    def step(model, batch):
        if model is pair.model:
            return fp8_step(te)(model, batch)
        narrow = copy.deepcopy(model).bfloat16()
        narrow.zero_grad()
        fp8_step(te)(lambda x: narrow(x.bfloat16()), batch)
        grads = [param.grad.float() for param in narrow.parameters()]
        return torch.autograd.backward(list(model.parameters()), grads)

    pair.train(step)


@pytest.mark.parametrize("reentrant", [True, False])
@kinds("ops", slow=["Linear", "LayerNormMLP"])
def test_te_checkpoint_around_a_unit(te, kind, reentrant):
    def call(block, x):
        return te.checkpoint(block, x, use_reentrant=reentrant)

    Pair(net(te, kind)).train(fp8_step(te, call=call))


@pytest.mark.parametrize("reentrant", [pytest.param(True, marks=pytest.mark.slow), False])
def test_te_checkpoint_inside_a_unit(te, reentrant):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = layers(te, "LayerNormLinear"), layers(te, "Linear")

        def forward(self, x):
            return te.checkpoint(self.second, self.first(x), use_reentrant=reentrant)

    Pair(Net(Block(), Block())).train(fp8_step(te))


@pytest.mark.slow
def test_layernorm_mlp_that_recomputes_itself(te):
    Pair(net(te, "LayerNormMLP", checkpoint=True)).train(fp8_step(te))


def test_frozen_layers_pass_gradients_on(te):
    model = net(te, "ops")
    model.blocks[1].requires_grad_(False)
    Pair(model).train(fp8_step(te))


@pytest.mark.parametrize("kind", ["Linear", "LayerNormLinear", "LayerNormMLP"])
def test_no_whole_weight_is_held_between_forward_and_backward(te, kind):
    model, saved = sharded(net(te, kind)), []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        te.autocast(recipe=recipes().Float8CurrentScaling()),
    ):
        output = model(tokens()[:16])  # Now only weights have WIDTH * WIDTH elements or more.
    large = [tensor for tensor in saved if tensor.numel() >= WIDTH * WIDTH]
    assert len(large) >= len(model.blocks)
    held = [tensor for tensor in large if tensor.untyped_storage().nbytes()]
    assert [tensor.dtype for tensor in held] in ([], [torch.float32])  # The root's weight stays.
    loss_of(output).backward()


@kinds("LayerNormLinear", slow=["LayerNormMLP"])
def test_is_first_microbatch_caches_no_weight(te, kind):
    def first(block, x):
        return block(x, is_first_microbatch=True)

    def later(block, x):
        return block(x, is_first_microbatch=False)

    pair = Pair(net(te, kind))

    def step(model, batch):
        # TE's cache would make a `later` call compute with the weights of the step before.
        call = later if model is pair.model and batch.step else first
        fp8_step(te, call=call)(model, batch)

    pair.train(step)
    assert all(block._fp8_workspaces for block in pair.reference.blocks)
    assert not any(block._fp8_workspaces for block in pair.model.blocks)


def test_weights_that_were_cached_before_sharding_are_dropped(te):
    layer = te.Linear(WIDTH, WIDTH, device=DEVICE)
    with te.autocast(recipe=recipes().Float8CurrentScaling()):
        layer(tokens(), is_first_microbatch=True)
    assert layer._fp8_workspaces
    assert not sharded(layer)._fp8_workspaces


def test_fp8_precision_leaves_te_modules_to_their_autocast(te):
    model = sharded(net(te, "LayerNormLinear"), precision="fp8")
    reasons = tsharded.bf16_layers(model)
    assert list(reasons) == ["blocks.0", "blocks.1", "blocks.2"]
    assert all("Transformer Engine" in reason for reason in reasons.values())
    fp8_step(te)(model, (0, dist.get_rank()))
    assert all(param.grad.full_tensor().norm() > 0 for param in model.parameters())


@pytest.mark.parametrize(
    ("kind", "device"),
    [("split", DEVICE), ("ops.Linear", DEVICE), ("LayerNormMLP", "meta"), ("ops", "meta")],
)
def test_full_state_dicts_move_both_ways(te, kind, device):
    pair = Pair(net(te, kind))
    pair.backward(fp8_step(te))
    pair.step()
    state = tsharded.full_state_dict(pair.model)
    assert any(key.endswith("_extra_state") for key in state)
    plain = net(te, kind)
    plain.load_state_dict(state)
    other = net(te, kind, device=device)
    tsharded.shard(other, precision="fp32", units=list(other.blocks))
    tsharded.load_full_state_dict(other, pair.reference.state_dict())
    for model in (plain, other):
        assert_close(model(tokens()), pair.reference(tokens()))


def test_an_export_loads_into_the_unsharded_model(te, tmp_path):
    pair = Pair(net(te, "split")).train(fp8_step(te), steps=1)
    tsharded.export(tmp_path, pair.model)
    plain = net(te, "split")
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_close(plain(tokens()), pair.reference(tokens()))


def test_a_norm_refuses_a_backward_after_its_gathered_block_has_ended(te):
    model = sharded(net(te, "ops"))
    with tsharded.gathered(model):
        loss_of(model(tokens())).backward()
        loss = loss_of(model(tokens()))
    with pytest.raises(RuntimeError, match=r"'blocks\.2\.0' reads its weight again in backward"):
        loss.backward()
