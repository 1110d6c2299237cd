"""A run that is saved and loaded goes on as if it had never stopped."""

import weakref
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import tsharded
from tests.checkpoint.runs import (
    Awkward,
    Run,
    assert_same,
    draws,
    mesh_of,
    seed_all,
)
from tests.models import WIDTH, build, task_loss
from tests.parity import sharded
from tests.pool import DEVICE
from tests.ranks import everyones
from tsharded._compat import _dtensor
from tsharded.checkpoint.reader import Reader

pytestmark = pytest.mark.ranks(2)

OPTIMIZERS = {
    "ours": tsharded.AdamW,
    "AdamW": partial(torch.optim.AdamW, amsgrad=True),
    "SGD": partial(torch.optim.SGD, momentum=0.9),
    "stateless": torch.optim.SGD,
    "NAdam": torch.optim.NAdam,
    "Adagrad": torch.optim.Adagrad,
    "RMSprop": partial(torch.optim.RMSprop, centered=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_resuming_is_exact_with_dropout(name, tmp_path):
    first = Run(OPTIMIZERS[name], Awkward(dropout=0.3))
    seed_all(10 + dist.get_rank())
    first.train(range(2), noise=True)
    first.optimizer.param_groups[0]["lr"] = 0.03
    assert first.save(tmp_path) is None
    saved = first.state()
    first.train(range(2, 4), noise=True)

    second = Run(OPTIMIZERS[name], Awkward(dropout=0.3))
    params = list(map(id, second.model.parameters()))
    assert second.load(tmp_path) is None
    assert_same(second.state(), saved)
    assert list(map(id, second.model.parameters())) == params
    assert_same(second.train(range(2, 4), noise=True).state(), first.state())


def test_a_parameter_with_no_gradient_yet_stays_without_state(tmp_path):
    run = Run().train(range(2))
    run.save(tmp_path)
    assert run.model.late.weight not in run.optimizer.state
    expected = run.train(range(2, 4)).state()
    assert run.model.late.weight in run.optimizer.state
    run.load(tmp_path)
    assert run.model.late.weight not in run.optimizer.state
    assert_same(run.train(range(2, 4)).state(), expected)


def test_an_optimizer_that_has_never_stepped(tmp_path):
    first = Run()
    first.save(tmp_path)
    assert not first.optimizer.state
    second = Run().train(range(1))
    second.load(tmp_path)
    assert_same(second.state(), first.state())


@pytest.mark.cuda
@pytest.mark.ranks(3)
def test_two_ranks_resume_on_three_or_one(tmp_path):
    two, one = mesh_of(1, 2), mesh_of(0)
    states = None
    if two:
        run = Run(mesh=two).train(range(2))
        seed_all(0)
        run.save(tmp_path, background=True).result()
        states = run.state(whole=True), run.train(range(2, 5)).state(whole=True)
    saved, finished = everyones(states)[1]
    for mesh in (None, one) if one else (None,):
        run = Run(mesh=mesh)
        run.load(tmp_path)
        if mesh is None:
            streams = everyones(draws())
            assert [len(set(each)) for each in zip(*streams, strict=True)] == [3] * 4
            run.load(tmp_path)
            assert everyones(draws()) == streams
        assert_same(run.state(whole=True), saved)
        assert_same(run.train(range(2, 5)).state(whole=True), finished, tolerance=1e-6)


def test_a_meta_model_is_given_memory_and_the_dtypes_that_it_arrived_in(tmp_path):
    first = Run(model=Awkward().bfloat16()).train(range(3))
    first.save(tmp_path / "run")
    with torch.device("meta"):
        model = Awkward()
    second = Run(model=model)
    with pytest.raises(RuntimeError, match="meta device and has no values"):
        tsharded.save(tmp_path / "empty", model)
    second.load(tmp_path / "run")
    assert_same(second.train([3]).state(), first.train([3]).state())
    tsharded.export(tmp_path / "export", model)
    assert load_file(tmp_path / "export" / "model.safetensors")["gain"].dtype == torch.bfloat16


def test_the_model_alone_gets_the_first_ranks_buffers(tmp_path):
    run = Run().train(range(1))
    run.model.calls += 10 * dist.get_rank()
    run.save(tmp_path)
    model = sharded(Awkward())
    tsharded.load(tmp_path, model)
    assert model.calls == 1
    torch.testing.assert_close(
        tsharded.full_state_dict(model), tsharded.full_state_dict(run.model), rtol=0, atol=0
    )


def test_the_model_alone_leaves_the_random_state_as_it_is(tmp_path):
    (run := Run()).save(tmp_path)
    seed_all(7)
    expected = draws()
    seed_all(7)
    tsharded.load(tmp_path, run.model)
    assert draws() == expected


def test_a_tied_weight_is_written_once(tmp_path):
    Run().save(tmp_path)
    items = Reader(tmp_path).items
    assert items["model.blocks.0.weight"].chunks == items["model.blocks.1.weight"].chunks


@pytest.mark.parametrize("way", ["pre-hook", "post-hook", "override", "none"])
def test_the_models_own_loading_code_sees_the_parameters(way, tmp_path):
    saved, run = Run(), Run()
    saved.save(tmp_path)
    layer = run.model.late
    seen = []
    stock = layer._load_from_state_dict

    def override(state, *others):
        seen.extend(state)
        stock(state, *others)

    if way == "pre-hook":
        layer.register_load_state_dict_pre_hook(lambda _, state, *others: seen.extend(state))
    elif way == "post-hook":
        layer.register_load_state_dict_post_hook(
            lambda _, result: seen.extend({"late.weight"} - set(result.missing_keys))
        )
    elif way == "override":
        layer._load_from_state_dict = override
    version = layer.weight._version
    with mock.patch.object(DTensor, "copy_", None) if way == "none" else nullcontext():
        run.load(tmp_path)
    assert seen == ([] if way == "none" else ["late.weight"])
    assert layer.weight._version > version
    assert_same(run.state(), saved.state())


def test_a_parameter_that_was_unfrozen_keeps_all_its_bits(tmp_path):
    first, second = Run(), Run()
    for run in (first, second):
        run.model.frozen.requires_grad_()
    first.train(range(1)).save(tmp_path)
    second.load(tmp_path)
    assert second.model.frozen.dtype == torch.float32
    assert_same(second.state(), first.state())


class Quantized(torch.optim.Optimizer):
    """Has state of other dtypes and shapes than the parameter's, and takes it back as it is."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        for param in self.param_groups[0]["params"]:
            count = len(param.to_local())
            scales = torch.rand(count, 3, device=DEVICE)
            scales = _dtensor.distribute(scales, param.device_mesh, [Shard(0)], (len(param), 3))
            codes = (param.detach() * 100).to(torch.int8)
            self.state[param] = {"codes": codes, "blocks": {0: scales}, "count": len(param)}

    def load_state_dict(self, state):
        params = self.param_groups[0]["params"]
        self.state.update({params[index]: each for index, each in state["state"].items()})


def test_state_may_have_any_dtype_and_trailing_shape(tmp_path):
    first, second = Run(Quantized).train(range(1)), Run(Quantized)
    first.save(tmp_path)
    second.load(tmp_path)
    assert_same(second.state(), first.state())
    scales = second.optimizer.state[second.model.blocks[0].weight]["blocks"][0]
    assert isinstance(scales, DTensor)
    assert (scales.shape, scales.placements) == ((WIDTH, 3), (Shard(0),))


class Odd(nn.Linear):
    note = None

    def __init__(self):
        super().__init__(WIDTH, 2)
        self.phase = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.nothing = nn.Parameter(torch.empty(0, 4))
        self.register_buffer("links", torch.randn(3, 3).relu().to_sparse())
        self.register_buffer("codes", torch.randn(4, 2).to(torch.float8_e4m3fn).t())

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_odd_tensors_and_a_modules_extra_state(tmp_path):
    first, second = sharded(Odd()), sharded(Odd())
    first.note = {1: (torch.arange(2 + dist.get_rank()), "text"), "empty": {}}
    tsharded.save(tmp_path, first)
    tsharded.load(tmp_path, second)
    assert repr(second.note) == repr({1: (torch.arange(2), "text"), "empty": {}})
    assert torch.equal(second.phase.to_local(), first.phase.to_local())
    assert torch.equal(second.links.to_dense(), first.links.to_dense())
    assert torch.equal(second.codes.float(), first.codes.float())


@pytest.mark.parametrize("kind", ["lora", "fp8"])
def test_a_language_model_resumes_exactly(kind, tmp_path):
    def start():
        model = build("llama", hidden=416).bfloat16()
        if kind == "lora":
            peft = pytest.importorskip("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.2))
        tsharded.shard(model, precision="fp8" if kind == "fp8" else "bf16")
        return model, tsharded.AdamW([p for p in model.parameters() if p.requires_grad])

    def step(model, optimizer, index):
        task_loss("llama", model, index, dist.get_rank()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return tsharded.full_state_dict(model)

    first, second = start(), start()
    step(*first, 0)
    tsharded.save(tmp_path, *first)
    expected = step(*first, 1)
    task_loss("llama", second[0], 0, 0)  # Whatever a forward leaves behind must not go stale.
    tsharded.load(tmp_path, *second)
    torch.testing.assert_close(step(*second, 1), expected, rtol=0, atol=0)


def test_the_old_optimizer_state_is_freed_before_the_new_is_read(tmp_path):
    run = Run().train([0])
    run.save(tmp_path)
    old = weakref.ref(run.optimizer.state[run.model.blocks[0].weight]["exp_avg"])
    alive, read_into = [], Reader.read_into

    def watching(reader, target, item, box):
        if item.path[-1] == "exp_avg":
            alive.append(old() is not None)
        return read_into(reader, target, item, box)

    with mock.patch.object(Reader, "read_into", watching):
        run.load(tmp_path)
    assert set(alive) == {False}


def test_a_meta_models_rotary_frequencies_are_computed(tmp_path):
    first = tsharded.shard(build("llama"), precision="fp32")
    tsharded.save(tmp_path, first)
    with torch.device("meta"):
        second = type(first)(first.config)
    mesh = first.lm_head.weight.device_mesh
    tsharded.load(tmp_path, tsharded.shard(second, precision="fp32", mesh=mesh))
    torch.testing.assert_close(*(task_loss("llama", model, 0, 0) for model in (second, first)))
