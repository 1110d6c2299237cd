"""What `plan` takes, what it says, and what it leaves alone."""

import importlib.util
import json
import random
import sys
from dataclasses import asdict, replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import tsharded
from perf.llamas import llama
from perf.plan_memory import build
from tests.models import Block, Stack
from tsharded.cli.main import main
from tsharded.planning.gpus import find_gpu
from tsharded.planning.sim.dispatch_mode import SimulatedDevice

pytestmark = pytest.mark.cpu

GIB = 1 << 30
SMALL = {"precision": tsharded.Precision(master="bf16"), "state": "8bit"}


def stack(depth=8):
    return Stack(*(Block(96, 384) for _ in range(depth)), width=96)


def test_70b_fits_on_one_node_with_the_small_optimizer():
    plan = tsharded.plan(llama("70B"), world_size=8, seq_len=4096, recompute=True, **SMALL)
    assert plan.fits
    assert plan.parameters == sum(u.count * u.parameters for u in plan.units) == 70_553_706_496
    assert plan.memory["shards"] == 2 * plan.parameters / 8
    assert plan.memory["optimizer"] == pytest.approx(3.0625 * plan.parameters / 8, rel=1e-3)
    assert sum(plan.memory.values()) == plan.peak_bytes
    assert sum(plan.reserve.values()) == plan.reserve_bytes
    assert plan.peak_bytes + plan.reserve_bytes <= 74 * GIB
    # With recomputation, a token takes under 8 FLOPs a parameter, at a part of 989 TFLOPS.
    assert 0.45 < 8 * plan.parameters * 4096 / plan.step_seconds / 989e12 < 0.7


@pytest.mark.parametrize(
    ("layers", "gpu"), [(2, "a100,memory=14"), pytest.param(32, "a100-40", marks=pytest.mark.slow)]
)
def test_every_alternative_fits_when_it_is_planned(layers, gpu):
    config = llama("8B")
    config.num_hidden_layers = layers
    given = {"gpu": gpu, "world_size": 4, "batch_size": 8}
    plan = tsharded.plan(config, seq_len=2048, **given)
    assert not plan.fits
    assert len(plan.alternatives) > 2
    here = [each.step_seconds for each in plan.alternatives if "world_size" not in each.changes]
    assert here == sorted(here)
    for each in plan.alternatives[0], plan.alternatives[-1]:
        changes = dict(each.changes)
        precision = tsharded.Precision(master=changes.pop("master", "fp32"))
        other = tsharded.plan(config, seq_len=2048, precision=precision, **given | changes)
        assert other.fits
        assert (other.peak_bytes, other.step_seconds) == (each.peak_bytes, each.step_seconds)
        assert other.reserve_bytes == each.reserve_bytes


def test_nccl_is_counted_by_what_a_run_connects():
    def outside(world, **options):
        inputs = torch.zeros(4, 96)
        reserve = tsharded.plan(stack(1), world_size=world, inputs=inputs, **options).reserve
        return reserve["NCCL"], reserve["CUDA context"]

    direct, context = outside(8, transport="direct")
    packed, _ = outside(8, transport="packed")
    assert direct - packed == 7 * 32 * (12 << 20)  # Peers, channels, and a connection's buffers.
    assert direct + context >= 4.34 * GIB  # As reported from eight H100s.
    assert outside(1, transport="direct") == (0, context)
    assert outside(16, replicas=2, transport="packed")[0] > 2 * packed


def test_a_run_does_not_fit_if_only_its_tensors_do():
    model, given = stack(1), {"world_size": 8, "inputs": torch.zeros(4, 96), "transport": "direct"}
    plan = tsharded.plan(model, **given)
    needed = (plan.peak_bytes + plan.reserve_bytes) / GIB
    assert tsharded.plan(model, gpu=f"h100,memory={needed}", **given).fits
    assert not tsharded.plan(model, gpu=f"h100,memory={needed - 0.001}", **given).fits


def test_with_inputs_only_the_options_and_the_gpus_change():
    with torch.device("meta"):
        model = Stack(*(Block(8192, 32768) for _ in range(8)), width=8192).eval()
    given = {"inputs": torch.zeros(16, 8192), "gpu": "l40s"}
    last = tsharded.plan(model, world_size=1, **given).alternatives[-1]
    assert last.changes == {"world_size": 2}
    assert tsharded.plan(model, **given, **last.changes).peak_bytes == last.peak_bytes


