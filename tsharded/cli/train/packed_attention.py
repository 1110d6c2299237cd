"""Attention for rows that hold several examples, none of which may see another.

It plugs into transformers' registries of attention and of masks. In place of a mask of the whole
row, the model's layers are handed the examples' lengths. On a GPU, plain causal and sliding-window
attention is then one call of torch's variable-length kernel. Anything else, such as a soft cap or
dropout, runs the model's own attention on each example in turn. Nothing waits for the device.
"""

import itertools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from tsharded._compat._attention import causal_varlen_attention, has_varlen_kernel
from tsharded.cli.train.async_scalars import to_device
from tsharded.cli.train.no_padding import NoPadding

T = TypeVar("T")

OWN_IMPLEMENTATIONS = ("sdpa", "eager")  # Those that packed attention can stand in front of.


@dataclass(frozen=True)
class Packing:
    """Where the examples lie in some rows, read end to end. A row's padding counts as one."""

    lengths: list[int]
    positions: Tensor  # Of each token in its example, as [rows, tokens].
    bounds: Tensor  # The offset of each example, and then the end of the last.

    @classmethod
    def of(cls, rows: list[list[int]], seq_len: int, device: torch.device) -> "Packing":
        """`rows` has the lengths of each row's examples."""
        lengths = [length for row in rows for length in (*row, seq_len - sum(row)) if length]
        positions = torch.cat([torch.arange(length) for length in lengths]).view(-1, seq_len)
        bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        return cls(lengths, to_device(positions, device), to_device(bounds, device))


_packing: ContextVar[Packing | None] = ContextVar("packing", default=None)


def register(own: str) -> str:
    """Register packed attention in front of the implementation `own`, and return its name."""
    name = f"packed_{own}"
    AttentionInterface.register(name, partial(_attend, own))
    AttentionMaskInterface.register(name, partial(_make_mask, own))
    return name


def call_with_rows(model: Callable[..., T], inputs: Tensor, packing: Packing | None) -> T:
    """Call a causal language model on rows that are padded only at their ends, if at all."""
    arguments = {"input_ids": inputs, "attention_mask": NoPadding.like(inputs), "use_cache": False}
    if packing is not None:
        arguments["position_ids"] = packing.positions
    token = _packing.set(packing)
    try:
        return model(**arguments)
    finally:
        _packing.reset(token)


@dataclass(frozen=True)
class _PackedMask:
    """What the layers get as their mask. It reaches a layer that is recomputed in backward too."""

    packing: Packing
    make_own_mask: Callable[..., Tensor | None]
    is_causal_or_local: bool  # Whether the model has laid no pattern of its own over it.
    local_size: int | None  # Of its sliding window, or of its chunks.
    _own_masks: dict[int, Tensor | None] = field(default_factory=dict)

    def of_example(self, length: int) -> Tensor | None:
        """The mask that the model would make for one example alone. All layers share it."""
        if length not in self._own_masks:
            self._own_masks[length] = self.make_own_mask(
                batch_size=1, q_length=length, kv_length=length, attention_mask=None
            )
        return self._own_masks[length]


def _make_mask(own: str, /, **arguments: Any) -> Any:
    make_own_mask = partial(AttentionMaskInterface()[own], **arguments)
    packing = _packing.get()
    if packing is None:
        return make_own_mask()
    has_no_pattern = arguments.get("allow_is_causal_skip", False)
    return _PackedMask(packing, make_own_mask, has_no_pattern, arguments.get("local_size"))


def _attend(
    own: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Take [rows, heads, tokens, size], and return [rows, tokens, heads, size] and no weights."""
    own_attention = _own_attention(own, module)
    if not isinstance(attention_mask, _PackedMask):
        return own_attention(module, query, key, value, attention_mask, **options)
    packing = attention_mask.packing
    rows, _, tokens, _ = query.shape
    flat = [part.transpose(1, 2).flatten(0, 1) for part in (query, key, value)]
    if own == "sdpa" and has_varlen_kernel(*flat) and _is_plain(attention_mask, module, options):
        longest = max(packing.lengths)
        window = attention_mask.local_size
        window = window if window is not None and window < longest else None
        output = causal_varlen_attention(
            *flat,
            bounds=packing.bounds,
            longest=longest,
            window=window,
            scale=options.get("scaling"),
        )
    else:
        outputs = []
        for example in zip(*(part.split(packing.lengths) for part in flat), strict=True):
            mask = attention_mask.of_example(len(example[0]))
            parts = [part.transpose(0, 1)[None] for part in example]
            outputs.append(own_attention(module, *parts, mask, **options)[0][0])
        output = torch.cat(outputs)
    return output.unflatten(0, (rows, tokens)), None


def _own_attention(own: str, module: nn.Module) -> Callable[..., tuple[Tensor, Tensor | None]]:
    if own == "eager":  # That is in no registry: each model's file has its own.
        return sys.modules[type(module).__module__].eager_attention_forward
    return AttentionInterface()[own]


def _is_plain(mask: _PackedMask, module: nn.Module, options: dict[str, Any]) -> bool:
    """Whether this is causal attention, at most with a sliding window, and nothing more."""
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    local_size = mask.local_size
    reaches_all = local_size is None or local_size >= max(mask.packing.lengths)
    return (
        is_causal
        and mask.is_causal_or_local
        and (reaches_all or local_size == options.get("sliding_window"))
        and not options.get("dropout")
        and all(options.get(name) is None for name in ("position_bias", "softcap", "s_aux"))
    )
