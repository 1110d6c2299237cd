"""Sees through PEFT's wrappers to the model inside, and merges adapters into it."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from tsharded._compat.foreign import foreign_classes
from tsharded.interop import _transformers
from tsharded.interop.slots import Slot, holding

_RANDOM_STARTS = (True, False, "gaussian")  # Values of LoRA's `init_lora_weights`.


def _is_peft(module: nn.Module, name: str) -> bool:
    return name in foreign_classes(module, "peft")


def has_adapters(model: nn.Module) -> bool:
    return _is_peft(model, "PeftModel") or any(map(is_adapted, model.modules()))


def saves_only_adapters(model: nn.Module) -> bool:
    """Whether `save_pretrained` leaves out the base model. That of diffusers, for one, does not."""
    knows_peft = type(model).__module__.startswith("peft.") or _is_peft(model, "PeftModel")
    return (knows_peft or _transformers.is_model(model)) and has_adapters(model)


def is_adapted(layer: nn.Module) -> bool:
    return _is_peft(layer, "BaseTunerLayer")


def is_wrapper(module: nn.Module) -> bool:
    """Whether PEFT has put `module` in the place of one of the model's own, which it holds."""
    return is_adapted(module) or _is_peft(module, "AuxiliaryTrainingWrapper")


def base_of(model: Any) -> Any:
    return model.get_base_model() if _is_peft(model, "PeftModel") else model


def plain_keys(base: nn.Module, keys: Mapping[str, Any]) -> dict[str, str]:
    """Map each of `keys` to its name before PEFT wrapped the model. Adapters' keys are left out."""
    wrappers = {
        path: is_adapted(module)
        for path, module in base.named_modules(remove_duplicate=False)
        if is_wrapper(module)
    }

    def plain(key: str) -> str | None:
        parts = key.split(".")
        kept = []
        index = 0
        while index < len(parts):
            if ".".join(parts[:index]) not in wrappers:
                kept.append(parts[index])
            elif parts[index] == "modules_to_save":
                index += 1  # The adapter's name.
            elif parts[index] not in ("base_layer", "original_module"):
                return None
            index += 1
        return ".".join(kept)

    names = {key: plain(key) if wrappers else key for key in keys}
    return {key: name for key, name in names.items() if name}


def starts_without_weights(config: Any) -> bool:
    """Whether PEFT can make the adapter of `config` without reading the base's weights."""
    if type(config).__name__ != "LoraConfig" or config.init_lora_weights not in _RANDOM_STARTS:
        return False
    return not (config.use_dora or config.trainable_token_indices or config.layer_replication)


def reset_adapter(layer: Any, model: Any) -> None:
    """Initialize a LoRA layer's adapters, and refuse the methods that need the base's weights."""
    if _is_peft(layer, "LoraLayer"):
        for name in layer.r:
            how = model.peft_config[name].init_lora_weights
            if how not in _RANDOM_STARTS:
                raise ValueError(
                    f"init_lora_weights={how!r} needs whole weights, which a model on the meta "
                    "device lacks. Add this adapter to a model from from_pretrained."
                )
            layer.reset_lora_parameters(name, how)


def idle_modules(base: nn.Module) -> Iterator[nn.Module]:
    """Yield the copies from `modules_to_save`, or their originals, that a forward does not use."""
    wrapper: Any
    for path, wrapper in base.named_modules():
        if _is_peft(wrapper, "ModulesToSaveWrapper"):
            copies = wrapper.modules_to_save
            active = [copies[name] for name in wrapper.active_adapters if name in copies]
            used = active[0] if active else wrapper.original_module
            yield from (m for m in (wrapper.original_module, *copies.values()) if m is not used)
        elif _is_peft(wrapper, "AuxiliaryTrainingWrapper"):
            raise ValueError(
                f"'{path}' is a {type(wrapper).__name__}, which cannot be merged here. Export the "
                "adapter, and merge it with PEFT's merge_and_unload."
            )


def merged(layer: Any, wholes: Mapping[Slot, torch.Tensor]) -> None:
    """Add the active adapters into the base's tensors. `wholes` has all of the layer's tensors."""
    with holding(wholes):
        while is_adapted(layer):
            if not layer.merged_adapters:
                shallow_copy = copy.copy(layer)  # The layer itself must not count as merged.
                shallow_copy.merged_adapters = []
                shallow_copy.merge()
            layer = layer.base_layer
        results = {slot: slot.get().detach() for slot in wholes}
    for slot, result in results.items():  # Some tuners assign to `.data`.
        wholes[slot].copy_(result)


def frozen_layer_weights(model: nn.Module) -> set[str]:
    """Find the keys of the state dict that PEFT will not save with an adapter."""
    base = base_of(model)
    state = base.state_dict(keep_vars=True)
    frozen = {
        id(state[key])
        for key in plain_keys(base, state)
        if isinstance(state[key], nn.Parameter) and not state[key].requires_grad
        if state[key].ndim > 1 and ".modules_to_save." not in f".{key}"
    }
    # PEFT saves the embeddings if they are adapted or resized.
    for name in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            frozen -= set(map(id, getattr(base, name)().parameters()))
    return {key for key, value in model.state_dict(keep_vars=True).items() if id(value) in frozen}
