"""With context parallelism, each causal language model is either right or refused."""

from unittest import mock

import pytest
import torch

import tsharded
from tests.architectures.language_models import LANGUAGE_MODELS, LEFT_OUT
from tests.architectures.subjects import backward
from tests.fused.families import gradients
from tsharded.context_parallel.attention import AcrossRanks

pytestmark = [pytest.mark.slow, pytest.mark.cpu, pytest.mark.ranks(3)]

MUST_SPLIT = {
    *("Llama", "Llama4", "Mistral", "Ministral3", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "Phi3"),
    *("DeepseekV3", "GptOss", "Gemma2", "Gemma3ForConditionalGeneration", "Gemma4", "GPT2"),
}


@pytest.mark.parametrize("name", sorted(LANGUAGE_MODELS.keys() - LEFT_OUT.keys()))
def test_a_model_has_the_unsharded_gradients_or_is_refused(name):
    subject = LANGUAGE_MODELS[name]
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        model = subject.build()
        with torch.no_grad():
            for param in model.parameters():  # A layer that starts at zero would hide a mistake.
                param += 0.05 * torch.randn_like(param)
        if hasattr(model.config, "output_router_logits"):
            model.config.output_router_logits = True
        models.append(model)
    reference, model = models
    refusal = None
    try:
        tsharded.shard(model, precision="fp32", context_parallel=3, fuse_loss=name != "Blt")
    except ValueError as error:
        refusal = str(error)
    if refusal is not None:
        assert (
            f"context_parallel=3 cannot split the sequences of this {subject.class_name}" in refusal
        )
        assert name not in MUST_SPLIT
        return

    backward(subject, reference, seed=0)
    with mock.patch.object(
        AcrossRanks, "__call__", autospec=True, side_effect=AcrossRanks.__call__
    ) as exchanges:
        backward(subject, model, seed=0)
    assert exchanges.called
    ours = gradients(model)
    expected = gradients(reference)
    assert ours.keys() == expected.keys()
    typical = torch.stack([each.norm() for each in expected.values()]).median()
    for path, exact in expected.items():
        # Some, such as those of a key's bias, are zero but for rounding.
        assert (ours[path] - exact).norm() <= 1e-4 * max(exact.norm(), 0.01 * typical), path
