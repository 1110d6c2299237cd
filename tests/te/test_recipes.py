"""Transformer Engine's recipe objects as `precision`, for models of plain PyTorch layers."""

import dataclasses
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tsharded
from tests.models import loss_of
from tests.parity import mean_over_ranks, sharded, whole
from tests.pool import DEVICE
from tests.programs import ROOT
from tests.te.models import WIDTH, Net, recipes, tokens
from tsharded.config.options import as_precision
from tsharded.config.recipes import BLOCKWISE, TENSORWISE, as_recipe

CURRENT = dataclasses.replace(TENSORWISE, amax_floor=1e-30)
TENSORS = ("fp8_quant_fwd_inp", "fp8_quant_fwd_weight", "fp8_quant_bwd_grad")

needs_blockwise = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper"
)


def changed(recipe, **attributes):
    for name, value in attributes.items():
        setattr(recipe, name, value)
    return recipe


def test_defaults(te):
    assert as_recipe(recipes().Float8CurrentScaling()) == CURRENT
    assert as_recipe(recipes().Float8BlockScaling()) == BLOCKWISE


def test_options_carry_over(te):
    r = recipes()
    precise = r.MMParams(use_split_accumulator=True)
    floored = dict.fromkeys(TENSORS, r.QParams(amax_epsilon=1e-4))
    for recipe, base, change in [
        (r.Float8CurrentScaling(fp8_format=r.Format.E4M3), CURRENT, {"e5m2_gradients": False}),
        (r.Float8CurrentScaling(use_power_2_scales=True), CURRENT, {"power_of_two": True}),
        (r.Float8CurrentScaling(fp8_gemm_fprop=precise), CURRENT, {"fast_accumulation": False}),
        (changed(r.Float8CurrentScaling(), **floored), CURRENT, {"amax_floor": 1e-4}),
        (r.Float8BlockScaling(use_f32_scales=True), BLOCKWISE, {"power_of_two": False}),
    ]:
        assert as_recipe(recipe) == dataclasses.replace(base, **change), change


def test_a_subclass_counts(te):
    class Ours(recipes().Float8BlockScaling):
        pass

    assert as_recipe(as_precision(Ours()).fp8) == BLOCKWISE


def losses_and_weights(precision):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(WIDTH, 256), nn.Tanh(), nn.Linear(256, WIDTH)) for _ in "ab"]
    model = sharded(Net(*blocks), precision=precision)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=2.0), []
    for step in range(4):
        loss = loss_of(model(tokens(step, dist.get_rank())))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(mean_over_ranks(loss))
    return torch.stack(losses), torch.cat([whole(param).flatten() for param in model.parameters()])


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("Float8CurrentScaling", "fp8"),
        pytest.param(
            "Float8BlockScaling", "fp8-blockwise", marks=[needs_blockwise, pytest.mark.slow]
        ),
    ],
)
def test_a_recipe_trains_plain_layers_as_its_namesake_does(te, name, ours):
    recipe = getattr(recipes(), name)()
    losses, weights = losses_and_weights(ours)
    for precision in (recipe, tsharded.Precision(fp8=recipe)):
        assert torch.equal(losses_and_weights(precision)[1], weights)
    bf16_losses, bf16_weights = losses_and_weights("bf16")
    assert losses[-1] < 0.8 * losses[0]
    torch.testing.assert_close(losses, bf16_losses, rtol=0.02, atol=0)
    assert not torch.equal(weights, bf16_weights)


@pytest.mark.parametrize("name", ["DelayedScaling", "MXFP8BlockScaling", "NVFP4BlockScaling"])
def test_other_recipes_are_refused(te, name):
    with pytest.raises(ValueError, match=f"a {name} is not a supported .*its own autocast"):
        sharded(Net(), precision=getattr(recipes(), name)())


def test_options_that_our_layers_lack_are_refused(te):
    r = recipes()
    current, block = r.Float8CurrentScaling, r.Float8BlockScaling
    for recipe, message in [
        (current(fp8_dpa=True), "fp8_dpa=True"),
        (current(fp8_mha=True), "fp8_mha=True"),
        (current(backward_override="dequantized"), "backward_override='dequantized'"),
        (current(fp8_gemm_wgrad=r.MMParams(False)), "use_split_accumulator=False"),
        (changed(current(), fp8_quant_bwd_grad=r.QParams(True)), "different QParams"),
        (changed(current(), fp8_format=r.Format.E5M2), "fp8_format=Format.E5M2"),
        (block(fp8_format=r.Format.HYBRID), "fp8_format=Format.HYBRID"),
        (block(w_block_scaling_dim=1), "w_block_scaling_dim=1"),
        (block(x_block_scaling_dim=2, w_block_scaling_dim=1), "x_block_scaling_dim=2"),
    ]:
        with pytest.raises(ValueError, match=f"this {type(recipe).__name__} has {message}"):
            sharded(Net(), precision=recipe)


def test_the_package_never_imports_te():
    sources = [*ROOT.glob("tsharded/**/*.py"), *ROOT.glob("kernels/**/*.py")]
    imports = re.compile(r"""(?m)(^\s*(import|from) |import_module\(["'])transformer_engine""")
    assert sources
    assert not [path for path in sources if imports.search(path.read_text())]
