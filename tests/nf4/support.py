"""Small LoRA models, and their unsharded copies with the base that bitsandbytes would give."""

import copy
import re
import warnings

import torch
from torch import nn

import tsharded
from tests.models import Block, Stack, build, task_loss
from tests.pool import DEVICE
from tsharded.shards.encoded import EncodedShard

NF4 = tsharded.Precision(compute="fp32", frozen="nf4")
NF4_BF16 = tsharded.Precision(frozen="nf4")
TOKENS = torch.arange(3, 21).view(2, 9)

# The weights to be quantized in the models below. Their widths are 7, 11, 64 and 401.
_BASE = re.compile(r".*(_proj|c_attn|c_fc|up|down|stem)(\.base_layer)?\.weight")


def lora(name="llama", model=None, **options):
    import peft

    options = {"target_modules": "all-linear", "init_lora_weights": False} | options
    with warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", **options)
        return peft.get_peft_model(model or build(name), config)


def frozen_stack():
    """Only its norms, its biases and its head train. Some ranks get no record of a weight."""
    torch.manual_seed(0)
    model = Stack(Block(hidden=11), Block(hidden=101)).to(DEVICE)
    for name in base_names(model):
        model.get_parameter(name).requires_grad_(False)
    return model


def base_names(model):
    return [name for name, _ in model.named_parameters() if _BASE.fullmatch(name)]


def quantized_names(model):
    return [name for name, p in model.named_parameters() if isinstance(p.to_local(), EncodedShard)]


def round_trip(weight):
    from bitsandbytes import functional

    codes, state = functional.quantize_4bit(
        weight.float().cpu().reshape(1, -1), blocksize=64, quant_type="nf4"
    )
    # Its own `dequantize_4bit` would take seconds to compile for each odd size.
    codes = torch.stack([codes >> 4, codes & 15], dim=-1).flatten().long()[: weight.numel()]
    scales = state.absmax.repeat_interleave(64)[: weight.numel()]
    return (state.code[codes] * scales).view(weight.shape)


@torch.no_grad()
def rounded(model):
    """A copy of an unsharded model, whose base has been through bitsandbytes and back."""
    model = copy.deepcopy(model)
    for name in base_names(model):
        layer = model.get_submodule(name.removesuffix(".weight"))
        weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.t()
        weight.copy_(round_trip(weight))
    return model


def loss(model, step=0, rank=0):
    return task_loss("llama", model, step, rank)
