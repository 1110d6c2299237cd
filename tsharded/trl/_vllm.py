"""Gives vLLM whole weights. This replaces a private method of TRL's `VLLMGeneration`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from tsharded.interop import adapters
from tsharded.pretrained.full_tensors import full_tensors


def send_whole_weights(generation: Any, model: nn.Module) -> None:
    """Have `generation` sync the whole weights of `model`. It would send each rank's shards."""
    generation._iter_named_params = partial(_whole_parameters, model)


def _whole_parameters(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield what vLLM takes: merged weights under their plain names, tied ones once, no buffers."""
    base = adapters.base_of(model)
    names = set(adapters.plain_keys(base, dict(base.named_parameters())).values())
    for name, tensor in full_tensors(model, merge=adapters.has_adapters(model)):
        if name in names:
            yield name, tensor
