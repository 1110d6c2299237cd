"""torch.compile: the same results as eager, from one graph for all equal blocks."""

import copy
import functools
import inspect
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import tsharded
from perf.memory import Live
from tests.hooks.compiling import (
    DEPTH,
    TOLERANCE,
    WIDTH,
    Backend,
    assert_same,
    llama,
    llama_loss,
    stack,
    stack_loss,
    train,
)
from tests.models import Block, loss_of, rows
from tests.pairs import slow
from tests.parity import Pair, sharded, whole
from tests.pool import DEVICE
from tests.scale.layouts import Layout, Run, make_model
from tsharded.runtime.all_gather import AllGatherWork
from tsharded.weights.tensor import GatheredTensor

PACKAGE = Path(tsharded.__file__).parent


@pytest.mark.each_value
@pytest.mark.ranks(2)
@pytest.mark.both_transports
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_compiled_blocks_train_as_eager_ones(fp8, transport):
    precision = {"packed": "fp8-rowwise", "direct": "fp8"}[transport] if fp8 else "bf16"
    eager, model = (sharded(stack(), precision=precision) for _ in range(2))
    (backend := Backend()).in_place(model.blocks)
    assert_same(train(model), train(eager))
    assert (backend.graphs, backend.runs) == (1, 2 * DEPTH)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_blocks_compiled_by_inductor_train_as_unsharded():
    pair = Pair(stack(Block, 3, 7))
    backend = Backend("inductor")
    backend.in_place(pair.model.blocks)
    with torch._inductor.config.patch(compile_threads=1):  # Or each rank starts a pool of them.
        pair.train(steps=3)
    assert (backend.graphs, backend.runs) == (1, 3 * 3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        pytest.param(Layout(tensor=2), "bf16", marks=pytest.mark.slow),
        (Layout(tensor=2), "fp8"),
        (Layout(stages=2), "bf16"),
    ],
    ids=["tensor-bf16", "tensor-fp8", "pipeline-bf16"],
)
def test_compiled_blocks_under_other_kinds_of_parallelism(layout, precision):
    eager, run = (Run(layout, make_model(WIDTH, 64), precision=precision) for _ in range(2))
    (backend := Backend()).in_place(run.parts[0].layers.values())
    graphs = []
    for _ in range(2):
        (loss, norm), expected = run.step(), eager.step()
        assert (loss or 0, norm) == pytest.approx(
            (expected[0] or 0, expected[1]), rel=TOLERANCE, abs=0
        )
        graphs.append(backend.graphs)
    assert 1 <= graphs[0] == graphs[1] <= layout.stages  # Stages find shapes under `no_grad`.


@pytest.mark.each_value
@pytest.mark.ranks(1)
@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("how", ["in_place", "wrap"])
def test_every_way_to_compile_a_block_trains_as_unsharded(how, before):
    def block():  # Dynamo treats torch's own modules differently.
        return nn.Sequential(nn.Linear(7, 7), nn.Tanh())

    model, backend = stack(block, width=7), Backend()
    reference = copy.deepcopy(model)
    if before:
        getattr(backend, how)(model.blocks)
    pair = Pair(stack(block, width=7))
    pair.model, pair.reference = sharded(model), reference
    pair.optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in pair.models]
    if not before:
        getattr(backend, how)(model.blocks)
    for _ in range(2):
        pair.backward()
        pair.step()
    pair.check_weights()
    assert (backend.graphs, backend.runs) == (1, 2 * DEPTH)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(("in_place", "precision"), [(True, "bf16"), (False, "fp8")])
def test_a_whole_model_breaks_only_between_units(in_place, precision):
    eager, model = (sharded(stack(), precision=precision) for _ in range(2))
    backend = Backend()
    if in_place:
        model.compile(backend=backend)
    else:
        model = torch.compile(model, backend=backend)
    assert_same(train(model), train(eager))
    assert (backend.graphs, backend.runs) == (1, 2 * DEPTH)
    assert all("gathers a unit's weights" in reason for reason in counters["graph_break"])


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("precision", "recompute"), [pytest.param("bf16", False, marks=pytest.mark.slow), ("fp8", True)]
)
def test_llama_compiles_once_and_generates_in_between(precision, recompute):
    def loss(model, step):
        prompt = torch.tensor([[3, 4]], device=DEVICE)
        texts.append(model.generate(prompt, max_new_tokens=2, do_sample=False).tolist())
        return llama_loss(model, step)

    eager, model, backend, texts = llama(), llama(), Backend(), []
    for each in (eager, model):
        sharded(each, units=each.model.layers, precision=precision, recompute=recompute, fuse=False)
    (backend.wrap if recompute else backend.in_place)(model.model.layers)
    assert_same(train(model, loss), train(eager, loss))
    assert texts[:2] == texts[2:]
    assert (backend.graphs, backend.runs) == (1, 2 * DEPTH)


