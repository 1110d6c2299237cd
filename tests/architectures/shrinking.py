"""Makes the default config of a transformers model tiny, and keeps each kind of layer in it."""

import re

import transformers as hf

WIDTH = 32
VOCABULARY = 99  # Two ranks get unequal shares of its rows.
SPECIAL_TOKENS = 24  # The last ones of the vocabulary.

# The most that a setting may be. The first pattern that matches its whole name counts.
_LIMITS = {
    r"(pronunciation_|shape_|decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab": VOCABULARY,
    r"hidden_size|d_model|n_embd|emb_dim|(\w+_)?embed(ding)?_(dim|size|proj_dim)": WIDTH,
    r"(out|attention)_hidden_size|hidden_size_global|lru_width|projection_(dim|size)": WIDTH,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|dff|dim_ff|d_inner|mlp_dim": 48,
    r"feed_forward_size": 48,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_dim|d_head|dim_head|d_kv|kv_channels|attention_head_size|mamba_d_head": 16,
    r"mamba_(n|num)_heads|n_mamba_heads": 4,
    r"num_key_value_heads": 1,
    r".*_heads|n_head": 2,
    r".*_rank|.*_lowrank|.*state_size|mamba_d_state|router_hidden_size": 8,
    r"hidden_size_per_layer_input": 8,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"n_groups?|num_expert_group|topk_group": 1,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"num_nextn_predict_layers|num_kv_shared_layers": 0,
    r"sliding_window(_size)?|(mamba_|attention_)?chunk_size": 8,
    r"index_topk|indexer_budget": 8,
    r"max_position_embeddings|n_positions|max_seq_len": 128,
}
# If these are equal at the real size, the first follows the second.
_EQUAL_PAIRS = [
    ("head_dim", "qk_rope_head_dim"),
    ("num_key_value_heads", "num_attention_heads"),
    ("adapter_in_dim", "hidden_size"),
    ("adapter_input_size", "hidden_size"),
]
_DEPTH = re.compile(
    r"(num_|n_)(hidden_|encoder_|decoder_)?(layers?|blocks)|(en|de)coder_layers|depth"
)
_LAYER_NUMBERS = re.compile(r".*_(layers|layer_ids|idxs|indexes)")
_RANDOMNESS = re.compile(r".*(drop|jitter|noise).*")
_TOKEN = re.compile(r".*_token_(id|index)")


def shrink(config, changes):
    """A new config. `changes` are applied last, with a dict of its own for each part's config."""
    settings = config.to_dict()
    _keep_each_kind_of_layer(settings)
    parts = {name: part for name, part in vars(config).items() if _is_config(part)}
    settings = _smaller_settings(settings)
    for name, part in parts.items():
        settings[name] = shrink(part, changes.get(name, {})).to_dict()
    settings |= {name: value for name, value in changes.items() if name not in parts}
    return type(config).from_dict(settings)


def _is_config(value):
    return isinstance(value, hf.PreTrainedConfig)


def _smaller_settings(settings):
    special_tokens = {}
    small = {name: _smaller(name, value, special_tokens) for name, value in settings.items()}
    for name, other in _EQUAL_PAIRS:
        if settings.get(name) and settings[name] == settings.get(other):
            small[name] = small[other]
    return small


def _smaller(name, value, special_tokens):
    if isinstance(value, list):
        return [_smaller(name, each, special_tokens) for each in value]
    if isinstance(value, float) and _RANDOMNESS.fullmatch(name):
        return 0.0
    if type(value) is not int:
        return value
    if _TOKEN.fullmatch(name) and value >= VOCABULARY:
        return special_tokens.setdefault(value, VOCABULARY - 1 - len(special_tokens))
    if _DEPTH.fullmatch(name):
        return value
    for pattern, limit in _LIMITS.items():
        if re.fullmatch(pattern, name):
            return min(value, limit)
    return value


def _keep_each_kind_of_layer(settings):
    """Of layers that the settings describe alike, keeps the first. At least two stay."""
    depths = [name for name in settings if _DEPTH.fullmatch(name) and type(settings[name]) is int]
    if not depths:
        return
    depth = settings[depths[0]]
    lists = {name: value for name, value in settings.items() if isinstance(value, list)}
    # Such as `mlp_only_layers = [0, 1]`.
    numbered = {
        name: value
        for name, value in lists.items()
        if _LAYER_NUMBERS.fullmatch(name) and value == sorted(set(value))
    }
    # Such as `layer_types = ["sliding_attention", "full_attention", ...]`.
    described = {
        name: value for name, value in lists.items() if len(value) == depth and name not in numbered
    }

    first_of_kind = {}
    for layer in range(depth):
        kind = [value[layer] for value in described.values()]
        kind += [layer in value for value in numbered.values()]
        first_of_kind.setdefault(repr(kind), layer)
    kept = list(first_of_kind.values())
    if len(kept) == 1 and depth > 1:
        kept.append(1)

    for name in depths:
        settings[name] = min(settings[name], len(kept))
    for name, value in described.items():
        settings[name] = [value[layer] for layer in kept]
    for name, value in numbered.items():
        settings[name] = [new for new, old in enumerate(kept) if old in value]
    if overrides := settings.get("per_layer_config"):
        settings["per_layer_config"] = {
            kept.index(int(layer)): _smaller_settings(own)
            for layer, own in overrides.items()
            if int(layer) in kept
        }
