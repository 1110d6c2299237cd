"""Tells what a torch function does to its arguments: which it writes to, and how."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

from tsharded.pytree import map_tensors

_PYTHON_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow"}
_PYTHON_OPERATORS |= {"floordiv": "floor_divide", "mod": "remainder"}
_PYTHON_OPERATORS |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
# torch's name for each of Python's special methods: "add_" for `__iadd__`, "mul" for `__rmul__`.
_PLAIN_NAMES = {
    **{f"__i{symbol}__": f"{name}_" for symbol, name in _PYTHON_OPERATORS.items()},
    **{
        f"__{side}{symbol}__": name
        for symbol, name in _PYTHON_OPERATORS.items()
        for side in ("", "r")
    },
    "__neg__": "neg",
    "__setitem__": "setitem_",
}
# These end in an underscore, as writes do, but they change no value.
_BOOKKEEPING = {"requires_grad_", "detach_", "share_memory_", "rename_"}
_BOOKKEEPING |= {"t_", "transpose_", "squeeze_", "unsqueeze_", "swapaxes_", "swapdims_"}
# Pointwise, though torch does not tag them so.
_POINTWISE = {"copy", "zero", "fill", "constant", "masked_fill", "where", "clone"}
_POINTWISE |= {"multiply", "divide", "subtract", "floor_divide"}


class OpKind(NamedTuple):
    """What the name of a torch function tells about it."""

    name: str  # Without the marks of an in-place or a foreach form: "add" for `__iadd__`.
    in_place: bool
    foreach: bool
    pointwise: bool  # Each element of the result depends on the same element of each operand.
    random: bool


@cache
def kind_of(name: str) -> OpKind:
    """Classify a torch function by its name, and by the tags of the ATen operator of that name."""
    name = _PLAIN_NAMES.get(name, name)
    in_place = name.endswith("_") and not name.endswith("__") and name not in _BOOKKEEPING
    base = name.removeprefix("_foreach_").removesuffix("_" if in_place else "")
    tags = _tags(base) | _tags(f"{base}_")
    random = torch.Tag.nondeterministic_seeded in tags or base == "kaiming_uniform"
    pointwise = not random and (torch.Tag.pointwise in tags or base in _POINTWISE)
    return OpKind(base, in_place, name.startswith("_foreach_"), pointwise, random)


def _tags(name: str) -> set[torch.Tag]:
    """Collect the tags of all overloads of the ATen operator `name`, if there is one."""
    packet = None if name.startswith("_") else getattr(torch.ops.aten, name, None)
    if packet is None or not hasattr(packet, "overloads"):
        return set()
    return {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}


class Operation(NamedTuple):
    """A call of a torch function, as `__torch_function__` is told of it."""

    func: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]

    @property
    def kind(self) -> OpKind:
        return kind_of(getattr(self.func, "__name__", ""))

    @property
    def written(self) -> Any:
        """The tensor or list of tensors that it writes to, or None."""
        if not self.kind.in_place:
            return self.kwargs.get("out")
        return self.args[0] if self.args else next(iter(self.kwargs.values()), None)

    def tensors(self) -> list[torch.Tensor]:
        """List the tensors among the arguments."""
        found: list[torch.Tensor] = []

        def note(tensor: torch.Tensor) -> torch.Tensor:
            found.append(tensor)
            return tensor

        self.map(note)
        return found

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Operation":
        """Return the same call, with `function` applied to each tensor among the arguments."""
        args, kwargs = map_tensors(function, (self.args, self.kwargs))
        return Operation(self.func, args, kwargs)

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def one_by_one(self) -> Iterator[tuple[torch.Tensor, "Operation"]]:
        """Split a foreach write: yield each target, with the operation on that target alone."""
        for index, target in enumerate(self.args[0]):
            args = [[arg[index]] if isinstance(arg, list | tuple) else arg for arg in self.args]
            yield target, Operation(self.func, args, self.kwargs)


class Recomputation:
    """Tells whether `recompute=True` is running a block's forward for the second time.

    The first run has made that forward's writes to weights, so the second must skip them.
    """

    active = False

    @classmethod
    @contextmanager
    def running(cls) -> Iterator[None]:
        before, cls.active = cls.active, True
        try:
            yield
        finally:
            cls.active = before
