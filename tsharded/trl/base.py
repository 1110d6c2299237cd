"""What the trainers share: the work before, inside and after TRL's constructor.

Note [Order of the bases]
Each trainer derives from TRL's class first, and from `ShardedBase` second. So TRL's methods stay
outermost, and wherever they call transformers' Trainer they reach `tsharded.hf.Trainer`. TRL's
constructor does that once its adapters are added, which is the moment to shard.

Note [Recompute in place of TRL's checkpointing]
TRL turns on transformers' activation checkpointing by default, and off for the reference's forward.
Under it a block is fused only in parts, which in fp8 round differently from the whole. So a trainer
uses `recompute=True` instead, under which every forward computes alike.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import nn
from trl.trainer.utils import model_accepts_images

from tsharded._compat._dynamo import inside_wrapper
from tsharded.checkpoint.load import load
from tsharded.checkpoint.save import save
from tsharded.hf.autocast import set_autocast
from tsharded.hf.trainer import Trainer, check_shard_options
from tsharded.hooks.module import runtimes_in, state_of
from tsharded.interop import _transformers, adapters
from tsharded.trl import frozen, unsupported
from tsharded.trl.loading import Opened, open_by_name, open_meta_model

REFERENCE = "sharded-reference"  # In a checkpoint, if the reference follows the policy.

Arguments = dict[str, Any]


def by_name(trainer_class: type, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """Name the arguments of a call of `trainer_class`."""
    given = dict(**inspect.signature(trainer_class).bind_partial(*args).arguments, **kwargs)
    if given.get("model") is None:
        raise TypeError(f"{trainer_class.__name__} needs a model, or the name of one.")
    return given


@contextmanager
def overriding(args: Any, **values: object) -> Iterator[None]:
    """Show TRL other `values` of the training arguments, to keep it from work that is done here."""
    before = {name: getattr(args, name) for name in values if hasattr(args, name)}
    vars(args).update({name: values[name] for name in before})
    try:
        yield
    finally:
        vars(args).update(before)


class ShardedBase(Trainer):
    """The base class that TRL's constructor reaches. See Note [Order of the bases]."""

    _config_class: ClassVar[Any]
    _tokenizer_options: ClassVar[Mapping[str, str]] = {}  # What TRL passes if it loads one.

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(shard_options=self._given_options, **kwargs)
        self._after_sharding()

    def _after_sharding(self) -> None:
        """Shard further models, before the rest of TRL's constructor moves them to the GPU."""

    def _open_policy(self, given: Arguments, shard_options: Mapping[str, Any] | None) -> None:
        """Check the constructor's arguments, and put a model in the place of a model's name."""
        self._given_options = check_shard_options(shard_options)
        if isinstance(self._given_options.get("units"), Iterator):  # A reference needs them too.
            self._given_options["units"] = list(self._given_options["units"])
        model = given["model"]
        name = model if isinstance(model, str) else model.name_or_path
        if given.get("args") is None:
            given["args"] = self._config_class(f"{name.split('/')[-1]}-{self._name}")
        args = given["args"]
        unsupported.check_arguments(args, given)

        is_unsharded = isinstance(model, str) or state_of(inside_wrapper(model)) is None
        if is_unsharded and "units" not in self._given_options and _checkpoints_each_block(args):
            self._given_options.setdefault("recompute", True)

        self._load_options = {"trust_remote_code": getattr(args, "trust_remote_code", False)}
        self._load_options |= getattr(args, "model_init_kwargs", None) or {}
        weights = self._given_options.get("weights")
        if not isinstance(model, str):
            if given.get("peft_config") is not None:
                unsupported.check_takes_adapters(model, "the adapter of peft_config")
            base = adapters.base_of(inside_wrapper(model))
            self._policy = Opened(base) if weights is None else open_meta_model(base, weights)
            self._hidden_arguments: Arguments = {}
            return
        if weights is not None:
            raise ValueError(
                f"shard_options has weights, but those of {name} are read by rows already. Leave "
                "it out."
            )
        if quantization := given.pop("quantization_config", None):
            self._load_options["quantization_config"] = quantization
        transformers.set_seed(args.seed)
        self._policy = self._open_by_name(name, _what_needs_values(args, given.get("peft_config")))
        given["model"] = self._policy.model
        self._hidden_arguments = {"model_init_kwargs": None}  # TRL would say that it ignores them.
        if given.get("processing_class") is None and self._load_options.get("revision"):
            given["processing_class"] = self._open_processor(name)

    def _open_by_name(self, name: str, needs_values: str | None) -> Opened:
        return open_by_name(name, self._load_options, needs_values=needs_values)

    def _open_processor(self, name: str) -> Any:
        """TRL takes the tokenizer from the model's revision only if it loads the model itself."""
        sees_images = model_accepts_images(self._policy.model)
        auto_class = transformers.AutoProcessor if sees_images else transformers.AutoTokenizer
        options = {key: self._load_options[key] for key in ("revision", "trust_remote_code")}
        return auto_class.from_pretrained(name, **options, **self._tokenizer_options)

    def _shard(self, model: nn.Module, options: dict[str, Any]) -> nn.Module:
        return self._policy.shard(model, options)

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        # `train` has just turned it on. See Note [Recompute in place of TRL's checkpointing].
        if runtimes_in(self.model, "trl")[0].options.recompute:
            for module in self.model.modules():
                if vars(module).get("gradient_checkpointing"):
                    vars(module)["gradient_checkpointing"] = False
        return super()._wrap_model(model, *args, **kwargs)

    def _set_autocast(self, *models: nn.Module | None) -> None:
        """Put autocast around the chunked heads, which TRL's constructor adds near its end."""
        mixed_precision = self.accelerator.mixed_precision
        for model in models:
            if model is not None:
                set_autocast(inside_wrapper(model), self.args.device, mixed_precision)


