"""A model that is compiled whole must not use up Dynamo's limit, and then run eagerly."""

import functools

import pytest
import torch
from torch import nn

import tsharded
from tests.hooks.compiling import Backend, assert_same, llama
from tests.models import VOCABULARY, rows
from tests.parity import sharded
from tests.pool import DEVICE


class Activation(nn.Module):
    eager_runs = 0

    def forward(self, x):
        if not torch.compiler.is_compiling():
            Activation.eager_runs += 1
        return x.tanh()


def doubled(forward):
    @functools.wraps(forward)
    def wrapper(self, x, *, factor=2, **options):
        return forward(self, x, **options) * factor

    return wrapper


class First(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(7, 7)
        self.activation = Activation()

    @doubled
    def forward(self, x):
        return self.activation(self.layer(x))


class Second(First):
    pass


class Middle(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([First(), Second()])

    @doubled
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Top(nn.Module):
    def __init__(self):
        super().__init__()
        self.middle = Middle()

    @doubled
    def forward(self, x, note=""):
        return self.middle(x + len(note))


def top():
    torch.manual_seed(0)
    model = Top()
    return sharded(model, units=model.middle.blocks)


@pytest.mark.ranks(1)
def test_classes_that_share_a_decorator_each_have_their_own_limit():
    expected = top()(rows())
    model = torch.compile(top(), backend=Backend())
    Activation.eager_runs = 0
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        assert_same([model(rows())], [expected])
    assert Activation.eager_runs == 0


@pytest.mark.ranks(1)
def test_blocks_are_compiled_below_a_forward_that_has_reached_its_limit():
    model = torch.compile(top(), backend=Backend())
    Activation.eager_runs = 0
    with torch._dynamo.config.patch(recompile_limit=2):
        for note in ("a", "bb", "ccc"):
            model(rows(), note=note)
        with torch.no_grad():
            model(rows())
    assert Activation.eager_runs == 0


@pytest.mark.slow
@pytest.mark.ranks(1)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_whole_llama_stays_compiled_through_new_lengths_and_evaluation(precision):
    def build(**options):
        model = llama(depth=2)
        for block in model.model.layers:
            block.mlp.act_fn = Activation()
        return sharded(model, units=model.model.layers, precision=precision, **options)

    def losses(model, length):
        torch.manual_seed(length)
        ids = torch.randint(VOCABULARY, (2, length), device=DEVICE)
        mask = torch.ones_like(ids)
        mask[0, -2:] = 0
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids, "use_cache": False}
        loss = model.train()(**batch).loss
        loss.backward()
        with torch.no_grad():
            evaluated = model.eval()(**batch).loss
        return [loss, evaluated, *(param.grad.to_local().clone() for param in model.parameters())]

    eager = build(fuse=False)
    backend = Backend()
    model = torch.compile(build(), backend=backend)
    graphs = []
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for length in (9, 12, 15):
            expected = losses(eager, length)
            Activation.eager_runs = 0
            assert_same(losses(model, length), expected)
            assert Activation.eager_runs == 0
            graphs.append(backend.graphs)
    assert graphs[1] == graphs[2]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("kind", [torch.optim.SGD, tsharded.AdamW])
def test_a_compiled_step_is_refused_only_for_a_sharded_model(kind):
    def step(optimizer):
        optimizer.step()

    backend = Backend()
    compiled = torch.compile(step, backend=backend)
    model = top()
    model(rows()).sum().backward()
    with pytest.raises(RuntimeError, match=r"Call optimizer\.step\(\) outside the compiled"):
        compiled(kind(model.parameters(), lr=0.1))

    plain = nn.Parameter(torch.ones(2))
    plain.grad = torch.ones(2)
    compiled(torch.optim.SGD([plain], lr=0.25))
    assert plain.tolist() == [0.75, 0.75]
    assert backend.runs == 1
