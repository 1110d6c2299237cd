"""Finds out whether a model's blocks can run on a share of the tokens, by trying it on a copy.

Note [Probing for other ways to mix tokens]
Attention is replaced by a function of each token's own q, k and v. Then a block that mixes tokens
nowhere else gives, for a share of its input, that share of its output. So the copy runs twice:
whole, which also shows which arguments have a dimension of tokens, and with each block on the
middle third. A recurrence, a convolution, pooling or another attention makes the two differ.
A limit that only long sequences reach would not, so counting or ranking tokens is refused too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tsharded._compat import _dispatch, _modules
from tsharded.context_parallel.arguments import (
    CACHES,
    RECORDED,
    RESULT,
    Path,
    as_call,
    by_name,
    map_with_paths,
    parameters_of,
    tensors_by_path,
)
from tsharded.context_parallel.attention import (
    KEYWORD,
    SINKS,
    HeadDeal,
    KeywordLost,
    TokensBefore,
    redirected,
)
from tsharded.context_parallel.neighbours import Share
from tsharded.context_parallel.stand_in import StandIn
from tsharded.interop import _transformers
from tsharded.params.auto_units import all_blocks

# Both lengths are primes that no model has as a width, or as its number of heads or experts.
_SHARE = Share(tokens=23, rank=1, ranks=3)
_BATCH = 2
_TOKEN_SIZES = (_SHARE.tokens, _BATCH * _SHARE.tokens)
_EARLIER_TOKENS = 1_000_000  # For an attention that counts positions by its cache.
_TOLERANCE = 2e-5  # Of a tensor's largest element.
_COUNTING = ("cumsum", "topk", "kthvalue")
_NO_ATTENTION = "does not mix its tokens through transformers' AttentionInterface"


class Refusal(Exception):
    """Says why a model cannot be split. It starts with the module that is the cause."""


@dataclass
class BlockForm:
    """What the probe has seen of a block. Modules go by their paths in the model."""

    dims: dict[Path, int] = field(default_factory=dict)  # Of the tokens, counted from the last.
    arguments: set[str] = field(default_factory=set)  # The names of those that were not None.
    # Each module that attends. If it counts positions by its cache, the keyword for that.
    attentions: dict[str, str | None] = field(default_factory=dict)


def probe(backbone: nn.Module, path: str) -> dict[str, BlockForm]:
    """Return the blocks that `backbone` calls for a text. `path` is its own.

    Raises:
        Refusal: One of them cannot run on a share of the tokens.
    """
    # torch keeps the caller's autocast, default device and modes for each thread.
    with ThreadPoolExecutor(max_workers=1) as pool:
        return pool.submit(lambda: _Probe(backbone, path).run()).result()


class _Probe(StandIn):
    def __init__(self, backbone: nn.Module, path: str) -> None:
        super().__init__(backbone)
        self._paths = {module: name for name, module in self.model.named_modules(prefix=path)}
        self._forms: dict[nn.Module, BlockForm] = defaultdict(BlockForm)
        self._calls: list[tuple[Any, dict[Path, Tensor]]] = []  # Each block's whole results.
        self._shared: dict[int, object] = {}  # Containers in which blocks leave things for others.
        self._running: list[nn.Module] = []  # A block, and the modules in it that it has entered.
        self._masks: list[Tensor] = []  # Among the running block's arguments.
        self._share: Share | None = None  # In the second run.
        self._checked: set[object] = set()

    def run(self) -> dict[str, BlockForm]:
        # A list of single layers, such as Gemma 3n's projections, is not worth an exchange.
        for block in filter(_modules.own_children, all_blocks(self.model)):
            for module in block.modules():
                if module is block or _modules.own_children(module):
                    call = self._call_block if module is block else self._call_part
                    own_call = getattr(module, _modules.CALL_METHOD)
                    vars(module)[_modules.CALL_METHOD] = partial(call, module, own_call)
        tokens = torch.randint(4, 24, (_BATCH, _SHARE.tokens), generator=self._generator)
        padding = torch.ones_like(tokens)
        padding[0, -1] = 0  # Without any, a model may make no mask.
        keys = [key for key in _transformers.recordable(self.model) if "attentions" not in key]
        flags = {f"output_{key}": True for key in keys} | {"use_cache": False}
        with torch.random.fork_rng(devices=[]), torch.no_grad(), self:
            for self._share in (None, _SHARE):
                try:
                    self.model(input_ids=tokens, attention_mask=padding, **flags)
                except Refusal:
                    raise
                except Exception as error:  # The model's code may raise anything.
                    raise self._explain(error) from error
        return {self._paths[block]: form for block, form in self._forms.items()}

    def _explain(self, error: Exception) -> Refusal:
        if isinstance(error, AttributeError) and isinstance(error.obj, TokensBefore):
            return self._refusal("mixes tokens outside attention, with a state that it would cache")
        if isinstance(error, KeywordLost):
            return self._refusal("is not given its block's keywords, or does not pass them on")
        first_line = str(error).strip().partition("\n")[0]
        given = "a share of the tokens" if self._running else "token ids alone"
        return self._refusal(f"does not run on {given} ({type(error).__name__}: {first_line})")

    def _refusal(self, reason: str, module: nn.Module | None = None) -> Refusal:
        if module is None:
            module = self._running[-1] if self._running else self.model
        if self._running and not any(map(_transformers.looks_up_attention, self.model.modules())):
            module = self._running[0]
            reason = f"{_NO_ATTENTION}. Its parts are {_part_names(module)}"
        path = self._paths[module]
        name = type(module).__name__
        return Refusal(f"'{path}' ({name}) {reason}" if path else f"{name} {reason}")

    def __torch_dispatch__(
        self, func: _dispatch.Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._running and self._share is None and _counts_tokens(func, args, kwargs or {}):
            name = func.overloadpacket.__name__
            raise self._refusal(f"mixes tokens outside attention, by `{name}` over them")
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _call_block(
        self, block: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        named = by_name(block, args, kwargs)
        form = self._forms[block]
        self._running = [block]
        if self._share is None:
            self._note_arguments(form, named)
        else:
            named = map_with_paths(partial(_share_of, form), named)
        self._masks = [each for name, each in named.items() if "mask" in name]
        args, kwargs = as_call(block, named | {KEYWORD: self._attend}, len(args))

        recorded = _transformers.recorded_outputs()
        counts = {key: len(values) for key, values in recorded.items()}
        with self._redirecting(block):
            output = call(*args, **kwargs)
        results = tensors_by_path(output, (RESULT,))
        for key, values in recorded.items():
            for value in values[counts[key] :]:
                results |= tensors_by_path(value, (RECORDED, key))

        if self._share is None:
            form.dims |= {path: self._result_dim(path, each) for path, each in results.items()}
            # The next block may write to its input.
            self._calls.append(map_with_paths(lambda _, each: each.clone(), (output, results)))
        else:
            output, wholes = self._calls.pop(0)
            if not all(
                _agree(results[path], _share_of(form, path, wholes[path])) for path in wholes
            ):
                raise self._refusal(
                    "mixes tokens outside attention, or counts their positions itself. Its parts "
                    f"are {_part_names(block)}"
                )
        self._running = []
        return output

    @contextmanager
    def _redirecting(self, block: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for module in block.modules():
                if _transformers.has_attention_setting(module):
                    stack.enter_context(redirected(module))
            yield

    def _call_part(
        self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Offer an attention that has no cache one that only counts the tokens before."""
        form = self._forms[self._running[0]]
        before = TokensBefore(_EARLIER_TOKENS + (self._share.start if self._share else 0))
        keyword = _cache_keyword(module)
        if keyword and keyword not in parameters_of(module)[: len(args)]:
            kwargs = {name: value for name, value in kwargs.items() if name not in CACHES}
            kwargs[keyword] = before
        self._running.append(module)
        output = call(*args, **kwargs)
        self._running.pop()
        if before.was_asked:
            form.attentions[self._paths[module]] = keyword
        return output

    def _note_arguments(self, form: BlockForm, named: dict[str, Any]) -> None:
        form.arguments |= {name for name, value in named.items() if value is not None}
        for name, value in named.items():
            if hasattr(value, "keys") and not value:
                self._shared[id(value)] = value
            if "mask" not in name and id(value) not in self._shared:
                for path, tensor in tensors_by_path(value, (name,)).items():
                    if len(dims := _token_dims(tensor)) == 1:
                        form.dims[path] = dims[0]

    def _result_dim(self, path: Path, tensor: Tensor) -> int:
        dims = _token_dims(tensor)
        if len(dims) != 1:
            what = "a result" if path[0] == RESULT else f"`{path[1]}`"
            raise self._refusal(f"has {what} that is not one value for each token")
        return dims[0]

    def _attend(
        self,
        function: Callable[..., Any],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """The `Attend` of the probe."""
        form = self._forms[self._running[0]]
        form.attentions.setdefault(self._paths[module], None)
        tokens = _SHARE.tokens if self._share is None else _SHARE.size
        parts = [query, key, value]
        if any(part.ndim != 4 or part.shape[2] != tokens for part in parts):
            raise self._refusal("attends to something other than the tokens of its input", module)
        given = tensors_by_path(self._masks).values()
        if attention_mask is not None and not any(attention_mask is mask for mask in given):
            raise self._refusal("makes an attention mask of its own", module)
        for name, option in options.items():
            if tensors_by_path(option) and name != SINKS and not _is_position_ids(name, form):
                raise self._refusal(f"gives its attention function a tensor, `{name}`", module)
        kind = (type(module), query.shape, key.shape, value.shape)
        if self._share is None and kind not in self._checked:
            self._checked.add(kind)
            self._check_heads(function, module, parts, attention_mask, options)

        group = query.shape[1] // key.shape[1]
        keys = _summary(key).repeat_interleave(group, dim=1)
        output = value.repeat_interleave(group, dim=1) + _summary(query) + keys
        return output.transpose(1, 2).contiguous(), None

    def _check_heads(
        self,
        function: Callable[..., Any],
        module: nn.Module,
        parts: list[Tensor],
        mask: Any,
        options: dict[str, Any],
    ) -> None:
        """Refuse an attention function that does not take each head on its own."""
        query, key, value = parts
        expected, _ = function(module, *parts, mask, **options)
        deal = HeadDeal(query.shape[1], key.shape[1], ranks=3)
        dealt = [deal.queries(query), deal.keys(key), deal.keys(value)]
        outputs = [
            deal.attend(rank, function, module, [each[:, rank] for each in dealt], mask, options)
            for rank in range(deal.ranks)
        ]
        if not _agree(torch.cat(outputs, dim=2)[:, :, : deal.heads], expected):
            raise self._refusal("has an attention function that mixes its heads", module)


def _counts_tokens(func: _dispatch.Operator, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this could fill an expert's capacity, choose keys, or find a sequence's length."""
    if func is _dispatch.aten.max.default:
        return bool(_token_dims(args[0]))
    if func.overloadpacket.__name__ not in _COUNTING or not args[0].ndim:
        return False
    dim = _dispatch.named_arguments(func, args, kwargs).get("dim", -1)
    return args[0].shape[dim] in _TOKEN_SIZES


def _cache_keyword(module: nn.Module) -> str | None:
    if not _transformers.looks_up_attention(module):
        return None
    return next((name for name in parameters_of(module) if name in CACHES), None)


def _is_position_ids(name: str, form: BlockForm) -> bool:
    return name == "position_ids" and name in form.arguments


def _token_dims(tensor: Tensor) -> list[int]:
    return [dim for dim in range(-tensor.ndim, 0) if tensor.shape[dim] in _TOKEN_SIZES]


def _share_of(form: BlockForm, path: Path, tensor: Tensor) -> Tensor:
    return _SHARE.of(tensor, form.dims[path]) if path in form.dims else tensor


def _summary(heads: Tensor) -> Tensor:
    """One number for each head of each token, which any change to it moves."""
    size = heads.shape[-1]
    return (heads * torch.arange(size).cos()).sum(-1, keepdim=True) / size**0.5


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    error = (actual.double() - expected.double()).abs().amax()
    return bool(error <= _TOLERANCE * expected.double().abs().amax())


def _part_names(block: nn.Module) -> str:
    return ", ".join(dict.fromkeys(type(child).__name__ for child in block.children()))
