"""Runs a module's own forward on a copy, and records what it does.

Note [Probing]
The copy is built from a `Blueprint`. Its children are stand-ins, which record their input and
return seeded noise. So a probe needs no matmul and no real weight, and takes milliseconds at any
width. `recognise.py` then checks that each recorded input is the expected function of the outputs
before it. Numbers alone would miss a clamp at a million, or a scale that starts at the 8,192nd
token. So a probe also refuses:

- any operator that the fused kernels have no counterpart for, before it runs. That covers random
  numbers, which leaves the random state alone, and branches on a tensor's values;
- any use of an argument or attribute that it has no value for, other than passing it on;
- a forward whose operators differ on the meta device, in the compute dtype, with one token or with
  two million;
- a forward that changes its module, or gives autograd a rule of its own.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import CellType, FunctionType
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from tsharded._compat import _autograd, _modules
from tsharded.fused.blueprint import (
    ATTENTION_REGISTRY,
    LAYER_INDEX,
    SCALARS,
    Blueprint,
    Child,
    Frozen,
    Hidden,
    Refusal,
    Role,
    Watch,
)
from tsharded.fused.calls import Call, Key, Kind, Rotation, Slot, Value
from tsharded.hooks.frames import holds
from tsharded.interop import _hub_kernels

T = TypeVar("T")

# The names of the events that are not calls of a child.
ATTEND = "<attention>"
UPDATE_CACHE = "<cache>"

_EAGER_ATTENTION = "eager_attention_forward"
_BATCH = 2
_TOKENS = 7
_MANY_TOKENS = 2_097_143  # A prime, so that no part of a sequence has a multiple of its elements.
_TOLERANCE = 1e-5

_QUERIES = {"shape", "size", "dtype", "ndim", "dim"}
_CASTS = {"to", "float", "type_as", "type", "contiguous"}
_VIEWS = {
    *("view", "reshape", "transpose", "permute", "unsqueeze", "flatten", "unflatten"),
    *("getitem", "chunk", "split", "cat", "stack"),
}
ARITHMETIC = frozenset({"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "neg"})


def in_new_thread(function: Callable[[], T]) -> T:
    """Call `function` away from the caller's autocast, grad mode, saved-tensor hooks and modes.

    torch keeps all of those for each thread. A probe may start in the middle of a forward.
    """
    with ThreadPoolExecutor(max_workers=1) as pool:
        return pool.submit(function).result()


def agree(actual: object, expected: Tensor) -> bool:
    """Whether `actual` equals `expected` to fp32's rounding, judging each row by its own size."""
    if type(actual) is not Tensor or actual.shape != expected.shape:
        return False
    error = (actual - expected).abs().amax(-1)
    return bool((error <= _TOLERANCE * expected.abs().amax(-1)).all())


class _Opaque:
    """Stands for a value that the forward may pass on, but not look at."""

    def __init__(self, name: object) -> None:
        self._name = name

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise Refusal(f"uses `{self._name}` in a way that the fused kernels do not")

    __getattr__ = __call__ = __bool__ = __eq__ = __hash__ = __len__ = __iter__ = _refuse
    __getitem__ = __index__ = __float__ = __add__ = __radd__ = __mul__ = __rmul__ = _refuse
    __sub__ = __rsub__ = __truediv__ = __floordiv__ = __mod__ = __lt__ = __gt__ = _refuse
    __class__ = property(_refuse)  # type: ignore[assignment]  # `isinstance` reads it.


class _CallableOpaque(_Opaque):
    """Stands for a module that the forward may call, but not ask for its class or attributes."""

    def __init__(self, name: object, call: Callable[..., object]) -> None:
        super().__init__(name)
        self._call = call

    def __call__(self, *args: object, **kwargs: object) -> object:  # type: ignore[override]
        return self._call(*args, **kwargs)


