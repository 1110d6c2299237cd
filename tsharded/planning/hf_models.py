"""A transformers model from its config alone, and a batch for it."""

import copy
import inspect
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

# Where to look for a model's class, in this order, if its config names none that transformers has.
_MAPPINGS = (
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "MODEL_FOR_MASKED_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
    "MODEL_MAPPING",
)
_DEFAULT_IMAGE_SIZE = 224


def build_model(model: Any) -> nn.Module:
    """Build the model of a config, a folder or a hub name on the meta device. A module stays."""
    if isinstance(model, nn.Module):
        return model
    if not isinstance(model, str | os.PathLike) and not hasattr(model, "model_type"):
        raise TypeError(
            "tsharded.plan takes a module, a transformers config, a folder, a config.json or a "
            f"hub name, not {type(model).__name__}."
        )
    config = _read_config(os.fspath(model)) if isinstance(model, str | os.PathLike) else model
    model_class = _model_class(config)
    # Flash attention and the like would be imported, or fetched from the hub. They save the same
    # tensors for backward as the default, which is torch's.
    config = copy.deepcopy(config)
    if config._attn_implementation != "eager":
        config._attn_implementation = None
    with torch.device("meta"):
        return model_class(config).train()


def with_lora(model: Any, rank: int) -> nn.Module:
    """Build a model as `build_model` does, frozen and with the adapters of `tsharded train`."""
    import peft

    base: Any = build_model(model)
    # A frozen weight stays as narrow as it is in the model's files.
    dtype = base.config.dtype
    if isinstance(dtype, torch.dtype) and dtype.itemsize == 2:
        for param in base.parameters():
            if param.is_floating_point():
                param.data = param.data.to(dtype)
    config = peft.LoraConfig(r=rank, target_modules="all-linear")
    # PEFT warns that it sets `fan_in_fan_out` itself, for GPT-2.
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(base, config)


def _model_class(config: Any) -> Any:
    import transformers

    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if getattr(named, "config_class", None) is type(config):
            return named
    for name in _MAPPINGS:
        mapping = getattr(transformers, name)
        if type(config) in mapping:
            mapped = mapping[type(config)]
            return mapped[0] if isinstance(mapped, tuple) else mapped
    raise ValueError(
        f"transformers has no model for a {type(config).__name__}. Build the model on the meta "
        "device, and pass that."
    )


def _read_config(name: str) -> Any:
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
        head = model.get_output_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        return None
    # A pipeline's first stage has `nn.Identity` in the place of the head.
    return None if isinstance(head, nn.Identity) else head


def batch_for(model: Any, size: int, seq_len: int | None) -> dict[str, Any]:
    """Make up the keywords of a forward: `size` sequences without padding, on the meta device."""
    if hasattr(model, "get_base_model"):  # peft's wrapper.
        model = model.get_base_model()
    config = getattr(model, "config", None)
    main_input = getattr(model, "main_input_name", None)
    if config is None or main_input not in ("input_ids", *_FEATURES):
        raise ValueError(
            f"tsharded.plan cannot make up a batch for a {type(model).__name__}. Pass one rank's "
            "batch as `inputs`, in Python."
        )
    accepted = inspect.signature(model.forward).parameters
    head = head_of(model)
    contrastive = "return_loss" in accepted and "pixel_values" in accepted  # Such as CLIP.

    batch: dict[str, Any] = {}
    if main_input == "input_ids" or contrastive:
        batch["input_ids"] = _tokens(model, size, seq_len)
    for name, shape_of in _FEATURES.items():
        if name == main_input or (contrastive and name == "pixel_values"):
            batch[name] = torch.empty((size, *shape_of(config, seq_len)), device="meta")
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in accepted:
        batch["decoder_input_ids"] = _tokens(model, size, seq_len)
    elif head is not None and "input_ids" in accepted:
        batch.setdefault("input_ids", _tokens(model, size, seq_len))
    if head is not None and "labels" in accepted and (seq_len or main_input == "input_ids"):
        batch["labels"] = _tokens(model, size, seq_len)
    if contrastive:
        batch["return_loss"] = True
    if "use_cache" in accepted or hasattr(config.get_text_config(), "use_cache"):
        batch["use_cache"] = False
    return batch


def _tokens(model: Any, size: int, seq_len: int | None) -> torch.Tensor:
    if seq_len is None:
        raise ValueError(f"a {type(model).__name__} reads text, so it needs a sequence length.")
    # No lookup fails on the meta device, so a sequence that is too long would go unnoticed.
    limit = _learned_positions(model)
    if limit is not None and seq_len > limit:
        raise ValueError(f"this model's rows have at most {limit:,} tokens, not {seq_len:,}.")
    # Models look for padding and for images' tokens, which are at the ends of the vocabulary.
    token = getattr(model.config.get_text_config(), "vocab_size", 0) // 2
    return torch.full((size, seq_len), token, device="meta")


def _learned_positions(model: Any) -> int | None:
    """The longest sequence, if the model has a table of position embeddings."""
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    sizes = {table.num_embeddings for table in tables} - {getattr(config, "vocab_size", None)}
    if limit and sizes & {limit, limit + 2}:  # BART and OPT keep two more rows.
        return limit
    return None


def _image(config: Any, seq_len: int | None) -> tuple[int, ...]:
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    size = getattr(config, "image_size", None) or _DEFAULT_IMAGE_SIZE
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


# The inputs that are not tokens, each with a function that gives the shape of one sample.
_FEATURES = {"pixel_values": _image, "input_features": _spectrogram, "input_values": _sound}