@pytest.mark.slow
@pytest.mark.ranks(1)
def test_a_whole_llama_with_lora_compiles_nothing_after_its_first_step():
    import peft

    def adapted():
        config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(llama(), config)
        return sharded(
            model, units=model.base_model.model.model.layers, precision="fp8", fuse=False
        )

    eager, model, backend = adapted(), adapted(), Backend()
    model.compile(backend=backend)
    assert_same(train(model, llama_loss, 1), train(eager, llama_loss, 1))
    graphs, runs = backend.graphs, backend.runs
    assert_same(train(model, llama_loss, 1), train(eager, llama_loss, 1))
    assert (backend.graphs, backend.runs) == (graphs, 2 * runs)
    assert graphs < DEPTH <= runs
    assert all("gathers a unit's weights" in reason for reason in counters["graph_break"])


@pytest.mark.ranks(1)
@pytest.mark.parametrize("precision", [*slow("bf16"), "fp8-blockwise"])
def test_freezing_evaluating_accumulating_and_changing_the_batch_size(precision):
    def run(model):
        stack_loss(model, 0).backward()
        with torch.no_grad():
            seen = [stack_loss(model, 1)]
        for block in model.blocks:
            block.up.requires_grad_(False)
        for count in (3, 17, 40):
            torch.manual_seed(count)
            loss_of(model(torch.randn(count, WIDTH, device=DEVICE))).backward()
        return [*seen, *(whole(param.grad) for param in model.parameters())]

    eager, model = (sharded(stack(depth=2), precision=precision) for _ in range(2))
    (backend := Backend()).in_place(model.blocks)
    assert_same(run(model), run(eager))
    assert backend.runs == 5 * 2


class LiveInGraphs(Live):
    """Under any other mode, Dynamo would run the model eagerly."""

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        types = [cls for cls in types if cls is not GatheredTensor]
        return super().__torch_dispatch__(func, types, args, kwargs)


def kept_bytes(model, x):
    """What a forward leaves allocated for its backward."""
    with LiveInGraphs() as live:
        for param in model.parameters():  # Or they would count once they are viewed.
            param.detach()
        masters = live.bytes()
        _ = model(x)
    return live.bytes() - masters


@pytest.mark.ranks(1)
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_weights_are_freed_between_forward_and_backward(precision):
    kept, width = {}, 256
    weight, x = width**2 * (1 if precision == "fp8" else 2), rows(width=width)
    for reshard in (True, False):
        backend, model = Backend(), stack(lambda: Block(width, width), depth=3, width=width)
        sharded(model, precision=precision, reshard=reshard)
        backend.in_place(model.blocks)
        kept[reshard] = kept_bytes(model, x) - weight  # The root keeps its stem.
        assert backend.runs == 3
    assert abs(kept[True]) < weight, kept
    assert kept[False] - kept[True] == pytest.approx(6 * weight, rel=0.02), kept


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        normed = F.rms_norm(x, [WIDTH])
        return x + self.q(normed) + self.k(normed) + self.v(normed)


@pytest.mark.ranks(1)
def test_fp8_layers_share_a_quantized_input_and_save_only_that():
    model, saved = sharded(stack(Forked, depth=1), precision="fp8"), []
    Backend().in_place(model.blocks)
    x = rows(width=WIDTH).bfloat16()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model.blocks[0](x)
    assert [t.dtype for t in saved if t.numel() > 1] == [torch.float8_e4m3fn]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("precision", ["bf16", *slow("fp8")])
def test_recompute_gathers_no_more_and_keeps_less(precision):
    gathers, kept, results = [], [], []
    for recompute in (False, True):
        model = stack(lambda: Block(WIDTH, 1024), depth=3)
        sharded(model, precision=precision, recompute=recompute)
        (backend := Backend()).in_place(model.blocks)
        kept.append(kept_bytes(model, rows(width=WIDTH)))
        with mock.patch.object(
            AllGatherWork, "launch", autospec=True, side_effect=AllGatherWork.launch
        ) as calls:
            results.append(train(model))
        assert (backend.graphs, backend.runs) == (1, 3 * 3)
        gathers.append(calls.call_count)
    assert_same(*results)
    assert gathers[0] == gathers[1]
    assert kept[1] < kept[0] / 2, kept


class Broken(Block):
    """It leaves a second loss on a submodule, before a graph break."""

    def forward(self, x):
        self.down.extra = self.up(x).square().mean()
        torch._dynamo.graph_break()
        return super().forward(x)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("recompute", [False, True])
def test_a_block_with_a_graph_break_is_entered_from_the_side(recompute):
    def step(model, batch):
        loss = loss_of(model(batch.x))
        (model.blocks[1].down.extra + (loss if recompute else 0)).backward()

    pair, backend = Pair(stack(Broken, 2, 7), recompute=recompute), Backend()
    pair.model.compile(backend=backend)
    pair.train(step, steps=2)
    assert recompute or backend.runs == 2 * 2 * 2


@pytest.mark.ranks(1)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_compiled_blocks(reentrant):
    def step(model, batch):
        call = functools.partial(checkpoint, use_reentrant=reentrant)
        loss_of(model(batch.x, call=call)).backward()

    pair = Pair(stack(Block, 2, 7))
    Backend().in_place(pair.model.blocks)
    pair.train(step, steps=2)


