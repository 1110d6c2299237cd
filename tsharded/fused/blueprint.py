"""Describes a module by all that its forward can depend on, and notices when any of that changes.

A `Blueprint` is hashable and holds no tensor. A probe builds its copy of the module from one, so
modules with equal blueprints compute alike and share a probe. A `Watch` holds the places that the
blueprint was read from.
"""

import dis
import inspect
import logging
import operator
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache, partial
from itertools import chain
from types import CellType, CodeType, FunctionType, ModuleType
from typing import NamedTuple, Self

import torch
from torch import nn
from torch.nn.utils import parametrize

from tsharded._compat import _modules
from tsharded._compat.foreign import foreign_classes
from tsharded.interop import _experts, _hub_kernels

# The global through which transformers' attention modules find their attention function.
ATTENTION_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
LAYER_INDEX = "layer_idx"

SCALARS = (type(None), bool, int, float, str, torch.dtype)

_LIBRARIES = ("torch", "transformers", "math", "builtins")
# The decorators from these modules rename deprecated arguments, and apply activation checkpointing.
_KNOWN_DECORATORS = ("transformers.utils.deprecation", "transformers.modeling_layers")
_LONGEST_CONTAINER = 256  # A config may name thousands of labels, which no block reads.


class Refusal(Exception):
    """Says why a module cannot be fused. The message continues a sentence about the module."""


class Role(Enum):
    """What a module may be, going by its structure alone. Only a probe can confirm it."""

    LINEAR = auto()  # Also an adapter around a linear layer.
    DROPOUT = auto()
    NORM = auto()
    FUNCTION = auto()  # It has no parameters or children: an activation, or a norm without weights.
    MLP = auto()
    MIXTURE = auto()  # It holds stacked experts, and perhaps a router and shared experts.
    ATTENTION = auto()
    BLOCK = auto()
    OTHER = auto()


def role_of(module: nn.Module) -> Role:
    if all(type(vars(module).get(name)) is int for name in ("in_features", "out_features")):
        return Role.LINEAR
    if type(module) is nn.Dropout:
        return Role.DROPOUT
    roles = [role_of(child) for child in module.children()]
    if not roles:
        names = {name for name, _ in module.named_parameters()}
        if not names:
            return Role.FUNCTION
        return Role.NORM if names in ({"weight"}, {"weight", "bias"}) else Role.OTHER
    if Role.ATTENTION in roles:
        return Role.BLOCK
    if any(map(_experts.is_experts, module.modules())):
        return Role.MIXTURE
    if roles.count(Role.LINEAR) < 2:
        return Role.OTHER
    forward = inspect.unwrap(type(module).forward)
    if isinstance(forward, FunctionType) and ATTENTION_REGISTRY in forward.__code__.co_names:
        return Role.ATTENTION
    is_mlp = set(roles) <= {Role.LINEAR, Role.FUNCTION, Role.DROPOUT}
    return Role.MLP if is_mlp else Role.OTHER


class Watch:
    """Tells, in a few microseconds, whether some places still hold the objects that they held."""

    def __init__(self) -> None:
        self._containers: dict[int, Iterable[object]] = {}  # Live views, by their owners' ids.
        self._namespaces: list[dict[str, object]] = []
        self._names: list[str] = []
        self._cells: list[CellType] = []
        self._instances: list[object] = []
        self._held: list[object] = []

    def add(self, owner: object, values: Iterable[object]) -> None:
        """Watch `values`, which is a list or a live view of a dict."""
        self._containers.setdefault(id(owner), values)

    def add_global(self, namespace: dict[str, object], name: str) -> None:
        self._namespaces.append(namespace)
        self._names.append(name)

    def add_cell(self, cell: CellType) -> None:
        self._cells.append(cell)

    def add_class_of(self, instance: object) -> None:
        """Watch for an assignment to `instance.__class__`."""
        self._instances.append(instance)

    def start(self) -> None:
        self._held = self._read()

    def has_changed(self) -> bool:
        now = self._read()
        return len(now) != len(self._held) or not all(map(operator.is_, now, self._held))

    def _read(self) -> list[object]:
        return [
            *chain.from_iterable(self._containers.values()),
            *map(dict.get, self._namespaces, self._names),
            *[cell.cell_contents for cell in self._cells],
            *map(type, self._instances),
        ]


class Frozen(NamedTuple):
    """A container, a config or a `partial` in hashable form."""

    cls: type
    items: tuple[tuple[Hashable, Hashable], ...]


