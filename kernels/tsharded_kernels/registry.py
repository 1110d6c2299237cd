"""Operations, and the choice between their Triton kernels and their twins.

An operation's own file registers it, and a caller imports it from there:

    UNFLATTEN = register(unflatten, unflatten_twin, unflatten_cost)

    kernels = select_kernels("auto", device)
    kernels[UNFLATTEN](buffers, spans, tensors)
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

import torch

from tsharded_kernels._triton import CAN_COMPILE
from tsharded_kernels.cost import Meter

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Operation(Generic[P, R]):
    name: str
    launcher: Callable[P, R]
    twin: Callable[P, R]
    cost: Callable[Concatenate[Meter, P], R]


# By name, the operations whose files have been imported.
OPERATIONS: dict[str, Operation[..., Any]] = {}


def register(
    launcher: Callable[P, R], twin: Callable[P, R], cost: Callable[Concatenate[Meter, P], R]
) -> Operation[P, R]:
    """Declare an operation, under its launcher's name."""
    name = launcher.__name__
    # The same file may register again, when it is reloaded.
    if name in OPERATIONS and OPERATIONS[name].launcher.__module__ != launcher.__module__:
        owner = OPERATIONS[name].launcher.__module__
        raise ValueError(f"{owner} already has an operation called {name}. Rename the launcher.")
    operation = Operation(name, launcher, twin, cost)
    OPERATIONS[name] = operation
    return operation


class KernelSet(Protocol):
    """One way to carry out every operation."""

    # No two sets may share it. A compiled graph can hold no object, and finds its kernels by this.
    name: str

    def __getitem__(self, operation: Operation[P, R]) -> Callable[P, R]: ...


class _Launchers:
    name = "triton"

    def __getitem__(self, operation: Operation[P, R]) -> Callable[P, R]:
        return operation.launcher


class _Twins:
    name = "torch"

    def __getitem__(self, operation: Operation[P, R]) -> Callable[P, R]:
        return operation.twin


KERNEL_SETS: dict[str, KernelSet] = {"triton": _Launchers(), "torch": _Twins()}

_meta_kernels: ContextVar[KernelSet | None] = ContextVar("meta_kernels", default=None)


@contextmanager
def standing_in(kernels: KernelSet) -> Iterator[None]:
    """Within this block and thread, `select_kernels` returns `kernels` for the meta device."""
    token = _meta_kernels.set(kernels)
    try:
        yield
    finally:
        _meta_kernels.reset(token)


def select_kernels(name: str, device: torch.device) -> KernelSet:
    """The set called `name`; "auto" is Triton on a GPU and the twins elsewhere.

    Under TRITON_INTERPRET a GPU always gets the twins. The interpreter copies tensor arguments to
    the host, but most kernels take addresses, which it would read as if they were the host's.
    """
    meta_kernels = _meta_kernels.get()
    if meta_kernels is not None and device.type == "meta":
        return meta_kernels
    if device.type == "cuda" and not CAN_COMPILE:
        return KERNEL_SETS["torch"]
    if name == "auto":
        name = "triton" if device.type == "cuda" else "torch"
    return KERNEL_SETS[name]
