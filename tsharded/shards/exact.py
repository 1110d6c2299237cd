"""Replays a write to a gathered weight on the master, in the master's precision.

Note [Exact rows]
A gathered weight is a rounded copy of its master. Suppose that a write were made to that copy
alone, and then copied back. A moving average with momentum 0.999 would never move in bf16, and
merging an adapter and taking it out again would round the masters.

So each write is made twice: to the copy, which the user's code goes on reading, and to this rank's
rows of the master. Those unrounded values are the weight's *exact rows*. In the second write, an
operand that is a gathered weight is replaced by its exact rows. The same goes for an operand that
was computed from weights, as in `w.data = w.data * m + ...`: each such step is computed twice too,
and its result carries exact rows of its own.
"""

from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.weak import WeakIdKeyDictionary

from tsharded._compat import _autograd, _dtensor, _tensors
from tsharded.shards.operation import Operation

EXACT = "_exact"  # The attribute by which a tensor names the `ExactRows` of its memory.

# The `ExactRows` of each tensor that has outlived its `gathered` block and become a plain tensor.
# As an attribute, `torch.save` would pickle it along with the tensor.
outlived: WeakIdKeyDictionary = WeakIdKeyDictionary()

Rows = slice | EllipsisType


class ExactRows:
    """The exact rows of a tensor: `memory[rows]` is a rounding of `values`."""

    finer = True  # Whether `values` has more precision than `memory`.
    usable = True  # Whether `values` still belongs to what is in `memory`.

    def __init__(self, memory: torch.Tensor, rows: Rows, values: torch.Tensor) -> None:
        self.memory = memory
        self.rows = rows
        self._values = values
        # `memory[rows]` as it was when `values` last changed. A difference from it shows a write
        # that was not replayed, such as a custom kernel's. None means that it is `values`, rounded.
        self.seen: torch.Tensor | None = memory[rows].clone()

    @property
    def values(self) -> torch.Tensor:
        return self._values

    def current(self) -> torch.Tensor:
        """Copy `values`, but take from `memory` each element that has since changed there."""
        shown = self.memory[self.rows]
        if not self.finer:
            return shown.clone()
        values = self.values.to(shown.device)
        seen = values.to(shown.dtype) if self.seen is None else self.seen
        return torch.where(shown != seen, shown, values)

    def store(self, values: torch.Tensor) -> None:
        """Set `values`, after the same write has been made to `memory`."""
        self.values.copy_(values)
        if self.finer:
            self.seen = self.memory[self.rows].clone()

    def whole(self, from_all_ranks: bool = False) -> torch.Tensor:
        """Copy all of `memory`, with this rank's rows exact.

        With `from_all_ranks`, a gathered weight all-gathers the other ranks' exact rows too.
        """
        current = self.current()
        whole = self.memory.to(current.dtype, copy=True)
        whole[self.rows] = current
        return whole

    def write(self, operation: Callable[[], Any]) -> Any:
        """Run `operation`, which writes to `memory`. A gathered weight also records the write."""
        return operation()

    def is_all(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor`, which lies in `memory`, is all of it and not some other view."""
        return _geometry(tensor) == _geometry(self.memory)

    def contains(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor`, which has the storage of `memory`, starts within `memory`."""
        _, _, offset = self.place_of(tensor)
        return 0 <= offset < self.memory.numel()

    def place_of(self, tensor: torch.Tensor) -> tuple[Any, Any, Any]:
        """Return the arguments of `as_strided` that find `tensor` in a copy of `memory`.

        A copy starts its storage, but `memory` may not: stacked weights share theirs.
        """
        offset = tensor.storage_offset() - self.memory.storage_offset()
        return tensor.shape, tensor.stride(), offset


def exact_of(tensor: torch.Tensor) -> ExactRows | None:
    """Return the exact rows of the memory that `tensor` lies in, if it has any."""
    # A tensor-parallel weight has a copy of its local part's attributes, which do not describe it.
    if isinstance(tensor, DTensor):
        return None
    return vars(tensor).get(EXACT) or outlived.get(tensor)


def finer_than(tensor: torch.Tensor) -> ExactRows | None:
    """Return the exact rows of `tensor`, if they are valid and more precise than it is."""
    exact = exact_of(tensor)
    return exact if exact is not None and exact.usable and exact.finer else None


def _geometry(tensor: torch.Tensor) -> tuple[Any, Any, Any]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def widened(tensor: torch.Tensor, from_all_ranks: bool = False) -> torch.Tensor:
    """Return `tensor` in its master's precision, exact wherever it shows this rank's rows."""
    exact = finer_than(tensor)
    if exact is None:
        return tensor
    return exact.whole(from_all_ranks).as_strided(*exact.place_of(tensor))


def gather_rows(master: DTensor, shape: torch.Size) -> torch.Tensor:
    """All-gather `master` in its own dtype, as a tensor of `shape`. Every rank must call this."""
    mesh, placements = _dtensor.split_of(master)
    placements = (*[Replicate()] * (mesh.ndim - 1), placements[-1])
    return whole_of(_dtensor.distribute(_dtensor.local(master), mesh, placements, shape))


def whole_of(tensor: torch.Tensor) -> torch.Tensor:
    """All-gather a DTensor, or return a plain tensor as it is."""
    return _dtensor.wait_for(tensor.full_tensor()) if isinstance(tensor, DTensor) else tensor


def replay(operation: Operation, target: torch.Tensor, exact: ExactRows) -> Any:
    """Write to `target`, which lies in `exact.memory`, and to its exact rows."""
    with _autograd.no_autograd():
        operation = operation.map(whole_of)
        operands = [tensor for tensor in operation.tensors() if tensor is not target]
        replays = _needs_replay(operation, exact, operands)
        if replays:
            result = _write_exactly(operation, target, exact)

    def narrowed(tensor: torch.Tensor) -> torch.Tensor:
        # In `weight.lerp_(other, 0.1)` with an fp32 `other`, the unsharded weight is fp32 too. The
        # gathered one is not, and such operators refuse mixed dtypes.
        wider = tensor.is_floating_point() and tensor.itemsize > target.itemsize
        return tensor.to(target.dtype) if wider and exact.finer else tensor

    with _tensors.no_torch_function():
        if replays and operation.kind.random:
            # A second run would draw other numbers, so the gathered weight copies the first's.
            exact.write(lambda: target.copy_(result.as_strided(*exact.place_of(target))))
            returned = target
        else:
            returned = exact.write(operation.map(narrowed).run)
    with _autograd.no_autograd():
        if not replays:
            result = exact.current()
        elif not (operation.kind.pointwise and exact.is_all(target)):
            result = result[exact.rows]
        exact.store(result)
    return returned


def _needs_replay(operation: Operation, exact: ExactRows, operands: list[torch.Tensor]) -> bool:
    """Whether the write could give a more precise result on the exact rows than on `memory`."""
    if not exact.memory.is_floating_point():
        return False
    if any(map(finer_than, operands)):
        return True
    # A copy of rounded values is not replayed. They are often the weight's own with a few changed,
    # as in `w.copy_(torch.where(mask, 0, w))`, and a replay would round all the master's others.
    copies = operation.kind.name in ("copy", "setitem")
    rounded = any(operand.dtype == exact.memory.dtype for operand in operands)
    return exact.finer and not (copies and rounded)


def _write_exactly(operation: Operation, target: torch.Tensor, exact: ExactRows) -> torch.Tensor:
    """Make the write on a copy in the master's precision, and return that copy.

    It has only this rank's rows if the write is pointwise and covers the weight, and else all rows.
    """
    if operation.kind.pointwise and exact.is_all(target):
        result = exact.current()

        def operand(tensor: torch.Tensor) -> torch.Tensor:
            return _matching_rows(tensor, exact, from_all_ranks=True)

        part = result
    else:
        result = exact.whole()
        part = result.as_strided(*exact.place_of(target))
        written = part[operation.args[1]] if operation.kind.name == "setitem" else part

        def operand(tensor: torch.Tensor) -> torch.Tensor:
            # In `weight[5] = weight[90]`, another rank has the exact values.
            source = finer_than(tensor)
            if source is None:
                return tensor
            is_local = source.rows == exact.rows and source.place_of(tensor) == _geometry(written)
            return widened(tensor, from_all_ranks=not is_local)

    operation.map(lambda t: part if t is target else _as_wide(operand(t), result, t)).run()
    return result


def _as_wide(tensor: torch.Tensor, like: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    """Convert `tensor`, which replaces the operand `given`, to the dtype of `like` if needed.

    That is if it has been widened already, or is narrower than `like`. Operators such as `lerp_`
    would refuse the mixture.
    """
    changed = tensor.dtype != given.dtype
    converts = tensor.is_floating_point() and (changed or tensor.itemsize < like.itemsize)
    return tensor.to(like.dtype) if converts else tensor


def _matching_rows(
    tensor: torch.Tensor, like: ExactRows, from_all_ranks: bool = False
) -> torch.Tensor:
    """Return the part of an operand that meets the rows of `like` in a pointwise operation."""
    exact = finer_than(tensor)
    shape = like.memory.shape
    if exact is not None and exact.is_all(tensor):  # noqa: SIM102
        if tensor.shape == shape and exact.rows == like.rows:
            return exact.current()
    tensor = widened(tensor, from_all_ranks)
    return tensor.expand(shape)[like.rows] if tensor.ndim else tensor


def derive(operation: Operation, result: torch.Tensor, any_shape: bool) -> ExactRows | None:
    """Compute the exact rows of `result`, which `operation` made from weights, or return None.

    Unless `any_shape`, only a result with the shape of its source gets them. This issues no
    collective, since one rank alone may be reading the weights.
    """
    with _autograd.no_autograd():
        source = next((each for each in operation.tensors() if finer_than(each) is not None), None)
        exact = None if source is None else finer_than(source)
        if source is None or exact is None:
            return None
        indexes = operation.kind.name == "__getitem__"
        converts = not (operation.kind.pointwise or indexes)
        if converts and source is not operation.args[0]:  # As in `x.type_as(weight)`.
            return None
        by_rows = exact.is_all(source) and result.shape == source.shape and not indexes
        if not by_rows and not (any_shape and result.numel() <= exact.memory.numel()):
            return None

        def operand(tensor: torch.Tensor) -> torch.Tensor:
            return _matching_rows(tensor, exact) if by_rows else widened(tensor)

        if converts:
            values = operand(source).to(result.device)
        else:
            values = operation.map(lambda t: _as_wide(operand(t), exact.values, t)).run()
        return ExactRows(result.data, exact.rows if by_rows else ..., values)