class Hidden(Enum):
    """A value that a blueprint leaves out. A probe refuses a forward that uses one."""

    VALUE = auto()


class Child(NamedTuple):
    role: Role
    outputs: int | None = None  # Of a linear layer.
    returns_pair: bool = False  # Of a mixture: whether its router's scores follow its output.
    blueprint: "Blueprint | None" = None  # Of an MLP's activation, whose own code the probe runs.


@dataclass(frozen=True)
class Blueprint:
    cls: type[nn.Module]
    code: tuple[Hashable, ...]  # The functions and constants that its forward can reach.
    attributes: tuple[tuple[str, Hashable], ...]
    parameters: tuple[tuple[str, tuple[int, ...] | None], ...]  # Their shapes.
    children: tuple[tuple[str, Child], ...]
    method: str = "forward"  # The one that a probe runs.

    @classmethod
    def of(cls, module: nn.Module, watch: Watch) -> Self:
        """Describe `module`, and add all that the description depends on to `watch`."""
        watch_module(module, watch)
        for function in _hub_kernels.own_functions(module):
            watch_module(function, watch)
            if "forward" in vars(function):
                raise Refusal("has been given a kernel by `kernelize`")
        code = _Code(type(module), "forward", watch)
        attributes = _attributes_of(module, code, watch)
        parameters = {
            name: None if param is None else tuple(param.shape)
            for name, param in _modules.own_parameters(module).items()
        }
        is_mlp = role_of(module) is Role.MLP
        children = {}
        for name, child in _modules.own_children(module).items():
            if child is None:
                attributes[name] = None
                continue
            role = role_of(child)
            if role is Role.LINEAR:
                children[name] = Child(role, outputs=child.out_features)
            elif is_mlp:
                children[name] = Child(role, blueprint=cls.of(child, watch))
            else:
                children[name] = Child(role)
        return cls(
            type(module),
            tuple(code.reached),
            tuple(attributes.items()),
            tuple(parameters.items()),
            tuple(children.items()),
        )

    @classmethod
    def of_method(cls, module: nn.Module, method: str, watch: Watch) -> Self:
        """Describe a method that may use the module's attributes and activations, but no weight."""
        watch_module(module, watch)
        if method in vars(module):
            raise Refusal(f"has had its `{method}` replaced")
        # PEFT parametrizes stacked weights, which gives their module a new class in each forward.
        own_class = parametrize.type_before_parametrizations(module)
        code = _Code(own_class, method, watch)
        attributes = _attributes_of(module, code, watch)
        attributes |= dict.fromkeys(_modules.own_parameters(module), Hidden.VALUE)
        children = []
        for name, child in module.named_children():
            if name in code.names and role_of(child) is Role.FUNCTION:
                children.append((name, Child(Role.FUNCTION, blueprint=cls.of(child, watch))))
            else:
                attributes[name] = Hidden.VALUE
        reached = tuple(code.reached)
        return cls(own_class, reached, tuple(attributes.items()), (), tuple(children), method)

    def without_layer_index(self) -> Self:
        """Hide the layer's index, which is all that most layers of a model differ in."""
        attributes = tuple(
            (name, Hidden.VALUE if name == LAYER_INDEX and type(value) is int else value)
            for name, value in self.attributes
        )
        return replace(self, attributes=attributes)


def _attributes_of(module: nn.Module, code: "_Code", watch: Watch) -> dict[str, Hashable]:
    attributes = {
        name: _freeze(value, watch) if name in code.names else Hidden.VALUE
        for name, value in _modules.own_attributes(module).items()
    }
    return attributes | dict.fromkeys(_modules.own_buffers(module), Hidden.VALUE)


def watch_module(module: nn.Module, watch: Watch) -> None:
    """Watch a module's attributes, its children, its class and the attributes of its classes."""
    children = _modules.own_children(module)
    watch.add_class_of(module)
    watch.add(module, vars(module).values())
    watch.add(children, children.values())
    for cls in _own_classes(type(module)):
        watch.add(cls, vars(cls).values())


def _own_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base not in nn.Module.__mro__]


