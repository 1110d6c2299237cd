"""Exports a model through its own `save_pretrained`: an adapter, or a class of another library."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tsharded.hooks.contexts import gathered
from tsharded.hosts.group import HostGroup
from tsharded.interop import _transformers, adapters
from tsharded.interop.slots import holding, slots_of
from tsharded.pretrained.export_tensors import LazyFullTensor, LazyState

State = dict[str, torch.Tensor]


def save_adapter(model: Any, tensors: LazyState, staging: Path, hosts: HostGroup) -> None:
    """Write a PEFT adapter. Most of the base is left out of the file, and so is not gathered."""
    unneeded = hosts.run_on_rank0(partial(adapters.frozen_layer_weights, model))
    state = _gather_to_rank0(tensors, unneeded, hosts)

    def save() -> None:
        model.save_pretrained(staging, state_dict=state)
        _check_written(staging, "*.safetensors")

    # PEFT runs a learned prompt's encoder to save it, and only rank 0 is there to do so.
    prompts = dict(model.named_children()).get("prompt_encoder")
    with nullcontext() if prompts is None else gathered(prompts):
        hosts.run_on_rank0(save)


def save_model(model: Any, tensors: LazyState, staging: Path, hosts: HostGroup) -> None:
    """Write a whole model, all of which rank 0 holds in host memory meanwhile."""
    state = _gather_to_rank0(tensors, set(), hosts)

    def save() -> None:
        options = {}
        if "state_dict" in inspect.signature(model.save_pretrained).parameters:
            options["state_dict"] = dict(state)
        with _showing(model, state):
            model.save_pretrained(staging, **options)
        _check_written(staging, "*.safetensors" if _transformers.is_model(model) else "*")

    hosts.run_on_rank0(save)


def _gather_to_rank0(tensors: LazyState, unneeded: set[str], hosts: HostGroup) -> State:
    """Gather to rank 0's host memory. `unneeded` tensors, and other ranks', are meta tensors."""
    values = {}

    def keep(lazy: LazyFullTensor, value: torch.Tensor) -> None:
        values[lazy] = value.to("cpu", copy=True).contiguous()

    for key, lazy in tensors.items():
        if lazy not in values:
            values[lazy] = lazy.like
            if key not in unneeded:
                # The other ranks wait here for rank 0's copy. If they ran on, the all-gathers that
                # they queued far ahead of it would time out in NCCL.
                hosts.run_on_rank0(partial(keep, lazy, lazy.gather()))
    return {key: values[lazy] for key, lazy in tensors.items()}


@contextmanager
def _showing(model: nn.Module, state: State) -> Iterator[None]:
    """Make `model` look whole, since diffusers and others save `self.state_dict()` regardless.

    Swapping the tensors in is not enough: a pipeline's stage has no place for the other stages',
    and a model with merged adapters is written under other names than it has.
    """
    swapped = {slot: state[key] for key, slot in slots_of(model).items() if key in state}
    own = vars(model)
    hidden = own.pop("state_dict", None)
    own["state_dict"] = lambda *args, **kwargs: dict(state)
    try:
        with holding(swapped):
            yield
    finally:
        del own["state_dict"]
        if hidden is not None:
            own["state_dict"] = hidden


def _check_written(staging: Path, pattern: str) -> None:
    if not any(staging.rglob(pattern)):
        raise OSError("save_pretrained wrote no weights. Use a mesh that starts at rank 0.")
