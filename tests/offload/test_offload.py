"""Masters, gradients and optimizer state on the host: the same results, in a proven order."""

import copy
import pickle
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tsharded
from tests.fp8 import support
from tests.models import Block, Stack, loss_of, rows
from tests.optim import low_bit
from tests.optim.low_bit import assert_same
from tests.parity import Batch, Pair, assert_close, plain_step, sharded, whole
from tests.pool import DEVICE
from tests.runtime.ordering import (
    most_in_flight,
    order_of,
    races,
    recording,
    streams_with_needed_waits,
)
from tests.runtime.test_schedule import SCENARIOS, deferring
from tsharded._compat import _collectives
from tsharded.comm.mesh import MeshAxis, ShardMesh
from tsharded.offload import cpu_mesh
from tsharded.offload.transfers import CopyWork
from tsharded_kernels.launch import Kernel

one_rank_of_eight = pytest.mark.usefixtures("one_rank_of_eight")
STREAMS = {"compute", "gather", "reduce", "upload", "download", "host"}


# Results


@pytest.mark.ranks(2)
def test_every_use_of_autograd_trains_as_unsharded():
    for name, step in SCENARIOS.items():
        if name not in ("held_back", "interrupted"):
            Pair(Stack(), offload=True).train(step, steps=2)


def accumulate(model, step, width):
    x = [rows(3 * step + index, dist.get_rank(), width) for index in range(3)]
    loss_of(model(x[0])).backward()
    with tsharded.no_sync(model):
        loss_of(model(x[1])).backward()
    loss_of(model(x[2])).backward()


@pytest.mark.ranks(2)
@pytest.mark.both_transports
@support.needs_fp8
@pytest.mark.parametrize("precision", ["bf16", *support.RECIPES])
def test_offload_changes_no_gradient_and_no_step(precision, transport):
    recompute = transport == "direct"
    runs = []
    for offload in (False, True):
        torch.manual_seed(0)
        model = Stack(*(Block(support.WIDTH, 144) for _ in range(3)), width=support.WIDTH)
        sharded(model, precision=precision, offload=offload, recompute=recompute and offload)
        optimizer = tsharded.AdamW(model.parameters(), eps=1e-4, max_grad_norm=0.1)
        accumulate(model, 0, support.WIDTH)
        grads = [param.grad.to_local().cpu().clone() for param in model.parameters()]
        optimizer.step()
        runs.append((grads, optimizer.grad_norm.cpu(), tsharded.full_state_dict(model)))
    torch.testing.assert_close(*runs, rtol=1e-6, atol=1e-7)


@pytest.mark.cuda
@pytest.mark.ranks(3)
def test_the_small_optimizer_and_checkpoints_work_on_the_host(tmp_path):
    plain, offloaded = low_bit.small(), low_bit.small(offload=True)
    for run in (plain, offloaded):
        low_bit.train(*run, range(2))
    assert_close(*(whole(model.stem.weight) for model, _ in (plain, offloaded)), tolerance=2e-3)
    tsharded.save(tmp_path, *offloaded)
    tsharded.load(tmp_path, *(resumed := low_bit.small(offload=True)))
    for run in (offloaded, resumed):
        low_bit.train(*run, [2])
    assert_same(low_bit.everything(*resumed), low_bit.everything(*offloaded))
    assert {value.device.type for value in low_bit.everything(*resumed).values()} == {"cpu"}


@pytest.mark.ranks(2)
def test_weights_load_from_files_and_export(tmp_path):
    import transformers

    from perf.shapes import Block

    torch.manual_seed(0)
    source = Block(32, 32, 32).llama(1, vocabulary=16)
    tsharded.export(tmp_path, tsharded.shard(copy.deepcopy(source), offload=True))
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(source.config)
    tsharded.shard(model, weights=tmp_path, offload=True)
    assert_same(tsharded.full_state_dict(model), source.state_dict())
    assert all(param.to_local().is_pinned() == (DEVICE == "cuda") for param in model.parameters())


