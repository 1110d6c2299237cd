"""Every causal language model of the installed transformers, by its class."""

import re

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.architectures.shrinking import WIDTH
from tests.architectures.subjects import LENGTH, SEQUENCES, Transformer, text, tokens

# These fail without tsharded, which a test checks. No other reason may leave a model out.
LEFT_OUT = {
    "Gemma3nForConditionalGeneration": "its vision tower needs the package timm",
}

_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_HYBRID = ["linear_attention", "hybrid", "hybrid"]  # Hybrid layers share their attention.
_DRAFTER = {"backbone_hidden_size": WIDTH, "text_config": {"num_kv_shared_layers": 2}}

# Settings that the rules of `shrink` get wrong, or whose default is no working model.
_CHANGES = {
    "Bamba": {"attn_layer_indices": [1]},
    "Blt": {"use_cache": False},
    "CohereCompass": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [3, 3, 2],
            }
        }
    },
    "Dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "DeepseekV2": _EXPERTS,
    "Dory": {
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"] * 2,
        "num_hidden_layers": 8,
        "n_input_layers": 2,
        "n_recurrent_layers": 4,
        "n_output_layers": 2,
    },
    "Dots1": _EXPERTS,
    "FalconH1": {"mamba_d_ssm": 32},
    "Gemma4Assistant": _DRAFTER,
    "Gemma4UnifiedAssistant": _DRAFTER,
    "Git": {"vision_config": {"image_size": 32}},
    "GraniteMoeHybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "HrmText": {"num_layers_per_stack": None},
    "HunYuanDenseV1": {"head_dim": 16},
    "HunYuanMoEV1": {"head_dim": 16},
    "Jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "Kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "num_hidden_layers": 3,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 1],
        "mlp_only_layers": [0],
    },
    "Lfm2Moe": {"layer_types": ["conv", "full_attention"]},
    "Mamba2": {"num_heads": 4},
    "Ministral": {"head_dim": 16},
    "Nemotron": {"num_key_value_heads": 1},
    "Qwen4Exp": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "RecurrentGemma": {"num_hidden_layers": 3},
    "Reformer": {"axial_pos_shape": [4, 4], "axial_pos_embds_dim": [16, 16]},
    "xLSTM": {"hidden_size": 128, "embedding_dim": 128, "use_cache": False, "mode": "train"},
    "Xmod": {"default_language": "en_XX"},
    "Zamba": {"num_hidden_layers": 3, "layers_block_type": _HYBRID, "attention_hidden_size": 64},
    "Zamba2": {
        "num_hidden_layers": 3,
        "layers_block_type": _HYBRID,
        "hybrid_layer_ids": [1, 2],
        "attention_hidden_size": 64,
        "attention_head_dim": 32,
        "mamba_headdim": 16,
    },
}
_REQUIRED = {
    "Gemma4Assistant": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    }
}


def _text_after_an_image():
    return text() | {"pixel_values": torch.randn(SEQUENCES, 3, 32, 32)}


def _four_codebooks():
    labels = torch.stack([tokens() for _ in range(4)], dim=-1)
    return {"input_ids": labels.transpose(1, 2).flatten(0, 1), "labels": labels}


def _states_of_a_larger_model():
    """An assistant drafts tokens from that model's embeddings, keys and values."""
    return {
        "inputs_embeds": torch.randn(SEQUENCES, 4, 2 * WIDTH),
        "position_ids": torch.arange(4)[None],
        "shared_kv_states": {
            kind: tuple(torch.randn(2, SEQUENCES, 1, LENGTH, 16))
            for kind in ("full_attention", "sliding_attention")
        },
    }


_INPUTS = {
    "Gemma4Assistant": _states_of_a_larger_model,
    "Gemma4UnifiedAssistant": _states_of_a_larger_model,
    "Git": _text_after_an_image,
    "Musicgen": _four_codebooks,
    "MusicgenMelody": _four_codebooks,
}


def _language_models():
    classes = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    for class_name in sorted(classes):
        name = re.sub(r"ForCausalLM|(Model)?(With)?LMHead(Model)?", "", class_name)
        # BERT and its kin are causal only on request.
        changes = {"is_decoder": True} | _CHANGES.get(name, {})
        inputs = _INPUTS.get(name, text)
        needs_cast = name in ("Reformer", "XLNet")
        yield name, Transformer(class_name, inputs, changes, _REQUIRED.get(name, {}), needs_cast)


LANGUAGE_MODELS = dict(_language_models())
