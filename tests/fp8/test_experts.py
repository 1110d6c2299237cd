"""Stacked experts in fp8: their values, their gathers, and which of them stay in bf16."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import tsharded
from tests.experts import layers
from tests.experts.layers import KINDS, routed, step
from tests.fp8.references import with_rowwise_experts
from tests.fp8.support import RECIPES, error, needs_fp8_experts
from tests.fused import families
from tests.fused.families import assert_near, gradients
from tests.hooks.compiling import Backend
from tests.pairs import slow
from tests.pool import DEVICE
from tsharded import Precision
from tsharded.fp8 import grouped_gemm

pytestmark = needs_fp8_experts

SWIGLU, TRANSPOSED, NO_GATE, NORMED = KINDS
FP8_ERROR = 0.15  # Of a gradient against fp32, through two layers and a clamp.


def build(kind=SWIGLU, implementation="auto", width=layers.WIDTH, hidden=48):
    """A layer whose sizes are multiples of 16, with weights that bf16 holds and fp8 does not."""
    model = layers.build(kind, implementation)
    experts = model.experts
    for name, param in list(experts.named_parameters(recurse=False)):
        if "_proj" not in name:
            continue
        shape = [width, hidden] if "down" in name else [hidden * (1 + experts.has_gate), width]
        if name.endswith("bias"):
            shape.pop()
        elif experts.is_transposed:
            shape.reverse()
        values = (0.2 * torch.randn(len(param), *shape)).bfloat16()
        setattr(experts, name, nn.Parameter(values.to(param)))
    return model


def in_fp8(kind=SWIGLU, precision="fp8", frozen=(), **options):
    model = build(kind)
    for name in frozen:
        model.experts.get_parameter(name).requires_grad_(False)
    return tsharded.shard(model, precision=precision, units=[model.experts], **options)


def in_fp32(kind=SWIGLU):
    return build(kind, "eager")


def mixture():
    """Every token takes every expert, or rounding would change some token's choice."""
    sizes = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
    return families.build("Qwen3Moe", **sizes)


def spy_on_matmuls():
    return mock.patch.object(grouped_gemm, "_grouped_mm", wraps=grouped_gemm._grouped_mm)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


# Of three ranks, the last has no expert.
@pytest.mark.cuda
@pytest.mark.pairwise
@pytest.mark.ranks(1, 2, 3)
@pytest.mark.both_transports
@pytest.mark.parametrize("kind", [SWIGLU, TRANSPOSED, NO_GATE])
@pytest.mark.parametrize("kernels", ["auto", *slow("triton")])
def test_each_tensor_equals_an_emulation_and_is_near_fp32(kernels, kind):
    model = in_fp8(kind, kernels=kernels)
    with spy_on_matmuls() as matmuls:
        ours = step(model)
    assert matmuls.call_count == 6
    assert_near(ours, step(with_rowwise_experts(build(kind))), 0.01)
    assert_near(ours, step(in_fp32(kind), torch.float32), FP8_ERROR)
    assert_equal(step(model), ours)
    for name in [name for name in ours if "_proj" in name]:
        assert not ours[name][1].any(), f"the unused expert has a gradient in {name}"


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [SWIGLU, TRANSPOSED])
def test_rows_of_very_different_sizes_keep_their_precision(kind):
    """Each row of a weight has a scale of its own, and a row of zeros hides no other."""
    model = build(kind)
    with torch.no_grad():
        weight = model.experts.down_proj
        weight[0] *= 2.0**-20
        weight[2, ::2] *= 2.0**-6
        weight[3, 0] = 0
    reference = with_rowwise_experts(model)
    ours = step(tsharded.shard(model, precision="fp8"))
    for name, expected in step(reference).items():
        parts = zip(ours[name], expected, strict=True) if "_proj" in name else []
        assert error(ours[name], expected) < 0.01
        assert all(error(part, exact) < 0.02 for part, exact in parts if exact.any()), name


@pytest.mark.cuda
@pytest.mark.ranks(2)
def test_experts_that_run_their_own_code_between_the_matmuls():
    with spy_on_matmuls() as matmuls:
        assert_near(step(in_fp8(NORMED)), step(in_fp32(NORMED), torch.float32), FP8_ERROR)
    assert matmuls.call_count == 6


