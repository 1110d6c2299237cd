"""Weights that are tied across pipeline stages, or that tensor parallelism would part."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.pipelining import Schedule1F1B
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tsharded
from tests.parity import assert_close, whole
from tests.pool import DEVICE
from tests.scale.layouts import (
    MAX_NORM,
    MICROBATCHES,
    VOCABULARY,
    Layout,
    Run,
    batch,
    loss_of,
    make_model,
    mesh_for,
    reference_step,
    sgd,
)
from tsharded.pipelining import PipelineStage

pytestmark = pytest.mark.ranks(4)

TIED = [("embedding.weight", "head.weight")]
TWO_BY_TWO = Layout(stages=2, shards=2)


def tied_model():
    model = make_model()
    model.head.weight = model.embedding.weight
    return model


@pytest.mark.parametrize(
    "layout",
    [
        TWO_BY_TWO._replace(schedule="ScheduleInterleaved1F1B"),
        pytest.param(TWO_BY_TWO, marks=[pytest.mark.cuda, pytest.mark.slow]),
        pytest.param(Layout(stages=4, schedule="ScheduleGPipe"), marks=pytest.mark.slow),
        pytest.param(Layout(stages=2, replicas=2), marks=pytest.mark.slow),
        pytest.param(Layout(stages=2, tensor=2), marks=pytest.mark.slow),
        pytest.param(Layout(shards=4, schedule="ScheduleInterleaved1F1B"), marks=pytest.mark.slow),
    ],
)
def test_a_tied_weight_trains_as_one_and_counts_once_in_the_norm(layout):
    run, reference = Run(layout, make_model(), tied=TIED), tied_model()
    optimizer = sgd(reference.parameters())
    for step in range(3):
        _, expected = reference_step(reference, optimizer, step, layout.replicas * layout.shards)
        assert run.step()[1] == pytest.approx(expected, rel=1e-5)
    for name, value in run.state().items():
        assert_close(value, reference.state_dict()[name], name)


@pytest.mark.slow
@pytest.mark.parametrize("deferred", [False, True])
def test_gradients_accumulate_over_steps_of_the_schedule(deferred):
    run, reference = Run(TWO_BY_TWO, tied_model(), tsharded.AdamW, tied=TIED), tied_model()
    run.schedule.scale_grads = False
    for run.steps in range(3):
        with tsharded.no_sync(run.parts[0]) if deferred and run.steps == 1 else nullcontext():
            run.backward()
        for tokens, targets in (batch(run.steps, index) for index in range(2)):
            (loss_of(reference(tokens), targets) * MICROBATCHES / 2).backward()
    for name, param in run.parts[0].named_parameters():
        if param.grad is not None:
            assert_close(whole(param.grad), reference.get_parameter(name).grad, name, 1e-4)
    run.optimizer.step()
    expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), MAX_NORM)
    assert run.optimizer.grad_norm.item() == pytest.approx(expected.item(), rel=1e-5)


def test_a_tie_that_nothing_declares_is_refused_until_it_is_settled():
    with pytest.raises(ValueError, match=r"tied=\[\('embedding.weight', 'head.weight'\)\]"):
        Run(TWO_BY_TWO, tied_model()).step()
    with pytest.raises(ValueError, match="wait', which is a parameter of no pipeline stage"):
        Run(TWO_BY_TWO, tied_model(), tied=[("embedding.weight", "head.wait")]).step()
    with pytest.raises(ValueError, match=r"of shape \[13, 7\].*of shape \[13\]"):
        Run(TWO_BY_TWO, tied_model(), tied=[("embedding.weight", "head.bias")]).step()
    with pytest.raises(TypeError, match="groups of parameter names"):
        Run(TWO_BY_TWO, tied_model(), tied=TIED[0])
    Run(TWO_BY_TWO, tied_model(), tied=[]).step()


class Half(hf.LlamaForCausalLM):
    """The first or the last of two stages."""

    def forward(self, x):
        if self.lm_head is None:
            return self.model(x, use_cache=False).last_hidden_state
        return self.lm_head(x)


def llama_config():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return hf.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )


@pytest.mark.slow
@pytest.mark.parametrize("source", ["files", "memory", "initialize"])
def test_the_tie_in_a_transformers_config_is_kept(source, tmp_path):
    reference, mesh = hf.LlamaForCausalLM(llama_config()).to(DEVICE), mesh_for(2, 1, 2, 1)
    if dist.get_rank() == 0:
        reference.save_pretrained(tmp_path)
    dist.barrier()
    with torch.device(DEVICE if source == "memory" else "meta"):
        half = Half(llama_config())
    if source == "memory":
        half.load_state_dict(reference.state_dict())
    index, reader = mesh.get_local_rank("pp"), mesh.get_local_rank("shard")
    setattr(half, "model" if index else "lm_head", None)
    weights = tmp_path if source == "files" else None
    tsharded.shard(half, mesh=mesh["shard"], precision="fp32", weights=weights)
    if source == "initialize":
        tsharded.initialize(half)
    device = next(half.parameters()).device
    stage = PipelineStage(half, index, 2, device, group=mesh.get_group("pp"))
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_of)
    tokens, targets = batch(0, reader)
    differ = pytest.raises(ValueError, match="tied in the model's config, but their values differ")
    with differ if source == "initialize" else nullcontext():
        schedule.step(target=targets) if index else schedule.step(tokens)
    if source != "initialize":
        for tokens, targets in (batch(0, each) for each in range(2)):
            (loss_of(reference(tokens).logits, targets) / 2).backward()
        for name, param in half.named_parameters():
            assert_close(whole(param.grad), reference.get_parameter(name).grad, name)


@pytest.mark.slow
def test_a_tie_that_tensor_parallelism_has_parted_is_refused():
    reference, mesh = hf.LlamaForCausalLM(llama_config()).to(DEVICE), mesh_for(1, 1, 2, 2)
    model = copy.deepcopy(reference)
    parallelize_module(model.lm_head, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
    with pytest.raises(ValueError, match="parallelize_module has parted them"):
        tsharded.shard(model, mesh=mesh["shard"])

    by_vocabulary = RowwiseParallel(input_layouts=Replicate())
    parallelize_module(model.model.embed_tokens, mesh["tp"], by_vocabulary)
    model.tie_weights()
    tsharded.shard(model, mesh=mesh["shard"], precision="fp32")
    tokens, targets = batch(0, 0)
    for each in (model, reference):
        loss_of(each(tokens).logits, targets).backward()
    assert_close(whole(model.lm_head.weight.grad), reference.lm_head.weight.grad)
