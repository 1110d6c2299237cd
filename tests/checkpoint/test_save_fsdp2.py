"""Checkpoints move between tsharded and FSDP2 with torch.distributed.checkpoint."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import tsharded
from tests.checkpoint.runs import Run, Trap, assert_same, in_groups, names_in, refused
from tests.models import Block, Stack
from tests.pool import DEVICE
from tests.ranks import on_first
from tsharded.checkpoint.errors import DamagedCheckpoint

pytestmark = pytest.mark.ranks(2)


def tied():
    model = Stack(Block(), Block())
    model.blocks[1].up.weight = model.blocks[0].up.weight
    return model.to(DEVICE)


class Fsdp2(Run):
    def __init__(self):
        self.model = fully_shard(tied(), mesh=DeviceMesh.from_group(dist.group.WORLD, DEVICE))
        self.optimizer = torch.optim.AdamW(in_groups(self.model), lr=0.03, betas=(0.8, 0.9))
        self.rank, self.world = dist.get_rank(), dist.get_world_size()

    def both(self, *names):
        return dict(zip(names, get_state_dict(self.model, self.optimizer), strict=True))

    def state_dict(self):
        """This makes it the tutorial's `AppState`."""
        return self.both("model", "optim")

    def load_state_dict(self, state):
        options = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizer, **options)


LAYOUTS = {
    "optim": lambda run: run.both("model", "optim"),
    "optimizer": lambda run: run.both("model", "optimizer") | {"step": 2},
    "app": lambda run: {"app": run},
    "with an average": lambda run: run.state_dict() | {"ema": tied().state_dict()},
    "by position": lambda run: {"net": run.model.state_dict(), "opt": run.optimizer.state_dict()},
    "flat": lambda run: run.model.state_dict() | {"opt": run.state_dict()["optim"], "step": 2},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fsdp2s_checkpoint_resumes(layout, tmp_path):
    theirs = Fsdp2().train(range(2))
    dcp.save(LAYOUTS[layout](theirs), checkpoint_id=tmp_path)
    ours = Run(torch.optim.AdamW if layout == "optim" else tsharded.AdamW, tied())
    assert ours.load(tmp_path) is None
    torch.testing.assert_close(ours.state()[0], theirs.state()[0], rtol=0, atol=0)
    states = [run.train(range(2, 4)).state()[0] for run in (ours, theirs)]
    torch.testing.assert_close(*states, rtol=0, atol=1e-5)


def test_a_state_dict_of_the_model_alone(tmp_path):
    theirs, ours = Fsdp2(), Run(model=tied())
    dcp.save(theirs.model.state_dict(), checkpoint_id=tmp_path)
    with refused(ours, ValueError, "holds no optimizer"):
        ours.load(tmp_path)
    with refused(other := Run(), ValueError, "is not in the model"):
        tsharded.load(tmp_path, other.model)
    tsharded.load(tmp_path, ours.model)
    torch.testing.assert_close(ours.state()[0], theirs.state()[0], rtol=0, atol=0)


def test_fsdp2_resumes_from_ours(tmp_path):
    ours, theirs = Run(torch.optim.AdamW, tied()).train(range(2)), Fsdp2()
    ours.save(tmp_path / "run", extra=[torch.ones(2)])
    state = theirs.both("model", "optimizer")
    dcp.load(state, checkpoint_id=tmp_path / "run")
    theirs.load_state_dict({"model": state["model"], "optim": state["optimizer"]})
    assert_same(theirs.state(), ours.state())
    on_first(lambda: dcp_to_torch_save(tmp_path / "run", tmp_path / "whole.pt"))
    whole = torch.load(tmp_path / "whole.pt")["model"]
    torch.testing.assert_close(whole, dict(tsharded.full_state_dict(ours.model)), rtol=0, atol=0)


def test_fsdp2s_checkpoint_is_never_replaced(tmp_path):
    dcp.save({"app": Fsdp2()}, checkpoint_id=tmp_path)
    names = names_in(tmp_path)
    with pytest.raises(FileExistsError, match="that tsharded did not write"):
        Run().save(tmp_path)
    assert names_in(tmp_path) == names


@pytest.mark.parametrize("harm", ["truncated", "altered", "missing", "no metadata"])
def test_damage_is_found_without_a_manifest(harm, tmp_path):
    theirs, ours = Fsdp2().train([0]), Run(model=tied())
    dcp.save({"app": theirs}, checkpoint_id=tmp_path)
    file = tmp_path / (".metadata" if harm == "no metadata" else "__1_0.distcp")
    values = theirs.model.head.weight.full_tensor()[1].detach().cpu().numpy().tobytes()
    data = file.read_bytes()
    contents = {"truncated": data[:-1], "altered": data.replace(values, values[::-1])}
    on_first(lambda: file.write_bytes(contents[harm]) if harm in contents else file.unlink())
    with refused(ours, DamagedCheckpoint, re.escape(str(file))):
        ours.load(tmp_path)


def test_pickles_are_never_run(tmp_path):
    theirs, ours, trap = Fsdp2(), Run(model=tied()), Trap(tmp_path / "sprung")
    dcp.save({"app": theirs, "loader": trap}, checkpoint_id=tmp_path / "beside")
    ours.load(tmp_path / "beside")
    theirs.optimizer.param_groups[0]["lr"] = trap
    dcp.save({"app": theirs}, checkpoint_id=tmp_path / "inside")
    with refused(ours, DamagedCheckpoint, r"param_groups\.0\.lr' as a pickle that could run code"):
        ours.load(tmp_path / "inside")
    assert names_in(tmp_path) == {"beside", "inside"}


def test_what_would_be_a_guess_is_refused(tmp_path):
    theirs, ours = Fsdp2(), Run(torch.optim.SGD, tied())
    dcp.save({"student": theirs, "teacher": theirs}, checkpoint_id=tmp_path / "two")
    with refused(ours, ValueError, r"more than one model, under .*teacher\.model"):
        ours.load(tmp_path / "two")
    dcp.save({"app": theirs}, checkpoint_id=tmp_path / "adam")
    with refused(ours, ValueError, "it is not for SGD"):
        ours.load(tmp_path / "adam")