def _freeze(value: object, watch: Watch) -> Hashable:
    if isinstance(value, SCALARS):
        return value
    if isinstance(value, list | tuple) and type(value) in (list, tuple, torch.Size):
        watch.add(value, value)
        return _freeze_items(type(value), dict(enumerate(value)), watch)
    if type(value) is dict:
        watch.add(value, value.values())
        return _freeze_items(dict, value, watch)
    if "PreTrainedConfig" in foreign_classes(value, "transformers"):
        watch.add(value, vars(value).values())
        return _freeze_items(type(value), vars(value), watch)
    if type(value) is partial and not value.args and _is_torch_function(value.func):
        return _freeze_items(partial, {"func": value.func, **value.keywords}, watch)
    return value if _is_torch_function(value) else Hidden.VALUE


def _freeze_items(
    cls: type, items: Mapping[str, object] | Mapping[int, object], watch: Watch
) -> Hashable:
    if len(items) > _LONGEST_CONTAINER:
        return Hidden.VALUE
    return Frozen(cls, tuple((key, _freeze(value, watch)) for key, value in items.items()))


def _package(name: str | None) -> str:
    return (name or "").partition(".")[0]


def _is_torch_function(value: object) -> bool:
    if isinstance(value, FunctionType):  # `wraps` copies `__module__`, but not the globals.
        is_wrapper = hasattr(value, "__wrapped__")
        return _package(value.__globals__.get("__name__")) == "torch" and not is_wrapper
    return inspect.isbuiltin(value) and _package(value.__module__) == "torch"


class _Code:
    """Walks the code that a class's forward can reach, and refuses any that has state of its own.

    A probe cannot see a forward append to a global list, or read a setting from another module that
    changes later. So apart from libraries, code may refer only to functions and constants.
    """

    def __init__(self, cls: type[nn.Module], method: str, watch: Watch) -> None:
        self.names = {"training"}  # Of the attributes that the code may read.
        self.reached: list[Hashable] = []
        self._classes = _own_classes(cls)
        self._watch = watch
        self._visit(method, getattr(cls, method))

    def _visit(self, name: str, value: object) -> None:
        if isinstance(value, property):
            value = value.fget
        elif isinstance(value, staticmethod | classmethod):
            value = value.__func__
        elif isinstance(value, nn.Module):
            watch_module(value, self._watch)
            value = _hub_kernels.plain_function(value)

        if isinstance(value, FunctionType):
            if value not in self.reached:
                self.reached.append(value)
                self._visit_function(name, value)
        elif isinstance(value, SCALARS) or _is_torch_function(value):
            self.reached.append(value)
        elif not (_is_from_library(value) or name in (ATTENTION_REGISTRY, "__class__")):
            raise Refusal(f"has code that uses `{name}`, whose behaviour a probe cannot check")

    def _visit_function(self, name: str, function: FunctionType) -> None:
        home = function.__globals__.get("__name__")
        inner = getattr(function, "__wrapped__", None)
        if inner is not None and (home in _KNOWN_DECORATORS or _hub_kernels.is_decorator(function)):
            self._visit(name, inner)
            return
        if inner is not None and _package(home) == "torch":
            raise Refusal(f"has one of torch's decorators on `{name}`")
        attributes, global_names = _names_in(function.__code__)
        self.names.update(attributes)
        if _package(home) == "torch":
            return
        for cls in self._classes:
            for attribute in attributes:
                if attribute in vars(cls):
                    self._visit(attribute, vars(cls)[attribute])
        for global_name in global_names:
            self._watch.add_global(function.__globals__, global_name)
            self._visit(global_name, function.__globals__.get(global_name))  # None for a builtin.
        cells = function.__closure__ or ()
        for free_name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            try:
                value = cell.cell_contents
            except ValueError:
                raise Refusal(f"has code that uses `{free_name}`, which is not set") from None
            self._watch.add_cell(cell)
            self._visit(free_name, value)


def _is_from_library(value: object) -> bool:
    if isinstance(value, ModuleType):
        return _package(value.__name__) in _LIBRARIES
    if isinstance(value, type) or inspect.isbuiltin(value):
        return _package(value.__module__) in _LIBRARIES
    return isinstance(value, logging.Logger)


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names that `code` may read as attributes, and those that it reads as globals."""
    attributes = {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))}
    global_names = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            global_names.add(instruction.argval)
        elif instruction.opname in ("STORE_GLOBAL", "IMPORT_NAME"):
            raise Refusal(f"has code that assigns or imports `{instruction.argval}`")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            inner_attributes, inner_globals = _names_in(inner)
            attributes.update(inner_attributes)
            global_names.update(inner_globals)
    return tuple(sorted(attributes)), tuple(sorted(global_names))
