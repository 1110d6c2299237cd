"""transformers' modules of stacked experts on their own, with the routing given from outside."""

import copy
import importlib
from unittest import mock

import torch
from torch import nn

import tsharded
from tests.fused.families import gradients
from tests.pool import DEVICE
from tsharded.fused import experts_forward

WIDTH = 32
EXPERTS = 4

# The folder of each model, and the prefix of its classes.
KINDS = {
    "swiglu": ("mixtral", "Mixtral"),
    "clamped, interleaved, with biases": ("gpt_oss", "GptOss"),
    "no gate": ("nemotron_h", "NemotronH"),
    "a norm after each": ("muse_spark", "MuseSpark"),
}


class Layer(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, *arguments):
        return self.experts(*arguments)


def build(kind="swiglu", implementation="auto"):
    folder, prefix = KINDS[kind]
    code = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    config = (getattr(code, f"{prefix}TextConfig", None) or getattr(code, f"{prefix}Config"))()
    config.hidden_size = config.moe_hidden_size = WIDTH
    config.intermediate_size = config.moe_intermediate_size = 24
    config.num_local_experts = config.n_routed_experts = config.num_experts = EXPERTS
    config.swiglu_limit = 1.3
    config._experts_implementation = implementation
    model = Layer(getattr(code, f"{prefix}Experts")(config))
    torch.manual_seed(0)
    with torch.no_grad():
        for param in model.parameters():
            param.copy_((2 * torch.randn_like(param)).round() / 8)
    return model.to(DEVICE)


def pair(kind="swiglu", **options):
    """A sharded layer whose weights are freed after forward, and the fp32 loop over its experts."""
    model = build(kind)
    reference = copy.deepcopy(model)
    reference.experts.config._experts_implementation = "eager"
    return tsharded.shard(model, units=[model.experts], **options), reference


def routed(tokens=19, top_k=2, dtype=torch.bfloat16):
    """The arguments of a layer. Expert 1 gets no token.

    The first matmul is exact in bf16, so no rounding takes a value across a gate's limit.
    """
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-1, 2, (tokens, WIDTH), generator=generator).to(DEVICE, dtype)
    scores = torch.rand(tokens, EXPERTS, generator=generator).to(DEVICE)
    scores[:, 1] = 0
    weights, index = scores.topk(top_k)
    return x.requires_grad_(), index, weights.requires_grad_()


def step(model, dtype=torch.bfloat16, **sizes):
    """The output and all gradients of one step."""
    model.zero_grad()
    x, index, weights = routed(dtype=dtype, **sizes)
    output = model(x, index, weights)
    assert output.dtype == dtype
    output.backward(1 + x.detach() / 4)
    found = {"output": output.detach(), "x": x.grad, "weights": weights.grad, **gradients(model)}
    return {name: tensor.float() for name, tensor in found.items()}


def spy_on(function="experts"):
    """Counts calls of the one autograd function, or with "sort_by_expert" of any path of ours."""
    return mock.patch.object(experts_forward, function, wraps=getattr(experts_forward, function))
