"""transformers' Trainer, for sharded models."""

from tsharded.hf.trainer import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer"]
