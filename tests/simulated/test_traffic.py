"""A sharded block moves no more activation bytes than in the model's own bf16 mode.

Under CUDA's autocast, GPT-2's norms and the `pow` in its GELU would run in fp32.
"""

from functools import partial

import fakegpu
import pytest
import torch
import transformers as hf

import tsharded
from perf.fake_ranks import fake_group

WIDTH = 128
SHORT = 32
LONG = 64


def llama(depth):
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH * 7 // 2, "vocab_size": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1, "num_hidden_layers": depth}
    return hf.LlamaModel(hf.LlamaConfig(**sizes, use_cache=False))


def gpt2(depth):
    sizes = {"n_embd": WIDTH, "n_head": 4, "n_layer": depth, "vocab_size": 16}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0}
    return hf.GPT2Model(hf.GPT2Config(**sizes, n_positions=LONG, use_cache=False))


def traffic_of_a_step(model, tokens):
    model.zero_grad()
    ids = torch.zeros(1, tokens, dtype=torch.long, device="cuda")
    grad = torch.ones(1, tokens, WIDTH, dtype=torch.bfloat16, device="cuda")
    before = fakegpu.counts()["traffic"]
    model(ids).last_hidden_state.backward(grad)
    return fakegpu.counts()["traffic"] - before


def traffic_of_a_block(build, prepare):
    """For each length: the difference of two depths, which leaves out the embedding."""
    traffic = {}
    for depth in (1, 2):
        model = prepare(build(depth).cuda())
        traffic_of_a_step(model, 8)
        for tokens in (SHORT, LONG):
            traffic[depth, tokens] = traffic_of_a_step(model, tokens)
    return [traffic[2, tokens] - traffic[1, tokens] for tokens in (SHORT, LONG)]


@pytest.mark.parametrize("build", [llama, gpt2])
def test_a_block_moves_what_it_does_in_its_own_bf16_mode(build):
    own_short, own_long = traffic_of_a_block(build, torch.nn.Module.bfloat16)
    with fake_group(1):
        short, long = traffic_of_a_block(build, partial(tsharded.shard, fuse=False))
    # The difference of two lengths leaves out the casts of weights and gradients.
    assert 0 < long - short <= 1.02 * (own_long - own_short)
