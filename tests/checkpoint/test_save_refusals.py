"""A checkpoint that is damaged, hostile or for another model is named, and changes nothing."""

import hashlib
import io
import json
import pickle
import re
import shutil
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import tsharded
from tests.checkpoint.runs import Awkward, Run, Trap, names_in, refused
from tests.models import WIDTH
from tests.parity import sharded
from tests.ranks import on_first
from tsharded import DamagedCheckpoint
from tsharded.checkpoint.manifest import MANIFEST, Digest, Manifest, read_manifest

pytestmark = pytest.mark.ranks(2)


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


HARMS = {
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "emptied": lambda file: file.write_bytes(b""),
    "altered": flip_a_bit,
    "missing": lambda file: file.unlink(),
}


@pytest.mark.parametrize("harm", HARMS)
def test_each_damaged_file_is_named(harm, tmp_path):
    Run().train([0]).save(tmp_path / "whole", extra=torch.ones(3))
    run, names = Run().train([1]), sorted(names_in(tmp_path / "whole"))
    assert len(names) == 6
    for index, name in enumerate(names):
        copy = tmp_path / str(index)
        on_first(partial(shutil.copytree, tmp_path / "whole", copy))
        on_first(partial(HARMS[harm], copy / name))
        with refused(run, DamagedCheckpoint, re.escape(f"{copy / name} ")):
            run.load(copy)
        run.save(copy, extra="mended")
        assert run.load(copy) == "mended"


def test_a_later_format_is_neither_loaded_nor_replaced(tmp_path):
    run = Run()
    run.save(tmp_path)
    on_first(lambda: (tmp_path / MANIFEST).write_text(json.dumps({"format": 2})))
    names = names_in(tmp_path)
    for call in (run.load, run.save):
        with refused(run, ValueError, r"has format 2.*Upgrade tsharded"):
            call(tmp_path)
    assert names_in(tmp_path) == names


def sign(folder):
    """Whoever alters a checkpoint on purpose can make its manifest agree."""
    manifest = read_manifest(folder)
    contents = {name: (folder / name).read_bytes() for name in manifest.files}
    files = {n: Digest(len(data), hashlib.sha256(data).hexdigest()) for n, data in contents.items()}
    (folder / MANIFEST).write_bytes(Manifest(manifest.save_id, files).dump())


def plant(folder, where, trap):
    metadata = dcp.FileSystemReader(folder).read_metadata()
    if where == "metadata":
        metadata.planner_data["trap"] = trap
    else:
        key = "random.1" if where == "bytes" else "model.frozen"
        place = next(place for index, place in metadata.storage_data.items() if index.fqn == key)
        file = folder / place.relative_path
        if where in ("absolute", "parent"):
            outside = shutil.copy(file, folder.parent)
            place.relative_path = outside if where == "absolute" else f"../{file.name}"
        else:
            torch.save(trap, buffer := io.BytesIO())
            place.offset, place.length = file.stat().st_size, buffer.tell()
            file.write_bytes(file.read_bytes() + buffer.getvalue())
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    sign(folder)


@pytest.mark.parametrize("where", ["metadata", "bytes", "tensor", "absolute", "parent"])
def test_a_strangers_checkpoint_runs_no_code_and_stays_in_its_folder(where, tmp_path):
    Run().train([0]).save(tmp_path / "run")
    trap, run = Trap(tmp_path / "sprung"), Run()
    on_first(lambda: plant(tmp_path / "run", where, trap))
    outside = where in ("absolute", "parent")
    with refused(run, DamagedCheckpoint, "outside its folder" if outside else "could run code"):
        run.load(tmp_path / "run")
    assert "sprung" not in names_in(tmp_path)
    on_first(lambda: pickle.loads(pickle.dumps(trap)))
    assert "sprung" in names_in(tmp_path)


class Unpickling(nn.Linear):
    """Treats its extra state as Transformer Engine's modules do, and passes for one."""

    __module__ = "transformer_engine.pytorch.stand_in"
    note = None

    def get_extra_state(self):
        return torch.frombuffer(bytearray(pickle.dumps(self.note)), dtype=torch.uint8)

    def set_extra_state(self, state):
        if state.numel():
            self.note = pickle.loads(state.numpy().tobytes())


