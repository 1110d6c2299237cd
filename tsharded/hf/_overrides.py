"""The methods of `transformers.Trainer` that assume whole weights. Most are private to it."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from torch import nn

from tsharded.checkpoint.load import load
from tsharded.checkpoint.save import save
from tsharded.comm.mesh import ShardMesh
from tsharded.hf.checkpoints import SHARDED, STATE, sharded_part
from tsharded.hf.shared_batches import SharedBatches
from tsharded.hooks.contexts import no_sync
from tsharded.hooks.module import runtimes_in
from tsharded.hosts.group import HostGroup
from tsharded.optim.grad_norm import clip_grad_norm_
from tsharded.pretrained.export import export

T = TypeVar("T")


def _failed_on_files(rank: int, error: Exception) -> OSError:
    return OSError(f"rank {rank} failed on a checkpoint's files: {type(error).__name__}: {error}")


class Overrides(transformers.Trainer):
    """Every rank runs each of these, also where Trainer's own acts on rank 0 alone."""

    @property
    def _mesh(self) -> ShardMesh:
        return runtimes_in(self.model, "hf.Trainer")[0].mesh

    def _run_file_work(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. All return together, or all raise if one of them failed."""
        hosts = HostGroup(self._mesh, "reading or writing Trainer's files", reword=_failed_on_files)
        return hosts.run_all(work)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The shards stay where `shard` put them."""

    # Context parallelism

    @property
    def _neighbours(self) -> int:
        """How many ranks share each batch."""
        return runtimes_in(self.model, "hf.Trainer")[0].options.context_parallel

    def _share_batches(self, neighbours: int) -> None:
        SharedBatches(self.accelerator, neighbours).install()
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) // self._neighbours

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        count = super()._get_num_items_in_batch(*args, **kwargs)
        if count is None or not self.args.average_tokens_across_devices:
            return count
        # The loss will be multiplied by the number of ranks, as if each had a batch of its own.
        return count * self._neighbours

    # Gradients

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        # While gradients accumulate, Trainer would use DDP's `no_sync`. The reduce-scatter still
        # runs here, so that no rank holds whole gradients. Only HSDP's all-reduce is put off.
        if self.accelerator.sync_gradients:
            return super().training_step(model, *args, **kwargs)
        with no_sync(self.model, replicas_only=True):
            return super().training_step(model, *args, **kwargs)

    def _clip_grad_norm(self, model: nn.Module) -> torch.Tensor:
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model, self.args.max_grad_norm)

    def _get_grad_norm(
        self, model: nn.Module, grad_norm: torch.Tensor | None = None
    ) -> torch.Tensor:
        if grad_norm is not None:
            return grad_norm
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model, math.inf)

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Export the model, or a PeftModel's adapter, with its tokenizer. Call it on every rank."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        HostGroup(self._mesh).barrier("Trainer.save_model")
        processor = self.processing_class
        if processor is None:
            processor = getattr(self.data_collator, "tokenizer", None)
        export(folder, self.model, tokenizer=processor)

        def save_arguments() -> None:
            if self.args.should_save:
                torch.save(self.args, folder / "training_args.bin")

        self._run_file_work(save_arguments)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        HostGroup(self._mesh).barrier("Trainer's save of a checkpoint")
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")

        def mark_incomplete() -> None:
            # An earlier run may have left a checkpoint here. If this save were cut short, that
            # run's state file would make the half-overwritten folder look complete.
            if self.args.should_save:
                (folder / STATE).unlink(missing_ok=True)

        self._run_file_work(mark_incomplete)
        if self.args.save_only_model and self.args.load_best_model_at_end:
            # The export may be rounded, so the best model is loaded from the exact masters.
            save(folder / SHARDED, self.model)
        self._run_file_work(partial(super()._save_checkpoint, model, trial))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {"scheduler": self.lr_scheduler.state_dict(), "batch": self._global_batch}
        save(Path(output_dir, SHARDED), self.model, self._unwrapped_optimizer, extra=extra)

    def _save_scaler(self, output_dir: str) -> None:
        self._run_file_work(partial(super()._save_scaler, output_dir))

    def _save_rng_state(self, output_dir: str) -> None:
        self._run_file_work(partial(super()._save_rng_state, output_dir))

    # Loading. Trainer reads its scaler and random state itself, with `weights_only=True`.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = self._run_file_work(partial(sharded_part, resume_from_checkpoint))
        if not self.is_in_train:  # Otherwise the weights come with the optimizer's state.
            load(folder, self.model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        extra = load(sharded_part(checkpoint), self.model, self._unwrapped_optimizer)
        self.lr_scheduler.load_state_dict(extra["scheduler"])
        if extra["batch"] != self._global_batch and not self.args.ignore_data_skip:
            warnings.warn(
                f"{checkpoint} was trained with a global batch of {extra['batch']}, and this run "
                f"has {self._global_batch}, so it goes on from another place in the data. Set the "
                "batch size or gradient_accumulation_steps to match.",
                stacklevel=2,
            )

    def _load_rng_state(self, checkpoint: str | None) -> None:
        # Each rank has a file of its own, so one rank's may be missing.
        self._run_file_work(partial(super()._load_rng_state, checkpoint))

    def _load_best_model(self) -> None:
        load(sharded_part(self.state.best_model_checkpoint), self.model)

    @property
    def _unwrapped_optimizer(self) -> Any:
        """The optimizer inside accelerate's wrapper."""
        return getattr(self.optimizer, "optimizer", self.optimizer)

    @property
    def _global_batch(self) -> int:
        return self.get_total_train_batch_size(self.args)