@pytest.mark.cuda
@pytest.mark.each_value
@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [SWIGLU, TRANSPOSED])
@pytest.mark.parametrize(
    "options",
    [
        {"recompute": True},
        {"offload": True},
        {"reshard": False},
        {"mesh": (2, 1)},
        {"precision": "fp8-rowwise"},
        {"precision": Precision(fp8="tensorwise", master="bf16")},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_changes_no_bit(kind, options):
    if "mesh" in options:
        options = {"mesh": init_device_mesh(DEVICE, options["mesh"])}
    model = in_fp8(kind, **options)
    expected = step(in_fp8(kind))
    for _ in range(2):  # The second backward gathers the layouts that the first has needed.
        found = step(model)
        assert_equal({name: found[name][: len(expected[name])] for name in expected}, expected)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("experts", [5, *slow(2, 3, 6)])
def test_expert_parallelism_with_uneven_shards(experts):
    """Some ranks then gather a padded stack, and hold fewer experts than its shape suggests."""
    sizes = {"num_experts": experts, "num_experts_per_tok": experts, "moe_intermediate_size": 32}
    model = families.build("Qwen3Moe", **sizes, num_hidden_layers=1)
    only_experts = Precision(fp8="rowwise", fp8_exclude="*.self_attn")
    dealt = families.sharded(model, precision=only_experts, expert_parallel=2)
    with spy_on_matmuls() as matmuls:
        found = families.step(dealt)
    assert matmuls.called
    assert_near(found, families.step(model), FP8_ERROR)
    assert len(tsharded.stats(dealt)["fp8"]) == 2


@pytest.mark.cuda
@pytest.mark.ranks(2)
def test_one_token_and_no_token():
    model = in_fp8()
    sizes = {"tokens": 1, "top_k": 1}
    assert_near(step(model, **sizes), step(with_rowwise_experts(build()), **sizes), 0.01)
    empty = step(model, tokens=0)
    assert empty.keys() == step(model).keys()
    assert not any(tensor.any() for tensor in empty.values())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [SWIGLU, NORMED])
@pytest.mark.parametrize("frozen", [["down_proj"], ["gate_up_proj", "down_proj"]], ids=len)
def test_frozen_experts_skip_their_matmul(kind, frozen):
    expected = step(in_fp8(kind))
    with spy_on_matmuls() as matmuls:
        found = step(in_fp8(kind, frozen=frozen))
    assert matmuls.call_count == 6 - len(frozen)
    assert_equal(found, {k: v for k, v in expected.items() if k.split(".")[-1] not in frozen})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [TRANSPOSED, NORMED])
def test_a_retained_graph_and_second_order_gradients(kind):
    def penalized(model, dtype):
        x, index, weights = routed(dtype=dtype)
        loss = model(x, index, weights).float().square().sum()
        loss.backward(retain_graph=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        slope.float().square().sum().backward()
        return {"x": x.grad.float(), **gradients(model)}

    expected = penalized(in_fp32(kind), torch.float32)
    assert_near(penalized(in_fp8(kind), torch.bfloat16), expected, 2 * FP8_ERROR)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [SWIGLU, TRANSPOSED])
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", *slow("batched_mm")])
def test_the_models_own_code_reads_right_values_and_is_warned(kind, implementation):
    model = in_fp8(kind)
    model.experts.config._experts_implementation = implementation
    with pytest.warns(UserWarning, match="is gathered in fp8 but was read"):
        found = step(model)
    rounded = with_rowwise_experts(build(kind, implementation), only_weights=True)
    assert_near(found, step(rounded), 0.01)


@pytest.mark.ranks(2)
def test_gathered_computes_in_bf16_and_the_next_forward_sees_an_edit():
    model = in_fp8()
    before = model(*routed())
    with tsharded.gathered(model), torch.no_grad():
        assert error(model(*routed()), in_fp32()(*routed(dtype=torch.float32))) < 0.01
        model.experts.down_proj.mul_(1024)
    assert_equal(model(*routed()), 1024 * before)


