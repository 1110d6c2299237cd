"""Every mix of parallelisms against unsharded PyTorch."""

import copy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import tsharded
from tests.fp8.support import needs_fp8
from tests.parity import assert_close
from tests.scale.layouts import MAX_NORM, Layout, Model, Run, make_model, reference_step, sgd

pytestmark = pytest.mark.each_value

FOUR = {
    "hybrid": Layout(replicas=2, shards=2),
    "tensor": Layout(shards=2, tensor=2),
    "sequence": Layout(shards=2, tensor=2, sequence=True),
    "1F1B": Layout(stages=2, shards=2),
    "GPipe": Layout(stages=2, shards=2, schedule="ScheduleGPipe"),
    "interleaved": Layout(stages=2, shards=2, schedule="ScheduleInterleaved1F1B"),
}
EIGHT = {
    "shard, tensor, pipeline": Layout(stages=2, shards=2, tensor=2, sequence=True),
    "hybrid, tensor": Layout(replicas=2, shards=2, tensor=2),
    "hybrid, pipeline": Layout(stages=2, replicas=2, shards=2),
}
EVEN = (32, 64)  # These sizes can go direct, and be in fp8.

adamw = partial(tsharded.AdamW, lr=0.01, eps=1e-3, max_grad_norm=MAX_NORM)


# For each precision, two bounds. The first is for the loss, the norm and each element of a weight.
# The second is for the error in how a tensor has changed, as a share of that change. Most weights
# move by less than the first, which alone would pass one that was never updated.
BOUNDS = {"fp32": (1e-5, 1e-4), "bf16": (0.02, 0.05), "fp8": (0.05, 0.3)}


def compare(layout, model, ours=sgd, theirs=sgd, precision="fp32", **options):
    tolerance, share = BOUNDS[precision.partition("-")[0]]
    start = copy.deepcopy(model.state_dict())
    run = Run(layout, model, ours, precision=precision, **options)
    optimizer = theirs(model.parameters())
    for step in range(3):
        loss, norm = run.step()
        losses, expected = reference_step(model, optimizer, step, layout.replicas * layout.shards)
        assert expected > MAX_NORM
        assert norm == pytest.approx(expected, rel=tolerance)
        assert loss is None or loss == pytest.approx(losses[run.index], abs=tolerance)
    end = model.state_dict()
    for name, value in run.state().items():
        assert_close(value, end[name], name, tolerance)
        change = (end[name] - start[name]).float().norm().item()
        error = (value.cpu() - end[name].cpu()).float().norm().item()
        assert error <= share * change, name


def check_fp32(layout, optimizer):
    if optimizer == "sgd":
        compare(layout, make_model())
    else:
        stock = partial(torch.optim.AdamW, lr=0.01, eps=1e-3)
        compare(layout, make_model(*EVEN), adamw, stock, transport="direct", recompute=True)


def check_checkpoint(layout, other, folder):
    run = Run(layout, make_model(), adamw)
    run.step()
    tsharded.save(folder / "saved", run.parts, run.optimizer, extra=1, background=True).result()
    tsharded.export(folder / "model", run.parts)
    exported = load_file(folder / "model" / "model.safetensors")
    assert exported.keys() == make_model().state_dict().keys()
    for name, value in run.state().items():
        assert torch.equal(exported[name], value), name

    with torch.device("meta"):
        blank = Model()
    resumed = Run(other, blank, adamw)
    assert tsharded.load(folder / "saved", resumed.parts, resumed.optimizer) == 1
    loaded = Run(other, blank, weights=folder / "model")
    for each in (resumed, loaded):
        for name, value in each.state().items():
            assert torch.equal(exported[name], value), name

    # The moments have come along if the next step is the same. Here every rank takes one batch.
    for each, name in ((run, "first"), (resumed, "second")):
        each.steps, each.index = 1, 0
        each.step()
        tsharded.export(folder / name, each.parts)
    first, second = (load_file(folder / n / "model.safetensors") for n in ("first", "second"))
    torch.testing.assert_close(first, second, rtol=0, atol=1e-6)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", FOUR)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_fp32_matches_unsharded(name, optimizer):
    check_fp32(FOUR[name], optimizer)


@pytest.mark.ranks(8)
@pytest.mark.cpu
@pytest.mark.parametrize("name", EIGHT)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_fp32_matches_unsharded_on_three_dimensions(name, optimizer):
    check_fp32(EIGHT[name], optimizer)


LOW = ["bf16", *(pytest.param(p, marks=needs_fp8) for p in ("fp8", "fp8-rowwise"))]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("precision", LOW)
@pytest.mark.parametrize("name", ["hybrid", "sequence", "interleaved"])
def test_low_precision_follows_fp32(name, precision):
    compare(FOUR[name], make_model(*EVEN), precision=precision)


@pytest.mark.slow
@pytest.mark.ranks(8)
@pytest.mark.cpu
@pytest.mark.parametrize("precision", ["bf16", "fp8-blockwise"])
def test_low_precision_on_three_dimensions(precision):
    compare(EIGHT["shard, tensor, pipeline"], make_model(*EVEN), precision=precision)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("name", "other"),
    [
        pytest.param("hybrid", "tensor", marks=pytest.mark.slow),
        ("tensor", "interleaved"),
        ("interleaved", "hybrid"),
    ],
)
def test_a_checkpoint_loads_under_another_layout(name, other, tmp_path):
    check_checkpoint(FOUR[name], FOUR[other], tmp_path)


@pytest.mark.slow
@pytest.mark.ranks(8)
@pytest.mark.cpu
def test_a_checkpoint_of_three_dimensions_loads_under_one(tmp_path):
    check_checkpoint(EIGHT["shard, tensor, pipeline"], Layout(shards=8), tmp_path)


@pytest.mark.ranks(4)
def test_first_values_do_not_depend_on_the_layout():
    with torch.device("meta"):
        blank = Model()
    states = []
    for name in ("hybrid", "tensor", "1F1B"):
        run = Run(FOUR[name], copy.deepcopy(blank))
        torch.manual_seed(0)
        tsharded.initialize(run.parts[0])
        states.append({key: value for key, value in run.state().items() if "layers" in key})
    for state in states[1:]:
        assert all(torch.equal(value, states[0][key]) for key, value in state.items())
