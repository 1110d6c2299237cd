"""Tiny mixtures of experts, and a step of training for each."""

import torch
import transformers

import tsharded
from tests.models import generator
from tests.parity import Pair, assert_close
from tests.pool import DEVICE

VOCABULARY = 96
FAMILIES = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"]
_MLA = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}


def mixture(family, experts=8, width=32, **changes):
    """Its weights are large enough for tokens to differ in their experts and their attention."""
    own = {
        "mixtral": {"num_local_experts": experts, "head_dim": 16},
        "qwen3_moe": {"num_experts": experts, "moe_intermediate_size": width, "head_dim": 16},
        "deepseek_v3": {
            **_MLA,
            "v_head_dim": 16,
            "num_key_value_heads": 4,
            "n_routed_experts": experts,
            "moe_intermediate_size": width,
            "first_k_dense_replace": 0,
            "n_group": 1,
            "topk_group": 1,
        },
        "gpt_oss": {"num_local_experts": experts, "head_dim": 16, "sliding_window": 4},
    }
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_experts_per_tok": 2,
        "initializer_range": 0.6 / width**0.5,
        "use_cache": False,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | own[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, param in model.named_parameters():
            if name.endswith("bias"):
                param.normal_(std=0.1)
    return model.to(DEVICE).train()


def experts_in(model):
    return [module for module in model.modules() if hasattr(module, "is_concatenated")]


def tokens_of(step, rank):
    """Ranks' batches differ in length too."""
    shape = (2, 7 + rank)
    return torch.randint(VOCABULARY, shape, generator=generator(step, rank)).to(DEVICE)


def learn(model, batch):
    tokens = tokens_of(*batch)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return loss.detach()


def pair_of(model, **options):
    return Pair(model, **{"units": "auto"} | options)


def train_with_clipping(pair, function=learn, steps=2):
    for _ in range(steps):
        ours, theirs = pair.backward(function)
        assert_close(ours, theirs[torch.distributed.get_rank()], "the loss")
        pair.check_gradients()
        norm = tsharded.clip_grad_norm_(pair.model, 0.1)
        expected = torch.nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.1)
        assert expected > 0.1
        assert_close(norm, expected, "the norm")
        pair.step()
    pair.check_weights()