@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.parametrize("optimizer", [tsharded.AdamW, torch.optim.AdamW], ids=["ours", "stock"])
def test_a_grad_scaler_and_both_ways_to_clip(optimizer):
    runs = []
    for offload in (False, True):
        torch.manual_seed(0)
        model = sharded(Stack(), precision="fp16", offload=offload)
        stepper, scaler = optimizer(model.parameters(), eps=1e-3), torch.amp.GradScaler(DEVICE, 256)
        for step in range(3):
            boost = 1e9 if (step, dist.get_rank()) == (1, 1) else 1
            scaler.scale(boost * loss_of(model(rows(step, dist.get_rank())))).backward()
            if step != 1:
                scaler.unscale_(stepper)
                tsharded.clip_grad_norm_(model, 0.2)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(stepper)
            scaler.update()
            stepper.zero_grad()
        assert scaler.get_scale() == 128
        runs.append(tsharded.full_state_dict(model))
    torch.testing.assert_close(*runs)


class Shrinking(Block):
    def forward(self, x):
        with torch.no_grad():
            self.up.weight.mul_(0.5)
        return super().forward(x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("order", [[0, 1, 0], [0, 1, 2]], ids=["its own", "in gathered"])
def test_no_upload_is_older_than_an_edit(order):
    def edit(model, *_):
        with tsharded.gathered(model.blocks[2]) if model is pair.model else nullcontext():
            model.blocks[2].up.bias.add_(1)

    pair = Pair(Stack(Shrinking(), Block(), Block()), offload=True)
    for model in pair.models if 2 in order else ():
        model.blocks[0].register_forward_hook(partial(edit, model))
    with torch.no_grad():
        for step in range(3):
            assert_close(*(model(rows(step), order) for model in pair.models))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("failing", [0, 2, 5, 7, 10])
def test_a_copy_that_fails_loses_nothing(failing):
    pair, calls, start = Pair(Stack(), offload=True), iter(range(99)), CopyWork.launch

    def fail(*args):
        if next(calls) == failing:
            raise torch.OutOfMemoryError
        return start(*args)

    pair.train(steps=1)
    with mock.patch.object(CopyWork, "launch", fail), pytest.raises(torch.OutOfMemoryError):
        plain_step(pair.model, Batch(0, 0))
    pair.model.zero_grad()
    pair.train(steps=1)


@one_rank_of_eight
def test_a_model_and_its_gradients_can_be_copied():
    plain_step(model := sharded(Stack(), offload=True), Batch(0, 0))
    grad = model.stem.weight.grad
    assert torch.equal(copy.deepcopy(grad).to_local(), grad.to_local())
    with pytest.raises(RuntimeError, match=r"'stem\.weight' is sharded"):
        pickle.dumps(grad)
    with recording(twin := copy.deepcopy(model)) as trace:
        plain_step(twin, Batch(0, 0))
    assert {step.stream for step in trace} == STREAMS


# Order


def trace_of(step, **options):
    with recording(model := sharded(Stack(), offload=True, **options)) as trace:
        for index in range(2):
            step(model, Batch(index, 0))
    return trace


@one_rank_of_eight
@pytest.mark.parametrize(
    ("transport", "reshard"), [("packed", True), ("direct", False)], indirect=["transport"]
)
@pytest.mark.parametrize("name", SCENARIOS)
def test_no_copy_races_and_one_of_each_kind_is_in_flight(name, reshard):
    trace = trace_of(SCENARIOS[name], reshard=reshard)
    assert {step.stream for step in trace} == STREAMS
    assert races(trace) == []
    assert most_in_flight(trace, "upload") == most_in_flight(trace, "download") == 1


@one_rank_of_eight
def test_deleting_a_wait_is_caught_unless_the_others_imply_it():
    assert streams_with_needed_waits(trace_of(plain_step)) == STREAMS


@one_rank_of_eight
@pytest.mark.parametrize("shape", [(2, 4), (8, 1)], ids=["sharded", "only replicated"])
@pytest.mark.parametrize("step", [plain_step, deferring, SCENARIOS["interrupted"]])
def test_with_replicas_no_copy_races_and_every_wait_is_needed(step, shape):
    trace = trace_of(step, mesh=dist.init_device_mesh(DEVICE, shape))
    assert races(trace) == []
    assert streams_with_needed_waits(trace) >= {"upload", "average", "download", "host"}
    assert most_in_flight(trace, "average") == most_in_flight(trace, "download") == 1


@one_rank_of_eight
def test_copies_run_beside_other_units():
    plain_step(model := sharded(Stack(*(Block() for _ in range(4))), offload=True), Batch(0, 0))
    with recording(model) as trace:
        plain_step(model, Batch(1, 0))

    # A unit is uploaded before the last but one runs, and then packed.
    order = order_of(trace, U="launch upload", P="prepare gather")
    assert order.startswith("U0 P0 U1 P1 U2 P2 U3 P3 U4 P4 U4 P4 U3 P3 U2")
    order = order_of(trace, U="launch upload", F="free")
    assert order == "U0 U1 U2 U3 F1 U4 F2 F3 F4 " + "U4 U3 U2 F4 U1 F3 F2 F1 F0"
    order = order_of(trace, D="launch download", S="finish download", F="free")
    assert order.endswith("F4 F3 D4 F2 S4 D3 F1 S3 D2 F0 S2 D1 S1 D0 S0")


# Devices


class Apart(TorchDispatchMode):
    """The meta device stands in for a GPU. Only a copy may have tensors on both sides."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        kwargs, aten = kwargs or {}, torch.ops.aten
        if func is aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            return args[0].fill_(1)
        if func is aten._to_copy.default and args[0].is_meta and "cpu" in str(kwargs.get("device")):
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert func is aten.copy_.default or len({t.device for t in tensors if t.ndim}) <= 1, func
        return func(*args, **kwargs)


@pytest.mark.cpu
@one_rank_of_eight
@pytest.mark.both_transports
@pytest.mark.parametrize("fp8", [None, "tensorwise"])
@pytest.mark.parametrize(("master", "state"), [("fp32", "fp32"), ("bf16", "8bit")])
def test_only_copies_cross_between_the_host_and_another_device(fp8, master, state, monkeypatch):
    def collective(*operands):
        assert all(t.is_meta for t in tree_leaves(operands) if isinstance(t, torch.Tensor))
        return []

    def launch(kernel, device, *_):
        assert device.type == "meta", f"{kernel.name} would be interpreted"

    axis = MeshAxis(DeviceMesh("cpu", list(range(8))), torch.device("meta"), 0, 8)
    mesh, host = ShardMesh(axis), ShardMesh(replace(axis, device=torch.device("cpu")))
    monkeypatch.setattr("tsharded.api.on_host", lambda _: host)
    monkeypatch.setattr(MeshAxis, "broadcast", lambda _, tensor: tensor)
    monkeypatch.setattr(Kernel, "run", launch)
    monkeypatch.setattr("tsharded_kernels.multi_tensor.upload", lambda *_: None)
    monkeypatch.setattr(dist, "all_reduce", lambda *_, **__: None)
    for name in ("all_gather_each", "all_to_all_each", "reduce_scatter"):
        monkeypatch.setattr(_collectives, name, collective)
    model = Stack(Block(support.WIDTH, 144), Block(support.WIDTH, 144), width=support.WIDTH)
    precision = tsharded.Precision(master=master, fp8=fp8)
    sharded(model, precision=precision, kernels="triton", offload=True, mesh=mesh)
    optimizer = tsharded.AdamW(model.parameters(), state=state, max_grad_norm=1.0)
    with Apart():
        accumulate(model, 0, support.WIDTH)
        optimizer.step()
        with tsharded.gathered(model.stem):
            assert model.stem.weight.is_meta
            model.stem.weight.data.zero_()
    assert optimizer.grad_norm > 0
    assert all(param.is_cpu and param.grad.to_local().is_cpu for param in model.parameters())


@pytest.mark.ranks(4)
def test_a_mesh_without_cpu_tensors_gets_groups_beside_its_own():
    grid = dist.init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("outer", "inner"))
    line = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
        meshes = [cpu_mesh._cpu_mesh(mesh) for mesh in (grid, line)]
        with pytest.raises(ValueError, match="cpu:gloo,cuda:nccl"):
            cpu_mesh._cpu_mesh(grid["inner"])
    for mesh, like in zip(meshes, (grid, line), strict=True):
        assert not set(mesh.get_all_groups()) & set(like.get_all_groups())
        rank = torch.tensor([dist.get_rank()])
        part = DTensor.from_local(rank, mesh, [Shard(0)] * mesh.ndim)
        assert part.full_tensor().tolist() == [0, 1, 2, 3]


@one_rank_of_eight
def test_the_host_waits_for_a_loss_scale_that_the_gpu_sends(monkeypatch):
    plain_step(model := sharded(Stack(), offload=True), Batch(0, 0))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", wait := mock.Mock())
    grads = [param.grad for param in model.parameters()]
    torch._amp_foreach_non_finite_check_and_unscale_(grads, torch.zeros(()), torch.ones(()))
    wait.assert_called()
