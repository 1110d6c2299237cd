"""Checkpoints of `--lora`, which leave out the frozen base."""

from contextlib import closing
from unittest import mock

import pytest
import torch
from safetensors.torch import load, save

import tsharded
from tests.cli.fake_hub import fake_hub, revision_of
from tests.cli.reference import load as load_model
from tests.cli.runs import after_step, assert_same_run, refusal, run
from tsharded.checkpoint import frozen
from tsharded.checkpoint.reader import Reader


def saved_weights(checkpoint):
    with closing(Reader(checkpoint)) as reader:
        return list(reader.section("model"))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("whole", [False, True], ids=["adapters", "whole, as 0.1.0 saved"])
def test_resuming_equals_the_unbroken_run(gpt2, data, tmp_path, whole):
    run(gpt2, data, tmp_path / "unbroken", "--lora", 2)
    out = tmp_path / "out"
    leave_out = (lambda tree, _: tree) if whole else frozen.left_out_of
    with after_step(2), mock.patch.object(frozen, "left_out_of", leave_out):
        run(gpt2, data, out, "--lora", 2, code=143)
    names = saved_weights(out / "checkpoints/step-2")
    assert sum("lora_" in name for name in names) == 8
    assert (len(names) > 8) == whole
    assert "Resuming from step 2" in run(gpt2, data, out, "--lora", 2, "--resume")
    assert_same_run(out, tmp_path / "unbroken")


@pytest.mark.ranks(1)
def test_load_refuses_one_and_its_advice_gives_the_adapter(llama, data, tmp_path):
    with after_step(2):
        run(llama, data, tmp_path, "--lora", 2, code=143)
    model = tsharded.shard(load_model(llama))
    with pytest.raises(ValueError, match="leaves out the frozen base model"):
        tsharded.load(tmp_path / "checkpoints/step-2", model)
    run(llama, data, tmp_path, "--lora", 2, "--resume", "--steps", 2)
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


@pytest.mark.ranks(1)
def test_new_weights_under_a_hub_name_are_noticed_and_the_old_ones_go_on(llama, data, tmp_path):
    files = {path.name: path.read_bytes() for path in llama.iterdir()}
    out, options = tmp_path / "out", ["--lora", 2, "--resume"]
    with fake_hub(tmp_path, {"someone/llama": files}):
        run("someone/llama", data, out, *options, "--steps", 1)
        files["README.md"] = "A new revision, with the same weights."
        run("someone/llama", data, out, *options, "--steps", 2)
        revision = revision_of(files)

        weights = load(files["model.safetensors"])
        weights["model.norm.weight"] += torch.eye(len(weights["model.norm.weight"]))[0]
        files["model.safetensors"] = save(weights, {"format": "pt"})
        message = refusal("someone/llama", data, out, *options)
        assert f"hf download someone/llama --revision {revision}" in message
        snapshots = tmp_path / "cache/models--someone--llama/snapshots"
        assert "not those that" in refusal(snapshots / revision_of(files), data, out, *options)
    run(snapshots / revision, data, out, *options)
    run(llama, data, tmp_path / "unbroken", *options)
    assert_same_run(out, tmp_path / "unbroken")