def test_the_work_does_not_grow_with_the_ranks_or_the_depth():
    def operators(world, depth):
        real, calls = SimulatedDevice.move, []
        with mock.patch.object(SimulatedDevice, "move", lambda *args: calls.append(real(*args))):
            inputs = torch.zeros(4, 96)
            tsharded.plan(stack(depth), world_size=world, inputs=inputs, transport="packed")
        return len(calls)

    assert operators(8, 8) == operators(1024, 40)


def test_a_slow_link_exposes_communication():
    fast, slow, alone = (
        tsharded.plan(build("llama").config, world_size=world, seq_len=4096, gpu=gpu)
        for world, gpu in [(8, "h100"), (8, "h100,link=0.001"), (1, "h100,link=0.001")]
    )
    assert slow.step_seconds == pytest.approx(slow.sent_bytes / 0.8e6, rel=0.02)
    assert fast.exposed_share < 0.5 < 0.99 < slow.exposed_share
    assert (alone.sent_bytes, alone.exposed_share) == (0, 0)


def test_attention_keeps_no_scores_and_logits_are_counted():
    config = build("llama", 1).config
    config.vocab_size = 1 << 15
    short, long = (
        tsharded.plan(config, world_size=8, seq_len=tokens, recompute=True).memory
        for tokens in (1 << 13, 1 << 15)
    )
    assert long["activations"] == pytest.approx(4 * short["activations"], rel=0.01)
    assert long["logits"] == 3 * 4 * (1 << 30)  # The log-softmax, and two gradients in fp32.


def test_8b_in_fp8_fits_long_batches_on_one_node():
    given = {"world_size": 8, "seq_len": 8192, "precision": "fp8", "fuse_loss": True}
    whole = tsharded.plan(llama("8B"), batch_size=16, **given)
    assert whole.fits
    assert whole.memory["logits"] == 2 * 4096 * 128256  # One chunk.
    recomputed = tsharded.plan(llama("8B"), batch_size=32, recompute=True, **given)
    assert recomputed.peak_bytes + recomputed.reserve_bytes < 36 * GIB


def test_the_fused_loss_is_suggested_where_logits_do_not_fit(tmp_path, capsys):
    config = build("llama", 1).config
    config.vocab_size = 1 << 17
    config.save_pretrained(tmp_path)
    flags = ["--gpus", "1", "--gpu", "a100,memory=8", "--seq-len", "16384"]
    main(["plan", str(tmp_path), *flags, "--no-fuse-loss"])
    assert "\nwithout --no-fuse-loss  " in capsys.readouterr().out


def test_the_command_plans_a_model_that_has_no_loss_to_fuse(tmp_path, capsys):
    build("vit", 1).config.save_pretrained(tmp_path)
    main(["plan", str(tmp_path), "--json"])
    assert json.loads(capsys.readouterr().out)["fits"]


def test_attention_takes_the_time_of_the_kernel_that_torch_would_choose():
    config = build("llama", 1).config
    config.head_dim = 128

    def seconds(gpu):  # At this length, attention is nearly all of a step.
        return tsharded.plan(config, world_size=1, seq_len=1 << 20, gpu=gpu).step_seconds

    flops = 3.5 * 2 * 4 * 128 * (1 << 40)
    hopper, ampere = "h100,memory=999", "a100,memory=999"
    assert flops / seconds(hopper) == pytest.approx(0.87 * 539e12, rel=0.02)
    assert flops / seconds(ampere) == pytest.approx(0.4 * 312e12, rel=0.02)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert flops / seconds(hopper) == pytest.approx(0.87 * 331e12, rel=0.02)


def test_the_planner_is_imported_only_when_plan_is_used(monkeypatch):
    """A fresh copy of the package's top module, for which the planner cannot be imported."""
    planner = importlib.import_module("tsharded.planning.api")
    monkeypatch.setitem(sys.modules, planner.__name__, None)
    package = importlib.util.module_from_spec(tsharded.__spec__)
    tsharded.__spec__.loader.exec_module(package)
    assert set(package.__all__) <= set(dir(package))
    assert not hasattr(package, "plans")
    monkeypatch.undo()
    assert package.plan is planner.plan


