"""Checks the user's model, and builds it and its optimizer."""

import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

import tsharded
from tsharded.cli.errors import UserError, loading
from tsharded.cli.train.attention import use_flash_attention_3
from tsharded.cli.train.options import TrainOptions
from tsharded.cli.train.ranks import Ranks
from tsharded.config.compatibility import allows_bf16_masters
from tsharded.config.options import as_precision
from tsharded.pretrained.hub import weight_files


@dataclass(frozen=True)
class ModelFacts:
    tokenizer: Any
    vocab_size: int | None
    max_positions: int | None


def describe_model(name: str, seq_len: int) -> ModelFacts:
    """Check the model, and return what the data must suit. No weight is read."""
    config = _config(name)
    _check_config(config, name)
    text_config = config.get_text_config()
    limit = max(getattr(text_config, "max_position_embeddings", None) or 0, 0) or None
    if limit is not None and limit < seq_len:
        raise UserError(f"{name} takes {limit} tokens at most. Lower --seq-len from {seq_len}.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer("Some text.", add_special_tokens=False)["input_ids"]:
        raise UserError(f"{name} has no tokenizer files. Save the model's tokenizer beside it.")
    return ModelFacts(tokenizer, getattr(text_config, "vocab_size", None), limit)


def build(options: TrainOptions, precision: str, ranks: Ranks) -> tuple[Any, tsharded.AdamW]:
    """Load and shard the model, and make its optimizer."""
    transformers.utils.logging.disable_progress_bar()
    if options.master == "bf16" and not allows_bf16_masters(as_precision(precision).compute):
        raise UserError(
            "--master bf16 has fewer digits than --precision fp16. Choose another --precision, or "
            "save memory with --state 8bit alone."
        )
    # From safetensors files, each rank reads only its shards. Other weights are loaded whole.
    has_safetensors = ranks.run_all(_has_plain_safetensors, options.model)
    on_meta = ranks.sum(has_safetensors, "files") == ranks.size
    model = ranks.run_all(_unsharded, options, on_meta)
    use_flash_attention_3(model.config, ranks.device)
    try:
        tsharded.shard(
            model.train(),
            precision=replace(
                as_precision(precision), master=options.master, frozen=options.frozen
            ),
            mesh=ranks.in_groups_of(options.shard_size),
            kernels=options.kernels,
            weights=options.model if on_meta else None,
            recompute=options.recompute,
            offload=options.offload,
            fuse=options.fuse,
            expert_parallel=options.expert_parallel,
            context_parallel=options.context_parallel,
            timeout=options.timeout,
        )
    except (OSError, ValueError) as error:  # Such as a damaged file, or fp8 on a GPU that has none.
        raise UserError(str(error)) from error
    return model, _optimizer(model, options)


def _optimizer(model: Any, options: TrainOptions) -> tsharded.AdamW:
    """Only matrices decay. Norms and biases would be pulled towards zero for no gain."""
    groups = defaultdict(list)
    for param in model.parameters():
        if param.requires_grad:
            groups[options.weight_decay if param.ndim > 1 else 0.0].append(param)
    return tsharded.AdamW(
        [{"params": params, "weight_decay": decay} for decay, params in groups.items()],
        lr=options.lr,
        max_grad_norm=options.max_grad_norm or None,
        state=options.state,
    )


def _has_plain_safetensors(name: str) -> bool:
    """Whether the weights are in safetensors files, and not quantized.

    This downloads them too. Here the ranks wait for each other however long that takes, and within
    `shard` they would time out.
    """
    with loading(name):
        try:
            weight_files(name)
        except FileNotFoundError:
            return False
        return getattr(_config(name), "quantization_config", None) is None


def _unsharded(options: TrainOptions, on_meta: bool) -> Any:
    name = options.model
    auto = transformers.AutoModelForCausalLM
    with loading(name):
        if on_meta:
            with torch.device("meta"):
                model = auto.from_config(_config(name), trust_remote_code=False)
        else:
            model = auto.from_pretrained(name, dtype="auto", trust_remote_code=False)
    return _with_adapters(model, options) if options.lora else model


def _with_adapters(model: Any, options: TrainOptions) -> Any:
    import peft

    alpha = options.lora_alpha
    assert alpha is not None
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora,
        # Inference engines read it as an integer.
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,
        lora_dropout=options.lora_dropout,
        target_modules=_targets(model, options.lora_targets),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT sets it itself, for GPT-2.
        try:
            return peft.get_peft_model(model, config)
        except ValueError as error:
            raise UserError(f"PEFT cannot add adapters: {error} Leave out --lora.") from error


def _targets(model: Any, given: list[str] | None) -> list[str] | str:
    """Check `--lora-targets`. PEFT passes over a mistyped name, as long as another one matches."""
    names = [name for each in given or () for name in each.replace(",", " ").split()]
    if names in ([], ["all-linear"]):
        return "all-linear"
    layers = [path for path, module in model.named_modules() if hasattr(module, "weight")]
    for name in names:
        if not any(f".{path}".endswith(f".{name}") for path in layers):
            known = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in layers))
            raise UserError(f"--lora-targets names {name}, but the model's layers are {known}.")
    return names


def _config(name: str) -> Any:
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def _check_config(config: Any, name: str) -> None:
    kind = type(config)
    # transformers lists encoders such as BERT as causal models, though they would see the answer.
    sees_ahead = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not (
        getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    )
    causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not causal or sees_ahead or getattr(config, "is_encoder_decoder", False):
        raise UserError(
            f"{name} is a {config.model_type} model, not a causal language model. Choose one such "
            "as distilbert/distilgpt2, or train this one with tsharded.shard() in Python."
        )


def stop_generating_at(model: Any, token: int) -> None:
    """A base model stops only at the end of a text, which its chat template may never write."""
    config = model.generation_config
    stops = config.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or ())
    if token not in stops:
        config.eos_token_id = [*stops, token]
