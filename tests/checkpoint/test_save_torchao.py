"""torchao's low-bit optimizers, whose moments are tensors of its own classes."""

from importlib.util import find_spec

import pytest
import torch
from torch import nn

import tsharded
from tests.checkpoint.runs import mesh_of
from tests.models import loss_of, rows
from tests.parity import sharded
from tsharded._compat import _dtensor

pytestmark = [
    pytest.mark.ranks(2),
    pytest.mark.skipif(not find_spec("torchao"), reason="needs torchao"),
]


def start(name, **options):
    """Both ranks quantize the first weight. Of the second only rank 0 does, and no bias is."""
    import torchao.optim

    model = sharded(nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 127)), **options)
    return model, getattr(torchao.optim, name)(model.parameters())


def train(model, optimizer, steps, stance=None):
    for step in steps:
        loss_of(model(rows(step, width=128))).backward()
        with torch.compiler.set_stance(**stance or {"stance": "force_eager"}):
            optimizer.step()
        optimizer.zero_grad()
    return tsharded.full_state_dict(model)


def moments(optimizer):
    states = optimizer.state.values()
    return [_dtensor.local(state[key]) for state in states for key in state if key != "step"]


def floats(moment):
    return moment if type(moment) is torch.Tensor else moment.dequantize()


@pytest.mark.parametrize(
    ("name", "background"),
    [
        pytest.param("AdamW8bit", False, marks=pytest.mark.cuda),
        ("AdamW4bit", True),
        ("AdamWFp8", False),
    ],
)
def test_a_resumed_run_goes_on_bit_for_bit(name, background, tmp_path):
    first, second = start(name), start(name)
    train(*first, range(2))
    kinds = list(map(type, moments(first[1])))
    assert len(set(kinds)) == 2
    tsharded.save(tmp_path, *first, background=background)
    expected = train(*first, range(2, 4))
    tsharded.load(tmp_path, *second)
    assert list(map(type, moments(second[1]))) == kinds
    torch.testing.assert_close(train(*second, range(2, 4)), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_the_compiled_step_takes_loaded_state(tmp_path):
    """Unless it is told not to, torchao compiles its update."""
    first, second = start("AdamW8bit"), start("AdamW8bit")
    compiled = {"force_backend": "aot_eager"}
    train(*first, range(1), compiled)
    tsharded.save(tmp_path, *first)
    tsharded.load(tmp_path, *second)
    expected = train(*first, [1], compiled)
    torch.testing.assert_close(train(*second, [1], compiled), expected, rtol=0, atol=0)


def test_other_ranks_quantize_the_moments_again(tmp_path):
    if (mesh := mesh_of(0)) is not None:
        train(*(alone := start("AdamW8bit", mesh=mesh)), range(2))
        tsharded.save(tmp_path, *alone)
    torch.distributed.barrier()
    tsharded.load(tmp_path, *(both := start("AdamW8bit")))
    assert type(moments(both[1])[0]).__name__ == "OptimState8bit"
    if mesh is not None:
        for ours, saved in zip(moments(both[1]), moments(alone[1]), strict=True):
            expected = floats(saved)[: len(ours)]
            if type(ours) is not torch.Tensor:
                again = type(ours).zeros(ours.shape, ours.signed, device=ours.device)
                expected = again.copy_(expected).dequantize()
            assert expected.any()
            assert torch.equal(floats(ours), expected)
