"""The frames at which Dynamo starts to compile a sharded model.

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


def in_own_frame(kind: type, method: Callable[..., Any]) -> Callable[..., Any]:
    """A method of a `kind` of module, called from a frame that is only that kind's."""
    return partial(_call_from_frame, kind, method)


@_dynamo.skip
def _call_from_frame(kind: type, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _frame_for(kind)(method, args, kwargs)


@cache
@_dynamo.skip_all
def _frame_for(kind: type) -> Callable[..., Any]:
    name = f"{kind.__name__}_forward"
    return FunctionType(_frame.__code__.replace(co_name=name, co_qualname=name), globals())


def _frame(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return method(*args, **kwargs)


def past_decorators(method: Callable[..., Any]) -> Callable[..., Any]:
    """The same method, in which Dynamo starts only at the function that has been decorated."""
    if not isinstance(method, MethodType):
        return method
    return MethodType(_with_skipped_decorators(method.__func__), method.__self__)


@cache
def _with_skipped_decorators(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of each wrapper is skipped, since the wrapper's own code serves other models too."""
    inner = getattr(function, "__wrapped__", None)
    if inner is None or not isinstance(function, FunctionType):
        return function
    cells = tuple(
        CellType(_with_skipped_decorators(inner)) if _holds(cell, inner) else cell
        for cell in function.__closure__ or ()
    )
    code = function.__code__.replace()
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(copy, function)
    return _dynamo.skip(copy)


def _holds(cell: CellType, value: Any) -> bool:
    with suppress(ValueError):  # Its variable has not been assigned.
        return cell.cell_contents is value
    return False
