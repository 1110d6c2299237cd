"""Small language models of the families that are fused whole, and their distance from fp32."""

import copy
from unittest import mock

import torch
import torch.distributed as dist

import tsharded
from tests.pool import DEVICE
from tsharded.fused import plans

VOCABULARY = 64
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}

# Each has what sets its family apart, at values that matter for so small a model.
FAMILIES = {
    "Llama": {},
    "Mistral": {"sliding_window": 8},
    "Qwen2": {"use_sliding_window": True, **_WINDOWS},
    "Qwen3": {"head_dim": 32},
    "Gemma": {"head_dim": 32},
    "Gemma2": {
        "head_dim": 32,
        "attn_logit_softcapping": 0.5,
        "attn_implementation": "eager",
        **_WINDOWS,
    },
    "Gemma3": {"head_dim": 32, **_WINDOWS},
    "Phi": {},
    "Phi3": {"partial_rotary_factor": 0.5},
    "Olmo": {"clip_qkv": 2.0},
    "Olmo2": {},
    "Olmo3": _WINDOWS,
    "Granite": {"residual_multiplier": 0.22, "attention_multiplier": 0.1},
}


def build(family="Llama", **changes):
    import transformers

    model_class = getattr(transformers, f"{family}ForCausalLM")
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.1,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings | FAMILIES.get(family, {}) | changes))
    with torch.no_grad():
        for param in model.parameters():
            if param.ndim == 1:  # Weights of one and biases of zero would hide a mistake.
                param += 0.2 * torch.randn_like(param)
    return model.to(DEVICE).train()


def sharded(model, **options):
    """A sharded copy whose blocks are units, so that their weights are freed after forward."""
    model = copy.deepcopy(model)
    return tsharded.shard(model, **{"units": [type(model.model.layers[0])]} | options)


def tokens(seed=0, shape=(2, 24)):
    """The same on all ranks, so that the mean gradient is that of one unsharded model."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, shape, generator=generator).to(DEVICE)


def step(model, seed=0, **inputs):
    """The logits and the gradients of one step."""
    model.zero_grad()
    torch.manual_seed(seed)
    ids = tokens(seed)
    output = model(input_ids=ids, labels=ids, **inputs)
    output.loss.backward()
    return {"logits": output.logits.detach().float(), **gradients(model)}


def gradients(model):
    """All ranks' rows. One collective fetches them, where `full_tensor` takes one for each."""
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    if not any(hasattr(grad, "to_local") for grad in found.values()):
        return found
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, {name: grad.to_local().cpu() for name, grad in found.items()})
    return {name: torch.cat([shards[name] for shards in ranks]).to(DEVICE) for name in found}


def assert_near(actual, expected, tolerance=0.08):
    """Each tensor is within bf16's errors of the fp32 one, which are 1% to 4% here."""
    assert actual.keys() == expected.keys()
    for name, exact in expected.items():
        if not name.endswith("k_proj.bias"):  # Attention ignores most of it.
            error = (actual[name] - exact).norm() / exact.norm()
            assert error <= tolerance, f"{name} is off by {error:.3f}"


def spy_on(plan="BlockPlan"):
    """Counts the calls that run a plan of this class."""
    cls = getattr(plans, plan)
    return mock.patch.object(cls, "run", autospec=True, side_effect=cls.run)