def test_transformer_engines_pickle_is_loaded_only_on_request(tmp_path):
    first, second = sharded(Unpickling(2, 2)), sharded(Unpickling(2, 2))
    first.note = "history"
    tsharded.save(tmp_path, first)
    with pytest.warns(UserWarning, match="NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE=1"):
        tsharded.load(tmp_path, second)
    assert second.note is None
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE", "1")
        tsharded.load(tmp_path, second)
    assert second.note == "history"


def changed(**members):
    model = Awkward()
    for name, member in members.items():
        setattr(model, name, member)
    return model


def test_a_checkpoint_of_another_model(tmp_path):
    Run(model=changed(late=nn.Linear(WIDTH, 3), spare=nn.Linear(1, 1, bias=False))).save(tmp_path)
    run = Run(model=changed(other=nn.Parameter(torch.ones(2)))).train([0])
    for message in (
        "'spare.weight' is not in the model",
        r"'late.weight' has shape \[3, 7\], not \[1, 7\]",
        "'other' is missing",
    ):
        with refused(run, ValueError, message):
            run.load(tmp_path)


def test_weights_that_are_tied_only_in_the_model(tmp_path):
    model = Awkward()
    model.blocks[1].weight = nn.Parameter(model.blocks[0].weight.detach().clone())
    tsharded.save(tmp_path / "equal", sharded(model))
    if dist.get_rank() == 1:
        model.blocks[1].weight.detach().to_local()[-1, -1] += 1
    tsharded.save(tmp_path / "unequal", model)
    run = Run()
    with refused(run, ValueError, r"'blocks.0.weight' and 'blocks.1.weight' are tied"):
        tsharded.load(tmp_path / "unequal", run.model)
    tsharded.load(tmp_path / "equal", run.model)
    assert torch.equal(run.model.blocks[1].weight.to_local(), model.blocks[0].weight.to_local())


def test_a_checkpoint_of_another_optimizer(tmp_path):
    first = Run().train([0])
    first.save(tmp_path / "both")
    tsharded.save(tmp_path / "model", first.model)
    for optimizer, folder, message in [
        (tsharded.AdamW, "model", "holds no optimizer"),
        (torch.optim.Adamax, "both", "is for AdamW, not Adamax"),
        (lambda groups, lr: tsharded.AdamW(groups[:1]), "both", "2 parameter groups, not 1"),
        (lambda groups, lr: tsharded.AdamW(groups[::-1]), "both", "'gain' is missing from group 0"),
    ]:
        run = Run(optimizer).train([1])
        with refused(run, ValueError, message):
            run.load(tmp_path / folder)


def test_what_cannot_be_saved_is_refused_before_anything_is_written(tmp_path):
    run, path = Run().train([0]), tmp_path / "run"
    with pytest.raises(TypeError, match=r"extra\['loader'\]\[1\] is of type object"):
        run.save(path, extra={"loader": [1, object()]})
    with pytest.raises(TypeError, match=r"extra\[0\] is sharded"):
        run.save(path, extra=[run.model.gain])
    with pytest.raises(TypeError, match=r"optimizer must be a torch\.optim\.Optimizer, not dict"):
        tsharded.save(path, run.model, {"step": 1})
    with pytest.raises(ValueError, match="not in the model's state dict"):
        tsharded.save(path, run.model, Run().optimizer)
    with pytest.raises(ValueError, match="ranks 0 and 1 differ in an optimizer"):
        tsharded.save(path, run.model, run.optimizer if dist.get_rank() else None)
    with pytest.raises(ValueError, match="ranks 0 and 1 differ in background"):
        run.save(path, background=dist.get_rank() == 0)
    with tsharded.gathered(run.model), pytest.raises(RuntimeError, match="are gathered"):
        run.save(path)
    weight = run.model.blocks[0].weight
    run.optimizer.state[weight]["rows"] = weight.detach().to_local()
    with pytest.raises(ValueError, match=r"weight\.rows', which is not a DTensor"):
        run.save(path)
    assert not names_in(tmp_path)
