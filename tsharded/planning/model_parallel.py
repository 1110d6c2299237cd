"""What one rank holds of a transformers model under tensor and pipeline parallelism."""

import copy
import math
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from tsharded.planning.gpus import GpuSpec
from tsharded.planning.hf_models import head_of
from tsharded.planning.sim.dispatch_mode import META
from tsharded.planning.sim.fake_comm import FakeProcessGroup
from tsharded.planning.sim.simulator import Estimate, RunConfig, Simulator


def tensor_parallel_part(model: nn.Module, ranks: int) -> nn.Module:
    """One rank's part of `model`, split as the config's `base_model_tp_plan` says.

    The parts are plain, smaller parameters, so the runtime does not see that they are split.
    """
    config = getattr(model, "config", None)
    if config is not None and hasattr(config, "get_text_config"):
        text_config = config.get_text_config()
    else:
        text_config = None
    styles = getattr(text_config, "base_model_tp_plan", None) or {}
    heads = getattr(text_config, "num_key_value_heads", None)
    if not heads:
        heads = getattr(text_config, "num_attention_heads", ranks)
    if heads % ranks:
        raise ValueError(f"tensor={ranks} does not divide this model's {heads} key-value heads.")

    part = _copy_modules(model)
    found = False
    for path, layer in part.named_modules():
        matches = (style for pattern, style in styles.items() if fnmatchcase(path, f"*{pattern}"))
        style = next(matches, None)
        if isinstance(layer, nn.Linear) and style in ("colwise", "rowwise"):
            _split_linear(layer, ranks, colwise=style == "colwise")
            found = True
    if not found:
        raise ValueError(
            f"tensor={ranks} needs a transformers model whose config has a base_model_tp_plan, to "
            "say which layers are split."
        )
    return part


def _copy_modules(model: nn.Module) -> Any:
    """Copy the modules but not their tensors, so that the copy can be changed."""
    return copy.deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers())})


def _split_linear(layer: nn.Linear, ranks: int, colwise: bool) -> None:
    """Split the layer's outputs if `colwise`, or else its inputs, and add the all-reduce."""
    dim = 0 if colwise else 1
    for name, param in list(layer.named_parameters(recurse=False)):
        shape = list(param.shape)
        if colwise or name == "weight":
            shape[dim] = math.ceil(shape[dim] / ranks)
        empty = torch.empty(shape, dtype=param.dtype, device=META)
        setattr(layer, name, nn.Parameter(empty, param.requires_grad))
    group = FakeProcessGroup(ranks)
    if colwise:
        layer.register_forward_pre_hook(lambda _, args: _AllReduce.apply(args[0], group, False))
    else:
        layer.register_forward_hook(lambda _, __, output: _AllReduce.apply(output, group, True))


class _AllReduce(torch.autograd.Function):
    """All-reduces the tensor in forward, or else its gradient in backward."""

    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, group: FakeProcessGroup, in_forward: bool
    ) -> torch.Tensor:
        ctx.group = group
        ctx.in_forward = in_forward
        if in_forward:
            group.allreduce([tensor])
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if not ctx.in_forward:
            ctx.group.allreduce([grad])
        return grad, None, None


def first_and_last_stage(
    model: nn.Module, stages: int, dtype: torch.dtype
) -> tuple[nn.Module, nn.Module]:
    """Cut the two ends of a pipeline out of `model`. Activations travel between stages in `dtype`.

    The first stage holds the most microbatches and the last the logits, so one has the peak.
    """
    config = getattr(model, "config", None)
    if head_of(model) is None or getattr(config, "is_encoder_decoder", True):
        raise ValueError(f"stages={stages} needs a transformers language model with one stack.")
    first = _copy_modules(model)
    last = _copy_modules(model)
    for stage in (first, last):
        lists = (module for module in stage.modules() if isinstance(module, nn.ModuleList))
        blocks = max(lists, key=lambda each: sum(p.numel() for p in each.parameters()))
        if len(blocks) < stages:
            raise ValueError(f"stages={stages} is more than this model's {len(blocks)} blocks.")
        del blocks[math.ceil(len(blocks) / stages) :]
    first.set_output_embeddings(nn.Identity())
    hidden_size = last.get_input_embeddings().weight.shape[1]
    last.set_input_embeddings(_ReceivedActivations(hidden_size, dtype))
    return first, last


class _ReceivedActivations(nn.Module):
    """Takes the embedding's place in the last stage, and gives what the stage before would send."""

    def __init__(self, hidden_size: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._hidden_size = hidden_size
        self._dtype = dtype

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        shape = (*tokens.shape, self._hidden_size)
        return torch.empty(shape, dtype=self._dtype, device=META, requires_grad=True)


class PipelineSimulator(NamedTuple):
    """Simulates the two ends of a pipeline under the 1F1B schedule."""

    first: Simulator
    last: Simulator

    @property
    def gpu(self) -> GpuSpec:
        return self.first.gpu

    @property
    def can_quantize(self) -> bool:
        return self.first.can_quantize and self.last.can_quantize

    def simulate(self, config: RunConfig) -> Estimate:
        """The memory of the fuller stage, with the time of the slower one and the bubble."""
        first = self.first.simulate(config, in_flight=config.stages)
        last = self.last.simulate(config)
        fuller = first if first.needed_bytes >= last.needed_bytes else last
        slower = max(first.totals, last.totals)
        # Each stage idles for as many microbatches as there are other stages.
        seconds = slower.seconds * (config.microbatches + config.stages - 1) / config.microbatches
        end = "first" if fuller is first else "last"
        note = f"Units and memory are those of the {end} of {config.stages} stages, under 1F1B."
        return fuller._replace(totals=slower._replace(seconds=seconds), notes=[*fuller.notes, note])
