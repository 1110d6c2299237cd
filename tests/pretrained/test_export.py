"""`export` against `save_pretrained` and `from_pretrained`."""

import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import load_file
from torch.distributed.device_mesh import DeviceMesh

import tsharded
from perf.memory import Live
from tests.models import Block, Stack
from tests.pairs import slow
from tests.parity import sharded
from tests.pool import DEVICE
from tests.pretrained.support import assert_same, loaded, make, saved
from tests.ranks import on_first
from tsharded.checkpoint.transaction import Transaction
from tsharded.pretrained.safetensors_io import Writer

pytestmark = pytest.mark.ranks(3)

SMALL_FILES = mock.patch("tsharded.pretrained.export.FILE_BYTES", 50_000)


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "name", ["llama", "t5", "resnet", "mixtral", *slow("gpt2", "vit", "whisper")]
)
def test_writes_what_save_pretrained_writes(name, tmp_path):
    theirs, ours = saved(original := make(name).bfloat16(), tmp_path / "theirs"), tmp_path / "ours"
    with SMALL_FILES:
        tsharded.export(ours, tsharded.shard(make(name).bfloat16()))
    assert len(list(ours.glob("model-0*.safetensors"))) > 1
    assert_same(tensors_in(ours), tensors_in(theirs))
    opened = type(original).from_pretrained(ours, dtype="auto")
    assert opened.dtype == torch.bfloat16
    assert opened.config.architectures == [type(original).__name__]
    assert_same(opened.state_dict(), original.state_dict())


def test_a_plain_module_is_one_file_in_the_dtype_asked_for(tmp_path):
    model = Stack(Block(), torch.nn.BatchNorm1d(7), Block())
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.register_buffer("odd", torch.tensor([True, False, True]))
    model.register_buffer("empty", torch.empty(0, 2))
    expected = {name: param.detach().half() for name, param in model.named_parameters()}
    expected |= dict(model.named_buffers())
    with mock.patch("tsharded.pretrained.export.FILE_BYTES", 10):
        tsharded.export(tmp_path / "new", sharded(model), dtype=torch.float16)
    assert_same(load_file(tmp_path / "new" / "model.safetensors"), expected)


def test_only_one_tensor_is_whole_at_a_time(tmp_path):
    model = sharded(Stack(*(Block(hidden=300) for _ in range(12))))
    with Live() as live:
        shards = [param.to_local().view(-1) for param in model.parameters()]
        before = live.bytes()
        tsharded.export(tmp_path, model)
    assert before >= sum(shard.nbytes for shard in shards)
    assert 0 < live.peak - before <= 2 * model.blocks[0].up.weight.numel() * 4


def test_old_weights_go_and_other_files_stay(tmp_path):
    model = tsharded.shard(make("llama"))
    on_first((tmp_path / "notes.txt").write_text, "mine")
    tsharded.export(tmp_path, model)
    with SMALL_FILES:
        tsharded.export(tmp_path, model)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert {path.name for path in tmp_path.glob("*.safetensors")} == {*index["weight_map"].values()}
    assert not (tmp_path / "model.safetensors").exists()
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_full_disk_reaches_every_rank_and_leaves_the_last_export(tmp_path):
    model = tsharded.shard(make("llama"))
    tsharded.export(tmp_path, model)
    before = contents(tmp_path)
    failure = mock.patch.object(Writer, "write", side_effect=[None, OSError(28, "No space left")])
    with failure, pytest.raises(OSError, match=r"could not export the model.*No space left"):
        tsharded.export(tmp_path, model, dtype=torch.float16)
    dist.barrier()
    assert contents(tmp_path) == before
    with pytest.raises(OSError, match="could not export the model"):
        tsharded.export(tmp_path / "config.json", model)


@pytest.mark.ranks(2)
def test_a_second_export_to_a_folder_is_refused_and_the_first_is_unharmed(tmp_path):
    """Each rank is a job of its own. Rank 1 exports while rank 0 is in the middle of writing."""
    alone = DeviceMesh.from_group(dist.new_subgroups(1)[0], DEVICE)
    model = tsharded.shard(torch.nn.Linear(3, 2 + dist.get_rank(), bias=False), mesh=alone)
    write = Writer.write

    def pause_and_write(*arguments):
        dist.barrier()
        dist.barrier()
        write(*arguments)

    if dist.get_rank() == 0:
        with mock.patch.object(Writer, "write", pause_and_write):
            tsharded.export(tmp_path, model)
        assert_same(tensors_in(tmp_path), dict(tsharded.full_state_dict(model)))
    else:
        dist.barrier()
        with pytest.raises(OSError, match="another process is exporting there"):
            tsharded.export(tmp_path, model)
        dist.barrier()
    dist.barrier()
    if dist.get_rank() == 1:
        (tmp_path / ".tsharded-export-killed").mkdir()
        (tmp_path / ".tsharded-export.lock").touch()
        tsharded.export(tmp_path, model)
        assert_same(tensors_in(tmp_path), dict(tsharded.full_state_dict(model)))
        assert not list(tmp_path.glob(".*"))


@pytest.mark.ranks(2)
def test_a_file_is_synced_before_it_is_moved_and_its_folder_afterwards(tmp_path):
    model = sharded(Stack())
    folder = tmp_path / "new"
    events = []
    replace = os.replace

    def sync(descriptor):
        events.append(os.fstat(descriptor).st_ino)

    def rename(source, target):
        events.append("rename")
        replace(source, target)

    with mock.patch.object(os, "fsync", sync), mock.patch.object(os, "replace", rename):
        tsharded.export(folder, model)
    if dist.get_rank() == 0:
        first = events.index("rename")
        paths = [tmp_path, folder, *folder.iterdir()]
        assert set(events[:first]) == {path.stat().st_ino for path in paths}
        assert events[first:] == ["rename", folder.stat().st_ino] * 2


@pytest.mark.ranks(2)
def test_a_save_to_the_same_folder_does_not_keep_an_export_out(tmp_path):
    model = sharded(Stack())
    save = Transaction(tmp_path)
    on_first(save.begin)
    tsharded.export(tmp_path, model)
    save.close()
    assert_same(tensors_in(tmp_path), dict(tsharded.full_state_dict(model)))


def test_the_tokenizer_is_the_one_given_or_there_or_that_came_with_the_weights(tmp_path):
    def tokenizer(word):
        from tokenizers import Tokenizer, models

        return hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({word: 0}, [])))

    def words():
        return list(hf.AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab())

    source = saved(make("llama"), tmp_path / "source")
    on_first(tokenizer("a").save_pretrained, source)
    model = loaded(hf.LlamaForCausalLM, source)
    for given, expected in [(None, "a"), (tokenizer("b"), "b"), (None, "b")]:
        tsharded.export(tmp_path / "out", model, tokenizer=given)
        assert words() == [expected]
        dist.barrier()
