"""What tensor parallelism adds."""

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import tsharded
from tests.fp8.support import needs_fp8
from tests.models import build, task_loss
from tests.pairs import slow
from tests.parity import assert_close, whole
from tests.pool import DEVICE
from tests.pretrained.support import blank, saved
from tests.scale.layouts import Layout, Run, batch, make_model, mesh_for, split
from tsharded.fp8.weight import fp8_data_of

pytestmark = pytest.mark.ranks(4)

LAYOUT = Layout(shards=2, tensor=2)


def test_a_llama_trains_and_exports_with_the_mesh_left_out(tmp_path):
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    model, reference = build("llama", hidden=402), build("llama", hidden=402)
    plan = {f"*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
    for layer in model.model.layers:
        for part in (layer.self_attn, layer.mlp):
            own = {path[2:]: style for path, style in plan.items() if hasattr(part, path[2:])}
            parallelize_module(part, mesh["tp"], own)
    tsharded.shard(model, precision="fp32")
    task_loss("llama", model, 0, mesh["dp"].get_local_rank()).backward()
    (sum(task_loss("llama", reference, 0, rank) for rank in (0, 1)) / 2).backward()
    for each in (model, reference):
        torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1)
        torch.optim.SGD(each.parameters(), lr=1.0).step()
    tsharded.export(tmp_path, model)
    for name, param in hf.LlamaForCausalLM.from_pretrained(tmp_path).named_parameters():
        assert_close(param, reference.get_parameter(name), name)
        assert_close(whole(model.get_parameter(name)), param, name, tolerance=0)


