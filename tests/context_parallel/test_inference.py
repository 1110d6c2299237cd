"""Evaluation is split, and whatever needs whole keys and values is not."""

import pytest
import torch
import torch.distributed as dist

from tests.context_parallel.support import build, split_pair, text, tokens_seen_by
from tests.parity import Batch, assert_close

pytestmark = pytest.mark.ranks(2)


def _evaluating(**changes):
    pair = split_pair(build(**changes))
    return pair.model.eval(), pair.reference.eval()


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_evaluation_is_split_and_gives_whole_logits(mode):
    model, reference = _evaluating()
    lengths = tokens_seen_by(model.model.layers[0].mlp)
    inputs = text(Batch(0, 0), 2, length=12)
    with getattr(torch, mode)():
        assert_close(model(**inputs).logits, reference(**inputs).logits)
    assert lengths == [6]
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("use_cache", [True, False])
def test_each_rank_generates_from_its_own_prompt(use_cache):
    prompt = text(Batch(0, dist.get_rank()), 1)["input_ids"]
    ours, theirs = (
        model.generate(prompt, max_new_tokens=3, do_sample=False, use_cache=use_cache)
        for model in _evaluating()
    )
    assert torch.equal(ours, theirs)


@torch.no_grad()
def test_a_cache_is_whole_if_asked_for_and_otherwise_refused():
    model, reference = _evaluating()
    tokens = text(Batch(0, 0), 2)["input_ids"]
    cache = model(tokens[:, :9], use_cache=True).cache
    assert_close(model(tokens[:, 9:], cache=cache).logits, reference(tokens).logits[:, 9:])
    with pytest.raises(ValueError, match=r"cache is empty.*use_cache=True"):
        model(tokens[:, 9:], cache=model(tokens[:, :9]).cache)


def test_attention_weights_are_whole():
    inputs = text(Batch(0, 0), 2)
    ours, theirs = (
        model(**inputs, output_attentions=True).attentions
        for model in _evaluating(attn_implementation="eager")
    )
    assert len(ours) == 2
    torch.testing.assert_close(ours, theirs)
