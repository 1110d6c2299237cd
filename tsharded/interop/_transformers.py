"""Every use of transformers' private API. transformers is imported only for its own models."""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn


def is_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def records_outputs(hook: object) -> bool:
    """Whether `hook` is one by which transformers collects `output_attentions` and its kin.

    The first call that asks for any such output installs all of these hooks, for good.
    """
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def saves_as_usual(module: Any) -> bool:
    """Whether `save_pretrained` is transformers' own."""
    return is_model(module) and type(module).save_pretrained.__module__.startswith("transformers.")


def initializer(model: Any) -> Callable[[nn.Module], None]:
    return model._init_weights


def from_config(model_class: Any, config: Any, **options: Any) -> Any:
    """Do for one class of model what the auto classes' `from_config` does."""
    return model_class._from_config(config, **options)


def attention_of(model: Any) -> str:
    """Return the model's `attn_implementation`."""
    return model.config._attn_implementation


def has_attention_setting(module: nn.Module) -> bool:
    return hasattr(vars(module).get("config"), "_attn_implementation_internal")


def looks_up_attention(module: nn.Module) -> bool:
    """Whether the module's own `forward` goes to the registry of attention functions."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


@contextmanager
def using_attention(module: Any, name: str | None) -> Iterator[None]:
    """Within the block, give the module's config this `attn_implementation`, but not its parts'."""
    settings = vars(module.config)
    before = settings["_attn_implementation_internal"]
    settings["_attn_implementation_internal"] = name
    try:
        yield
    finally:
        settings["_attn_implementation_internal"] = before


def recordable(model: Any) -> list[str]:
    """Name the outputs that the model can collect from its parts, such as "router_logits"."""
    return list(model._can_record_outputs or ())


def recorded_outputs() -> dict[str, list[Any]]:
    """Return the live lists into which the running model collects those outputs."""
    from transformers.utils.output_capturing import _active_collector

    collected = _active_collector.get() or {}
    return {key: values for key, values in collected.items() if isinstance(values, list)}


def forget_output_hooks(module: nn.Module) -> None:
    """Have a copy of a model that lacks its hooks install them again."""
    vars(module).pop("_output_capturing_hooks_installed", None)


def config_for_a_cpu(config: Any) -> Any:
    """Return a shallow copy of `config`, with eager attention in place of a GPU's kernel."""
    config = copy.copy(config)
    if re.search("flash|flex|/", config._attn_implementation or ""):  # "/" is in a hub name.
        config._attn_implementation_internal = "eager"
    return config


def declared_ties(model: Any) -> dict[str, str]:
    """Return the model's own dict from the name of each tied weight to the name it is tied to."""
    return vars(model).get("all_tied_weights_keys", {})


def may_be_missing(model: Any, key: str) -> bool:
    """Whether `from_pretrained` accepts a checkpoint that lacks `key`."""
    return _matches(getattr(model, "_keys_to_ignore_on_load_missing", None) or (), key)


def may_be_unused(model: Any, key: str) -> bool:
    """Whether `from_pretrained` ignores `key`, as it does the masks in old checkpoints."""
    own = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return _matches([*own, r"\.inv_freq$", r"position_ids$", r"\.attn\.(masked_)?bias$"], key)


def is_never_saved(model: Any, key: str) -> bool:
    return key in (getattr(model, "_keys_to_ignore_on_save", None) or ())


def _matches(patterns: Iterable[str], key: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns)


# Names in files, and names in the model


@dataclass
class Conversion:
    """How some of a file's tensors become the model's tensor `first`, and perhaps further ones."""

    model: Any
    first: str
    converter: Any = None  # None if one tensor is just renamed.
    sources: dict[str, str] = field(default_factory=dict)  # The converter's pattern for each.

    def convert(self, read: Callable[[str], torch.Tensor], rows: slice) -> dict[str, torch.Tensor]:
        """Read the sources and return the model's tensors, by name.

        If `stacks_rows`, `rows` selects the rows of the result, and only their sources are read.
        """
        converter = copy.deepcopy(self.converter)
        for pattern in dict.fromkeys(self.sources.values()):
            names = [name for name, matched in self.sources.items() if matched == pattern]
            for name in names[rows]:
                converter.add_tensor(self.first, name, pattern, read(name))
        results = converter.convert(self.first, model=self.model, config=self.model.config)
        return {key: v[0] if isinstance(v, list) else v for key, v in results.items()}

    @property
    def stacks_rows(self) -> bool:
        """Whether each row of the result comes from sources of its own, as an expert's does."""
        first, *others = (
            (type(op).__name__, getattr(op, "dim", 0)) for op in self.converter.operations
        )
        return first == ("MergeModulelist", 0) and all(
            name == "Concatenate" and dim > 0 for name, dim in others
        )


class Naming:
    """The renamings and conversions that `from_pretrained` would apply for `model`."""

    def __init__(self, model: nn.Module, own: Mapping[str, torch.Tensor]) -> None:
        self._model: Any = model
        self._own = own
        self._transforms = []
        if is_model(model):
            from transformers.conversion_mapping import get_model_conversion_mapping

            self._transforms = get_model_conversion_mapping(self._model)

    def conversions(self, names: Iterable[str]) -> list[Conversion]:
        """Work out how to convert a file's tensors, even into those that the model lacks."""
        if not is_model(self._model):
            return [Conversion(self._model, name, None, {name: name}) for name in names]
        from transformers import core_model_loading as loading

        renamings = [t for t in self._transforms if isinstance(t, loading.WeightRenaming)]
        converters = [t for t in self._transforms if isinstance(t, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        context = self._model.base_model_prefix, self._own
        conversions: dict[str, Conversion] = {}
        for name in sorted(names, key=loading.dot_natural_key):
            key, pattern = loading.rename_source_key(name, renamings, converters, *context)
            if key not in self._own and name in self._own:
                key, pattern = loading.rename_source_key(name, [], [], *context)
            conversion = conversions.setdefault(
                key, Conversion(self._model, key, by_pattern.get(pattern))
            )
            conversion.sources[name] = pattern
        return list(conversions.values())

    def remember(self) -> None:
        """Make a later save of the model use the names that were just read."""
        if is_model(self._model):
            self._model._weight_conversions = [t for t in self._transforms if t.was_used()]


def as_in_files(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Rename and convert `state` back to the form that the model's files have."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


# Files beside the weights


def adopt_settings(model: Any, source: str, folder: Path) -> None:
    """Set what `from_pretrained` sets, but keep a generation config that the user has changed."""
    model.name_or_path = model.config.name_or_path = source
    if model.can_generate() and (folder / "generation_config.json").is_file():
        kind = type(model.generation_config)
        if model.generation_config == kind.from_model_config(model.config):
            model.generation_config = kind.from_pretrained(folder)


def save_settings(model: Any, folder: Path, dtype: torch.dtype | None, untied: bool) -> None:
    """Write the config, the generation config and any custom code, as `save_pretrained` does."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    for each in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if each is not None:
            each.dtype = dtype
            if untied and getattr(each, "tie_word_embeddings", False):
                each.tie_word_embeddings = False
    if model._auto_class is not None:
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def has_own_loss_function(model: nn.Module) -> bool:
    """Whether `model.loss_function` has been set."""
    return getattr(model, "_loss_function", None) is not None
