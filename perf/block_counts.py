"""Counts what a block moves, launches and saves outside its matmuls and attention.

Traffic and saved memory are in bytes for each token, over the model's width: one pass over a bf16
activation of that width is 2. Each figure is a difference between models of one and two blocks,
which removes the embedding and the last norm. Bytes are also a difference between two lengths,
which removes the weights.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from perf.operators import Watcher
from perf.traffic import ACCESSES, moved
from tsharded.fp8 import gemm_cpu, rowwise
from tsharded.planning.cost_model import MATMULS, bytes_of
from tsharded.planning.sim.shape_cache import signature
from tsharded_kernels.launch import Kernel
from tsharded_kernels.multi_tensor import MultiTensorKernel

LENGTHS = (128, 256)

# Operators with these beginnings launch nothing.
_FREE = (
    "empty",
    "new_empty",
    "detach",
    "set_",
    "resize",
    "_unsafe_view",
    "lift",
    "record_",
    "promote_types",
)
_SORTS = ("_count_pairs", "_place_pairs")  # Other kernels' addresses depend on their results.


@dataclass
class Counts:
    """Of one forward and backward."""

    traffic: Counter[str] = field(default_factory=Counter)  # Bytes, by operator or kernel.
    launches: Counter[str] = field(default_factory=Counter)
    saved: int = 0  # Bytes that forward leaves alive.

    def __sub__(self, other: "Counts") -> "Counts":
        difference = Counts(self.traffic.copy(), self.launches.copy(), self.saved - other.saved)
        difference.traffic.subtract(other.traffic)
        difference.launches.subtract(other.launches)
        return difference


def figures(count: Callable[[int], Counts], width: int, lengths: tuple[int, int]) -> dict[str, Any]:
    """A block's figures, from a function that counts it for a number of tokens."""
    short, long = map(count, lengths)
    slope = long - short
    unit = (lengths[1] - lengths[0]) * width
    by_kernel = {name: round(size / unit, 2) for name, size in slope.traffic.most_common()}
    return {
        "traffic": round(slope.traffic.total() / unit, 1),
        "saved": round(slope.saved / unit, 1),
        "launches": long.launches.total(),
        "traffic by kernel": {name: size for name, size in by_kernel.items() if size},
        "launches by kernel": {name: count for name, count in long.launches.most_common() if count},
    }


def count_eager(build: Callable[[int], nn.Module], width: int) -> dict[str, Any]:
    """The figures of a block of `build(layers)`, which is a base model ready to be trained."""
    one, two = build(1), build(2)
    seen: dict[Hashable, int] = {}
    # A first step learns the order of units and the layouts to gather. These two also interpret
    # each kernel at each length, which keeps its arguments alive as if they had been saved.
    for model, tokens in zip((one, two), LENGTHS, strict=True):
        _step(model, tokens, width, seen)

    def second_block(tokens: int) -> Counts:
        return _step(two, tokens, width, seen) - _step(one, tokens, width, seen)

    return figures(second_block, width, LENGTHS)


def _step(model: nn.Module, tokens: int, width: int, seen: dict[Hashable, int]) -> Counts:
    model.zero_grad()
    ids = torch.zeros(1, tokens, dtype=torch.long)
    grad = torch.ones(1, tokens, width, dtype=torch.bfloat16)
    meter = _Meter(seen)
    with meter.counting():
        output = model(ids).last_hidden_state
        meter.counts.saved = meter.alive()
        output.backward(grad)
    return meter.counts


def _size(value: Any) -> int:
    return bytes_of(leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))


