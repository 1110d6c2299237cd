"""The examples of docs/extending.md work as they stand."""

import copy
import importlib.util
import math
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tsharded
from tests.models import Block, Stack, rows
from tests.parity import Batch, Pair, assert_close, plain_step, sharded, whole
from tests.pool import DEVICE
from tests.programs import ROOT
from tests.runtime.ordering import races, recording, streams_with_needed_waits
from tsharded.hooks.module import state_of
from tsharded.runtime.all_gather import PlainFormat
from tsharded.runtime.formats import Payload
from tsharded_kernels import launch, registry


def code_under(heading):
    section = (ROOT / "docs/extending.md").read_text().split(f"## {heading}\n")[1]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


def example(heading, name):
    exec(code_under(heading), scope := {"__name__": __name__})
    return scope[name]


def round_to_int8(model):
    for param in model.parameters():
        if param.ndim == 2:
            step = param.detach().abs().amax(1, keepdim=True) / 127
            param.data = (param.detach() / step).round() * step


@pytest.mark.cuda
@pytest.mark.ranks(1, 3)
@pytest.mark.pairwise
@pytest.mark.both_transports
@pytest.mark.parametrize("offload", [False, True])
def test_the_int8_format_gives_the_gradients_of_a_model_with_rounded_weights(offload):
    pair = Pair(Stack(), offload=offload)
    example("Add a parameter format", "use_int8")(pair.model)
    exact = pair.reference.stem.weight.detach().clone()
    round_to_int8(pair.reference)
    assert not torch.allclose(pair.reference.stem.weight, exact, atol=1e-4)
    for _ in range(2):  # The second has prefetches.
        for model in pair.models:
            model.zero_grad()
        pair.backward()
        pair.check_gradients()
    with tsharded.gathered(pair.model):
        assert_close(pair.model.stem.weight, exact, tolerance=0)
    with torch.no_grad():
        assert_close(copy.deepcopy(pair.model)(rows()), pair.reference(rows()))


def flat_payloads(self, param):
    return [
        Payload((math.prod(param.shape),), torch.int8),
        Payload((param.shape[0],), torch.float32),
    ]


def uncast_codes(self, params, shards, slots, kernels):
    return [rows for shard in shards for rows in (shard, shard[:, :1].contiguous())]


def into_the_weight(self, storages, slots, kernels):
    return [target for storage in storages for target in (storage.data, None)]


@pytest.mark.usefixtures("one_rank_of_eight")
@pytest.mark.parametrize(
    ("method", "mistake", "needs"),
    [
        ("payloads", flat_payloads, "this rank's rows"),
        ("pack", uncast_codes, "this rank's rows"),
        ("unflatten", into_the_weight, "room for the shape"),
    ],
)
def test_a_format_that_would_give_wrong_bytes_is_named(method, mistake, needs):
    use_int8 = example("Add a parameter format", "use_int8")
    setattr(use_int8.__globals__["Int8Format"], method, mistake)
    use_int8(model := sharded(Stack()))
    with pytest.raises(
        ValueError, match=rf"Int8Format gave .* of '\w+.weight', which needs {needs}"
    ):
        model(rows())


@pytest.mark.ranks(2)
def test_a_format_is_unflattened_even_if_all_its_payloads_arrive_in_place():
    class Halved(PlainFormat):
        def pack(self, params, shards, slots, kernels):
            return [shard / 2 for shard in shards]

        def unflatten(self, storages, slots, kernels):
            for storage, slot in zip(storages, slots, strict=True):
                storage.data.copy_(2 * slot.whole(kernels))
            return [None] * len(slots)

    pair = Pair(Stack(Block(32, 32), Block(32, 32), width=32), transport="direct")
    for unit in state_of(pair.model).runtime.units[1:]:
        assert all(param.direct for param in unit.params)
        unit.set_formats(dict.fromkeys(unit.params, Halved()))
    assert_close(*(model(rows(width=32)) for model in pair.models))


class Editing(Block):
    def forward(self, x):
        self.up.weight.data.mul_(0.5)
        return super().forward(x)


@pytest.mark.ranks(2)
def test_a_weight_in_a_lossy_format_refuses_a_write_and_a_read_after_it_is_freed():
    model = sharded(Stack(Block(), Editing()))
    example("Add a parameter format", "use_int8")(model)
    before, kept = whole(model.blocks[1].up.weight), []
    model.blocks[0].up.register_forward_hook(lambda layer, *_: kept.append(layer.weight))
    with pytest.raises(RuntimeError, match=r"'blocks\.1\.up\.weight' is not gathered exactly"):
        model(rows())
    assert_close(whole(model.blocks[1].up.weight), before, tolerance=0)
    with pytest.raises(RuntimeError, match=r"'blocks\.0\.up\.weight' was read after it was freed"):
        kept[0].sum()


@pytest.mark.cuda
@pytest.mark.ranks(2)
def test_the_transfer_zeroes_the_unit_that_is_not_finite_on_one_rank():
    class Poisoned(Block):
        def forward(self, x):
            nothing = self.up.weight[0, 0] * 0  # Only the first rank has this row.
            nothing.register_hook(lambda grad: grad * torch.nan)
            return super().forward(x) + nothing

    pair = Pair(Stack(Block(), Poisoned(), Block()))
    example("Add a transfer", "zero_if_not_finite")(pair.model)
    pair.backward()
    assert pair.model.blocks[1].up.weight.grad.to_local().numel()
    assert pair.reference.blocks[1].up.weight.grad[1:].isfinite().all()
    for param in pair.reference.blocks[1].parameters():
        param.grad.zero_()
    pair.check_gradients()


@pytest.mark.usefixtures("one_rank_of_eight")
def test_the_race_checker_covers_a_new_transfer():
    model = sharded(Stack(), mesh=dist.init_device_mesh(DEVICE, (2, 4)), offload=True)
    example("Add a transfer", "zero_if_not_finite")(model)
    with recording(model) as trace:
        plain_step(model, Batch(0, 0))
    assert races(trace) == []
    assert "check" in streams_with_needed_waits(trace)


@pytest.mark.cuda
def test_the_kernel_equals_its_twin(tmp_path):
    (path := tmp_path / "swiglu.py").write_text(code_under("Add a kernel"))  # Triton reads source.
    spec = importlib.util.spec_from_file_location("swiglu", path)
    module = importlib.util.module_from_spec(spec)
    with (
        mock.patch.dict(launch._TILINGS, _swiglu={"block": 2048, "warps": 4}),
        mock.patch.dict(registry.OPERATIONS),
    ):
        spec.loader.exec_module(module)
    gate, up = torch.randn(2, 3, 1001, device=DEVICE).bfloat16()
    torch.testing.assert_close(module.SWIGLU.launcher(gate, up), module.SWIGLU.twin(gate, up))
