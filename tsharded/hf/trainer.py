"""The Trainer classes: which model, optimizer and precision they train with."""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import torch
import transformers
from torch import nn

from tsharded._compat._dynamo import inside_wrapper
from tsharded.api import shard
from tsharded.config.options import check_choice
from tsharded.fused.loss.models import check_has_head, fusing, has_hooks_on_logits
from tsharded.hf import unsupported
from tsharded.hf._overrides import Overrides
from tsharded.hf.autocast import set_autocast
from tsharded.hf.checkpoints import last_complete
from tsharded.hooks.module import state_of
from tsharded.hosts.group import HostGroup
from tsharded.optim.adamw import AdamW


def check_shard_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a copy of `options`, once their names are known to be those of `shard`'s keywords."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"shard_options takes a dict, not {type(options).__name__}.")
    keywords = list(inspect.signature(shard).parameters)[1:]
    for name in options or ():
        if name not in keywords:
            raise TypeError(
                f"shard_options has {name!r}, which is no keyword of tsharded.shard. Use any of: "
                f"{', '.join(keywords)}."
            )
    return dict(options or {})


class Trainer(Overrides):
    """`transformers.Trainer` for a sharded model. It takes the same arguments.

    A model that is not sharded yet is sharded here, in the precision that `args` asks for. To
    combine this with another subclass, inherit from both: `class Mine(Trainer, Other)`.

    Args:
        shard_options: Keywords for that call of `tsharded.shard`. Training steps fuse the loss if
            nothing can read their logits, unless "fuse_loss" says otherwise. That is the only
            option for a model that is sharded already.
    """

    model: nn.Module

    def __init__(
        self,
        model: Any = None,
        *args: Any,
        shard_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._shard_options = check_shard_options(shard_options)
        # It is applied to each training step, since the model must give logits everywhere else.
        self._fuse_loss: bool | None = self._shard_options.pop("fuse_loss", None)
        if self._fuse_loss is not None:
            check_choice("fuse_loss", self._fuse_loss, (True, False))
        self._hooks_differ: bool | None = None  # Between ranks, at the first step of `train`.
        self._sharded_here: nn.Module | None = None
        # torch.compile's wrapper hides the class and the signature, in which Trainer looks for
        # labels and columns. So Trainer gets the model inside, and the wrapper is only called.
        self._as_given = model
        super().__init__(inside_wrapper(model), *args, **kwargs)

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        # Training and evaluation start here. A subclass's `__init__` may have put a `forward` of
        # its own in front of the autocast, and accelerate's would go around that.
        set_autocast(self.model, self.args.device, self.accelerator.mixed_precision)
        if inside_wrapper(self._as_given) is model and self._as_given is not model:
            return self._as_given
        return super()._wrap_model(model, *args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        # This runs after a subclass's own `__init__` has built its model and added adapters.
        unsupported.check_arguments(self.args)
        super().create_accelerator_and_postprocess()
        accelerator = self.accelerator
        if accelerator.mixed_precision == "fp16" and accelerator.scaler is None:
            # accelerate ignores fp16 on a CPU, but a model sharded in fp16 does not.
            accelerator.scaler = torch.amp.GradScaler(accelerator.device.type)
            accelerator.native_amp = True
        if self.model is not None:
            self._prepare_model(self.model)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        self._as_given = super().call_model_init(trial)
        return self._prepare_model(inside_wrapper(self._as_given))

    def _prepare_model(self, model: nn.Module) -> nn.Module:
        """Shard `model` unless it is sharded, and check it against Trainer's arguments."""
        mixed = self.accelerator.mixed_precision
        if state_of(model) is None:
            defaults: dict[str, Any] = {"precision": "fp32" if mixed == "no" else mixed}
            self._sharded_here = self._shard(model, defaults | self._shard_options)
        elif self._shard_options and model is not self._sharded_here:
            raise ValueError(
                f"shard_options has {', '.join(self._shard_options)}, but the model is sharded "
                "already. Pass those to your own call of tsharded.shard, or remove that call."
            )
        if self._fuse_loss:
            check_has_head(model)
        state = state_of(model)
        assert state is not None
        if state.path:
            raise ValueError(
                f"Trainer got '{state.path}', a part of a sharded model. Pass the whole model."
            )
        unsupported.check_model(state.runtime, self.args, mixed)
        if state.runtime.options.context_parallel > 1:
            self._share_batches(state.runtime.options.context_parallel)
        set_autocast(model, self.args.device, mixed)
        return model

    def _shard(self, model: nn.Module, options: dict[str, Any]) -> nn.Module:
        return shard(model, **options)

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        fuses = self._fuse_loss
        if fuses is None and not self._may_read_logits():
            fuses = True
        if self._hooks_differ is None:
            hooked = HostGroup(self._mesh).all_gather_object(has_hooks_on_logits(self.model))
            self._hooks_differ = len(set(hooked)) > 1
        if self._hooks_differ:
            # A rank that logs logits in a hook would all-gather the head in backward, on its own.
            fuses = False
        # Without a decision here, the model does what its own `shard` was told.
        with nullcontext() if fuses is None else fusing(self.model, fuses):
            return super().training_step(*args, **kwargs)

    def _may_read_logits(self) -> bool:
        """Whether a training step runs any code that could want more of the model than its loss."""
        if self.label_smoother is not None or self.compute_loss_func is not None:
            return True
        # Other code may read the logits of a model inside it, or give them to a kernel of its own.
        layers = [self.model]
        if type(self.model).__module__.startswith("peft."):
            layers.append(cast(Any, self.model).get_base_model())
        libraries = {type(layer).forward.__module__.partition(".")[0] for layer in layers}
        if not libraries <= {"transformers", "peft"}:
            return True
        others = [self, *(kind for kind in type(self).__mro__ if kind not in Trainer.__mro__)]
        return any(vars(other).keys() & {"compute_loss", "training_step"} for other in others)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with fusing(self.model, False):  # Metrics and predictions need the logits.
            return super().prediction_step(*args, **kwargs)

    @staticmethod
    def get_optimizer_cls_and_kwargs(
        args: transformers.TrainingArguments, model: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        unsupported.check_optimizer_name(getattr(args.optim, "value", args.optim))
        kind, options = transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
        if options.pop("fused", False):
            # The same update as torch's fused AdamW, without DTensor's dispatch for each parameter.
            return AdamW, options
        return kind, options

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        optimizer = super().create_optimizer(*args, **kwargs)
        unsupported.check_optimizer(optimizer)
        return optimizer

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_complete(self.args.output_dir)
        self._hooks_differ = None
        return super().train(resume_from_checkpoint, *args, **kwargs)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` for a sharded model. See `Trainer`."""

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        # transformers' own keeps the repeated examples that fill the ranks' last batch.
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        return super().evaluation_loop(*args, **kwargs)
