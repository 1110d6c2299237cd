"""Refuses settings that would go wrong, when Accelerate prepares a sharded model."""

from typing import Any

from tsharded._compat.callers import callers

# The methods in which transformers' Trainer writes tensors on the main process alone.
_SAVING_METHODS = ("save_model", "_save_optimizer_and_scheduler")


def check_prepare(compute: str, mixed_precision: str) -> None:
    """Check the calling Trainer, if any, and Accelerate's `mixed_precision` against `compute`."""
    trainer, is_training = _calling_trainer()
    if trainer is not None and _saves_shards(trainer):
        return  # That is tsharded.hf.Trainer, which has rules of its own for precision.
    if is_training:
        raise RuntimeError(
            f"{type(trainer).__name__} could not save a sharded model, so its training would be "
            "lost. Import Trainer from tsharded.hf, or for a subclass inherit from both: "
            "`class Mine(tsharded.hf.Trainer, Other)`."
        )
    _check_precision(compute, mixed_precision)


def _calling_trainer() -> tuple[Any, bool]:
    """Return the Trainer that is preparing the model, or None, and whether it is about to train."""
    for module, frame in callers():
        # TRL's trainers prepare their reference and reward models in their own constructors.
        has_trainers = module == "transformers.trainer" or module.startswith("trl.trainer.")
        if has_trainers and frame.f_code.co_qualname.partition(".")[0].endswith("Trainer"):
            trainer = frame.f_locals.get("self")
            return trainer, getattr(trainer, "is_in_train", False)
    return None, False


def _saves_shards(trainer: Any) -> bool:
    """Whether `trainer` overrides all the methods that would save only one rank's shards."""
    methods = (getattr(trainer, name) for name in _SAVING_METHODS)
    return not any(method.__module__.startswith("transformers.") for method in methods)


def _check_precision(compute: str, mixed_precision: str) -> None:
    """Refuse a `mixed_precision` that does not match the model's compute format.

    Accelerate's setting does not reach the model, but it does decide whether the loss is scaled.
    """
    if mixed_precision == "fp8":
        raise ValueError(
            "accelerate's fp8 does not reach a sharded model. Pass precision='fp8' to "
            "tsharded.shard(), and mixed_precision='bf16' to Accelerator."
        )
    if mixed_precision == "no" and compute == "fp16":
        raise ValueError(
            "the model is sharded in fp16, whose small gradients vanish without loss scaling. Pass "
            "mixed_precision='fp16' to Accelerator, or precision='bf16' to tsharded.shard()."
        )
    if mixed_precision not in ("no", compute):
        matching = "no" if compute == "fp32" else compute
        raise ValueError(
            f"the model is sharded in {compute}, but Accelerate is set to {mixed_precision}. Pass "
            f"precision={mixed_precision!r} to tsharded.shard(), or mixed_precision={matching!r} "
            "to Accelerator."
        )
