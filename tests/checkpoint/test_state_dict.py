"""Whole state dicts, and torch.distributed.checkpoint."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import tsharded
from tests.models import WIDTH, Block, Stack, rows
from tests.parity import Batch, Pair, assert_close, plain_step, sharded
from tests.pool import DEVICE

pytestmark = pytest.mark.ranks(3)


def assert_same_state(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0, check_device=False)


def tied():
    model = Stack(Block(), nn.BatchNorm1d(WIDTH), Block())
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.temperature = nn.Parameter(torch.rand(()))
    return model


def test_the_full_state_is_plain_tied_and_has_the_first_ranks_buffers():
    pair = Pair(tied())
    pair.model(rows(0, dist.get_rank()))
    pair.reference(rows(0, 0))
    state = tsharded.full_state_dict(pair.model)
    assert {(type(value), value.device.type) for value in state.values()} == {(torch.Tensor, "cpu")}
    assert state["blocks.2.up.weight"] is state["blocks.0.up.weight"]
    assert_same_state(state, pair.reference.state_dict())


def test_an_optimizer_goes_on_working_after_loading():
    pair, state = Pair(Stack()).train(steps=1), Stack().state_dict()
    tsharded.load_full_state_dict(pair.model, state)
    pair.reference.load_state_dict(state)
    pair.train()


def test_loading_gives_a_meta_model_its_memory():
    reference = tied().to(DEVICE)
    with torch.device("meta"):
        model = tied()
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (dist.get_world_size(),))
    tsharded.shard(model, precision="fp32", units=[Block], mesh=mesh)
    optimizer = tsharded.AdamW(model.parameters())
    with pytest.raises(RuntimeError, match=r"is on meta.*load_full_state_dict"):
        model(rows())
    tsharded.load_full_state_dict(model, reference.state_dict())
    assert_close(model(rows()), reference(rows()))
    plain_step(model, Batch(0, 0))
    optimizer.step()
    assert not torch.equal(model(rows()), reference(rows()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head.bias": None}, "'head.bias' is missing"),
        ({"tail.bias": torch.ones(2)}, "'tail.bias' is not in the model"),
        ({"head.bias": torch.ones(3)}, r"'head.bias' has shape \[3\], not \[2\]"),
        ({"blocks.2.up.weight": torch.ones(11, WIDTH)}, "are tied, but their values differ"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    model = sharded(tied())
    before = tsharded.full_state_dict(model)
    state = {k: v for k, v in (dict(tied().state_dict()) | change).items() if v is not None}
    with pytest.raises(ValueError, match=message):
        tsharded.load_full_state_dict(model, state)
    assert_same_state(tsharded.full_state_dict(model), before)


@pytest.mark.parametrize("optimizer", [tsharded.AdamW, torch.optim.AdamW], ids=["ours", "stock"])
def test_torchs_distributed_checkpoint_resumes_exactly(optimizer, tmp_path):
    def step(model, optimizer):
        plain_step(model, Batch(0, dist.get_rank()))
        optimizer.step()
        optimizer.zero_grad()

    first, second = [(m := sharded(Stack()), optimizer(m.parameters())) for _ in range(2)]
    step(*first)
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=tmp_path)
    state = dict(zip("mo", get_state_dict(*second), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    step(*first)
    step(*second)
    assert_same_state(tsharded.full_state_dict(second[0]), tsharded.full_state_dict(first[0]))


class Noted(torch.nn.Linear):
    """Its extra state is bytes of any length, as that of Transformer Engine's modules is."""

    note = torch.empty(0, dtype=torch.uint8)

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


@pytest.mark.ranks(2)
def test_extra_state_may_have_any_size():
    source, target = sharded(Noted(3, 3)), sharded(Noted(3, 3))
    source.note = torch.arange(5 + torch.distributed.get_rank(), dtype=torch.uint8)
    tsharded.load_full_state_dict(target, tsharded.full_state_dict(source))
    assert target.note.tolist() == [0, 1, 2, 3, 4]


class OwnSave(nn.Linear):
    def save_pretrained(self, folder):
        torch.save(self.state_dict(), folder / "weights.pt")


def drift_apart(model, rank):
    """Set the buffers as a forward might have left them on `rank`."""
    shared = torch.full((2,), 1.0 + rank)
    buffers = {
        "longer": torch.arange(2.0 + 3 * rank),
        "shorter": torch.arange(6.0 - 3 * rank).view(-1, 3),
        "reshaped": torch.arange(6.0).view((3, 2) if rank else (2, 3)),
        "retyped": torch.ones(4, dtype=torch.int32 if rank else torch.float32),
        "only_on_0": None if rank else torch.ones(3),
        "only_on_1": torch.ones(5) if rank == 1 else None,
        "tied": shared,
        "tied_on_0": shared + 1 if rank else shared,
    }
    for name, buffer in buffers.items():
        model.register_buffer(name, None if buffer is None else buffer.to(DEVICE))
    return model


@pytest.mark.parametrize("kind", [nn.Linear, OwnSave])
def test_buffers_that_differ_between_ranks_are_rank_0s(kind, tmp_path):
    expected = dict(drift_apart(kind(3, 4), rank=0).state_dict())
    model = sharded(kind(3, 4))
    tsharded.load_full_state_dict(model, {key: expected[key] for key in ("weight", "bias")})
    drift_apart(model, dist.get_rank())
    assert_same_state(tsharded.full_state_dict(model), expected)

    tsharded.save(tmp_path / "checkpoint", model)
    loaded = drift_apart(sharded(kind(3, 4)), rank=0)
    for buffer in loaded.buffers():
        buffer.fill_(-1)
    tsharded.load(tmp_path / "checkpoint", loaded)
    assert_same_state(tsharded.full_state_dict(loaded), expected)

    tsharded.export(tmp_path, model)
    if kind is OwnSave:
        assert_same_state(torch.load(tmp_path / "weights.pt"), expected)
    else:
        exported = load_file(tmp_path / "model.safetensors")
        assert_same_state(exported | {"tied_on_0": exported["tied"]}, expected)