def test_it_leaves_no_trace():
    model, inputs = stack(), torch.randn(4, 96)
    model.head = nn.Sequential(nn.Dropout(), nn.Linear(96, 2))
    before = {name: (p, p.clone()) for name, p in model.named_parameters()}
    attributes = [set(vars(module)) for module in model.modules()]
    states = torch.get_rng_state(), random.getstate()
    with torch.no_grad():
        plan = tsharded.plan(model, world_size=4, inputs=inputs, units=[Block], recompute=True)
    assert [(u.path, u.count) for u in plan.units] == [("", 1), ("blocks.*", 8)]
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()
    assert not dist.is_initialized()
    assert attributes == [set(vars(module)) for module in model.modules()]
    for name, param in model.named_parameters():
        assert param is before[name][0]
        assert torch.equal(param, before[name][1])
        assert param.grad is None


class Routed(nn.Module):
    """The shapes in its forward depend on values."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 4)
        self.experts = nn.ModuleList(nn.Linear(8, 4096) for _ in range(4))

    def forward(self, x):
        chosen = self.gate(x).topk(1).indices.flatten()
        return [self.experts[i](x[chosen == i]).tanh() for i in chosen.unique().tolist()]


def test_tokens_are_spread_evenly_over_experts():
    model, tokens = Routed(), []
    for expert in model.experts:
        expert.register_forward_pre_hook(lambda _, args: tokens.append(len(args[0])))
    assert not tsharded.plan(model, world_size=2, inputs=torch.zeros(4096, 8)).notes
    assert tokens == [1024] * 8


class Between(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return x


def test_work_between_blocks_is_counted_once():
    def activations(depth):
        model = Between(*(Block(96, 384) for _ in range(depth)), width=96)
        return tsharded.plan(model, world_size=2, inputs=torch.zeros(4096, 96)).memory[
            "activations"
        ]

    three, four, nine = map(activations, (3, 4, 9))
    assert nine == four + 5 * (four - three)


def test_the_command_gives_the_same_as_the_function(tmp_path, capsys):
    config = build("llama", 2).config
    config.save_pretrained(tmp_path)
    flags = ["--gpus", "4", "--gpu", "T4", "--seq-len", "32", "--state", "8bit", "--offload"]
    options = {"state": "8bit", "offload": True, "fuse_loss": True}
    plan = tsharded.plan(config, world_size=4, gpu="t4", seq_len=32, **options)
    main(["plan", str(tmp_path), *flags, "--json"])
    assert json.loads(capsys.readouterr().out) == asdict(plan)
    main(["plan", str(tmp_path / "config.json"), *flags])
    assert capsys.readouterr().out == f"{plan}\n"
    assert plan.host_bytes == pytest.approx(10.06 * plan.parameters / 4, rel=0.02)


def test_the_command_runs_no_remote_code(tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match="needs no remote code"):
        main(["plan", str(tmp_path), "--seq-len", "8"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100-80GB"),
        ("A100-SXM4-40GB", "A100-40GB"),
        ("a100_40g", "A100-40GB"),
        ("a100", "A100-80GB"),
        ("Tesla V100-SXM2-32GB", "V100-32GB"),
        ("4090", "RTX-4090"),
        ("NVIDIA GeForce RTX 4090", "RTX-4090"),
        ("l40s", "L40S-48GB"),
    ],
)
def test_names_of_gpus_are_forgiving(text, name):
    assert find_gpu(text).name == name


def test_a_gpu_can_be_given_by_its_figures():
    assert find_gpu("h100, memory=94") == replace(find_gpu("h100"), name=mock.ANY, memory=94)
    assert find_gpu("memory=24,tflops=121,bandwidth=300").flops(2) == 121e12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "h100-pcie"}, "is not known"),
        ({"gpu": "memory=24"}, "lacks tflops, bandwidth"),
        ({"gpu": "h100,memory=nan"}, "above 0"),
        ({"gpu": "a100", "precision": "fp8"}, "fp8 needs"),
        ({"gpu": "v100", "precision": "bf16"}, "Use fp16"),
        ({"gpu": "l40s", "precision": "fp8-blockwise"}, "blockwise fp8 needs"),
        ({"world_size": 0}, "world_size=0"),
        ({"seq_len": None}, "needs a sequence length"),
        ({"seq_len": 2048}, "at most 1,024"),
        ({"inputs": torch.zeros(1)}, "leave out seq_len"),
        ({"transport": "fast"}, "transport='fast'"),
        ({"model": nn.Linear(2, 2)}, "as `inputs`"),
        ({"model": "no/such/config.json"}, "no file"),
    ],
)
def test_bad_input_is_refused(options, message):
    given = {"model": transformers.GPT2Config(n_layer=1), "world_size": 2, "seq_len": 8}
    with pytest.raises(ValueError, match=message):
        tsharded.plan(**given | options)
