"""Runs the model's own attention on whole sequences, for a share of the heads (Ulysses).

One all-to-all turns this rank's tokens of all heads of q, k and v into all tokens of its own heads,
and another turns the result back. In between, masks, windows, caps and packing are as unsharded.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tsharded._compat import _modules
from tsharded.context_parallel.neighbours import Neighbours, Share
from tsharded.interop import _transformers

# The keyword under which a block is given an `Attend`. It passes that on to its attention function
# with its other keywords, also when it is recomputed in backward.
KEYWORD = "context_parallel"
SINKS = "s_aux"  # transformers' keyword for attention sinks, of which each head has one.

# Takes the model's own attention function, and then that function's arguments.
Attend = Callable[..., tuple[Tensor, None]]

_PREFIX = "context_parallel_"


class KeywordLost(RuntimeError):
    """A block has called its attention function without `KEYWORD`."""


@contextmanager
def redirected(attention: nn.Module) -> Iterator[None]:
    """Within the block, have `attention` look up the function that calls an `Attend`.

    Outside it, the config names the model's own attention, for its masks and for the user.
    """
    own = _transformers.attention_of(attention)
    with _transformers.using_attention(attention, _registered(own)):
        yield


@cache
def _registered(own: str | None) -> str:
    if own is not None and own.startswith(_PREFIX):
        return own
    from transformers import AttentionInterface

    def attend(module: nn.Module, /, *args: Any, **options: Any) -> Any:
        function = _own_function(own, module)
        across_ranks = options.pop(KEYWORD, None)
        if across_ranks is None:
            raise KeywordLost(
                f"{type(module).__name__} does not pass its block's keywords on to its attention "
                "function, which context_parallel relies on."
            )
        with _transformers.using_attention(module, own):
            return across_ranks(function, module, *args, **options)

    # transformers' models look for "flash" in the name.
    name = f"{_PREFIX}{own}"
    AttentionInterface.register(name, attend)
    return name


def _own_function(own: str | None, module: nn.Module) -> Callable[..., Any]:
    """Look the function up as the module does. The eager one is in no registry, but in its file."""
    for cls in type(module).__mro__:
        names = getattr(inspect.unwrap(vars(cls).get("forward", len)), "__globals__", {})
        if "ALL_ATTENTION_FUNCTIONS" in names:
            eager = names.get("eager_attention_forward")
            return names["ALL_ATTENTION_FUNCTIONS"].get_interface(own, eager)
    raise RuntimeError(f"{type(module).__name__} has no attention that context_parallel can find.")


@dataclass(frozen=True)
class HeadDeal:
    """Deals heads out evenly. Key heads are repeated where ranks share one, and zeros fill up."""

    heads: int
    key_heads: int
    ranks: int

    @property
    def each(self) -> int:
        """The query heads of one rank."""
        return -(-self.heads // self.ranks)

    @property
    def group(self) -> int:
        """How many of one rank's query heads share a key head."""
        return math.gcd(self.each, self.heads // self.key_heads)

    def queries(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """Split the heads in `dim` into two dimensions: the ranks, and each one's heads."""
        return self._split(tensor, dim, self.each)

    def keys(self, tensor: Tensor) -> Tensor:
        """As `queries`, for keys or values."""
        repeats = self.heads // self.key_heads // self.group
        if repeats > 1:
            tensor = tensor.unsqueeze(2).expand(-1, -1, repeats, -1, -1).flatten(1, 2)
        return self._split(tensor, 1, self.each // self.group)

    def _split(self, tensor: Tensor, dim: int, each: int) -> Tensor:
        missing = self.ranks * each - tensor.shape[dim]
        if missing:
            tensor = F.pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [0, missing])
        return tensor.unflatten(dim, (self.ranks, each))

    def attend(
        self,
        rank: int,
        function: Callable[..., Any],
        module: nn.Module,
        parts: list[Tensor],
        mask: Any,
        options: Mapping[str, Any],
    ) -> Tensor:
        """Call `function` on `parts`, which are q, k and v for the heads of `rank`."""
        options = dict(options)
        if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[1] > 1:
            mask = self.queries(mask)[:, rank]
        # Attention functions read these from the module, so they get a copy of it.
        attributes: dict[str, Any] = {"num_key_value_groups": self.group}
        sinks = options.get(SINKS)
        if sinks is not None:
            options[SINKS] = self.queries(sinks, dim=0)[rank]
            parameters = _modules.own_parameters(module).items()
            attributes |= {name: options[SINKS] for name, param in parameters if param is sinks}
        with_own_heads = object.__new__(type(module))
        vars(with_own_heads).update(vars(module), **attributes)
        output, _ = function(with_own_heads, *parts, mask, **options)
        return output


class AcrossRanks:
    """The `Attend` of one call of a block."""

    __slots__ = ("_neighbours", "_wholes", "share")

    def __init__(self, neighbours: Neighbours, share: Share, wholes: Mapping[str, Any]) -> None:
        """`wholes` are arguments of which the block got a share, and attention needs all."""
        self.share = share
        self._neighbours = neighbours
        self._wholes = wholes

    def __call__(
        self,
        function: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """Take [batch, heads, own tokens, size], and return [batch, own tokens, heads, size]."""
        share = self.share
        deal = HeadDeal(query.shape[1], key.shape[1], share.ranks)
        dealt = [deal.queries(query), deal.keys(key), deal.keys(value)]
        to_each = [share.size] * share.ranks

        # Tokens come first, so that the neighbours' rows arrive as whole sequences.
        columns = [part.permute(1, 3, 0, 2, 4).flatten(3) for part in dealt]
        rows = torch.cat(columns, dim=3).flatten(0, 1)
        widths = [each.shape[3] for each in columns]
        forms = [(part.shape[4], part.dtype) for part in dealt]
        del dealt, columns
        rows = self._neighbours.all_to_all(rows, to_each, share.sizes)
        parts = [
            part.unflatten(2, (-1, size)).permute(1, 2, 0, 3).to(dtype)
            for part, (size, dtype) in zip(rows.split(widths, dim=2), forms, strict=True)
        ]

        options |= {name: whole for name, whole in self._wholes.items() if name in options}
        output = deal.attend(share.rank, function, module, parts, attention_mask, options)

        rows = self._neighbours.all_to_all(output.transpose(0, 1), share.sizes, to_each)
        output = rows.unflatten(0, (share.ranks, share.size)).permute(2, 1, 0, 3, 4).flatten(2, 3)
        if output.shape[2] > deal.heads:
            output = output[:, :, : deal.heads]
        return output.contiguous(), None


class TokensBefore:
    """Stands in for the key-value cache of an attention that counts positions from its length.

    Llama 4 scales its queries by such positions. Without this, each share would start at 0.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.was_asked = False

    def get_seq_length(self, *_: object, **__: object) -> int:
        self.was_asked = True
        return self.count

    def update(self, key: Tensor, value: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        return key, value
