"""Replays a write to a gathered weight on the master, in the master's precision.

Note [Exact rows]
A gathered weight is a rounded copy. If a write were made to that copy alone and then copied back,
a moving average with momentum 0.999 would never move in bf16, and merging an adapter and taking it
out again would round the masters. So each write is made twice: to the copy, which the code goes on
reading, and to this rank's rows of the master. An operand that is a gathered weight stands for its
master there. So does one that was computed from weights, as in `w.data = w.data * m + ...`: each
such step is made twice too, and its result carries its own exact rows.
"""

from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.weak import WeakIdKeyDictionary

from tsharded._compat import _autograd, _dtensor, _tensors
from tsharded.shards.operation import Operation

EXACT = "_exact"  # The attribute by which a tensor names the `Exact` of its memory.

# The same for tensors that have become plain ones, whose attributes `torch.save` would pickle.
outlived: WeakIdKeyDictionary = WeakIdKeyDictionary()

Rows = slice | EllipsisType


class Exact:
    """Says that `rows` of `memory` are a rounding of `values`."""

    finer = True  # If not, `memory` holds all that there is to know.
    usable = True

    def __init__(self, memory: torch.Tensor, rows: Rows, values: torch.Tensor) -> None:
        self.memory = memory
        self.rows = rows
        self._values = values
        # Those rows as they were when `values` last changed. None stands for `values`, rounded.
        self.seen: torch.Tensor | None = memory[rows].clone()

    @property
    def values(self) -> torch.Tensor:
        return self._values

    def current(self) -> torch.Tensor:
        """A copy of `values`, with any element that a kernel has since changed in `memory`."""
        shown = self.memory[self.rows]
        if not self.finer:
            return shown.clone()
        values = self.values.to(shown.device)
        seen = values.to(shown.dtype) if self.seen is None else self.seen
        return torch.where(shown != seen, shown, values)

    def store(self, values: torch.Tensor) -> None:
        self.values.copy_(values)
        if self.finer:
            self.seen = self.memory[self.rows].clone()

    def whole(self, from_all_ranks: bool = False) -> torch.Tensor:
        """A copy of `memory` in which this rank's rows are exact."""
        current = self.current()
        whole = self.memory.to(current.dtype, copy=True)
        whole[self.rows] = current
        return whole

    def write(self, operation: Callable[[], Any]) -> Any:
        """Run what writes to `memory`."""
        return operation()

    def is_all(self, tensor: torch.Tensor) -> bool:
        return _place(tensor) == _place(self.memory)


def exact_of(tensor: torch.Tensor) -> Exact | None:
    if isinstance(tensor, DTensor):  # Under tensor parallelism, it has its part's attributes.
        return None
    return vars(tensor).get(EXACT) or outlived.get(tensor)


def finer_than(tensor: torch.Tensor) -> Exact | None:
    """What knows the values of `tensor` better than it does itself."""
    exact = exact_of(tensor)
    return exact if exact is not None and exact.usable and exact.finer else None


def _place(tensor: torch.Tensor) -> tuple[Any, Any, Any]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def widened(tensor: torch.Tensor, from_all_ranks: bool = False) -> torch.Tensor:
    """`tensor`, exact wherever it shows rows of this rank."""
    exact = finer_than(tensor)
    if exact is None:
        return tensor
    return exact.whole(from_all_ranks).as_strided(*_place(tensor))


def gather_rows(master: DTensor, shape: torch.Size) -> torch.Tensor:
    """What a gather of `master` gives, in the master's own dtype. Every rank must call this."""
    mesh, placements = _dtensor.split_of(master)
    placements = (*[Replicate()] * (mesh.ndim - 1), placements[-1])
    return whole_of(_dtensor.distribute(_dtensor.local(master), mesh, placements, shape))


def whole_of(tensor: torch.Tensor) -> torch.Tensor:
    return _dtensor.awaited(tensor.full_tensor()) if isinstance(tensor, DTensor) else tensor


