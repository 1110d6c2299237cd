"""Launches a Triton kernel: compiled on a GPU, and under Triton's interpreter on a CPU."""

import json
import operator
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from triton import KernelInterface
from triton.compiler import CompiledKernel

from tsharded_kernels import _triton


class Tiling(NamedTuple):
    """How a kernel's work is cut up. A kernel's line of tilings.json needs only what it uses."""

    block: int = 1  # Elements for each program.
    edge: int = 1  # Elements for each masked step through a block that is short or misaligned.
    warps: int = 4


# `python -m perf.sweep` writes this file. Tuning at run time would stall the other ranks, and would
# rerun kernels that write in place. The sweep follows the file's order and may run out of time, so
# the kernels that take most of a step come first.
TILINGS = Path(__file__).with_name("tilings.json")
_TILINGS = json.loads(TILINGS.read_text(encoding="utf-8"))

_DTYPE = operator.attrgetter("dtype")


class Kernel:
    """A `triton.jit` function, with its line of tilings.json.

    Args:
        fuse_multiply_add: Lets the compiler make one instruction of a product and a sum. That
            rounds otherwise than the interpreter and the twin do, and gains nothing in a kernel
            that waits for memory.
        name: Of another line than the function's own, for uses of it that need another tiling.
    """

    def __init__(
        self, source: KernelInterface, *, fuse_multiply_add: bool = False, name: str | None = None
    ) -> None:
        self.source = source
        self.name = name or _triton.name_of(source)
        if self.name not in _TILINGS:
            raise ValueError(f'{TILINGS} lacks this kernel. Add "{self.name}": {{"warps": 4}}.')
        self.tiling = Tiling(**_TILINGS[self.name])
        self._fuse_multiply_add = fuse_multiply_add
        self._variants: dict[tuple[object, ...], CompiledKernel] = {}

    @property
    def options(self) -> dict[str, Any]:
        """For Triton's compiler."""
        return {"num_warps": self.tiling.warps, "enable_fp_fusion": self._fuse_multiply_add}

    def run(self, device: torch.device, grid: tuple[int, ...], *args: Any) -> None:
        """Launch on the device's current stream. `args` has every parameter, constexprs too."""
        if device.type == "cpu":
            with np.errstate(all="ignore"):  # Overflow and NaN are ordinary data here.
                self._interpreted[grid](*args)
        else:
            with torch.cuda.device(device.index):
                self.run_compiled(device, grid, *args)

    def run_compiled(self, device: torch.device, grid: tuple[int, ...], *args: Any) -> None:
        """Launch the compiled variant for `args`.

        Triton's own dispatch takes longer to choose a variant than to launch it, so variants are
        kept here under a cheaper key.
        """
        specialization = _triton.specialization
        kinds = [
            arg if is_constexpr else specialization(arg)
            for arg, is_constexpr in zip(args, self._constexpr_flags, strict=True)
        ]
        key = (self.tiling, device, *kinds)
        variant = self._variants.get(key)
        if variant is None:
            variant = _triton.compile_variant(self.source, args, self.options)
            self._variants[key] = variant
        variant[(*grid, 1, 1)[:3]](*args)

    def spills(self) -> bool:
        """Whether any variant that has run with the present tiling lacks registers."""
        variants = [variant for key, variant in self._variants.items() if key[0] == self.tiling]
        return any(map(_triton.spills, variants))

    @cached_property
    def _constexpr_flags(self) -> list[bool]:
        if not _triton.CAN_COMPILE:
            raise RuntimeError(
                f"{self.name} cannot run on a GPU under TRITON_INTERPRET, because the interpreter "
                "cannot follow addresses into device memory. Unset it, or use the kernel's twin."
            )
        return _triton.constexpr_flags(self.source)

    @cached_property
    def _interpreted(self) -> KernelInterface:
        return _triton.interpreted(self.source)


def address(tensor: torch.Tensor, device: torch.device) -> int:
    """The address of a tensor that passes `check_dense`."""
    check_dense(tensor, device)
    return tensor.data_ptr()


def check_dense(tensor: torch.Tensor, device: torch.device) -> None:
    """Raise unless a kernel on `device` may treat `tensor` as a flat array."""
    if tensor.device != device or not tensor.is_contiguous():
        raise ValueError(
            f"a kernel on {device} needs contiguous tensors on that device, but got one on "
            f"{tensor.device} with shape {tuple(tensor.shape)} and strides {tensor.stride()}"
        )


def check_flat(
    tensors: Sequence[torch.Tensor],
    dtype: torch.dtype,
    device: torch.device,
    counts: list[int] | None = None,
) -> None:
    """`check_dense` for a whole model's tensors, and a check of their dtype and sizes."""
    # Reading `.device` takes longer than all the rest.
    if device.type == "cuda":
        there = set(map(torch.Tensor.get_device, tensors)) <= {device.index}
    else:
        there = all(map(operator.attrgetter(f"is_{device.type}"), tensors))
    if not (there and set(map(_DTYPE, tensors)) <= {dtype}):
        kinds = ", ".join({f"{tensor.dtype} on {tensor.device}" for tensor in tensors})
        raise ValueError(f"this kernel takes {dtype} tensors on {device}, not {kinds}")
    if not all(map(torch.Tensor.is_contiguous, tensors)):
        raise ValueError("this kernel takes contiguous tensors")
    if counts is not None and list(map(torch.Tensor.numel, tensors)) != counts:
        raise ValueError("this kernel got a tensor that has not the size of its parameter")
