"""What lies outside the blocks behaves as it does unsharded."""

import peft
import pytest
import torch
import torch.distributed as dist

import tsharded
from tests.context_parallel.support import build, split_pair, text
from tests.parity import Batch, assert_close

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("lean", [False, True])
def test_embeddings_and_hidden_states_have_their_gradients(lean):
    pair = split_pair(build(), fuse_loss=lean, recompute=lean)
    gradients = []
    for model in pair.models:
        watched = []
        embedding = model.get_input_embeddings()
        embedding.register_forward_hook(lambda *call, watched=watched: watched.append(call[-1]))
        output = model(**text(Batch(0, 0), 2), output_hidden_states=True)
        gradients.append(torch.autograd.grad(output.loss, [*watched, *output.hidden_states]))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-6)


def test_a_call_that_is_not_split_takes_each_ranks_own_batch():
    pair = split_pair(build(attn_implementation="eager"), fuse_loss=True)
    own = text(Batch(0, dist.get_rank()), neighbours=1)
    with torch.no_grad():
        expected = pair.reference(**own).loss
        assert_close(pair.model(**own, output_attentions=True).loss, expected)
        assert_close(pair.model(**own, use_cache=True).loss, expected)
        with tsharded.gathered(pair.model):
            if dist.get_rank() == 1:
                assert_close(pair.model(**own).loss, expected)


def test_activated_lora_is_refused():
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[1, 2]
    )
    with pytest.raises(ValueError, match="its adapter 'default' counts tokens from the end"):
        split_pair(peft.get_peft_model(build(), config))
