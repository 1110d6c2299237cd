"""With context parallelism, Trainer runs as if each group of neighbours were one process."""

import pytest
import torch
import torch.distributed as dist

from tests.hf.support import BATCH, arguments, assert_same_logs, launched, texts, trainer_for
from tests.models import build
from tests.pairs import slow


def _accuracy(predictions):
    logits, labels = predictions
    hits = logits[:, :-1].argmax(-1) == labels[:, 1:]
    return {"examples": len(labels), "sum": float(logits[:, 0].sum()), "hits": int(hits.sum())}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("neighbours", [2, *slow(4)])
def test_training_and_metrics_are_those_of_one_unsharded_process(neighbours, tmp_path):
    import transformers

    groups = dist.get_world_size() // neighbours
    common = {"eval_strategy": "steps", "eval_steps": 2, "include_num_input_tokens_seen": "all"}
    sizes = {"per_device_train_batch_size": BATCH // groups // 2}
    sizes["per_device_eval_batch_size"] = 6 // groups
    with launched():
        args = arguments(tmp_path, **common, **sizes)
        options = {"context_parallel": neighbours}
        ours = trainer_for(build("llama"), args, shard_options=options, compute_metrics=_accuracy)
        ours.train()
        assert ours.get_total_train_batch_size(args) == BATCH
        names = ours.accelerator.gather_for_metrics([f"group {dist.get_rank() // neighbours}"])
    with launched(alone=True):
        args = arguments(tmp_path, **common)
        theirs = trainer_for(build("llama"), args, transformers.Trainer, compute_metrics=_accuracy)
        theirs.train()
    counts = ("epoch", "num_input_tokens_seen", "eval_examples", "eval_hits")
    assert_same_logs(ours, theirs, ("loss", "grad_norm", "eval_sum", *counts))
    assert names == [f"group {group}" for group in range(groups)]


class _Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(texts(3 * BATCH))


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_stream_must_be_read_by_each_rank(tmp_path):
    import transformers

    given = {"train_dataset": _Stream(), "shard_options": {"context_parallel": 2}}
    options = {"max_steps": 2, "per_device_train_batch_size": BATCH // 2}
    with launched(), pytest.raises(ValueError, match="'dispatch_batches': False"):
        trainer_for(build("llama"), arguments(tmp_path, **options), **given).train()
    with launched():
        args = arguments(tmp_path, **options, accelerator_config={"dispatch_batches": False})
        ours = trainer_for(build("llama"), args, **given)
        ours.train()
    with launched(alone=True):
        args = arguments(tmp_path, max_steps=2)
        theirs = trainer_for(build("llama"), args, transformers.Trainer, train_dataset=_Stream())
        theirs.train()
    assert_same_logs(ours, theirs)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_sampler_that_gives_each_rank_its_own_batch_is_refused(tmp_path):
    with launched():
        args = arguments(tmp_path, train_sampling_strategy="batch_rebalance")
        with pytest.raises(ValueError, match="does not go with train_sampling_strategy"):
            trainer_for(build("llama"), args, shard_options={"context_parallel": 2})
