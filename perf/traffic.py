"""Counts the bytes of device memory that a piece of code reads and writes, and those it sends."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpreterBuilder

from perf.operators import Watcher
from tsharded_kernels.launch import Kernel
from tsharded_kernels.multi_tensor import MultiTensorKernel

# For each of the interpreter's accesses: where its pointers and its mask are among the
# arguments, and how often it touches memory.
ACCESSES = {
    "create_masked_load": (0, 1, 1),
    "create_masked_store": (0, 2, 1),
    "create_atomic_rmw": (1, 3, 2),
}


# Operators that overwrite the arguments that they change, without reading them.
_OVERWRITES = ("copy_", "zero_", "fill_", "chunk_cat", "split_with_sizes_copy")


def _size(value: Any) -> int:
    return sum(tensor.nbytes for tensor in tree_leaves(value) if isinstance(tensor, torch.Tensor))


def moved(
    func: Any, args: Any, kwargs: Any, result: Any, size_of: Callable[[Any], int] = _size
) -> int:
    """An operator reads each input once and writes each output once."""
    name = func.overloadpacket.__name__
    if name == "all_gather_copy_in":  # It is given FSDP2's whole buffer, and writes one slot.
        return 2 * size_of(args[0])
    if name.startswith("new_") or name.endswith("_like"):
        return size_of(result)
    schema = func._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    total, writes = 0, False
    for argument in schema:
        written = argument.alias_info is not None and argument.alias_info.is_write
        if name == "_fused_adamw_" and argument.name == "grads":
            written = given.get("grad_scale") is not None
        read = not (written and (argument.is_out or name.endswith(_OVERWRITES)))
        total += (read + written) * size_of(given.get(argument.name))
        writes |= written
    return total if writes else total + size_of(result)


def _sent(name: str, args: Any) -> float:
    """What one rank sends in a ring, or in an all-to-all."""
    world = dist.get_world_size()
    kind = name.replace("_", "")
    if "allreduce" in kind:
        return 2 * _size(args[0]) * (world - 1) / world
    if any(known in kind for known in ("allgather", "reducescatter", "alltoall")):
        return max(_size(args[0]), _size(args[1])) * (world - 1) / world
    if "wait" in kind or "wrap" in kind:
        return 0
    raise NotImplementedError(f"cannot count the collective {name}")


class Traffic(Watcher):
    """A kernel counts each of its real accesses. A collective's own accesses do not count."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()  # By operator or kernel.
        self.launches: Counter[str] = Counter()
        self.sent = 0.0
        self._inside: str | None = None

    def saw(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = func.overloadpacket.__name__
        idle = func.is_view or "empty" in name or name == "_unsafe_view"
        if idle or self._inside is not None or func.namespace in ("profiler", "prim"):
            return
        if "c10d" in func.namespace:
            self.sent += (size := _sent(name, args))
            if "scatter" in name or "toall" in name.replace("_", ""):
                args[0].zero_()  # Some fake groups leave garbage, which would skip the step.
        else:
            self.bytes[name] += (size := moved(func, args, kwargs, result))
        self.launches[name] += size > 0

    def opaque(self, function: Callable[..., Any], name: Callable[..., str]) -> Callable[..., Any]:
        """`function`, with its ATen operators uncounted and its kernels' accesses under `name`."""

        def call(*args: Any, **kwargs: Any) -> Any:
            self._inside = name(*args)
            self.launches[self._inside] += 1
            try:
                return function(*args, **kwargs)
            finally:
                self._inside = None

        return call

    def _access(self, method: str) -> Callable[..., Any]:
        original = getattr(InterpreterBuilder, method)
        pointers, mask, times = ACCESSES[method]

        def access(builder: Any, *args: Any) -> Any:
            size = args[pointers].get_element_ty().primitive_bitwidth // 8
            self.bytes[str(self._inside)] += times * size * int(args[mask].data.astype(bool).sum())
            return original(builder, *args)

        return access


@contextmanager
def counting() -> Iterator[Traffic]:
    """Kernels run under the interpreter, with the tiling that they have on a GPU."""
    traffic = Traffic()
    with ExitStack() as stack:
        for method in ACCESSES:
            stack.enter_context(
                mock.patch.object(InterpreterBuilder, method, traffic._access(method))
            )
        run = traffic.opaque(Kernel.run, lambda kernel, *_: kernel.name)
        stack.enter_context(mock.patch.object(Kernel, "run", run))
        stack.enter_context(
            mock.patch.object(MultiTensorKernel, "tiling_on", lambda kernel, _: kernel.tiling)
        )
        yield stack.enter_context(traffic)
