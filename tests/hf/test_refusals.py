import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.hf.support import arguments, launched, sharded_llama, trainer_for
from tests.models import build
from tests.pool import DEVICE

pytestmark = pytest.mark.ranks(2)


def test_options_that_cannot_work_are_refused_before_the_model_is_touched(tmp_path):
    model = build("llama")
    options = ["fsdp", "deepspeed", "parallelism_config", "auto_find_batch_size"]
    options += ["bf16_full_eval", "fp16_full_eval", "enable_jit_checkpoint", "save_on_each_node"]
    with launched():
        for name in options:
            args = arguments(tmp_path)
            assert not getattr(args, name)
            setattr(args, name, True)
            with pytest.raises(ValueError, match=name):
                trainer_for(model, args)
        with pytest.raises(ValueError, match="even_batches"):
            trainer_for(model, arguments(tmp_path, accelerator_config={"even_batches": False}))
        args = arguments(tmp_path)
        with (
            mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"),
            pytest.raises(ValueError, match="ACCELERATE_USE_FSDP"),
        ):
            trainer_for(model, args)
        with (
            mock.patch.object(args, "mixed_precision", "fp8"),
            pytest.raises(ValueError, match="fp8"),
        ):
            trainer_for(model, args)
        args._n_gpu = 4
        with pytest.raises(ValueError, match="torchrun --nproc-per-node 4"):
            trainer_for(model, args)
    assert {type(param) for param in model.parameters()} == {torch.nn.Parameter}


def test_trainer_and_the_model_must_span_the_same_ranks(tmp_path):
    with launched(alone=True), pytest.raises(ValueError, match="use_cpu=True"):
        trainer_for(sharded_llama(), arguments(tmp_path))
    mesh = init_device_mesh(DEVICE, (2, 1), mesh_dim_names=("copies", "shards"))["shards"]
    with launched():
        with pytest.raises(ValueError, match="Shard over all"):
            trainer_for(sharded_llama(mesh=mesh), arguments(tmp_path))
        with pytest.raises(ValueError, match="Pass the whole model"):
            trainer_for(sharded_llama().model, arguments(tmp_path))


@pytest.mark.parametrize(
    ("precision", "options", "fix"),
    [
        ("fp16", {}, "fp16=True"),
        ("fp16", {"bf16": True}, "precision='bf16'"),
        ("bf16", {"fp16": True}, "precision='fp16'"),
    ],
)
def test_precisions_that_disagree(tmp_path, precision, options, fix):
    with launched(), pytest.raises(ValueError, match=fix):
        trainer_for(sharded_llama(precision), arguments(tmp_path, **options))


def test_optimizers_that_cannot_work(tmp_path):
    model, plain = sharded_llama(), build("llama")
    with launched():
        with pytest.raises(ValueError, match=r"'adafactor'.*adamw_torch"):
            trainer_for(model, arguments(tmp_path, optim="adafactor")).train()
        own = torch.optim.Adafactor(model.parameters()), None
        with pytest.raises(ValueError, match="Adafactor"):
            trainer_for(model, arguments(tmp_path), optimizers=own).train()
        early = torch.optim.AdamW(plain.parameters()), None
        with pytest.raises(RuntimeError, match=r"after tsharded\.shard"):
            trainer_for(plain, arguments(tmp_path), optimizers=early).train()


def test_save_model_on_one_rank_is_an_error_and_loses_nothing(tmp_path):
    with launched():
        trainer = trainer_for(sharded_llama(), arguments(tmp_path))
        if dist.get_rank() == 0:
            with (
                mock.patch("tsharded.hosts.group.RANK0_BARRIER_TIMEOUT", timedelta(seconds=0.1)),
                pytest.raises(RuntimeError, match=r"save_model.*on every rank"),
            ):
                trainer.save_model()
        dist.barrier()
        trainer.save_model()
    assert (tmp_path / "config.json").exists()
