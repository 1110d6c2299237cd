"""Gives each block this rank's share of the tokens. All the rest of a model sees whole sequences.

So the model's own code embeds the tokens, counts positions and makes masks, and later pools, scales
logits and takes auxiliary losses, exactly as it does unsharded. From one block to the next goes a
`SplitTensor`, which is gathered once anything else uses it: as a rule, the last norm.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tsharded._compat import _modules
from tsharded.context_parallel import loss
from tsharded.context_parallel.arguments import (
    CACHES,
    RECORDED,
    RESULT,
    Path,
    as_call,
    by_name,
    map_with_paths,
    tensors_by_path,
)
from tsharded.context_parallel.attention import KEYWORD, AcrossRanks, TokensBefore, redirected
from tsharded.context_parallel.neighbours import Neighbours, Share
from tsharded.context_parallel.probe import BlockForm
from tsharded.context_parallel.randomness import own_random_numbers
from tsharded.context_parallel.select import Backbones
from tsharded.context_parallel.split_tensor import SplitTensor, gathered
from tsharded.hooks.module import state_of
from tsharded.hooks.policy import Method
from tsharded.interop import _transformers
from tsharded.interop.kv_cache import is_cache
from tsharded.pytree import items_of

_CALL = "_tsharded_context_parallel"
_UNFILLED = "_tsharded_unfilled"  # Marks a key-value cache that a split forward has left empty.


def apply(model: nn.Module, backbones: Backbones, neighbours: Neighbours) -> None:
    """Split the blocks of `backbones`. The modules must have their states."""
    call = vars(model)[_CALL] = _ModelCall(neighbours)
    for path, module in model.named_modules():
        is_above = any(f"{each}.".startswith(f"{path}.".lstrip(".")) for each in backbones)
        if is_above and _transformers.is_model(module):
            _surround(module, _Model(module, call, is_backbone=path in backbones))
            loss.share_out(module, call)
    for backbone, forms in backbones.items():
        inside: set[nn.Module] = set()
        for path, form in forms.items():
            block = model.get_submodule(path)
            if state_of(block) is None:  # The planner has skipped it.
                continue
            inside.update(block.modules())
            attentions = {model.get_submodule(name): key for name, key in form.attentions.items()}
            for attention, cache_keyword in attentions.items():
                _surround(attention, _Attention(attention, cache_keyword))
            _surround(block, _Block(block, path, form, list(attentions), call))
        for module in model.get_submodule(backbone).modules():
            if module not in inside and not _modules.own_children(module):
                _surround(module, _with_whole_inputs)


@contextmanager
def unsplit(model: nn.Module) -> Iterator[None]:
    """Within the block, have each rank compute all tokens of its own batch."""
    call: _ModelCall | None = vars(model).get(_CALL)
    with nullcontext() if call is None else call.running(may_split=False):
        yield


def _surround(module: nn.Module, outer: Any) -> None:
    state = state_of(module)
    if state is not None:
        state.surround(outer)


def _with_whole_inputs(name: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Call a layer outside the blocks, which may be fused or hooked, with plain tensors."""
    return method(*gathered(args), **gathered(kwargs))


@dataclass
class _ModelCall:
    """What the modules of one model know about its present call."""

    neighbours: Neighbours
    is_running: bool = False
    may_split: bool = True  # Of the latest call, once it has ended.
    unchecked: dict[str, Tensor] = field(default_factory=dict)  # The batch, until it is compared.
    share: Share | None = None  # While a backbone's blocks are being split.

    @contextmanager
    def running(self, may_split: bool) -> Iterator[None]:
        self.is_running = True
        self.may_split = may_split
        try:
            yield
        finally:
            self.is_running = False
            self.unchecked = {}


