"""`linear_cross_entropy`: which heads can go without logits, and how their weights are gathered."""

import math
from functools import partial
from numbers import Real
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tsharded._compat import _autograd, _modules, _tensors
from tsharded.config.options import check_choice
from tsharded.context_parallel.loss import over_all_tokens
from tsharded.fp8.linear import Fp8Forward
from tsharded.fp8.weight import Fp8Weight
from tsharded.fused.loss.chunks import HeadCall, LossSpec, chunked_loss
from tsharded.hooks.autograd import UnitCall
from tsharded.hooks.module import ModuleState, state_of
from tsharded.precision.function_mode import KEPT, under_autocast
from tsharded_kernels.fused.cross_entropy import LogitTransform
from tsharded_kernels.registry import select_kernels

Reduction = Literal["mean", "sum", "none"]
REDUCTIONS: tuple[Reduction, ...] = get_args(Reduction)

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_LABEL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


@torch.compiler.disable(reason="tsharded computes this loss between graphs")
def linear_cross_entropy(
    hidden: Tensor,
    head: nn.Module,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """Return the cross-entropy of `head(hidden)` in fp32, without ever holding all logits.

    Every rank must call this, as it would call `head`. A head that is more than a linear layer,
    such as one with hooks, adapters or tensor parallelism, is called, and its logits are held.

    Args:
        hidden: The head's input, of shape [..., width].
        head: The layer itself, not its weight.
        labels: An index for each token, of shape [...]. They are not shifted.
        ignore_index: The label of tokens that do not count.
        reduction: "mean" or "sum" over the tokens that count, or "none" for each token's negative
            log-probability.
        scale: Multiplies the logits.
        softcap: Then replaces each logit x by `softcap * tanh(x / softcap)`.
    """
    _check_arguments(hidden, head, labels, ignore_index)
    check_choice("reduction", reduction, REDUCTIONS)
    transform = _transform_of(scale, softcap)
    dtype = logits_dtype(head, hidden)
    if dtype is not None:
        _check_shapes(hidden, labels)
        return fused_loss(hidden.to(dtype), head, labels, transform, ignore_index, reduction)

    logits = _whole_logits(head, hidden)
    _check_shapes(logits, labels)
    spec = LossSpec(transform, ignore_index, per_token=reduction == "none")
    flat_labels = _checked_labels(labels, logits.shape[-1], ignore_index, logits.device)
    loss = spec.plain(logits.reshape(-1, logits.shape[-1]), flat_labels)
    return _reduced(loss, labels, ignore_index, reduction)


def logits_dtype(head: nn.Module, hidden: Tensor) -> torch.dtype | None:
    """Return the dtype of `head(hidden)` if that is a plain `F.linear`, and otherwise None.

    This gathers nothing. It must not go by a rank's data, since the two answers lead to different
    all-gathers.
    """
    dtype = _weight_dtype(head)
    if dtype is None or dtype not in _DTYPES or hidden.dtype not in _DTYPES:
        return None
    if not _tensors.is_plain(hidden) or hidden.shape[-1:] != (head.in_features,):
        return None
    state = state_of(head)
    converts = state is not None and state.runtime.options.precision.cast_inputs
    if converts and hasattr(dict.get(_modules.own_parameters(head), "weight"), KEPT):
        return torch.float32
    if under_autocast(hidden.device):
        return torch.get_autocast_dtype(hidden.device.type)
    # In a block of `autocast(enabled=False)`, mixed operands may be widened and not rounded.
    if hidden.dtype == dtype or (converts and not _autograd.open_autocasts()):
        return dtype
    return None


def _weight_dtype(head: nn.Module) -> torch.dtype | None:
    """Return the dtype that a linear layer computes with, or None if its call does any more."""
    if type(head).forward is not nn.Linear.forward or _modules.has_hooks(head):
        return None
    if _modules.own_children(head) or type(head).__call__ is not nn.Module.__call__:
        return None  # A parametrization is a child.
    # `dict`'s own methods do not gather a head that is a unit. See hooks/lazy_gather.py.
    own = _modules.own_parameters(head)
    if not {"weight", "bias"} <= dict.keys(own):
        return None
    state = state_of(head)
    if state is None:
        is_plain = "forward" not in vars(head) and _tensors.is_plain(own["weight"])
        return own["weight"].dtype if is_plain else None
    if state.is_patched_since or state.hidden_forward is not _fp8_forward(state):
        return None
    params = {
        name: param
        for unit in state.needs
        for param in unit.params
        for module, name in param.places
        if module is head
    }
    if any(param.split is not None for param in params.values()):
        return None
    dtypes = {param.dtype for param in params.values()}
    return dtypes.pop() if len(dtypes) == 1 else None


def _fp8_forward(state: ModuleState | None) -> Fp8Forward | None:
    hidden = None if state is None else state.hidden_forward
    return hidden if type(hidden) is Fp8Forward else None


def fused_loss(
    hidden: Tensor,
    head: nn.Module,
    labels: Tensor,
    transform: LogitTransform,
    ignore_index: int,
    reduction: Reduction,
) -> Tensor:
    """Do `linear_cross_entropy` for `hidden` in the dtype that `logits_dtype` has returned."""
    assert isinstance(head, nn.Linear)
    state = state_of(head)
    device = hidden.device if state is None else state.runtime.mesh.device
    flat_labels = _checked_labels(labels, head.out_features, ignore_index, device)
    flat_hidden = hidden.reshape(-1, head.in_features).to(device).contiguous()
    spec = LossSpec(transform, ignore_index, per_token=reduction == "none")
    loss = over_all_tokens(head, partial(_call_for_loss, head, spec), flat_hidden, flat_labels)
    return _reduced(loss, labels, ignore_index, reduction)


def _call_for_loss(head: nn.Linear, spec: LossSpec, hidden: Tensor, labels: Tensor) -> Tensor:
    """Take the loss of [tokens, width] `hidden` as a call of `head`, which gathers its weights."""
    state = state_of(head)
    results = []

    def compute() -> Tensor | None:
        weight = head.weight
        # Only autocast makes the dtypes differ. An fp8 layer computes in bf16 under it too.
        dtype = weight.dtype if isinstance(weight, Fp8Weight) else hidden.dtype
        bias = None if head.bias is None else head.bias.to(dtype)
        call = _head_call(state, hidden.device)
        loss = chunked_loss(hidden.to(dtype), weight.to(dtype), bias, labels, spec, call)
        results.append(loss)
        # A result that is returned gets the hook that all-gathers the head again in backward, which
        # a summed loss does without. See Note [Gradients in forward].
        return loss if spec.per_token else None

    returned = compute() if state is None else state.run("linear_cross_entropy", compute, (), {})
    return results.pop() if returned is None else returned


def _head_call(state: ModuleState | None, device: torch.device) -> HeadCall:
    """Describe the head's present call. Its weights must be gathered."""
    if state is None:
        return HeadCall("weight", select_kernels("auto", device), None, lambda: None)
    calls = [unit.user for unit in state.needs if isinstance(unit.user, UnitCall)]

    def gather_again() -> None:
        for call in calls:
            call.pre_backward_without_hook()

    fp8 = _fp8_forward(state)
    kernels = select_kernels(state.runtime.options.kernels, device)
    quantizer = None if fp8 is None else fp8.quantizer
    return HeadCall(f"{state.path}.weight".lstrip("."), kernels, quantizer, gather_again)


def _reduced(loss: Tensor, labels: Tensor, ignore_index: int, reduction: Reduction) -> Tensor:
    """Finish `loss`, which is the sum unless `reduction` is "none"."""
    if reduction == "none":
        return loss.view(labels.shape).clone()  # Autograd would forbid writing to the view.
    if reduction == "sum":
        return loss
    # As in torch, the mean over no tokens is NaN and has gradients of zero. A plain division would
    # make those NaN, and the reduce-scatter would spread them to the ranks that do have tokens.
    count = (labels.to(loss.device, torch.int64) != ignore_index).sum()
    return torch.where(count > 0, loss / count.clamp(min=1), math.nan)


def _checked_labels(
    labels: Tensor, vocabulary: int, ignore_index: int, device: torch.device
) -> Tensor:
    """Return the labels as one row of int64 on `device`, and check them without waiting for it."""
    labels = labels.reshape(-1).long()
    is_valid = (labels.clamp(0, vocabulary - 1) == labels) | (labels == ignore_index)
    _tensors.assert_on_device(
        is_valid.all(),
        f"a label is neither from 0 to {vocabulary - 1}, as the head's outputs are, nor "
        f"ignore_index={ignore_index}. Mask such tokens, or resize the model's embeddings.",
    )
    return labels.to(device).contiguous()


def _whole_logits(head: nn.Module, hidden: Tensor) -> Tensor:
    logits: Tensor = head(hidden)
    if isinstance(logits, DTensor):
        return logits.full_tensor()
    if isinstance(head, nn.Linear) and logits.shape[-1] != head.out_features:
        state = state_of(head)
        if state is not None and state.runtime.mesh.tensor is not None:
            raise ValueError(
                f"'{state.path}' returns only this rank's part of the vocabulary. Split it with "
                "ColwiseParallel(output_layouts=Replicate()), or with use_local_output=False."
            )
    return logits


def _check_arguments(hidden: object, head: object, labels: object, ignore_index: object) -> None:
    if not isinstance(head, nn.Module):
        raise TypeError(
            f"head takes the layer itself, such as model.lm_head, not {type(head).__name__}."
        )
    if not isinstance(hidden, Tensor) or not hidden.is_floating_point():
        raise TypeError(f"hidden takes a tensor of floats, not {_kind(hidden)}.")
    if not isinstance(labels, Tensor) or labels.dtype not in _LABEL_DTYPES:
        raise TypeError(f"labels takes a tensor of integers, not {_kind(labels)}.")
    if type(ignore_index) is not int:
        raise TypeError(f"ignore_index takes an integer, not {_kind(ignore_index)}.")


def _kind(value: object) -> str:
    return f"a tensor of {value.dtype}" if isinstance(value, Tensor) else type(value).__name__


def _check_shapes(tokens: Tensor, labels: Tensor) -> None:
    if tokens.shape[:-1] != labels.shape:
        raise ValueError(
            f"labels has shape {list(labels.shape)}, but the tokens have {list(tokens.shape[:-1])}."
            " Pass one label for each. To predict the next token, pass hidden[:, :-1] and "
            "labels[:, 1:]."
        )


def _transform_of(scale: float, softcap: float | None) -> LogitTransform:
    if not isinstance(scale, Real) or not math.isfinite(scale):
        raise ValueError(
            f"scale={scale!r} is not a finite number. To train a scale, multiply `hidden` by it."
        )
    if softcap is None:
        return LogitTransform(float(scale))
    if not isinstance(softcap, Real) or not 0 < softcap < math.inf:
        raise ValueError(f"softcap={softcap!r} is not supported. Pass a number above 0, or None.")
    return LogitTransform(float(scale / softcap), float(softcap))
