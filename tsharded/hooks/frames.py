"""Chooses the frames at which Dynamo starts to compile a sharded model.

Note [Dynamo's limit]
Dynamo compiles one code object at most eight times. After that it compiles nothing more in such a
frame, nor in any frame below it. An unsharded model is one frame, and has all eight to itself. A
sharded one breaks into several frames, and a decorator has one code object for all the functions
that it decorates. So transformers' decorators would use up their eight after one evaluation and one
new length, and the blocks below them would run eagerly from then on.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any

from tsharded._compat import _dynamo


def in_own_frame(module_class: type, method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `method` in a frame whose code object, and so whose limit, only this class uses."""
    return partial(_call_from_frame, module_class, method)


@_dynamo.skip
def _call_from_frame(
    module_class: type, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return _frame_for(module_class)(method, args, kwargs)


@cache
@_dynamo.skip_all
def _frame_for(module_class: type) -> Callable[..., Any]:
    """Copy `_frame` with a code object of its own, once for each class."""
    name = f"{module_class.__name__}_forward"
    return FunctionType(_frame.__code__.replace(co_name=name, co_qualname=name), globals())


def _frame(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return method(*args, **kwargs)


def past_decorators(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return `method` in a form in which Dynamo skips the frames of its decorators."""
    if not isinstance(method, MethodType):
        return method
    return MethodType(_with_skipped_decorators(method.__func__), method.__self__)


@cache
def _with_skipped_decorators(function: Callable[..., Any]) -> Callable[..., Any]:
    """Copy each decorator's wrapper around `function`, and have Dynamo skip the copy.

    Skipping the wrapper itself would change how other models compile, since they share its code.
    """
    inner = getattr(function, "__wrapped__", None)
    if inner is None or not isinstance(function, FunctionType):
        return function
    cells = tuple(
        CellType(_with_skipped_decorators(inner)) if holds(cell, inner) else cell
        for cell in function.__closure__ or ()
    )
    code = function.__code__.replace()
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(copy, function)
    return _dynamo.skip(copy)


def holds(cell: CellType, value: Any) -> bool:
    """Whether a closure's `cell` holds `value`."""
    with suppress(ValueError):  # Its variable has not been assigned.
        return cell.cell_contents is value
    return False