class _Model:
    """Surrounds a backbone, and each model of transformers around it."""

    def __init__(self, module: nn.Module, call: _ModelCall, is_backbone: bool) -> None:
        self._module = module
        self._call = call
        self._is_backbone = is_backbone

    def __call__(self, name: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        call = self._call
        if call.is_running:
            return self._run(name, method, args, kwargs)
        named = by_name(self._module, args, kwargs)
        runtime = call.neighbours.runtime
        # With all weights gathered, a rank may call the model on its own.
        is_alone = len(set(runtime.manually_gathered)) == len(runtime.units)
        may_split = not (name == "generate" or _needs_cache(named) or is_alone)
        if may_split:
            tensors = tensors_by_path(named).items()
            call.unchecked = {repr(path): tensor for path, tensor in tensors if tensor.ndim}
            if torch.is_grad_enabled():
                named = map_with_paths(self._with_whole_gradient, named)
                args, kwargs = as_call(self._module, named, len(args))
        with call.running(may_split):
            return self._run(name, method, args, kwargs)

    def _with_whole_gradient(self, _: Path, tensor: Tensor) -> Tensor:
        return self._call.neighbours.with_whole_gradient(tensor)

    def _run(self, name: str, method: Method, args: Any, kwargs: Any) -> Any:
        call = self._call
        if not (self._is_backbone and call.may_split) or call.share is not None:
            return method(*args, **kwargs)
        named = by_name(self._module, args, kwargs)
        if _wants_weights(self._module, named):  # They are of whole sequences and all heads.
            call.may_split = False
            return method(*args, **kwargs)
        if call.unchecked:
            call.neighbours.check_same(call.unchecked)
            call.unchecked = {}
        tokens = _length(named)
        if tokens < call.neighbours.axis.size:  # Each rank needs one.
            return method(*args, **kwargs)
        call.share = call.neighbours.share(tokens)
        try:
            output = gathered(method(*args, **kwargs))
        finally:
            call.share = None
        for _, value in items_of(output)[0]:
            if is_cache(value):
                vars(value)[_UNFILLED] = True
        return output


def _needs_cache(named: dict[str, Any]) -> bool:
    """Whether the caller will go on from this call's keys and values, which must then be whole."""
    caches = [named[name] for name in CACHES if named.get(name) is not None]
    if any(hasattr(cache, _UNFILLED) for cache in caches):
        raise ValueError(
            "this key-value cache is empty, since context_parallel split the forward that made it. "
            "Pass use_cache=True to that forward under torch.no_grad(), or call generate."
        )
    return bool(caches) or (bool(named.get("use_cache")) and not torch.is_grad_enabled())


def _length(named: dict[str, Any]) -> int:
    """Return the tokens in each sequence, or 0 if the model has not been given any."""
    if named.get("inputs_embeds") is not None:
        return named["inputs_embeds"].shape[-2]
    return 0 if named.get("input_ids") is None else named["input_ids"].shape[-1]


def _wants_weights(backbone: nn.Module, named: dict[str, Any]) -> bool:
    asked = named.get("output_attentions")
    return bool(getattr(backbone.config, "output_attentions", False) if asked is None else asked)


class _Block:
    """Surrounds a block, outside its hooks."""

    def __init__(
        self,
        block: nn.Module,
        path: str,
        form: BlockForm,
        attentions: list[nn.Module],
        call: _ModelCall,
    ) -> None:
        self._block = block
        self._path = path
        self._form = form
        self._attentions = attentions
        self._call = call

    def __call__(self, name: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        if KEYWORD in kwargs:  # It is being recomputed, from the arguments that it got below.
            with self._redirecting():
                return method(*args, **kwargs)
        share = self._call.share
        if share is None:
            return method(*args, **kwargs)

        wholes = by_name(self._block, args, kwargs)
        named = map_with_paths(self._own_tokens, wholes)
        named |= {key: None for key in CACHES if key in named}
        for_attention = {key: wholes[key] for key in ("position_ids",) if key in wholes}
        named[KEYWORD] = AcrossRanks(self._call.neighbours, share, for_attention)
        args, kwargs = as_call(self._block, named, len(args))

        recorded = _transformers.recorded_outputs()
        counts = {key: len(values) for key, values in recorded.items()}
        device = self._call.neighbours.axis.device
        may_draw = self._block.training and device.type != "meta"
        with (
            self._redirecting(),
            own_random_numbers(device, share.rank) if may_draw else nullcontext(),
        ):
            output = method(*args, **kwargs)

        # A recorded hidden state must be the very tensor that the blocks pass on, and be whole
        # before the next one takes its share. Otherwise it would have no gradient.
        given = tensors_by_path(wholes)
        known = {id(own): given[at] for at, own in tensors_by_path(named).items() if at in given}

        def as_recorded(path: Path, part: Tensor) -> Tensor:
            if id(part) not in known:
                known[id(part)] = self._as_whole(path, part)
            return gathered(known[id(part)]) if path[1] == "hidden_states" else known[id(part)]

        def as_result(path: Path, part: Tensor) -> Tensor:
            return known[id(part)] if id(part) in known else self._as_whole(path, part)

        for key, values in recorded.items():
            for index in range(counts[key], len(values)):
                values[index] = map_with_paths(as_recorded, values[index], (RECORDED, key))
        return map_with_paths(as_result, output, (RESULT,))

    @contextmanager
    def _redirecting(self) -> Iterator[None]:
        with ExitStack() as stack:
            for attention in self._attentions:
                stack.enter_context(redirected(attention))
            yield

    def _own_tokens(self, path: Path, tensor: Tensor) -> Tensor:
        share = self._call.share
        assert share is not None
        dim = self._form.dims.get(path)
        if dim is None:
            name = str(path[0])
            is_new = name not in self._form.arguments and "mask" not in name
            if is_new and tensor.is_floating_point() and tensor.ndim > 2:
                self._refuse(f"is given `{name}`, which a batch of token ids alone does not bring")
            return gathered(tensor)
        if tensor.shape[dim] % share.tokens:
            self._refuse(f"is given `{path[0]}` for other tokens than the model's {share.tokens}")
        if type(tensor) is SplitTensor:
            return tensor.own(dim, share)
        return self._call.neighbours.own(tensor, dim, share)

    def _as_whole(self, path: Path, part: Tensor) -> Tensor:
        share = self._call.share
        assert share is not None
        dim = self._form.dims.get(path)
        if dim is None or part.shape[dim] % share.size:
            self._refuse("has a result that it does not have for token ids alone")
        return SplitTensor.of(part, dim, share, self._call.neighbours)

    def _refuse(self, deed: str) -> NoReturn:
        raise ValueError(f"context_parallel cannot split this call: '{self._path}' {deed}.")


class _Attention:
    """Surrounds an attention, which transformers' checkpointing calls without its block."""

    def __init__(self, module: nn.Module, cache_keyword: str | None) -> None:
        self._module = module
        self._cache_keyword = cache_keyword

    def __call__(self, name: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        across_ranks: AcrossRanks | None = kwargs.get(KEYWORD)
        if across_ranks is None:
            return method(*args, **kwargs)
        if self._cache_keyword is not None:
            kwargs = {key: value for key, value in kwargs.items() if key not in CACHES}
            kwargs[self._cache_keyword] = TokensBefore(across_ranks.share.start)
        with redirected(self._module):
            return method(*args, **kwargs)
