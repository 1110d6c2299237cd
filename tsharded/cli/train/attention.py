"""Has torch's attention run on FlashAttention 3, where that is installed and suits the GPU.

transformers' own "flash_attention_3" would wait for the GPU in every layer of a microbatch of one
sequence, to ask whether it is packed. Through torch, the model and its masks stay as they are.
"""

from typing import Any

import torch
from torch.nn.attention import activate_flash_attention_impl

from tsharded._compat._dispatch import try_flash_attention_first

_HOPPER = 9


def use_flash_attention_3(config: Any, device: torch.device) -> bool:
    """Prefer FlashAttention 3 in this whole process if it can run the model, and say if it can."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != _HOPPER:
        return False
    if _may_drop_out(config):  # torch would choose it all the same, and then raise an error.
        return False
    try:
        activate_flash_attention_impl("FA3")
    except (ImportError, RuntimeError):  # It is not installed, or was built for another torch.
        return False
    try_flash_attention_first(device)
    return True


def _may_drop_out(config: Any) -> bool:
    """Whether any rate of dropout is above zero. Models have many names for that of attention."""
    settings = config.get_text_config().to_dict()
    rates = [value for name, value in settings.items() if "drop" in name]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
