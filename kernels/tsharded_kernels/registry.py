"""The kernels and their twins as two interchangeable sets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import torch

from tsharded_kernels.fp8.quantize import quantize, quantize_twin
from tsharded_kernels.fp8.quantize_pack import quantize_pack, quantize_pack_twin
from tsharded_kernels.fp8.scaled_tensor import Quantized
from tsharded_kernels.fp8.scales import scales, scales_twin
from tsharded_kernels.fp8.shard_amax import shard_amax, shard_amax_twin
from tsharded_kernels.fp8.unflatten_transposed import (
    unflatten_transposed,
    unflatten_transposed_twin,
)
from tsharded_kernels.fsdp.cast_pack import CastPack, cast_pack_twin
from tsharded_kernels.fsdp.grad_pack import grad_pack, grad_pack_twin
from tsharded_kernels.fsdp.grad_sum import GradSum, grad_sum_twin
from tsharded_kernels.fsdp.unflatten import unflatten, unflatten_twin
from tsharded_kernels.launch import CAN_COMPILE
from tsharded_kernels.optim.adamw import adamw, adamw_twin
from tsharded_kernels.optim.adamw_low_bit import small_adamw
from tsharded_kernels.optim.adamw_low_bit_twin import small_adamw_twin
from tsharded_kernels.optim.grad_norm import sum_squares, sum_squares_twin


class KernelSet(NamedTuple):
    # The first two are made once, with what stays the same from step to step, and then called.
    cast_pack: Callable[..., Callable[..., None]]
    grad_sum: Callable[..., Callable[..., None]]
    adamw: Callable[..., None]
    small_adamw: Callable[..., None]
    unflatten: Callable[..., None]
    grad_pack: Callable[..., None]
    sum_squares: Callable[..., torch.Tensor]
    shard_amax: Callable[..., None]
    scales: Callable[..., None]
    quantize_pack: Callable[..., None]
    unflatten_transposed: Callable[..., None]
    quantize: Callable[..., tuple[Quantized | None, Quantized | None]]


SUITES = {
    "triton": KernelSet(
        CastPack,
        GradSum,
        adamw,
        small_adamw,
        unflatten,
        grad_pack,
        sum_squares,
        shard_amax,
        scales,
        quantize_pack,
        unflatten_transposed,
        quantize,
    ),
    "torch": KernelSet(
        partial(partial, cast_pack_twin),
        partial(partial, grad_sum_twin),
        adamw_twin,
        small_adamw_twin,
        unflatten_twin,
        grad_pack_twin,
        sum_squares_twin,
        shard_amax_twin,
        scales_twin,
        quantize_pack_twin,
        unflatten_transposed_twin,
        quantize_twin,
    ),
}


_stand_ins: ContextVar[KernelSet | None] = ContextVar("stand_ins", default=None)


@contextmanager
def standing_in(kernels: KernelSet) -> Iterator[None]:
    """Within this block and thread, `kernels` serve the meta device."""
    token = _stand_ins.set(kernels)
    try:
        yield
    finally:
        _stand_ins.reset(token)


def suite(name: str, device: torch.device) -> KernelSet:
    """The set called `name`; "auto" is Triton on a GPU and the twins elsewhere.

    Under TRITON_INTERPRET a GPU always gets the twins. The interpreter copies tensor arguments to
    the host, but these kernels take addresses, which it would read as if they were the host's.
    """
    if (stand_ins := _stand_ins.get()) is not None and device.type == "meta":
        return stand_ins
    if device.type == "cuda" and not CAN_COMPILE:
        return SUITES["torch"]
    if name == "auto":
        name = "triton" if device.type == "cuda" else "torch"
    return SUITES[name]
