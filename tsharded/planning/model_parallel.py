"""What one rank holds of a transformers model under tensor and pipeline parallelism."""

import copy
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from tsharded.planning.hf_models import head_of
from tsharded.planning.sim.dispatch_mode import META
from tsharded.planning.sim.fake_comm import FakeProcessGroup


def _editable(model: nn.Module) -> Any:
    """New modules around the same tensors."""
    return copy.deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers())})


def tensor_part(model: nn.Module, ranks: int) -> nn.Module:
    """Split as the config's own plan says. The runtime takes each part for a plain parameter."""
    config = getattr(model, "config", None)
    text = getattr(config, "get_text_config", lambda: None)()
    styles = getattr(text, "base_model_tp_plan", None) or {}
    heads = getattr(text, "num_key_value_heads", None) or getattr(
        text, "num_attention_heads", ranks
    )
    if heads % ranks:
        raise ValueError(f"tensor={ranks} does not divide this model's {heads} key-value heads.")
    part, found = _editable(model), False
    for path, layer in part.named_modules():
        style = next((s for name, s in styles.items() if fnmatchcase(path, f"*{name}")), None)
        if isinstance(layer, nn.Linear) and style in ("colwise", "rowwise"):
            _split(layer, style == "colwise", ranks)
            found = True
    if not found:
        raise ValueError(
            f"tensor={ranks} needs a transformers model whose config has a base_model_tp_plan, to "
            "say which layers are split."
        )
    return part


def _split(layer: nn.Linear, by_outputs: bool, ranks: int) -> None:
    for name, param in list(layer.named_parameters(recurse=False)):
        shape = list(param.shape)
        if by_outputs or name == "weight":
            shape[not by_outputs] = -(-shape[not by_outputs] // ranks)
        empty = torch.empty(shape, dtype=param.dtype, device=META)
        setattr(layer, name, nn.Parameter(empty, param.requires_grad))
    group = FakeProcessGroup(ranks)
    if by_outputs:
        layer.register_forward_pre_hook(lambda _, args: _Summed.apply(args[0], group, False))
    else:
        layer.register_forward_hook(lambda _, __, output: _Summed.apply(output, group, True))


class _Summed(torch.autograd.Function):
    """An all-reduce of the tensor, or else of its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: FakeProcessGroup, now: bool) -> torch.Tensor:
        ctx.group = None if now else group
        if now:
            group.allreduce([tensor])
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if ctx.group is not None:
            ctx.group.allreduce([grad])
        return grad, None, None


def end_stages(model: nn.Module, count: int, dtype: torch.dtype) -> tuple[nn.Module, nn.Module]:
    """The first stage holds the most microbatches and the last the logits, so one has the peak."""
    first, last = _editable(model), _editable(model)
    config = getattr(model, "config", None)
    if head_of(model) is None or getattr(config, "is_encoder_decoder", True):
        raise ValueError(f"stages={count} needs a transformers language model with one stack.")
    for part in (first, last):
        lists = (module for module in part.modules() if isinstance(module, nn.ModuleList))
        blocks = max(lists, key=lambda each: sum(p.numel() for p in each.parameters()))
        if len(blocks) < count:
            raise ValueError(f"stages={count} is more than this model's {len(blocks)} blocks.")
        del blocks[-(-len(blocks) // count) :]
    first.set_output_embeddings(nn.Identity())
    last.set_input_embeddings(_Received(last.get_input_embeddings().weight.shape[1], dtype))
    return first, last


class _Received(nn.Module):
    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._width, self._dtype = width, dtype

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        shape = (*tokens.shape, self._width)
        return torch.empty(shape, dtype=self._dtype, device=META, requires_grad=True)
