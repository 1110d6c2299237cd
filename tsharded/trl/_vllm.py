"""Gives vLLM whole weights. This replaces a private method of TRL's `VLLMGeneration`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from tsharded.interop import adapters
from tsharded.pretrained.full_tensors import full_tensors


def send_whole_weights(generation: Any, model: nn.Module) -> None:
    """Have `generation` sync the weights of `model` as `full_tensors` gathers and merges them."""
    generation._iter_model_params = partial(_whole_tensors, model)


def _whole_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield merged weights and saved buffers under their plain names, and tied ones once.

    TRL then gives them the names and the layout of the model's checkpoint, which vLLM reads.
    """
    base = adapters.base_of(model)
    distinct = dict(base.named_parameters()) | dict(base.named_buffers(remove_duplicate=False))
    names = set(adapters.plain_keys(base, distinct).values())
    for name, tensor in full_tensors(model, merge=adapters.has_adapters(model)):
        if name in names:
            yield name, tensor
