"""In 16-bit compute, data reaches the model as it was given, and can meet any weight."""

import copy
from collections import namedtuple
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tsharded
from perf.fake_ranks import fake_group
from tests.models import WIDTH, Block, Stack, build, loss_of, rows, task_loss
from tests.parity import sharded
from tests.pool import DEVICE
from tsharded.precision.function_mode import is_on

in_bf16 = partial(sharded, precision="bf16")


@pytest.fixture(autouse=True)
def _one_rank():
    torch.manual_seed(0)
    with fake_group(1):
        yield


def gap(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def check_near_fp32(model, step, tolerance=0.04, **options):
    reference = copy.deepcopy(model.to(DEVICE))
    for each in (in_bf16(model, **options), reference):
        for _ in range(2):  # The first call of a module may be treated apart.
            step(each).backward()
    assert not is_on()
    for (name, param), expected in zip(
        model.named_parameters(), reference.parameters(), strict=True
    ):
        assert (param.grad is None) == (expected.grad is None), name
        if param.grad is not None:
            assert gap(param.grad.to_local(), expected.grad) < tolerance, name


class Using(Block):
    """A block that also applies `function(self, x)`, with a weight and an fp32 buffer at hand."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.matrix = nn.Parameter(torch.randn(WIDTH, WIDTH) / 3)
        self.register_buffer("table", torch.rand(4, WIDTH))

    def forward(self, x):
        return super().forward(x + self.function(self, x))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, matrix):
        ctx.save_for_backward(x, matrix)
        return x @ matrix

    @staticmethod
    def backward(ctx, grad):
        x, matrix = ctx.saved_tensors
        return grad @ matrix.t(), x.t() @ grad


def written(block, x):
    x = x.clone()
    x[torch.arange(2, device=x.device)] = block.table[:2]
    return x.index_add_(0, torch.arange(4, device=x.device), block.table)


def attention(block, x):
    heads = x[None, None]
    mask = block.table[:, :4]
    return F.scaled_dot_product_attention(heads + block.table, heads, heads, mask)[0, 0]


def checkpointed(block, x, reentrant):
    def part(x):
        return ((x + block.table) @ block.matrix).tanh()

    return checkpoint(part, x, use_reentrant=reentrant)


MEETINGS = {
    "matmul": lambda block, x: block.table @ block.matrix,
    "made in forward": lambda block, x: torch.ones(WIDTH, device=x.device) @ block.matrix.T,
    "einsum": lambda block, x: torch.einsum("ij,jk->ik", block.table, block.matrix),
    "norm": lambda block, x: block.norm(x + block.table),
    "attention": attention,
    "writes": written,
    "regression": lambda block, x: F.smooth_l1_loss(x, block.table, reduction="none"),
    "bce": lambda block, x: F.binary_cross_entropy(x.sigmoid(), block.table, reduction="none"),
    "custom backward": lambda block, x: Product.apply(x + block.table, block.matrix),
    "checkpoint": partial(checkpointed, reentrant=False),
    "reentrant checkpoint": partial(checkpointed, reentrant=True),
    "unlisted": lambda block, x: x * torch.heaviside(x.detach(), block.table),
}


@pytest.mark.cuda
@pytest.mark.parametrize("meeting", MEETINGS)
def test_fp32_tensors_meet_16_bit_ones(meeting):
    model = Stack(Using(MEETINGS[meeting]), Using(MEETINGS[meeting]))
    check_near_fp32(model, lambda model: loss_of(model(rows())))


def test_an_error_of_another_kind_is_the_operators_own():
    model = in_bf16(Stack(Using(lambda block, x: torch.cat([x, block.table.t()]))))
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        model(rows())
    assert not is_on()


@pytest.mark.parametrize("recompute", [False, True])
def test_torchs_layers_take_fp32_inputs(recompute):
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(WIDTH, WIDTH)
            self.cell = nn.RNNCell(WIDTH, WIDTH)
            self.attention = nn.MultiheadAttention(WIDTH, 1, bias=False)
            self.plain = nn.BatchNorm1d(WIDTH, track_running_stats=False)
            self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))

        def forward(self, x):
            x = x.float()
            # The first row attends to nothing, which must not make NaN of it.
            mask = x.new_full((4, 4), torch.finfo(torch.float32).min).triu()
            attended = self.attention(x, x, x, attn_mask=mask)[0]
            assert attended.isfinite().all()
            attended = F.pad(attended[1:], (0, 0, 1, 0))
            return self.lstm(x)[0] + self.cell(x, x) + attended + self.plain(x) + self.spectral(x)

    check_near_fp32(Stack(Layers()), lambda model: loss_of(model(rows())), recompute=recompute)


@pytest.mark.cuda
def test_data_arrives_as_given_in_the_callers_containers():
    Labels = namedtuple("Labels", "years")

    class Reporting(Block):
        def forward(self, x, batch, seen):
            seen.append((batch, batch["time"], batch["labels"].years))
            return super().forward(x * batch["time"][0] / 1000)

    class Model(Stack):
        def forward(self, x, batch, seen):
            def call(block, x):
                return checkpoint(block, x, batch, seen, use_reentrant=False)

            batch["filled"] = True
            return super().forward(x, call=call)

    time = torch.tensor([[999.4] * WIDTH])
    batch = {"time": time, "labels": Labels(torch.tensor([2003.0], dtype=torch.float64))}
    seen = []
    output = in_bf16(Model(Reporting(), Reporting()))(rows().cpu(), batch, seen=seen)
    assert len(seen) == 2
    for given, arrived, years in seen:
        assert given is batch
        assert arrived.device.type == years.device.type == DEVICE
        assert torch.equal(arrived.cpu(), time)
        assert (years.dtype, years.item()) == (torch.float64, 2003)
    assert batch["filled"]
    assert batch["time"] is time
    loss_of(output).backward()
    assert batch["time"] is time


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d, nn.RMSNorm])
def test_a_norm_gets_a_raw_series_unrounded(norm):
    series = 2000 + rows()
    expected = norm(WIDTH).to(DEVICE)(series)
    torch.testing.assert_close(in_bf16(norm(WIDTH))(series), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("how", ["eager", "recompute", "outer autocast", "compiled"])
def test_a_matmul_that_the_model_wants_in_fp32_rounds_no_data(how):
    class Exact(nn.Module):
        def __init__(self):
            super().__init__()
            self.exact = nn.Linear(WIDTH, WIDTH, bias=False)
            self.usual = nn.Linear(WIDTH, WIDTH, bias=False)
            nn.init.eye_(self.exact.weight)

        def forward(self, time):
            with torch.autocast(DEVICE, enabled=False):
                angles = self.exact(time)
            return angles.sin(), self.usual(time).tanh()

    time = 900 + rows()
    model = nn.Sequential(Exact())
    in_bf16(model, units=[Exact], recompute=how == "recompute")
    if how == "compiled":
        model[0].compile(backend="aot_eager", fullgraph=True)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=how == "outer autocast"):
        exact, usual = model(time)
    (exact.sum() + usual.sum()).backward()
    torch.testing.assert_close(exact, time.sin())
    assert usual.dtype == torch.bfloat16
    assert gap(model[0].exact.weight.grad.to_local(), time.cos().t() @ time) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("meeting", ["made in forward", "norm", "attention", "writes", "bce"])
def test_a_compiled_block_converts_too(meeting):
    torch.compiler.reset()
    model = Stack(Using(MEETINGS[meeting]))

    def step(each):
        if each is model:
            each.blocks[0].compile(backend="aot_eager", fullgraph=True)
        return loss_of(each(rows()))

    check_near_fp32(model, step)


def test_a_librarys_block_runs_unwatched_until_it_meets_fp32():
    model = build("llama")
    tsharded.shard(model)
    layer = model.model.layers[0]
    modes = []
    layer.mlp.act_fn.register_forward_hook(lambda *_: modes.append(is_on()))
    for step in range(2):
        task_loss("llama", model, step, 0)
    assert modes == [True, False]

    before = task_loss("llama", model, 0, 0)
    layer.post_attention_layernorm.register_forward_hook(lambda *given: given[2].float())
    assert task_loss("llama", model, 0, 0) == before


def test_a_submodule_takes_fp32_on_its_own_and_inside_gathered():
    model = in_bf16(Stack())
    alone = model.blocks[0].up(rows())
    with tsharded.gathered(model):
        up = model.blocks[0].up
        assert torch.equal(up(rows()), alone)
        assert torch.equal(F.linear(rows(), up.weight, up.bias), alone)
    assert not is_on()
    assert alone.dtype == torch.bfloat16


def test_fp32_values_that_are_written_to_a_weight_reach_its_master_unrounded():
    model = in_bf16(Stack())
    values = 2000 + rows()
    index = torch.arange(2, device=DEVICE)
    with tsharded.gathered(model), torch.no_grad():
        model.stem.weight.data[index] = values[:2]
        model.stem.weight.index_copy_(0, index + 2, values[2:])
    assert torch.equal(model.stem.weight.to_local()[:4], values)


def test_without_cast_inputs_nothing_is_converted():
    model = in_bf16(Stack(), precision=tsharded.Precision(cast_inputs=False))
    assert model(rows().bfloat16()).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="dtype"):
        model(rows())
