"""The Trainer classes: which model, optimizer and precision they train with."""

from functools import partial
from typing import Any

import torch
import transformers
from torch import nn

from tsharded._compat._dynamo import inside_wrapper
from tsharded.api import shard
from tsharded.hf import unsupported
from tsharded.hf._overrides import Overrides
from tsharded.hf.autocast import set_autocast
from tsharded.hf.checkpoints import last_complete
from tsharded.hooks.module import state_of
from tsharded.optim.adamw import AdamW


class Trainer(Overrides):
    """`transformers.Trainer` for a sharded model. It takes the same arguments.

    A model that is not sharded yet is sharded here, in the precision that `args` asks for. To
    combine this with another subclass, inherit from both: `class Mine(Trainer, Other)`.
    """

    model: nn.Module

    def __init__(self, model: Any = None, *args: Any, **kwargs: Any) -> None:
        # torch.compile's wrapper hides the class and the signature, in which Trainer looks for
        # labels and columns. So Trainer gets the model inside, and the wrapper is only called.
        self._as_given = model
        super().__init__(inside_wrapper(model), *args, **kwargs)

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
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
            shard(model, precision="fp32" if mixed == "no" else mixed)
        state = state_of(model)
        assert state is not None
        if state.path:
            raise ValueError(
                f"Trainer got '{state.path}', a part of a sharded model. Pass the whole model."
            )
        unsupported.check_model(state.runtime, self.args, mixed)
        set_autocast(model, self.args.device, mixed)
        return model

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
        return super().train(resume_from_checkpoint, *args, **kwargs)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` for a sharded model. See `Trainer`."""

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        # transformers' own keeps the repeated examples that fill the ranks' last batch.
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        return super().evaluation_loop(*args, **kwargs)
