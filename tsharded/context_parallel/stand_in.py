"""A copy of a model of any size that runs a few tokens on a CPU in a moment, with made-up weights.

It computes nothing like the model, but each output depends on the same tokens as in the model.
"""

import math
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tsharded._compat import _modules
from tsharded._compat._dispatch import DispatchMode, Operator, aten
from tsharded._compat.foreign import foreign_classes
from tsharded.interop import _experts, _transformers

_DENSE_ELEMENTS = 1 << 16  # A larger weight is overlapping views of one short vector.
_TERMS = 32  # Of each sum in a matmul with such a weight.
_WEIGHT_SIZE = 1 / math.sqrt(_TERMS)
_RANDOM = ("bernoulli", "uniform", "normal", "exponential", "rand", "randn")


class StandIn(DispatchMode):
    """Run `model`, which is the copy, inside a `with` of this. Random numbers are then all ones."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)
        self._copies: dict[int, Any] = {}
        self.model: nn.Module = self._copy(original)

    def _copy(self, value: Any) -> Any:
        if id(value) not in self._copies:
            if isinstance(value, nn.Module):
                self._copy_module(value)
            elif isinstance(value, Tensor):
                self._copies[id(value)] = self._copy_tensor(value)
            elif isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
                return MethodType(value.__func__, self._copy(value.__self__))
            elif "PreTrainedConfig" in foreign_classes(value, "transformers"):
                self._copies[id(value)] = _transformers.config_for_a_cpu(value)
            else:
                return value
        return self._copies[id(value)]

    def _copy_module(self, original: nn.Module) -> None:
        """The copy is in training mode, and has no hooks."""
        source = getattr(original, "stands_for", original)  # As the planner's skipped blocks do.
        module = self._copies[id(original)] = object.__new__(type(source))
        nn.Module.__init__(module)
        for name, value in _modules.own_attributes(source).items():
            # Any other replacement for `forward` would run the original.
            if name != "training" and (name != "forward" or isinstance(value, MethodType)):
                vars(module)[name] = self._copy(value)
        for held_by in (_modules.own_parameters, _modules.own_buffers, _modules.own_children):
            held_by(module).update({key: self._copy(each) for key, each in held_by(source).items()})
        if "gradient_checkpointing" in vars(module):
            vars(module)["gradient_checkpointing"] = False
        _transformers.forget_output_hooks(module)
        if _experts.is_experts(module):
            vars(module)["forward"] = _token_by_token

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        is_made_up = tensor.is_meta or isinstance(tensor, nn.Parameter)
        if not tensor.is_floating_point():
            if is_made_up:
                return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            return tensor.to("cpu", copy=True)
        if not is_made_up:
            return tensor.detach().to("cpu", torch.float32, copy=True)
        if tensor.numel() <= _DENSE_ELEMENTS:
            size = 1.0 if tensor.ndim < 2 else 1 / math.sqrt(max(tensor.shape[-1], 1))
            return self._noise(*tensor.shape) * size
        vector = self._noise(sum(tensor.shape)) * _WEIGHT_SIZE
        return vector.as_strided(tensor.shape, [1] * tensor.ndim)

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float32, generator=self._generator)

    def __torch_dispatch__(
        self, func: Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is aten.embedding.default:  # It would first make the table dense.
            return args[0][args[1]]
        if func in (aten.mm.default, aten.bmm.default, aten.addmm.default):
            args = (*args[:-2], *_with_few_terms(*args[-2:]))
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.removesuffix("_like").rstrip("_")
        return result.fill_(1) if name in _RANDOM else result


def _with_few_terms(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """If `right` is a large weight, fold the columns of `left` onto a few, so that each counts."""
    terms = left.shape[-1]
    if right.stride()[-2:] != (1, 1) or terms <= _TERMS:
        return left, right
    folded = F.pad(left, (0, -terms % _TERMS)).unflatten(-1, (-1, _TERMS))
    return folded.sum(-2) / math.sqrt(folded.shape[-2]), right[..., :_TERMS, :]


def _token_by_token(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Experts in transformers' registry take each token on its own, so they need not run."""
    return hidden_states * (top_k_weights * torch.cos(top_k_index)).sum(-1, keepdim=True)