def replay(operation: Operation, target: torch.Tensor, exact: Exact) -> Any:
    """Make a write to `target`, which lies in `exact.memory`. See Note [Exact rows]."""
    with _autograd.no_autograd():
        operation = operation.map(whole_of)
        operands = [tensor for tensor in operation.tensors() if tensor is not target]
        twice = _needs_replay(operation, exact, operands)
        if twice:
            result = _write_exactly(operation, target, exact)

    def narrowed(tensor: torch.Tensor) -> torch.Tensor:
        # Unsharded, the weight is as wide as this operand, and some operators insist on that.
        wider = tensor.is_floating_point() and tensor.itemsize > target.itemsize
        return tensor.to(target.dtype) if wider and exact.finer else tensor

    with _tensors.no_torch_function():
        if twice and operation.kind.random:  # It must be drawn once.
            exact.write(lambda: target.copy_(result.as_strided(*_place(target))))
            returned = target
        else:
            returned = exact.write(operation.map(narrowed).run)
    with _autograd.no_autograd():
        if not twice:
            result = exact.current()
        elif not (operation.kind.pointwise and exact.is_all(target)):
            result = result[exact.rows]
        exact.store(result)
    return returned


def _needs_replay(operation: Operation, exact: Exact, operands: list[torch.Tensor]) -> bool:
    if not exact.memory.is_floating_point():
        return False
    if any(map(finer_than, operands)):
        return True
    # A copy of rounded values adds nothing to them. They are often the weight's own, with a few
    # changed, as by `torch.where`. Then the elements that stay the same must keep all their bits.
    copies = operation.kind.name in ("copy", "setitem")
    rounded = any(operand.dtype == exact.memory.dtype for operand in operands)
    return exact.finer and not (copies and rounded)


def _write_exactly(operation: Operation, target: torch.Tensor, exact: Exact) -> torch.Tensor:
    """The written copy: of this rank's rows if those are all that it takes, or else of all."""
    if operation.kind.pointwise and exact.is_all(target):
        result = exact.current()

        def operand(tensor: torch.Tensor) -> torch.Tensor:
            return _rows_of(tensor, exact, from_all_ranks=True)

        part = result
    else:
        result = exact.whole()
        part = result.as_strided(*_place(target))
        written = part[operation.args[1]] if operation.kind.name == "setitem" else part

        def operand(tensor: torch.Tensor) -> torch.Tensor:
            # In `weight[5] = weight[90]`, another rank has the exact values.
            source = finer_than(tensor)
            in_line = source and source.rows == exact.rows and _place(tensor) == _place(written)
            return widened(tensor, from_all_ranks=not in_line)

    operation.map(lambda t: part if t is target else _as_wide(operand(t), result, t)).run()
    return result


def _as_wide(tensor: torch.Tensor, like: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    """`tensor` stands for `given`, in an operation on `like`."""
    changed = tensor.dtype != given.dtype
    fits = tensor.is_floating_point() and (changed or tensor.itemsize < like.itemsize)
    return tensor.to(like.dtype) if fits else tensor


def _rows_of(tensor: torch.Tensor, like: Exact, from_all_ranks: bool = False) -> torch.Tensor:
    """The part of an operand that meets the rows of `like` in a pointwise operation."""
    exact, shape = finer_than(tensor), like.memory.shape
    if (
        exact is not None
        and exact.is_all(tensor)
        and (tensor.shape, exact.rows) == (shape, like.rows)
    ):
        return exact.current()
    tensor = widened(tensor, from_all_ranks)
    return tensor.expand(shape)[like.rows] if tensor.ndim else tensor


def derive(operation: Operation, result: torch.Tensor, any_shape: bool) -> Exact | None:
    """The exact rows of `result`, which `operation` has computed from weights.

    This issues no collective, since one rank alone may be reading the weights.
    """
    with _autograd.no_autograd():
        sources = [(t, exact) for t in operation.tensors() if (exact := finer_than(t)) is not None]
        if not sources:
            return None
        source, exact = sources[0]
        converts = not operation.kind.pointwise and operation.kind.name != "__getitem__"
        if converts and source is not operation.args[0]:  # As in `x.type_as(weight)`.
            return None
        by_rows = exact.is_all(source) and result.shape == source.shape
        by_rows &= operation.kind.name != "__getitem__"
        if not by_rows and not (any_shape and result.numel() <= exact.memory.numel()):
            return None

        def operand(tensor: torch.Tensor) -> torch.Tensor:
            return _rows_of(tensor, exact) if by_rows else widened(tensor)

        if converts:
            values = operand(source).to(result.device)
        else:
            values = operation.map(lambda t: _as_wide(operand(t), exact.values, t)).run()
        return Exact(result.data, exact.rows if by_rows else ..., values)