class _Meter(Watcher):
    """Counts each operator's inputs and outputs once, and each access of an interpreted kernel.

    Caches are ignored, so a kernel that loads a norm's weight again for each tile pays each time.
    Values are computed only where an address depends on them, or where that is the simplest.
    """

    def __init__(self, seen: dict[Hashable, int]) -> None:
        """`seen` has the bytes of earlier launches, which spares interpreting their like again."""
        super().__init__()
        self.counts = Counts()
        self._seen = seen
        self._accessed = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def alive(self) -> int:
        return sum(storage.nbytes() for storage in self._storages)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.mm.default:
            return self._matmul(*args)
        if func.namespace in ("aten", "prim", "profiler") or "c10d" in func.namespace:
            return super().__torch_dispatch__(func, types, args, kwargs)
        with self:  # A custom operator: what it runs is counted.
            on_cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
            return func.redispatch(on_cpu, *args, **kwargs or {})

    def saw(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        self._keep_track_of(result)
        name = func.overloadpacket.__name__
        is_free = func.is_view or name.startswith(_FREE)
        is_left_out = func.namespace != "aten" or name in MATMULS or "attention" in name
        if not (is_free or is_left_out):
            self.counts.traffic[name] += moved(func, args, kwargs, result, _size)
            self.counts.launches[name] += 1

    def _keep_track_of(self, result: Any) -> None:
        tensors = (leaf for leaf in tree_leaves(result) if type(leaf) is torch.Tensor)
        self._storages.update(tensor.untyped_storage() for tensor in tensors)

    @contextmanager
    def counting(self) -> Iterator[None]:
        patches: list[tuple[object, str, object]] = [
            (GridExecutor, "__call__", self._launch(GridExecutor.__call__)),
            (MultiTensorKernel, "run", self._launch_on_weights()),
            (rowwise, "_FEW_ROWS", 0),  # A real batch has more, and needs no slower path.
            (gemm_cpu, "scaled_mm", self._matmul),
            (gemm_cpu, "block_scaled_mm", self._matmul),
            (gemm_cpu, "scaled_grouped_mm", self._grouped_matmul),
            *((InterpreterBuilder, method, self._access(method)) for method in ACCESSES),
        ]
        with ExitStack() as stack:
            for owner, name, replacement in patches:
                stack.enter_context(mock.patch.object(owner, name, replacement))
            with self:
                yield

    def _launch(self, original: Callable[..., None]) -> Callable[..., None]:
        def launch(executor: Any, *args: Any, **kwargs: Any) -> None:
            name = executor.fn.__name__
            key = (name, executor.grid, repr(signature([*args, *kwargs.items()], [])))
            if key not in self._seen or name in _SORTS:
                self._accessed = 0
                with _disable_current_modes():
                    original(executor, *args, **kwargs)
                self._seen[key] = self._accessed
            self.counts.traffic[name] += self._seen[key]
            self.counts.launches[name] += 1

        return launch

    def _launch_on_weights(self) -> Callable[..., None]:
        """The runtime's kernels move the same bytes at any length, so they need not run."""

        def launch(kernel: Kernel, *_: object) -> None:
            self.counts.launches[kernel.name] += 1

        return launch

    def _access(self, method: str) -> Callable[..., Any]:
        original = getattr(InterpreterBuilder, method)
        pointers_at, mask_at, times = ACCESSES[method]

        def access(builder: Any, *args: Any, **kwargs: Any) -> Any:
            pointers = args[pointers_at]
            addresses = pointers.data[args[mask_at].data.astype(bool)].ravel()
            if not (addresses[1:] > addresses[:-1]).all():
                addresses = np.unique(addresses)  # One access reads a broadcast element once.
            itemsize = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            self._accessed += times * itemsize * addresses.size
            return original(builder, *args, **kwargs)

        return access

    def _grouped_matmul(self, a: torch.Tensor, b: torch.Tensor, *args: Any, **_: Any) -> Any:
        """Stands in for fp8's. With two matrices, it has a product for each group."""
        *_scales, ends = args
        groups = ends.shape if b.ndim == 2 else ()
        with _disable_current_modes():
            result = torch.ones(*groups, len(a), b.shape[-1], dtype=torch.bfloat16)
        self._keep_track_of(result)
        return result

    def _matmul(self, a: torch.Tensor, b: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        """Stands in for one. On a CPU, bf16's is slow, and fp8's is several operators."""
        with _disable_current_modes():
            result = torch.ones(len(a), b.shape[1], dtype=torch.bfloat16)
        self._keep_track_of(result)
        return result
