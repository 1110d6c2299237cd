"""Opens a model by its name as TRL does, but leaves the weights for `shard` to read by rows.

Note [Placeholders]
Between its name and `shard`, a model passes through TRL's constructor, where PEFT adds adapters.
Beside a weight on the meta device, PEFT would throw away the adapter's random first values. So
until `shard`, each weight is a *placeholder*: one NaN on the CPU, expanded to the weight's shape.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from trl.trainer.utils import create_model_from_path

from tsharded.api import shard
from tsharded.hooks.module import runtimes_in
from tsharded.interop import _transformers
from tsharded.pretrained.hub import weight_files
from tsharded.pretrained.safetensors_io import list_tensors

# The keywords of `from_pretrained` that go with reading by rows, besides a config's own fields.
_HUB_OPTIONS = {"revision", "cache_dir", "token", "local_files_only"}
_BUILD_OPTIONS = {"attn_implementation", "experts_implementation", "trust_remote_code"}
_OTHER_OPTIONS = {"dtype", "device_map"}


@dataclass(frozen=True)
class Opened:
    """A model that is about to be sharded, and where its weights are if it has none yet."""

    model: Any
    weights: str | Path | None = None
    placeholders: list[nn.Parameter] = field(default_factory=list)

    def shard(self, outer: nn.Module, options: Mapping[str, Any]) -> nn.Module:
        """Shard and fill `outer`, which is the model or a PEFT model around it."""
        if self.weights is None:
            return shard(outer, **options)
        for placeholder in self.placeholders:
            _replace_values(placeholder, torch.empty_like(placeholder, device="meta"))
        in_fp32 = {path for path, param in outer.named_parameters() if param.dtype == torch.float32}
        name = self.model.name_or_path
        generation_config = getattr(self.model, "generation_config", None)
        shard(outer, **{**options, "weights": self.weights})

        # `shard` has taken these from the files, but TRL may have changed them since it began.
        self.model.name_or_path = self.model.config.name_or_path = name
        if generation_config is not None:
            self.model.generation_config = generation_config
        # TRL saves an fp32 model in fp32. The files' 16 bits would round small updates away.
        for unit in runtimes_in(outer, "trl")[0].units:
            for param in unit.params:
                if param.path in in_fp32:
                    param.orig_dtype = torch.float32
        return outer


def open_meta_model(model: Any, weights: str | Path) -> Opened:
    """Give a model that the user built on the meta device what TRL reads before `shard` runs."""
    folder, _ = weight_files(weights)
    _transformers.adopt_settings(model, model.name_or_path or str(weights), folder)
    return Opened(model, weights)


def open_by_name(
    name: str,
    options: Mapping[str, Any],
    *,
    auto_class: Any = None,
    may_lack_head: bool = False,
    needs_values: str | None = None,
) -> Opened:
    """Return the model that `from_pretrained(name, **options)` would, if possible without weights.

    Args:
        auto_class: By default the model has the class that its config names.
        may_lack_head: Whether layers that the files lack get random values, or are an error.
        needs_values: What will read or resize the weights before `shard`, if anything will.
    """
    hub_options = {key: options[key] for key in _HUB_OPTIONS & options.keys()}
    reason = needs_values
    if reason is None:
        try:
            folder, files = weight_files(name, **hub_options)
        except FileNotFoundError:
            reason = "it has no safetensors files"  # If it has none at all, TRL says so below.
    if reason is None:
        config, reason = _config(name, options)
    if reason is not None:
        model = create_model_from_path(name, auto_class, **{**options, "device_map": None})
        warnings.warn(f"every rank has loaded all of {name}, since {reason}.", stacklevel=2)
        return Opened(model)

    model = _build_on_meta(config, auto_class, options)
    _transformers.adopt_settings(model, name, folder)
    if may_lack_head:
        _initialize_new_layers(model, files)
    placeholders = [param for param in model.parameters() if param.is_meta]
    for param in placeholders:
        value = torch.nan if param.is_floating_point() else 0
        _replace_values(param, torch.full((), value, dtype=param.dtype).expand(param.shape))
    return Opened(model, folder, placeholders)


def _config(name: str, options: Mapping[str, Any]) -> tuple[Any, str | None]:
    """Return the model's config, and the reason if its weights cannot be read by rows."""
    for_config = {key: options[key] for key in options.keys() - _OTHER_OPTIONS}
    config, unused = transformers.AutoConfig.from_pretrained(
        name, return_unused_kwargs=True, **for_config
    )
    if getattr(config, "quantization_config", None) is not None:
        return config, "its files are quantized"
    for key in sorted((unused.keys() & options.keys()) - _HUB_OPTIONS - _BUILD_OPTIONS):
        return config, f"model_init_kwargs has {key!r}"
    return config, None


def _build_on_meta(config: Any, auto_class: Any, options: Mapping[str, Any]) -> Any:
    dtype = options.get("dtype", "float32")
    if dtype in ("auto", None):
        dtype = config.dtype
    settings = {key: options[key] for key in _BUILD_OPTIONS & options.keys()}
    settings["dtype"] = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    with torch.device("meta"):
        if auto_class is None and config.architectures:
            model_class = getattr(transformers, config.architectures[0], None)
            if model_class is not None:
                settings.pop("trust_remote_code", None)
                return _transformers.from_config(model_class, config, **settings).eval()
        if auto_class is None:  # The class is in the model's own repository.
            sees_images = "AutoModelForImageTextToText" in getattr(config, "auto_map", {})
            kind = "ImageTextToText" if sees_images else "CausalLM"
            auto_class = getattr(transformers, f"AutoModelFor{kind}")
        return auto_class.from_config(config, **settings).eval()


def _initialize_new_layers(model: Any, files: list[Path]) -> None:
    """Give random values to the layers outside the blocks of which the files hold nothing."""
    own = model.state_dict(keep_vars=True)
    conversions = _transformers.Naming(model, own).conversions(list_tensors(files))
    stored = {id(own[each.first]) for each in conversions if each.first in own}
    for path, layer in model.named_modules():
        params = list(layer.parameters(recurse=False))
        is_in_block = any(part.isdigit() for part in path.split("."))
        if params and not is_in_block and stored.isdisjoint(map(id, params)):
            layer.to_empty(device="cpu", recurse=False)
            _transformers.initializer(model)(layer)


def _replace_values(param: nn.Parameter, values: torch.Tensor) -> None:
    """Move `param` to the device of `values`. It stays the same object, so ties hold."""
    new = nn.Parameter(values, param.requires_grad)
    vars(new).update(vars(param))
    torch.utils.swap_tensors(param, new)