class WithReference(ShardedBase):
    """For the trainers that compare their policy with a reference model."""

    ref_model: Any

    def _after_sharding(self) -> None:
        unsupported.check_head(self.model)
        unsupported.check_checkpointing(self.model, self.args)

    def _open_reference(self) -> Opened:
        """Open the model that the policy was loaded from, as TRL does. The policy is unsharded."""
        policy = self._policy.model
        options = {"dtype": policy.dtype, "attn_implementation": _transformers.attention_of(policy)}
        weights = self._given_options.get("weights")
        if weights is not None:
            with torch.device("meta"):
                twin = _transformers.from_config(type(policy), deepcopy(policy.config), **options)
            return Opened(twin.eval(), weights)
        if not policy.config.name_or_path:
            raise ValueError(
                "TRL loads the reference model from where the model came from, but this one has no "
                "name_or_path. Write it with save_pretrained, and pass that folder as the model."
            )
        return open_by_name(policy.config.name_or_path, options | self._load_options)

    def _shard_reference(self, reference: Opened) -> None:
        if state_of(reference.model) is None:
            units = self._given_options.get("units", "auto")
            frozen.shard_reference(reference, self.model, units, self.args.sync_ref_model)
        unsupported.check_reference(reference.model, self.model)
        unsupported.check_head(reference.model)

    # TRL saves no reference model, so a resumed run would lose what `sync_ref_model` has mixed in.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.sync_ref_model:
            save(Path(output_dir, REFERENCE), self.ref_model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None and self.ref_model is not None:
            folder = Path(checkpoint, REFERENCE)
            if self._run_file_work(folder.is_dir):
                load(folder, self.ref_model)


def _checkpoints_each_block(args: Any) -> bool:
    """Whether `args` ask for no other activation checkpointing than `recompute=True` gives."""
    settings = args.gradient_checkpointing_kwargs or {}
    return bool(args.gradient_checkpointing) and settings.keys() <= {"use_reentrant"}


def _what_needs_values(args: Any, peft_config: Any) -> str | None:
    """Return what will read or resize the weights in TRL's constructor, or None."""
    template = getattr(args, "chat_template_path", None)
    if template is not None and not template.endswith((".jinja", ".j2")):
        return "chat_template_path resizes its embeddings"
    if peft_config is not None and not adapters.starts_without_weights(peft_config):
        return "the adapter of peft_config starts from its weights"
    return None