@pytest.mark.ranks(2)
def test_a_step_between_forward_and_backward_is_refused():
    model = in_fp8()
    optimizer = tsharded.AdamW(model.parameters())
    step(model)
    loss = model(*routed()).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.ranks(1)
def test_copies_inference_and_a_nan():
    model = in_fp8(TRANSPOSED)
    expected = step(model)
    assert_equal(step(copy.deepcopy(model)), expected)
    with torch.inference_mode():
        assert_equal(model(*routed()).float(), expected["output"])
    x, index, weights = routed()
    model.zero_grad()
    model(x.detach().index_fill(0, index.new_zeros(1), torch.nan), index, weights).sum().backward()
    assert gradients(model)["experts.gate_up_proj"].isnan().any()


@pytest.mark.cuda
@pytest.mark.ranks(3)
def test_stats_has_figures_for_each_weight():
    model = in_fp8()
    tsharded.stats(model)
    step(model)
    figures = tsharded.stats(model)["fp8"]
    assert list(figures) == ["experts.gate_up_proj", "experts.down_proj"]
    for name, kinds in figures.items():
        scales = (448 / build().get_parameter(name).abs().amax(2)).log2().floor().exp2()
        extremes = (kinds["weight"]["scale_min"], kinds["weight"]["scale_max"])
        assert extremes == (scales.min().item(), scales.max().item())
        assert all(kinds[kind]["underflow"] < 0.02 for kind in ("weight", "input", "gradient"))


@pytest.mark.ranks(2)
@pytest.mark.both_transports
@pytest.mark.parametrize("precision", RECIPES)
def test_each_gather_takes_at_most_52_percent_of_bf16s(precision):
    def gathered(precision):
        model = build(width=256, hidden=96)  # The proportions of Qwen3-30B-A3B.
        tsharded.shard(model, precision=precision, units=[model.experts])
        _, index, weights = routed()
        x = torch.ones(len(index), 256, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
        collectives = tsharded._compat._collectives
        gather = collectives.all_gather_each
        with (
            mock.patch.object(collectives, "all_gather_each", wraps=gather) as spy,
            mock.patch.object(dist, "all_reduce", side_effect=AssertionError("scales are local")),
        ):
            model(x, index, weights).sum().backward()
        return [sum(output.nbytes for output in call.args[0]) for call in spy.call_args_list]

    in_bf16 = 2 * layers.EXPERTS * 3 * 256 * 96
    assert gathered("bf16") == [in_bf16] * 2
    forward, backward = gathered(precision)
    assert 0.5 * in_bf16 < forward == backward <= 0.52 * in_bf16


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [TRANSPOSED, *slow(SWIGLU, NORMED)])
@pytest.mark.parametrize("options", [{"recompute": True}, *slow({}, {"frozen": ["down_proj"]})])
def test_compiled_experts_multiply_in_fp8(kind, options):
    model = in_fp8(kind, **options)
    backend = Backend()
    backend.in_place([model.experts])
    step(model)
    with spy_on_matmuls() as matmuls:
        found = step(model)
    assert (backend.graphs, backend.runs) == (1, 2)
    assert matmuls.call_count >= 5
    expected = step(in_fp32(kind), torch.float32)
    assert_near(found, {name: expected[name] for name in found}, FP8_ERROR)


@pytest.mark.ranks(2)
def test_a_mixture_learns_as_in_bf16():
    """Only the experts train and are in fp8. Each step has new text, in which tokens repeat."""

    def losses(precision):
        sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        model = families.build("Qwen3Moe", **sizes)
        for name, param in model.named_parameters():
            param.requires_grad_("experts" in name)
        model = families.sharded(model, precision=precision)
        optimizer = tsharded.AdamW(model.parameters(), lr=1e-2)
        found = []
        for seed in range(16):
            # Not the padding token, whose embedding of zeros gives a norm a huge gradient.
            ids = 3 + families.tokens(seed, (8, 6)).repeat_interleave(4, dim=1) % 8
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
        return torch.tensor(found)

    expected = losses("bf16")
    assert expected[-1] < 0.7 * expected[0]
    only_experts = Precision(fp8="tensorwise", fp8_exclude="*.self_attn")
    with spy_on_matmuls() as matmuls:
        torch.testing.assert_close(losses(only_experts), expected, rtol=0.02, atol=0)
    assert matmuls.call_count == 16 * 11  # The first layer's input needs no gradient.


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=["experts.down_proj"])
    return peft.get_peft_model(model, config)


