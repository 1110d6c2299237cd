"""With expert parallelism, each causal language model is either right or refused."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import tsharded
from tests.architectures.language_models import LANGUAGE_MODELS, LEFT_OUT
from tests.architectures.subjects import backward
from tests.fused.families import gradients
from tsharded.interop._experts import is_experts

pytestmark = [pytest.mark.slow, pytest.mark.cpu, pytest.mark.ranks(2)]


def build(subject):
    torch.manual_seed(0)
    model = subject.build()
    with torch.no_grad():
        for param in model.parameters():  # A layer that starts at zero would hide a mistake.
            param += 0.05 * torch.randn_like(param)
    return model


@pytest.mark.parametrize("name", sorted(LANGUAGE_MODELS.keys() - LEFT_OUT.keys()))
def test_a_model_has_the_unsharded_gradients_or_no_stacked_experts(name):
    subject = LANGUAGE_MODELS[name]
    if name == "HunYuanMoEV1":  # By default it has one expert.
        subject = replace(subject, changes=subject.changes | {"num_experts": 4})
    model = build(subject)
    if not any(map(is_experts, model.modules())):
        with pytest.raises(ValueError, match="found no experts to deal out"):
            tsharded.shard(model, expert_parallel=2)
        return
    reference = build(subject)
    for seed in range(2):
        backward(subject, reference, seed)
    tsharded.shard(model, precision="fp32", expert_parallel=2)
    backward(subject, model, dist.get_rank())
    ours = gradients(model)
    expected = {path: grad / 2 for path, grad in gradients(reference).items()}
    assert ours.keys() == expected.keys()
    typical = torch.stack([each.norm() for each in expected.values()]).median()
    for path, exact in expected.items():
        # Some, such as those of a key's bias, are zero but for rounding.
        assert (ours[path] - exact).norm() <= 1e-4 * max(exact.norm(), 0.01 * typical), path
