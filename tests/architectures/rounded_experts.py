"""transformers' own experts with operands that are rounded to fp8: the yardstick for ours.

With `fuse=False` experts stay in bf16, so that run alone would lack one source of error.
"""

from unittest import mock

import torch
import transformers.integrations.moe as moe

import tsharded
from tsharded.interop._experts import is_experts

_E4M3 = torch.float8_e4m3fn


def has_fp8_experts(model):
    paths = {path for path, module in model.named_modules() if is_experts(module)}
    return bool(paths - tsharded.bf16_layers(model).keys())


def rounding_experts_to_fp8():
    grouped_mm = moe._grouped_mm

    def rounded_mm(rows, weight, offs):
        # The difference is added as a constant, so gradients pass through the rounding.
        rows, weight = (each + (_rounded(each) - each).detach() for each in (rows, weight))
        product = grouped_mm(rows, weight, offs=offs)
        product.register_hook(_rounded)
        return product.clone()  # transformers adds the bias in place.

    return mock.patch.multiple(
        moe, _grouped_mm=rounded_mm, get_best_experts_implementation=lambda *_: "grouped_mm"
    )


def _rounded(tensor):
    scale = tensor.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / torch.finfo(_E4M3).max
    return ((tensor / scale).to(_E4M3).float() * scale).to(tensor.dtype)
