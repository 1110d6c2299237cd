"""A transformers model from its config alone, and a batch for it."""

import copy
import inspect
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tsharded.planning.sim.dispatch_mode import META

# For a config that names no class that transformers has.
_MAPPINGS = (
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "MODEL_FOR_MASKED_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
    "MODEL_MAPPING",
)
DEFAULT_IMAGE = 224


def as_module(model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if not isinstance(model, str | os.PathLike) and not hasattr(model, "model_type"):
        raise TypeError(
            "tsharded.plan takes a module, a transformers config, a folder, a config.json or a "
            f"hub name, not {type(model).__name__}."
        )
    import transformers

    config = _read(os.fspath(model)) if isinstance(model, str | os.PathLike) else model
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    mappings = (getattr(transformers, name) for name in _MAPPINGS)
    mapped = (mapping[type(config)] for mapping in mappings if type(config) in mapping)
    fitting = (kind for kind in named if getattr(kind, "config_class", None) is type(config))
    kind = next(fitting, None) or next(mapped, None)
    if kind is None:
        raise ValueError(
            f"transformers has no model for a {type(config).__name__}. Build the model on the "
            "meta device, and pass that."
        )
    kind = kind[0] if isinstance(kind, tuple) else kind
    # Any other attention would be imported, or fetched from the hub. They save the same tensors.
    config = copy.deepcopy(config)
    if config._attn_implementation != "eager":
        config._attn_implementation = None
    with META:
        return kind(config).train()


def _read(name: str) -> Any:
    import transformers

    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise ValueError(f"the folder {name!r} has no config.json. Give a model's own folder.")
    if name.endswith(".json") and not Path(name).exists():
        raise ValueError(f"there is no file {name!r}.")
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub and transformers each have their own.
        reason = " ".join(str(error).strip().splitlines()[:2]).rstrip(".")
        raise ValueError(
            f"cannot read the config of {name!r}: {reason}. Give a hub name, a model's folder or "
            "its config.json, for a model that needs no remote code."
        ) from error


def head_of(model: nn.Module) -> nn.Module | None:
    """The layer that gives a language model's logits."""
    try:
        return model.get_output_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        return None


def batch_for(model: Any, rows: int, seq_len: int | None) -> dict[str, Any]:
    """Rows without padding, on the meta device."""
    if hasattr(model, "get_base_model"):  # peft's wrapper.
        model = model.get_base_model()
    config, main = getattr(model, "config", None), getattr(model, "main_input_name", None)
    if config is None or main not in ("input_ids", *_FEATURES):
        raise ValueError(
            f"tsharded.plan cannot make up a batch for a {type(model).__name__}. Pass one rank's "
            "batch as `inputs`, in Python."
        )
    takes = inspect.signature(model.forward).parameters
    has_head, decodes = head_of(model) is not None, getattr(config, "is_encoder_decoder", False)
    contrastive = "return_loss" in takes and "pixel_values" in takes

    def tokens() -> torch.Tensor:
        if seq_len is None:
            raise ValueError(f"a {type(model).__name__} reads text, so it needs a sequence length.")
        if (limit := _learned_positions(model)) is not None and seq_len > limit:
            raise ValueError(f"this model's rows have at most {limit:,} tokens, not {seq_len:,}.")
        # Models count their padding and their images' tokens, which have low and high numbers.
        token = getattr(config.get_text_config(), "vocab_size", 0) // 2
        return torch.full((rows, seq_len), token, device=META)

    batch: dict[str, Any] = {}
    if main == "input_ids" or contrastive:
        batch["input_ids"] = tokens()
    for name in _FEATURES:
        if name == main or (contrastive and name == "pixel_values"):
            batch[name] = torch.empty((rows, *_FEATURES[name](config, seq_len)), device=META)
    if decodes and "decoder_input_ids" in takes:
        batch["decoder_input_ids"] = tokens()
    elif has_head and "input_ids" in takes:
        batch.setdefault("input_ids", tokens())
    ends_early = isinstance(head_of(model), nn.Identity)  # As a pipeline's first stage does.
    if has_head and not ends_early and "labels" in takes and (seq_len or main == "input_ids"):
        batch["labels"] = tokens()
    if contrastive:
        batch["return_loss"] = True
    if "use_cache" in takes or hasattr(config.get_text_config(), "use_cache"):
        batch["use_cache"] = False
    return batch


def _learned_positions(model: Any) -> int | None:
    """No lookup fails on the meta device, so a row that is too long would go unnoticed."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    words = getattr(model.config.get_text_config(), "vocab_size", None)
    sizes = {table.num_embeddings for table in tables} - {words}
    return limit if limit and sizes & {limit, limit + 2} else None


def _image(config: Any, seq_len: int | None) -> tuple[int, ...]:
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    size = getattr(config, "image_size", None) or DEFAULT_IMAGE
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    sides = (size, size) if isinstance(size, int) else size
    return (*frames, getattr(config, "num_channels", 3), *sides)


def _spectrogram(config: Any, seq_len: int | None) -> tuple[int, ...]:
    if not hasattr(config, "max_source_positions") or not hasattr(config, "num_mel_bins"):
        raise ValueError(f"pass one rank's batch as `inputs` for a {config.model_type} model.")
    return config.num_mel_bins, 2 * config.max_source_positions


def _sound(config: Any, seq_len: int | None) -> tuple[int, ...]:
    if seq_len is None:
        raise ValueError(f"a {config.model_type} model reads sound, so it needs a sequence length.")
    return (seq_len,)


_FEATURES = {"pixel_values": _image, "input_features": _spectrogram, "input_values": _sound}
