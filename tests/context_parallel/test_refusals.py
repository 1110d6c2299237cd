"""What context parallelism cannot compute right is refused, by name."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import tsharded
from perf.llamas import llama
from tests.context_parallel.support import build, learning, split_pair, text
from tests.models import Stack
from tests.pairs import slow
from tests.parity import Batch
from tests.pool import DEVICE
from tsharded.context_parallel.select import choose


class _Mixing(nn.Module):
    """An MLP, and then some way to mix tokens."""

    def __init__(self, mlp, mix):
        super().__init__()
        self.mlp = mlp
        self.mix = mix

    def forward(self, x):
        return self.mix(self.mlp(x))


_MIXERS = {
    "shift": lambda x: x + 0.01 * x.roll(1, dims=1),
    "look ahead": lambda x: x + 0.01 * torch.cat([x[:, 1:], x[:, -1:]], dim=1),
    "largest": lambda x: x * (x.max() < 1e9),
    "one channel": lambda x: torch.cat([x[..., :1].flip(1), x[..., 1:]], dim=-1),
    "pooling": lambda x: x - x.mean(1, keepdim=True),
    "position": lambda x: x * torch.arange(x.shape[1])[:, None].cos(),
    "capacity": lambda x: x * ((x[..., :1] > 0).cumsum(1) <= 4096),
}


@pytest.mark.cpu
@pytest.mark.parametrize("mixer", [*list(_MIXERS)[-2:], *slow(*list(_MIXERS)[:-2])])
def test_a_block_that_mixes_tokens_is_named_at_any_size(mixer):
    config = llama("8B")
    config.num_hidden_layers = 3
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    state = torch.get_rng_state()
    assert len(choose(model, 2)["model"]) == 3
    model.model.layers[1].mlp = _Mixing(model.model.layers[1].mlp, _MIXERS[mixer])
    with pytest.raises(ValueError, match=r"'model\.layers\.1[.\w]*' .* mixes tokens outside"):
        choose(model, 2)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("Lfm2", {"layer_types": ["full_attention", "conv"]}, r"'model.layers.1.conv'.*ShortConv"),
        ("OPT", {"layerdrop": 0.1, "ffn_dim": 32}, "'model.decoder' skips layers at random"),
        ("Mamba", {}, r"'backbone.layers.0'.*MambaMixer"),
        (None, {}, "this Stack: it has no blocks for text whose attention"),
    ],
)
def test_a_refused_model_stays_whole(family, changes, cause):
    model = build(family, **changes) if family else Stack()
    with pytest.raises(ValueError, match=f"context_parallel=2 cannot split.*{cause}"):
        tsharded.shard(model, context_parallel=2)
    assert {type(param) for param in model.parameters()} == {nn.Parameter}


def _swap_two_tokens(inputs):
    inputs["input_ids"] = inputs["input_ids"][:, [1, 0, *range(2, 13)]]


_DIFFERENCES = {
    "order": _swap_two_tokens,
    "length": lambda inputs: inputs.update({name: each[:, :1] for name, each in inputs.items()}),
    "labels": lambda inputs: inputs.update(labels=inputs["labels"].flip(0)),
    "mask": lambda inputs: inputs.update(attention_mask=torch.ones_like(inputs["labels"])),
}


@pytest.mark.cpu  # A GPU prints the message, and then its process is lost.
@pytest.mark.ranks(2)
@pytest.mark.parametrize("difference", _DIFFERENCES)
def test_neighbours_with_different_batches_get_an_error_and_can_go_on(difference):
    pair = split_pair(build())
    inputs = text(Batch(0, 0), 2)
    if dist.get_rank():
        _DIFFERENCES[difference](inputs)
    with pytest.raises(RuntimeError, match=r"passed different batches.*the same rank // 2"):
        pair.model(**inputs)
    pair.train(learning(), steps=1)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_states_to_attend_to_are_refused():
    config = transformers.GPT2Config(n_embd=16, n_head=2, n_layer=2, add_cross_attention=True)
    model = split_pair(transformers.GPT2Model(config)).model
    tokens = text(Batch(0, 0), 2)["input_ids"]
    with pytest.raises(ValueError, match=r"'h\.0' is given `encoder_hidden_states`"):
        model(tokens, encoder_hidden_states=torch.ones(2, 13, 16, device=DEVICE))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("what", ["block in place", *slow("model", "block")])
def test_compiling_is_refused(what):
    model = split_pair(build()).model
    layers = model.model.layers
    if what == "model":
        model = torch.compile(model, backend="eager")
    elif what == "block":
        layers[0] = torch.compile(layers[0], backend="eager")
    else:
        layers[0].compile(backend="eager")
    with pytest.raises(ValueError, match=r"context_parallel=2 does not go with torch\.compile"):
        model(**text(Batch(0, 0), 2))


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_tensor_and_pipeline_parallelism_are_refused():
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    from tsharded.pipelining import PipelineStage

    mesh = dist.init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("shard", "other"))
    model = parallelize_module(build(), mesh["other"], {"lm_head": ColwiseParallel()})
    with pytest.raises(ValueError, match="does not go with tensor parallelism"):
        tsharded.shard(model, mesh=mesh["shard"], context_parallel=2)
    stage = tsharded.shard(build(), mesh=mesh["shard"], context_parallel=2)
    with pytest.raises(ValueError, match="does not go with pipeline parallelism"):
        PipelineStage(
            stage, mesh["other"].get_local_rank(), 2, DEVICE, group=mesh["other"].get_group()
        )
