"""A causal language model that passes the probe for packing computes each example as if alone."""

import copy

import pytest
import torch

import tsharded
from tests.architectures.language_models import LANGUAGE_MODELS, LEFT_OUT
from tests.architectures.subjects import tokens
from tsharded.cli.train.packed_attention import Packing, call_with_rows
from tsharded.cli.train.packing_probe import enable_packing
from tsharded.cli.train.ranks import joined

pytestmark = [pytest.mark.slow, pytest.mark.cpu, pytest.mark.ranks(1)]

LENGTHS = [[5, 12, 7], [20, 3]]
SEQ_LEN = 24
MUST_PACK = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "Gemma2", "Phi3", "GptOss")
# Than plain rows of tokens, so `tsharded train` cannot run them.
NEED_MORE = {"Gemma4Assistant", "Gemma4UnifiedAssistant", "Musicgen", "MusicgenMelody", "Reformer"}


@pytest.mark.parametrize("name", sorted(LANGUAGE_MODELS.keys() - LEFT_OUT.keys() - NEED_MORE))
def test_a_model_is_packed_only_if_its_examples_stay_apart(name):
    torch.manual_seed(0)
    reference = LANGUAGE_MODELS[name].build().eval()
    inputs = tokens(SEQ_LEN)
    model = tsharded.shard(copy.deepcopy(reference), precision="fp32")
    with joined() as ranks:
        can_pack = enable_packing(model, SEQ_LEN, ranks)
    assert can_pack or name not in MUST_PACK

    # After a probe that failed, the model must work as before.
    lengths = LENGTHS if can_pack else [[SEQ_LEN]] * 2
    packing = Packing.of(lengths, SEQ_LEN, inputs.device) if can_pack else None
    with torch.no_grad():
        logits = call_with_rows(model.eval(), inputs, packing).logits
        for row, own in enumerate(lengths):
            parts = (each[row, : sum(own)].split(own) for each in (inputs, logits))
            for example, ours in zip(*parts, strict=True):
                expected = reference(input_ids=example[None], use_cache=False).logits[0]
                assert (ours - expected).norm() <= 1e-4 * expected.norm()