@pytest.mark.ranks(1)
def test_running_statistics_move_once_under_recompute():
    def block():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH))

    eager, model = (sharded(stack(block, 2), precision="bf16", recompute=True) for _ in range(2))
    Backend().in_place(model.blocks)
    train(model), train(eager)
    assert_same((b.float() for b in model.buffers()), (b.float() for b in eager.buffers()))


class Fused(nn.Module):
    """It reads two weights without calling their layers."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(48, WIDTH), nn.Linear(WIDTH, 48, bias=False)
        self.blocks = nn.ModuleList([Block(WIDTH, 64)])

    def forward(self, x):
        x = self.blocks[0](self.embed((x > 0).long().sum(1)))
        return F.linear(x.sin(), self.head.weight)


@pytest.mark.ranks(1)
def test_a_head_that_is_read_and_not_called_is_gathered():
    with mock.patch("tsharded.params.auto_units.VOCABULARY_ELEMENTS", 1):
        pair = Pair(Fused(), units="auto")
    pair.model.compile(backend=Backend())
    pair.train(steps=3)


@pytest.mark.ranks(1)
def test_an_fp8_weight_that_is_read_in_a_graph_is_dequantized():
    class Reads(Forked):
        def forward(self, x):
            return F.linear(self.q(x.to(self.q.weight.dtype)), self.k.weight, self.v.bias)

    eager, model = (sharded(stack(Reads, 1), precision="fp8") for _ in range(2))
    Backend().in_place(model.blocks)
    with pytest.warns(UserWarning, match="'blocks.0.k.weight' is gathered in fp8"):
        assert torch.equal(stack_loss(model, 0), stack_loss(eager, 0))


@pytest.mark.ranks(1)
def test_backward_after_a_step_is_refused_in_fp8():
    model = sharded(stack(Forked, 1), precision="fp8")
    Backend().in_place(model.blocks)
    block, x = model.blocks[0], rows(width=WIDTH).bfloat16().requires_grad_()
    block(x).sum().backward()
    stale = block(x).sum()
    torch.optim.SGD(block.parameters(), lr=0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.ranks(1)
def test_backward_inside_a_compiled_function_compiles_none_of_the_runtime():
    def step(model, batch):
        loss_of(model(batch.x)).backward()

    pair, frames = Pair(stack(Block, 2, 7)), torch._dynamo.convert_frame
    compiled = torch.compile(step, backend=Backend())
    with mock.patch.object(frames, "_compile", wraps=frames._compile) as compiles:
        pair.train(lambda model, batch: (compiled if model is pair.model else step)(model, batch))
    files = {Path(call.args[0].co_filename) for call in compiles.call_args_list}
    assert Path(__file__) in files
    # The frames that a class of block gets to itself hold nothing but the call of its forward.
    ours = {file for file in files if file.is_relative_to(PACKAGE)}
    assert ours == {PACKAGE / "hooks/frames.py"}, ours


@pytest.mark.ranks(1)
def test_no_name_shows_a_wrapper(tmp_path):
    names, backend = list(stack(depth=2).state_dict()), Backend()
    plain, model = sharded(stack(depth=2)), sharded(stack(depth=2))
    backend.wrap(model.blocks)
    model = torch.compile(model, backend=backend)
    train(model, steps=1)
    state = tsharded.full_state_dict(model)
    tsharded.export(tmp_path / "export", model)
    assert list(state) == names
    assert set(load_file(tmp_path / "export" / "model.safetensors")) == set(names)
    tsharded.save(tmp_path / "saved", model)
    tsharded.load(tmp_path / "saved", plain)
    torch.testing.assert_close(tsharded.full_state_dict(plain), state)
    first = stack(depth=2).state_dict()
    tsharded.load_full_state_dict(model, first)
    torch.testing.assert_close(tsharded.full_state_dict(model), first, check_device=False)


@pytest.mark.ranks(1)
def test_forward_keeps_its_signature_and_a_copy_is_its_own_model():
    model = sharded(stack(depth=1), precision="fp8", recompute=True)
    assert list(inspect.signature(model.blocks[0].forward).parameters) == ["x"]
    other, x = copy.deepcopy(model), rows(width=WIDTH)
    other.blocks[0].up.forward(x).sum().backward()
    assert other.blocks[0].up.weight.grad is not None
    assert model.blocks[0].up.weight.grad is None


@pytest.mark.ranks(1)
def test_cuda_graphs_and_compiled_autograd_are_refused():
    model = sharded(stack(depth=1))
    model.blocks[0].compile(mode="reduce-overhead")
    with pytest.raises(RuntimeError, match="CUDA graphs"):
        stack_loss(model, 0)
    with (
        torch._dynamo.config.patch(compiled_autograd=True),
        pytest.raises(RuntimeError, match="compiled autograd cannot"),
    ):
        stack_loss(model, 0)