def split_linear(**sizes):
    """DTensor's caches give its parameters the first equal mesh that the process has used."""
    mesh = init_device_mesh(DEVICE, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    layer = torch.nn.Linear(4, 8, device=DEVICE)
    return parallelize_module(layer, mesh[list(sizes)[-1]], ColwiseParallel())


def test_an_earlier_mesh_does_not_stop_the_mesh_from_being_left_out():
    split_linear(pp=1, dp=2, first=2)
    model = tsharded.shard(split_linear(dp=2, first=2))
    assert model.weight.device_mesh.mesh.tolist() == [[0, 2], [1, 3]]


def test_an_earlier_mesh_does_not_shard_a_model_across_pipeline_stages():
    split_linear(dp=2, second=2)
    with pytest.raises(ValueError, match="pass the dimensions to shard over"):
        tsharded.shard(split_linear(pp=2, dp=1, second=2))


def test_whole_states_and_edits_reach_each_ranks_part():
    run, state = Run(LAYOUT, make_model(7, 17)), make_model(7, 17).state_dict()
    state = {key: value + 1 for key, value in state.items()}
    tsharded.load_full_state_dict(model := run.parts[0], state)
    with tsharded.gathered(model):
        model.layers["0"].down.weight.data.mul_(2)
    state["layers.0.down.weight"] *= 2
    torch.testing.assert_close(run.state(), state, rtol=0, atol=0, check_device=False)


def test_an_edit_that_would_round_a_split_master_is_refused_and_its_shards_take_it():
    run = Run(LAYOUT, make_model(7, 17), precision="bf16")
    model, state = run.parts[0], run.state()
    with pytest.raises(RuntimeError, match="under tensor parallelism"), tsharded.gathered(model):
        model.layers["0"].down.weight.data.mul_(0.999)
    for name in ("layers.0.up.weight", "layers.0.down.weight"):
        for weight in (model.get_parameter(name).data, state[name]):
            weight[3:6] = 0.123
            weight.mul_(torch.arange(weight.shape[1], device=weight.device))
    torch.testing.assert_close(run.state(), state, rtol=0, atol=0)


def test_a_gathered_split_weight_is_a_parameter_with_its_attributes():
    model = Run(LAYOUT, make_model()).parts[0]
    model.layers["0"].up.weight.role = "up"
    with tsharded.gathered(model):
        assert model.get_parameter("layers.0.up.weight").role == "up"


@needs_fp8
def test_a_tensorwise_scale_is_that_of_the_whole_weight():
    reference, scales = make_model(32, 64), {}
    model = Run(LAYOUT, reference, precision="fp8").parts[0]
    for name in ("layers.1.up", "layers.1.down"):
        model.get_submodule(name).register_forward_pre_hook(
            lambda layer, _, name=name: scales.update(
                {name: fp8_data_of(layer.weight).scales.item()}
            )
        )
    model(batch(0, 0)[0])
    expected = {
        name: reference.get_submodule(name).weight.abs().max().item() / 448 for name in scales
    }
    assert len(scales) == 2
    assert scales == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("hidden", [48, *slow(128)])
def test_the_small_optimizer_trains_and_resumes(hidden, tmp_path):
    def start(layout):
        small = lambda params: tsharded.AdamW(params, lr=0.01, state="8bit")  # noqa: E731
        return Run(
            layout, make_model(32, hidden), small, precision=tsharded.Precision(master="bf16")
        )

    first, second = start(LAYOUT), start(Layout(shards=4))
    first.index = second.index = 0
    first.step()
    tsharded.save(tmp_path, first.parts, first.optimizer)
    tsharded.load(tmp_path, second.parts, second.optimizer)
    second.steps = 1
    before = first.state()
    for run in (first, second):
        run.step()
    for name in ("layers.1.up.weight", "layers.1.down.weight"):
        ours, theirs = ((run.state()[name] - before[name]).float() for run in (first, second))
        assert (ours - theirs).norm() < 0.15 * theirs.norm()


def test_a_mesh_that_overlaps_the_split_is_refused():
    mesh = mesh_for(1, 1, 2, 2)
    split(model := make_model(), mesh["tp"], sequence=False)
    for wrong in (mesh["shard", "tp"], mesh["tp"]):
        with pytest.raises(ValueError, match="already sharded over ranks of `mesh`"):
            tsharded.shard(model, mesh=wrong)
    with pytest.raises(ValueError, match="pass the dimensions to shard over"):
        tsharded.shard(model)
    dist.barrier()


@pytest.mark.parametrize("planned", [False, True])
def test_a_norm_over_a_share_of_the_heads_must_be_in_the_plan(planned, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.Qwen3Config(vocab_size=101, tie_word_embeddings=False, **sizes, **heads)
    saved(reference := hf.Qwen3ForCausalLM(config).to(DEVICE), tmp_path)
    model, mesh = blank(hf.Qwen3ForCausalLM, tmp_path), mesh_for(1, 1, 2, 2)
    plan = {f"{name}_proj": ColwiseParallel() for name in "qkv"} | {"o_proj": RowwiseParallel()}
    if planned:
        plan |= {f"{n}_norm": SequenceParallel(sequence_dim=2, use_local_output=True) for n in "qk"}
    parallelize_module(model.model.layers[0].self_attn, mesh["tp"], plan)
    parallelize_module(model.lm_head, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
    tsharded.shard(model, mesh=mesh["shard"], precision="fp32", weights=tmp_path)
    for each in (model, reference):
        task_loss("llama", each, 0, 0).backward()
    name, optimizer = "model.layers.0.self_attn.k_norm.weight", tsharded.AdamW(model.parameters())
    if planned:
        assert_close(whole(model.get_parameter(name).grad), reference.get_parameter(name).grad)
        optimizer.step()
    else:
        with pytest.raises(RuntimeError, match=f"'{name}' has different gradients"):
            optimizer.step()


@pytest.mark.ranks(2)
def test_a_forward_that_writes_through_the_data_of_a_split_weight_is_refused():
    def double(module, _):
        module.weight.data.mul_(2)

    mesh = mesh_for(1, 1, 1, 2)
    layer = parallelize_module(torch.nn.Linear(4, 4).to(DEVICE), mesh["tp"], ColwiseParallel())
    tsharded.shard(layer, mesh=mesh["shard"], precision="fp32")
    layer.register_forward_pre_hook(double)
    with pytest.raises(RuntimeError, match=r"'weight' is gathered .* tensor parallelism"):
        layer(torch.ones(1, 4, device=DEVICE))


@needs_fp8
@pytest.mark.parametrize("sequences", [1, 2])
def test_fp8_under_sequence_parallelism_passes_gradients_back(sequences):
    """The all-gather of one sequence needs no copy, so a layer is given it before it has ended."""
    reference = make_model(32, 64)
    (model,) = Run(Layout(shards=2, tensor=2, sequence=True), reference, precision="fp8").parts
    tokens = batch(0, 0)[0, :sequences]
    for each in (model, reference):
        each(tokens).float().square().mean().backward()
    for name, param in reference.named_parameters():
        if param.grad is not None:
            grad = model.get_parameter(name).grad
            assert grad is not None, name
            assert (whole(grad) - param.grad).norm() < 0.25 * param.grad.norm(), name
