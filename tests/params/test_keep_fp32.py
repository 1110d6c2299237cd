"""Which weights stay in fp32 in 16-bit compute."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import tsharded
from perf.fake_ranks import fake_group
from tests.models import WIDTH, Block, Stack, rows
from tests.parity import sharded
from tests.pool import DEVICE
from tsharded import Precision


@pytest.fixture(autouse=True)
def _one_rank():
    torch.manual_seed(0)
    with fake_group(1):
        yield


def in_fp32(model):
    return {name for name, param in model.named_parameters() if param.dtype == torch.float32}


def gathered_in_fp32(model):
    with tsharded.gathered(model):
        return in_fp32(model)


def t5():
    config = hf.T5Config(vocab_size=32, d_model=16, d_kv=4, d_ff=32, num_layers=1, num_heads=4)
    return hf.T5ForConditionalGeneration(config)


def ernie():
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 16}
    config = hf.Ernie4_5_MoeConfig(**sizes, moe_num_experts=4, moe_k=2, moe_layer_start_index=0)
    return hf.Ernie4_5_MoeForCausalLM(config)


@pytest.mark.parametrize(
    ("build", "compute", "count"), [(t5, "fp16", 2), (t5, "bf16", 0), (ernie, "bf16", 2)]
)
def test_a_models_declaration_means_what_it_does_to_from_pretrained(
    build, compute, count, tmp_path
):
    model = build()
    model.save_pretrained(tmp_path)
    dtype = torch.float16 if compute == "fp16" else torch.bfloat16
    expected = in_fp32(type(model).from_pretrained(tmp_path, dtype=dtype))
    assert len(expected) == count
    holder = tsharded.shard(nn.ModuleDict({"inner": model}), precision=compute)
    assert gathered_in_fp32(holder["inner"]) == expected


def test_what_a_constructor_makes_fp32_is_kept_though_nothing_declares_it():
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = hf.HunYuanMoEV1Config(**sizes, num_attention_heads=2, head_dim=8)
    model = nn.Sequential(hf.HunYuanMoEV1ForCausalLM(config))
    state = torch.get_rng_state()
    assert gathered_in_fp32(tsharded.shard(model)) == {"0.model.layers.0.mlp.gate.wg.weight"}
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_default_dtype() == torch.float32
    assert config.dtype is None


def test_a_declaration_holds_under_adapters():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(t5(), peft.LoraConfig(r=2, target_modules=["wo", "q"]))
    kept = gathered_in_fp32(tsharded.shard(model, precision="fp16"))
    assert kept == {name for name, _ in model.named_parameters() if ".wo." in name}


def test_diffusers_declares_whole_names_for_both_dtypes():
    diffusers = pytest.importorskip("diffusers")

    class Model(diffusers.ModelMixin):
        _keep_in_fp32_modules = ("time",)

        def __init__(self):
            super().__init__()
            self.time = nn.Linear(2, 2, bias=False)
            self.timeless = nn.Linear(2, 2, bias=False)

    assert gathered_in_fp32(tsharded.shard(Model())) == {"time.weight"}


def test_keep_fp32_takes_patterns_classes_and_modules():
    model = Stack(Block())
    selectors = ["*.up", "stem.bias", nn.LayerNorm, model.head]
    sharded(model, precision=Precision(keep_fp32=selectors, master="bf16"))
    rounded = {"stem.weight", "blocks.0.down.weight", "blocks.0.down.bias"}
    assert gathered_in_fp32(model) == in_fp32(model) == model.state_dict().keys() - rounded
    with pytest.raises(ValueError, match=r"keep_fp32 holds 'up', which matches no parameter"):
        sharded(Stack(), precision=Precision(keep_fp32="up"))


@pytest.mark.parametrize("how", ["eager", "outer autocast", "compiled"])
def test_no_matmul_rounds_a_kept_weight(how):
    class Cosine(nn.Linear):
        def forward(self, x):
            return F.linear(x, F.normalize(self.weight))

    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(WIDTH, 3)
            self.cosine = Cosine(WIDTH, 3)
            self.other = nn.Linear(WIDTH, 3)

        def forward(self, x):
            weight = self.gate.weight
            return self.gate(x), x @ weight.t(), x @ weight.T, self.cosine(x)

    x = rows().bfloat16()
    model = Router().to(DEVICE)
    expected = model(x.float())
    model = sharded(
        nn.Sequential(model), units=[Router], precision=Precision(keep_fp32=["*.gate", Cosine])
    )
    if how == "compiled":
        model[0].compile(backend="aot_eager", fullgraph=True)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=how == "outer autocast"):
        torch.testing.assert_close(model(x), expected)


def test_frozen_tables_are_kept_and_frozen_layers_compute_as_trained_ones_do():
    class Fourier(Block):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(100 * torch.rand(WIDTH), requires_grad=False)
            self.mixing = nn.Parameter(torch.randn(WIDTH, WIDTH))

        def forward(self, x):
            return super().forward((x * self.weight).sin() + x @ self.mixing)

    def build(frozen):
        torch.manual_seed(0)
        model = Stack(Fourier())
        return sharded(model.requires_grad_(False) if frozen else model, precision="bf16")

    policy = build(frozen=False)
    reference = build(frozen=True)
    assert gathered_in_fp32(policy) == {"blocks.0.weight"}
    assert gathered_in_fp32(reference) == {"blocks.0.weight", "blocks.0.mixing"}
    assert torch.equal(policy(rows()), reference(rows()))


@pytest.mark.filterwarnings("ignore:fp8 on a CPU")
def test_a_kept_layer_is_not_in_fp8():
    model = Stack(Block(16, 16), width=16)
    sharded(model, precision=Precision(fp8="tensorwise", keep_fp32="*.up"))
    assert tsharded.bf16_layers(model)["blocks.0.up"] == "its weight is kept in fp32"