def with_implementation(model):
    model.set_experts_implementation("eager")
    return model


def with_odd_sizes(model):
    return families.build(
        "Qwen3Moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24
    )


@pytest.mark.usefixtures("one_rank_of_eight")
@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (None, {}, None),
        (None, {"precision": Precision(fp8="rowwise", fp8_include="*.experts")}, None),
        (None, {"precision": Precision(fp8="rowwise", fp8_exclude="*.mlp")}, "fp8_exclude"),
        (None, {"precision": Precision(fp8="rowwise", keep_fp32="*.experts")}, "kept in fp32"),
        (None, {"fuse": False}, "not fused"),
        (with_implementation, {}, "experts_implementation"),
        (with_lora, {}, "an adapter adds to its stacked weights"),
        (with_odd_sizes, {}, "[64, 24], are not multiples of 16"),
    ],
)
def test_experts_that_stay_in_bf16_have_their_reason(change, options, reason):
    model = mixture() if change is None else change(mixture())
    tsharded.shard(model, **{"precision": "fp8"} | options)
    reasons = [why for path, why in tsharded.bf16_layers(model).items() if "lora" not in path]
    assert len(reasons) == (1 if reason is None else 3)  # The head is one.
    assert reason is None or all(reason in why for why in reasons[:2])
    with spy_on_matmuls() as matmuls, warnings.catch_warnings(action="error"):
        model(families.tokens())
    assert matmuls.called == (reason is None)


@pytest.mark.usefixtures("one_rank_of_eight")
def test_including_experts_that_cannot_be_in_fp8_is_refused():
    precision = Precision(fp8="rowwise", fp8_include="*.experts")
    with pytest.raises(ValueError, match=r"experts', which cannot be in fp8: .* not fused"):
        tsharded.shard(mixture(), precision=precision, fuse=False)
    # A block's experts are not meant, or this would have stopped working when they came.
    tsharded.shard(mixture(), precision=Precision(fp8="rowwise", fp8_include="*.0"), fuse=False)


@pytest.mark.cpu
@pytest.mark.parametrize("gpu", ["H100", "B200"])
def test_a_plan_counts_fp8_experts_where_the_gpu_has_their_matmul(gpu):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 8}
    with torch.device("meta"):
        config = transformers.Qwen3MoeConfig(**sizes, num_experts=32, vocab_size=1024)
        model = transformers.Qwen3MoeForCausalLM(config)
    ours, without = (
        tsharded.plan(model, world_size=8, gpu=gpu, seq_len=8192, precision=precision)
        for precision in ("fp8", Precision(fp8="tensorwise", fp8_exclude="*.experts"))
    )
    if gpu == "B200":
        assert (ours.sent_bytes, ours.step_seconds) == (without.sent_bytes, without.step_seconds)
        return
    # Two gathers of each layer send a byte less for each weight, and four more for each row.
    spared = 2 * 8 * 32 * (3 * 2048 * 768 - 4 * (2 * 768 + 2048)) * 7 / 8
    assert without.sent_bytes - ours.sent_bytes == pytest.approx(spared, rel=1e-6)
    assert ours.step_seconds < without.step_seconds


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["recompute", "checkpointing", "aot_eager", "inductor"])
def test_whole_blocks_that_are_recomputed_or_compiled(how):
    reference = mixture()
    precision = Precision(fp8="tensorwise", fp8_exclude="*.self_attn")
    model = families.sharded(reference, precision=precision, recompute=how == "recompute")
    if how == "checkpointing":
        model.gradient_checkpointing_enable()
    elif how != "recompute":
        Backend(how).in_place(model.model.layers)
    with spy_on_matmuls() as matmuls, warnings.catch_warnings():
        warnings.filterwarnings("error", ".* is gathered in fp8 but was read")
        found = families.step(model, use_cache=False)
    assert matmuls.call_count >= 12
    assert_near(found, families.step(reference), FP8_ERROR)
