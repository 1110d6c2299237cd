"""Exports a model through its own `save_pretrained`: an adapter, or a class of another library."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tsharded.api import gathered
from tsharded.hosts.group import HostGroup
from tsharded.interop import _transformers, adapters
from tsharded.interop.slots import holding, slots_of
from tsharded.pretrained.export_tensors import LazyFullTensor

State = dict[str, torch.Tensor]


def save_adapter(
    model: Any, wholes: dict[str, LazyFullTensor], stage: Path, hosts: HostGroup
) -> None:
    """Most of the base is left out of the file, and so is not gathered."""
    unneeded = hosts.run_on_rank0(partial(adapters.frozen_layer_weights, model))
    state = _on_first_rank(wholes, unneeded, hosts)

    def save() -> None:
        model.save_pretrained(stage, state_dict=state)
        _check_written(stage, "*.safetensors")

    # PEFT runs a learned prompt's encoder to save it, and only rank 0 is there to do so.
    prompts = dict(model.named_children()).get("prompt_encoder")
    with nullcontext() if prompts is None else gathered(prompts):
        hosts.run_on_rank0(save)


def save_model(
    model: Any, wholes: dict[str, LazyFullTensor], stage: Path, hosts: HostGroup
) -> None:
    """Rank 0 holds all of the model in host memory for this."""
    state = _on_first_rank(wholes, set(), hosts)

    def save() -> None:
        takes_state = "state_dict" in inspect.signature(model.save_pretrained).parameters
        with _showing(model, state):
            model.save_pretrained(stage, **({"state_dict": dict(state)} if takes_state else {}))
        _check_written(stage, "*.safetensors" if _transformers.is_model(model) else "*")

    hosts.run_on_rank0(save)


def _on_first_rank(
    wholes: dict[str, LazyFullTensor], unneeded: set[str], hosts: HostGroup
) -> State:
    """Tensors on the host. The `unneeded` ones, and all on other ranks, are on the meta device."""
    values = {}

    def keep(whole: LazyFullTensor, value: torch.Tensor) -> None:
        values[whole] = value.to("cpu", copy=True).contiguous()

    for key, whole in wholes.items():
        if whole not in values:
            values[whole] = whole.like
            if key not in unneeded:
                # The others wait here. Gathers that they queued far ahead would time out in NCCL.
                hosts.run_on_rank0(partial(keep, whole, whole.gather()))
    return {key: values[whole] for key, whole in wholes.items()}


@contextmanager
def _showing(model: nn.Module, state: State) -> Iterator[None]:
    """Make `model` look whole, since diffusers and others save `self.state_dict()` regardless.

    Lending it the tensors is not enough: a pipeline's stage has no place for the other stages',
    and a model with merged adapters is written under other names than it has.
    """
    lent = {slot: state[key] for key, slot in slots_of(model).items() if key in state}
    own = vars(model)
    hidden = own.pop("state_dict", None)
    own["state_dict"] = lambda *args, **kwargs: dict(state)
    try:
        with holding(lent):
            yield
    finally:
        del own["state_dict"]
        if hidden is not None:
            own["state_dict"] = hidden


def _check_written(stage: Path, pattern: str) -> None:
    if not any(stage.rglob(pattern)):
        raise OSError("save_pretrained wrote no weights. Use a mesh that starts at rank 0.")