class Event(NamedTuple):
    """A call of a stand-in. The forward gets a copy of `output`, which it may clamp in place."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any

    @property
    def only_input(self) -> Tensor | None:
        is_simple = len(self.args) == 1 and not self.kwargs and type(self.args[0]) is Tensor
        return self.args[0] if is_simple else None


class Operator(NamedTuple):
    name: str
    numbers: tuple[float, ...]  # Its arguments that are Python numbers, such as an epsilon.


class _Recorder(TorchFunctionMode):
    """Records the operators of a forward, and stops it before any that is not `allowed`."""

    def __init__(self, allowed: frozenset[str], tokens: int) -> None:
        super().__init__()
        self.operators: list[Operator] = []
        self._allowed = allowed
        self._tokens = tokens
        self._grad_enabled = torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name.startswith("__"):
            name = name.strip("_")
        if name in _QUERIES:
            return func(*args, **kwargs)
        if name == "dropout" and (kwargs["p"] == 0 or not kwargs["training"]):
            return args[0]
        if not (name in self._allowed or name in _VIEWS or name in _CASTS):
            raise Refusal(f"runs `{name}`, which the fused kernels do not")
        if torch.is_grad_enabled() != self._grad_enabled:
            raise Refusal(f"hides `{name}` from autograd")
        if name in _VIEWS:
            self.operators.append(Operator(name, ()))
        elif name not in _CASTS:
            numbers = [value for value in (*args, *kwargs.values()) if type(value) is not bool]
            numbers = [float(value) for value in numbers if isinstance(value, int | float)]
            self.operators.append(Operator(name, tuple(numbers)))
        result = func(*args, **kwargs)
        for tensor in result if isinstance(result, tuple) else (result,):
            is_activation = tensor.ndim > 1
            if self._tokens == _MANY_TOKENS and is_activation and tensor.numel() % self._tokens:
                raise Refusal("treats some positions differently from others")
        return result


class Run:
    """One forward of a copy of a module. See Note [Probing]."""

    def __init__(
        self,
        blueprint: Blueprint,
        call: Call,
        allowed: frozenset[str],
        meta_tokens: int | None = None,
        weight_dtype: torch.dtype | None = None,
    ) -> None:
        """Run in fp32 on the CPU, or given `meta_tokens`, in the call's dtype on no device."""
        self.events: list[Event] = []
        self.roles = {name: child.role for name, child in blueprint.children}
        # Returns the real attention function, as the forward looked it up.
        self.find_attention: Callable[[], Callable[..., Any]] | None = None
        self.angles: tuple[Tensor, ...] = ()  # The cos and sin that it was given.
        self._is_meta = meta_tokens is not None
        self._dtype = call.dtype if self._is_meta else torch.float32
        self._weight_dtype = weight_dtype or self._dtype
        self._generator = torch.Generator().manual_seed(0)
        self._known: dict[int, tuple[Key, object]] = {}  # By id. It keeps the objects alive.
        self._state = Watch()

        tokens = meta_tokens or _TOKENS
        batch = 1 if tokens == 1 else _BATCH
        leading = (batch * tokens,) if call.ndim == 2 else (batch, tokens, *[3] * (call.ndim - 3))
        self.x = self._noise((*leading, call.width))
        self.module = self._copy(blueprint)
        given = {key: self._argument(key, kind) for key, kind in call.arguments}
        args = [value for key, value in given.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in given.items() if isinstance(key, str)}
        forward = self._with_attention_stand_in(getattr(blueprint.cls, blueprint.method))

        self._state.start()
        with _Recorder(allowed, tokens) as recorder:
            self.output = forward(self.module, *args, **kwargs)
        self.operators = recorder.operators
        if self._state.has_changed():
            raise Refusal("changes its own attributes in its forward")
        if _has_custom_backward(list(self.results())):
            raise Refusal("has an autograd function of its own")

    @property
    def numbers(self) -> list[float]:
        """The Python numbers that the forward computed with."""
        return list(dict.fromkeys(number for each in self.operators for number in each.numbers))

    def results(self) -> Iterator[Tensor]:
        """Yield the tensors that the forward returned, or gave to a stand-in."""
        values = list(self.output) if type(self.output) is tuple else [self.output]
        for event in self.events:
            values += [*event.args, *event.kwargs.values()]
        yield from (value for value in values if type(value) is Tensor)

    def name(self, key: Key, value: T) -> T:
        """Let templates refer to `value` as `key`."""
        self._known[id(value)] = key, value
        return value

    def template(self, value: Any) -> Hashable:
        """Return what `calls.fill` needs to rebuild `value` in a real call."""
        if id(value) in self._known:
            return Slot(self._known[id(value)][0])
        cls = type(value)
        if cls in (tuple, list, dict):
            items = value.items() if cls is dict else enumerate(value)
            return Frozen(cls, tuple((key, self.template(item)) for key, item in items))
        if not issubclass(cls, SCALARS):
            raise Refusal("passes on or returns a value that the fused kernels do not compute")
        return value

    def _noise(self, shape: Sequence[int]) -> Tensor:
        """Return activations whose rows range from far below any epsilon to far above any cap."""
        if self._is_meta:
            return torch.empty(shape, dtype=self._dtype, device="meta")
        sizes = torch.logspace(-6, 4, _BATCH * _TOKENS, dtype=torch.float32)
        rows = torch.arange(math.prod(shape[:-1])).view(*shape[:-1], 1)
        values = (self._normal(shape, torch.float32) + 0.25) * sizes[rows % len(sizes)]
        return values.requires_grad_()

    def _normal(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self._is_meta:
            return torch.empty(shape, dtype=dtype, device="meta")
        return torch.randn(shape, dtype=dtype, generator=self._generator)

    def _argument(self, key: Key, kind: Hashable) -> object:
        if kind is Kind.INPUT:
            return self.x.clone()
        if kind is Kind.OTHER:
            return self.name(key, _Opaque(key))
        if kind is Kind.CACHE:
            cache = _Opaque(key)
            vars(cache)["update"] = partial(self._update_cache, key)
            return self.name(key, cache)
        if isinstance(kind, Rotation):
            shape = (*self.x.shape[:-1], kind.size)
            cos = self.name(Value.COS, self._normal(shape, self._dtype))
            sin = self.name(Value.SIN, self._normal(shape, self._dtype))
            self.angles = cos, sin
            return self.name(key, self.angles)
        return kind

    def _copy(self, blueprint: Blueprint) -> nn.Module:
        module = object.__new__(blueprint.cls)
        nn.Module.__init__(module)
        own = vars(module)
        for name, value in blueprint.attributes:
            own[name] = self._thaw(name, value)
        if type(own.get(LAYER_INDEX)) is _Opaque:
            self.name(Value.LAYER_INDEX, own[LAYER_INDEX])
        for name, shape in blueprint.parameters:
            if shape is None:
                own[name] = None
            elif blueprint.children:
                own[name] = _Opaque(name)
            else:
                own[name] = self._normal(shape, self._weight_dtype).requires_grad_()
        for name, child in blueprint.children:
            if child.role is Role.MIXTURE:  # Blocks tell it from a dense MLP by `isinstance`.
                own[name] = _CallableOpaque(name, partial(self._call_child, name, child))
            elif child.blueprint is None:
                own[name] = partial(self._call_child, name, child)
            else:
                own[name] = partial(child.blueprint.cls.forward, self._copy(child.blueprint))
        own["gradient_checkpointing"] = False
        self._state.add(module, own.values())
        for registered in (_modules.own_buffers(module), _modules.own_children(module)):
            self._state.add(registered, registered.values())
        return module

    def _thaw(self, name: object, value: Hashable) -> Any:
        if value is Hidden.VALUE:
            return _Opaque(name)
        if not isinstance(value, Frozen):
            return value
        items: dict[Any, Any] = {key: self._thaw(name, item) for key, item in value.items}
        if value.cls is partial:
            return partial(items.pop("func"), **items)
        if issubclass(value.cls, list | tuple):
            sequence = value.cls(items.values())
            self._state.add(sequence, sequence)
            return sequence
        if value.cls is dict:
            self._state.add(items, items.values())
            return items
        config: object = object.__new__(value.cls)
        vars(config).update(items)
        self._state.add(config, vars(config).values())
        return config

    def _call_child(self, name: str, child: Child, /, *args: Any, **kwargs: Any) -> object:
        if child.role is Role.OTHER:
            raise Refusal(
                f"has a part, `{name}`, that is no attention, MLP, stacked experts or norm"
            )
        x = args[0] if args else kwargs["hidden_states"]
        with _autograd.no_function_modes():
            output = self._noise((*x.shape[:-1], child.outputs or x.shape[-1]))
            returned = output.clone()
        self.events.append(Event(name, args, kwargs, output))
        if child.role is Role.ATTENTION:
            return returned, self.name(Value.WEIGHTS, _Opaque("the attention weights"))
        return (returned, _Opaque("the router's scores")) if child.returns_pair else returned

    def _update_cache(self, key: Key, k: Tensor, v: Tensor, /, *args: Any, **kwargs: Any) -> object:
        with _autograd.no_function_modes():
            output = self._noise(k.shape), self._noise(v.shape)
            returned = tuple(map(torch.clone, output))
        self.events.append(Event(UPDATE_CACHE, (key, k, v, *args), kwargs, output))
        return returned

    def _attend(
        self, find: Callable[[], Callable[..., Any]], /, *args: Any, **kwargs: Any
    ) -> object:
        self.find_attention = find
        _, q, _, v, *_ = args
        with _autograd.no_function_modes():
            batch, heads, tokens, _ = q.shape
            output = self._noise((batch, tokens, heads, v.shape[-1]))
            returned = output.clone()
        self.events.append(Event(ATTEND, args, kwargs, output))
        return returned, self.name(Value.WEIGHTS, _Opaque("the attention weights"))

    def _with_attention_stand_in(self, function: Any) -> Callable[..., Any]:
        """Copy a forward and its decorators, with globals in which attention is a stand-in."""
        if not isinstance(function, FunctionType):
            return function
        namespace = function.__globals__
        cells = function.__closure__
        inner = getattr(function, "__wrapped__", None)
        if _hub_kernels.is_decorator(function):
            return self._with_attention_stand_in(inner)
        if inner is not None:
            cells = tuple(
                CellType(self._with_attention_stand_in(inner)) if holds(cell, inner) else cell
                for cell in cells or ()
            )
        elif ATTENTION_REGISTRY in function.__code__.co_names:
            find_eager = partial(namespace.__getitem__, _EAGER_ATTENTION)
            stand_ins = {
                ATTENTION_REGISTRY: _Registry(namespace, self._attend),
                _EAGER_ATTENTION: partial(self._attend, find_eager),
            }
            # Calling a module would show the probe's tensors to global hooks.
            functions = {
                name: _hub_kernels.plain_function(namespace[name])
                for name in function.__code__.co_names
                if name in namespace
            }
            namespace = namespace | functions | stand_ins
        copy = FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy


class _Registry:
    """Stands in for transformers' `AttentionInterface`, and notes how to repeat each look-up."""

    def __init__(self, namespace: Mapping[str, Any], attend: Callable[..., object]) -> None:
        self._real = namespace[ATTENTION_REGISTRY]
        self._eager = namespace.get(_EAGER_ATTENTION)
        self._attend = attend

    def __getitem__(self, name: str) -> Callable[..., object]:
        return partial(self._attend, partial(self._real.__getitem__, name))

    def get_interface(self, name: str, default: object) -> Callable[..., object]:
        if isinstance(default, partial) and default.func == self._attend:
            default = self._eager
        return partial(self._attend, partial(self._real.get_interface, name, default))


def _has_custom_backward(tensors: list[Tensor]) -> bool:
    pending = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        node = pending.pop()
        if isinstance(node, BackwardCFunction):
            return True
        if node is not None and node not in seen:
            seen.add(node)
            pending += (source for source, _ in node.next_functions)
    return False


def check_other_lengths(
    run: Run,
    blueprint: Blueprint,
    call: Call,
    allowed: frozenset[str],
    templates: Callable[[Run], object] = lambda run: None,
) -> None:
    """Refuse a forward that does not do as in `run` at other lengths, and in the compute dtype.

    `templates` returns whatever else of a run must not differ.
    """
    for tokens, grad_enabled in ((1, False), (_MANY_TOKENS, True)):
        with torch.set_grad_enabled(grad_enabled):
            other = Run(blueprint, call, allowed, tokens)
        if (
            other.operators != run.operators
            or [event.name for event in other.events] != [event.name for event in run.events]
            or templates(other) != templates(run)
        ):
            raise Refusal("computes differently at another length, dtype or grad mode")
        if any(tensor.dtype != call.dtype for tensor in other.results()):
            raise Refusal(f"has results that are not in {call.dtype}")
