"""A master: the DTensor that a module holds outside its calls."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from tsharded import _torch
from tsharded.checkpoint import lone_shards

_ORIGIN = "_tsharded_origin"
_COPY = "_tsharded_copy"  # Set on what passes for a view of a master, but has its own memory.
_ASSIGNMENTS = {
    "__setitem__",
    *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "pow")),
}


class Origin(NamedTuple):
    path: str
    kernels: str


def origin(tensor: torch.Tensor) -> Origin | None:
    return vars(tensor).get(_ORIGIN)


# What code does to a weight on its way into an operator. `Module.to` and `to_empty` go through
# these too, and take the class and attributes of the result for the parameter's own.
_STILL_THE_WEIGHT = {
    getattr(torch.Tensor, name)
    for name in (
        *("detach", "to", "type", "type_as", "float", "double", "half", "bfloat16", "cuda", "cpu"),
        *("t", "transpose", "permute", "view", "reshape", "unsqueeze", "contiguous", "__getitem__"),
    )
} | {torch.Tensor.T.__get__, torch.Tensor.mT.__get__, torch.t, torch.transpose, torch.empty_like}  # type: ignore[attr-defined]

# What training loops ask of every parameter in every step.
_ATTRIBUTES = {
    getattr(getattr(torch.Tensor, name), access)
    for name in ("grad", "requires_grad", "dtype", "device", "shape")
    for access in ("__get__", "__set__")
}


class Master(DTensor):
    """A sharded parameter: a DTensor that can say which one it is when it is misused."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with _torch.no_torch_function():
            if func in _ATTRIBUTES:
                return func(*args, **kwargs)
            if (target := _written_by(func, args, kwargs)) is not None:
                _check_write(func, target, args)
                args = [_split_like(target, arg) for arg in args]
            try:
                result = func(*args, **kwargs)
            except RuntimeError as error:
                culprit = _find_master([*args, *kwargs.values()])
                if culprit is None or "mixed torch.Tensor and DTensor" not in str(error):
                    raise
                raise _mixing_error(culprit) from error
            for part in result if type(result) is tuple else (result,):
                if type(part) is DTensor and (source := _find_master(args)) is not None:
                    _follow(part, source, func, args)
        return result

    @property
    def data(self) -> torch.Tensor:
        with _torch.no_torch_function():
            return _inherit(super().data, self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # On a plain DTensor, this assignment changes nothing and says nothing.
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise ValueError(
                f"cannot give '{vars(self)[_ORIGIN].path}' another shape or dtype through .data "
                "once it is sharded. Change it before tsharded.shard()."
            )
        with torch.no_grad():
            self.data.copy_(value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Master":
        twin = _torch.distribute_like(_torch.local(self).clone(), self)
        memo[id(self)] = twin.requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return as_master(twin, vars(self)[_ORIGIN])

    def storage(self) -> Any:
        # safetensors asks for this before it writes, and would fail with a riddle about pointers.
        raise RuntimeError(
            f"'{vars(self)[_ORIGIN].path}' is sharded, so it has no storage that safetensors could "
            f"write. {lone_shards.INSTEAD}"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        if lone_shards.is_split(self):
            lone_shards.refuse_pickling(f"'{vars(self)[_ORIGIN].path}'")
        if isinstance(self, torch.nn.Parameter):
            with _torch.no_torch_function():
                return super().__reduce_ex__(protocol)
        # A saved state dict holds plain DTensors, and so opens without this package.
        return _torch.distribute_like(_torch.local(self), self).__reduce_ex__(protocol)


_torch.allow_foreach(Master)
# `dcp.async_save` copies what `__slots__` names. With our own empty one, it would skip the shard
# and write uninitialised memory. Set after the class is made, this changes no layout.
Master.__slots__ = DTensor.__slots__  # type: ignore[assignment]


def as_master(tensor: DTensor, source: Origin) -> Master:
    tensor.__class__ = Master
    vars(tensor)[_ORIGIN] = source
    return tensor  # type: ignore[return-value]


def _follow(result: DTensor, source: Master, func: Any, args: Sequence[Any]) -> None:
    """Let `result` name its parameter too, if it can still be misused."""
    is_view = _torch.view_base(result) is not None
    if not (is_view or result.grad_fn is not None or func in _STILL_THE_WEIGHT):
        # Such as a clone of the best weights so far, which is saved later.
        lone_shards.guard_tensor(result, f"a tensor made from '{vars(source)[_ORIGIN].path}'")
        return
    # DTensor takes a plain scalar here, and only fails in backward.
    if result.grad_fn is not None and func is not torch.autograd.grad:  # noqa: SIM102
        if any(type(arg) is torch.Tensor and arg.requires_grad for arg in args):
            raise _mixing_error(source)
    _inherit(result, source)
    if is_view and not _same_memory(result, source):
        vars(result)[_COPY] = True


def _same_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return _torch.storage_id(_torch.local(first)) == _torch.storage_id(_torch.local(second))


def _written_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Master | None:
    name = getattr(func, "__name__", "")
    in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
    target = next(iter((*args, *kwargs.values())), None) if in_place else kwargs.get("out")
    return target if isinstance(target, Master) and name != "requires_grad_" else None


def _split_like(target: Master, operand: Any) -> Any:
    """An update that was computed on whole matrices, as Muon's is, comes split in any way.

    DTensor would split it again itself, but refuses to if a rank has no rows.
    """
    if not isinstance(operand, DTensor) or _torch.same_split(operand, target):
        return operand
    fits = (operand.shape, operand.device_mesh) == (target.shape, target.device_mesh)
    return operand.redistribute(placements=target.placements) if fits else operand


def _check_write(func: Any, target: Master, args: Sequence[Any]) -> None:
    """DTensor makes a "view" across shards by gathering a copy, and a write to that is lost."""
    lost = _COPY in vars(target)
    if getattr(func, "__name__", "") == "__setitem__" and not lost:
        part = target[args[1]]
        lost = _torch.view_base(part) is not None and not _same_memory(part, target)
    if lost:
        raise RuntimeError(
            f"'{vars(target)[_ORIGIN].path}' is sharded by rows here, so a write to a part of it "
            "would be lost. Make the edit inside `with tsharded.gathered(module):`, on every rank."
        )


def _mixing_error(master: Master) -> RuntimeError:
    return RuntimeError(
        f"'{vars(master)[_ORIGIN].path}' is sharded here, so it cannot be combined with a plain "
        "tensor. A weight is whole only while its module runs. Put this code inside "
        "`with tsharded.gathered(module):`, on every rank, and read the weight there. "
        "To load plain tensors, use tsharded.load_full_state_dict."
    )


def _inherit(result: torch.Tensor, master: Master) -> torch.Tensor:
    result.__class__ = Master
    vars(result).update(vars(master))
    vars(result).pop(_torch.PARAMETER_MARK, None)
    return result


def _find_master(value: Any) -> Master | None:
    if isinstance(value, list | tuple):
        return next((found for item in value if (found := _find_master(item)) is not None), None)
    return value if isinstance(value, Master) else None
