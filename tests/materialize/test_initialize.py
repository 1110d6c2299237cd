"""`initialize` against what building the model on a real device gives."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import tsharded
from perf.memory import Live
from tests.models import ARCHITECTURES, Block, Stack
from tests.pool import DEVICE
from tests.pretrained.support import assert_same, make, ties_of

pytestmark = pytest.mark.ranks(3)


def on_meta(build, **options):
    with torch.device("meta"):
        model = build()
    return tsharded.shard(model, **options)


@pytest.mark.parametrize("name", [*ARCHITECTURES, "resnet", "mixtral"])
def test_values_are_drawn_as_the_architecture_draws_them(name):
    reference = make(name)
    tsharded.initialize(model := on_meta(lambda: type(reference)(reference.config)))
    assert ties_of(model) == ties_of(reference)
    assert_same(model.named_buffers(), reference.named_buffers())
    state = tsharded.full_state_dict(model)
    for key, theirs in reference.named_parameters():
        ours, theirs = state[key], theirs.detach().cpu()
        margin = 6 * max(ours.std(), theirs.std()).item() / theirs.numel() ** 0.5 + 1e-7
        assert ours.mean().item() == pytest.approx(theirs.mean().item(), abs=margin), key
        assert ours.std().item() == pytest.approx(theirs.std().item(), abs=margin), key


def test_values_depend_on_the_first_ranks_seed_and_not_on_the_number_of_ranks():
    def state(seed, **options):
        model = on_meta(Stack, units=[Block], **options)
        torch.manual_seed(seed)
        tsharded.initialize(model)
        return tsharded.full_state_dict(model)

    alone = DeviceMesh.from_group(dist.new_subgroups(1)[0], DEVICE)
    together = state(dist.get_rank())
    assert_same(together, state(0, mesh=alone))
    assert not torch.equal(together["stem.weight"], state(1)["stem.weight"])
    assert not torch.equal(together["blocks.0.up.weight"], together["blocks.1.up.weight"])


def test_a_parameter_that_nothing_sets_is_named_until_init_sets_it():
    def build():
        model = Stack()
        model.blocks[2].gain = nn.Parameter(torch.ones(5))
        return model

    def init(module):
        if isinstance(getattr(module, "gain", None), torch.Tensor):
            nn.init.constant_(module.gain, 3.0)

    model = on_meta(build, units=[Block])
    masters = list(model.parameters())
    with pytest.raises(ValueError, match=r"'blocks\.2\.gain' is on the meta device"):
        tsharded.initialize(model)
    assert all(param.is_meta for param in model.parameters())
    tsharded.initialize(model, init)
    assert tsharded.full_state_dict(model)["blocks.2.gain"].tolist() == [3.0] * 5
    assert all(a is b for a, b in zip(masters, model.parameters(), strict=True))
    with pytest.raises(ValueError, match="nothing on the meta device"):
        tsharded.initialize(model)


def test_only_one_unit_is_whole_at_a_time():
    model = on_meta(lambda: Stack(*(Block(hidden=300) for _ in range(12))), units=[Block])
    unit = 4 * sum(param.numel() for param in model.blocks[0].parameters())
    with Live() as live:
        tsharded.initialize(model)
    assert 12 * unit / 4 < live.peak < 12 * unit / 3 + 2 * unit


def test_loading_a_state_dict_computes_the_buffers_that_it_lacks():
    reference = make("llama")
    model = on_meta(lambda: type(reference)(reference.config))
    tsharded.load_full_state_dict(model, reference.state_dict())
    assert_same(model.named_buffers(), reference.named_buffers())


def test_an_initialiser_may_call_a_module_and_a_tied_weight_is_its_first_holders():
    def build():
        model = nn.Sequential(nn.Embedding(9, 4, padding_idx=0), nn.Linear(4, 9), nn.Linear(9, 9))
        model[1].weight = model[0].weight
        nn.utils.parametrizations.weight_norm(model[2])
        return model

    def init(module):
        if isinstance(module, nn.Linear) and module.in_features == 9:
            for param in module.parametrizations.parameters():
                nn.init.ones_(param)
            module.bias.copy_(module.weight[0])

    tsharded.initialize(model := on_meta(build, precision="fp32"), init)
    state = tsharded.full_state_dict(model)
    assert state["1.weight"].any(1).tolist() == [False] + [True] * 8
    assert state["2.bias"].tolist() == pytest.approx([1 / 3] * 9)


@pytest.mark.parametrize("write", [torch.Tensor.mul_, torch.Tensor.copy_, torch.Tensor.__iadd__])
def test_an_initialiser_that_reads_another_unit_is_refused(write):
    def init(module):
        if isinstance(module, Stack):
            write(module.blocks[1].up.weight, module.blocks[0].up.weight)

    model = on_meta(Stack, units=[Block])
    with pytest.raises(ValueError, match=r"computes 'blocks\.1\.up\.weight' from a tensor"):
        tsharded.initialize(model, init)


def test_a_buffer_that_no_state_dict_holds_and_nothing_computes_is_named(tmp_path):
    def build():
        model = Stack()
        model.register_buffer("angles", torch.arange(4.0), persistent=False)
        return model

    source = tsharded.shard(build())
    tsharded.save(tmp_path / "run", source)
    tsharded.export(tmp_path / "export", source)
    for fill in (
        lambda: tsharded.load(tmp_path / "run", on_meta(build)),
        lambda: tsharded.load_full_state_dict(on_meta(build), build().state_dict()),
        lambda: tsharded.initialize(on_meta(build)),
        lambda: on_meta(build, weights=tmp_path / "export"),
    ):
        with pytest.raises(ValueError, match="'angles' is on the meta device"):
            fill()
