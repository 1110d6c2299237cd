"""`load_state_dict(assign=True)` on a sharded model."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, distribute_tensor

import tsharded
from tests.hf.support import launched
from tests.models import Stack, build, rows, task_loss
from tests.parity import Pair, assert_close
from tests.pool import DEVICE
from tests.pretrained.support import assert_same, assert_same_model

pytestmark = pytest.mark.ranks(3)


def blank_like(reference, **options):
    with torch.device("meta"):
        model = type(reference)(reference.config)
    return tsharded.shard(model, precision="fp32", **options)


def assign_whole_tensors(model, state):
    model.load_state_dict(state, assign=True)


def assign_in_two_parts(model, state):
    keys = list(state)
    for part in (keys[::2], keys[1::2]):
        model.load_state_dict({key: state[key] for key in part}, strict=False, assign=True)


def assign_replicated_tensors(model, state):
    mesh = next(model.parameters()).device_mesh
    replicated = {key: distribute_tensor(t, mesh, [Replicate()]) for key, t in state.items()}
    model.load_state_dict(replicated, assign=True)


def load_as_accelerate_does(model, state):
    from accelerate import Accelerator
    from accelerate.utils import fsdp2_load_full_state_dict

    with launched():
        accelerator = Accelerator(cpu=DEVICE == "cpu")
        fsdp2_load_full_state_dict(accelerator, model, state if dist.get_rank() == 0 else {})


@pytest.mark.parametrize(
    "load",
    [assign_whole_tensors, assign_in_two_parts, assign_replicated_tensors, load_as_accelerate_does],
)
def test_a_meta_model_is_filled_and_trains_with_an_earlier_optimizer(load):
    reference = build("llama")
    model = blank_like(reference)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
    load(model, copy.deepcopy(reference.state_dict()))
    assert_same_model(model, reference)
    for each, optimizer in zip((model, reference), optimizers, strict=True):
        task_loss("llama", each, 0, 0).backward()
        optimizer.step()
    for name, weight in tsharded.full_state_dict(model).items():
        assert_close(weight, reference.state_dict()[name], name)


def test_16_bit_values_get_fp32_masters_and_leave_in_16_bits():
    reference = build("llama")
    state = {key: value.bfloat16() for key, value in reference.state_dict().items()}
    model = blank_like(reference)
    model.load_state_dict(state, assign=True)
    assert {param.dtype for param in model.parameters()} == {torch.float32}
    assert_same(tsharded.full_tensors(model), state)


def test_a_model_that_has_values_and_buffers_goes_on_training():
    def make():
        return Stack(torch.nn.BatchNorm1d(7), torch.nn.Linear(7, 7))

    pair = Pair(make()).train(steps=1)
    source = make().to(DEVICE)
    source(rows())
    state = {key: value.cpu() for key, value in source.state_dict().items()}
    pair.model.load_state_dict(copy.deepcopy(state), assign=True)
    pair.reference.load_state_dict(state)
    assert_same(tsharded.full_state_dict(pair.model), state)
    pair.train()


def test_values_that_do_not_fit_are_refused():
    pair = Pair(Stack())
    with pytest.raises(RuntimeError, match=r"size mismatch for head\.bias"):
        pair.model.load_state_dict({"head.bias": torch.ones(3)}, strict=False, assign=True)
    with pytest.raises(ValueError, match=r"'head.bias' is on the meta device"):
        pair.model.head.load_state_dict({"bias": torch.ones(2).to("meta")}, False, assign=True)
    pair.train()
