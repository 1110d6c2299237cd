"""Trainer fuses the loss only where nothing can read the logits, and takes `shard_options`."""

from unittest import mock

import pytest
import torch.distributed as dist
import torch.nn.functional as F

from tests.hf.support import arguments, launched, sharded_llama, trainer_for, with_lora
from tests.models import VOCABULARY, build
from tsharded.fused.loss import head
from tsharded.hooks.module import state_of

pytestmark = pytest.mark.ranks(1)


def fuses(folder, model=None, kind=None, args=None, **options):
    """Whether a training step uses the fused loss. Predictions must have logits either way."""
    spy = mock.patch.object(head, "chunked_loss", wraps=head.chunked_loss)
    with launched(), spy as chunked_loss:
        args = arguments(folder, max_steps=1, **args or {})
        trainer = trainer_for(model or sharded_llama(), args, kind, **options)
        trainer.train()
        calls = chunked_loss.call_count
        assert trainer.predict(trainer.eval_dataset).predictions.shape[-1] == VOCABULARY
        assert chunked_loss.call_count == calls
    return calls > 0


def test_training_steps_alone_are_fused(tmp_path):
    assert fuses(tmp_path)
    assert fuses(tmp_path, sharded_llama("bf16", fuse_loss=True), args={"bf16": True})
    assert fuses(tmp_path, with_lora(build("llama")))
    assert not fuses(tmp_path, shard_options={"fuse_loss": False})


def test_a_loss_that_may_read_the_logits_is_not_fused(tmp_path):
    import transformers

    from tsharded.hf import Trainer

    class Other(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            output = model(**inputs)
            loss = output.loss + output.logits.square().mean()
            return (loss, output) if return_outputs else loss

    class Mine(Trainer, Other):
        pass

    def own_loss(output, labels, **_):
        return F.cross_entropy(output.logits.transpose(1, 2), labels)

    assert not fuses(tmp_path, kind=Mine)
    assert not fuses(tmp_path, args={"label_smoothing_factor": 0.1})
    assert not fuses(tmp_path, compute_loss_func=own_loss)


@pytest.mark.ranks(2)
def test_a_hook_on_one_rank_gives_every_rank_logits(tmp_path):
    model = build("llama")
    if dist.get_rank() == 0:
        model.register_forward_hook(lambda *_: None)
    assert not fuses(tmp_path, model, shard_options={"units": [model.lm_head]})


def test_shard_options_reach_shard(tmp_path):
    options = {"fuse": False, "precision": "bf16"}
    with launched():
        trainer = trainer_for(build("llama"), arguments(tmp_path), shard_options=options)
        found = state_of(trainer.model).runtime.options
        assert (found.fuse, found.precision.compute) == (False, "bf16")
        with pytest.raises(ValueError, match="fuse, precision, but the model is sharded already"):
            trainer_for(sharded_llama(), arguments(tmp_path), shard_options=options)
