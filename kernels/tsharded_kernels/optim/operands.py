"""What the AdamW kernels are given: formats of state, and tensors that have been checked."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from tsharded_kernels.launch import check_flat
from tsharded_kernels.optim.moments_8bit import GROUP

MOMENTS = ("exp_avg", "exp_avg_sq")
CORRECTION = "correction"

# Shorter rows, such as a vector's, would leave most of each group empty.
_SHORTEST_CODED_ROW = 16

Shape = tuple[int, ...]


class Hyperparams(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class StateFormat(NamedTuple):
    """How one parameter's master and moments are stored."""

    corrected: bool = False  # The weight is bf16, and has a correction.
    coded: bool = False  # The moments take one byte each.

    @staticmethod
    def of(shape: Sequence[int], dtype: torch.dtype, in_8_bits: bool) -> "StateFormat":
        coded = in_8_bits and not dtype.is_complex and width_of(shape) >= _SHORTEST_CODED_ROW
        return StateFormat(dtype is torch.bfloat16, coded)

    def dtypes(self) -> dict[str, torch.dtype]:
        """The dtype of each tensor in the state, by name.

        Codes have names of their own, so that torch's AdamW cannot take them for moments.
        """
        if self.coded:
            names = [f"{moment}_{part}" for part in ("codes", "scales") for moment in MOMENTS]
            dtypes = dict.fromkeys(names, torch.uint8)
        else:
            dtypes = dict.fromkeys(MOMENTS, torch.float32)
        if self.corrected:
            dtypes[CORRECTION] = torch.int8
        return dtypes


def width_of(shape: Sequence[int]) -> int:
    return math.prod(shape[1:])


def state_shape(name: str, shape: Sequence[int]) -> Shape:
    """The shape of the state's tensor `name`, for a parameter or a shard of `shape`."""
    if name.endswith("_scales"):
        return shape[0], -(-width_of(shape) // GROUP.value)
    return tuple(shape)


class Operands:
    """Parameters of one format and device. Making this checks all that the kernels rely on.

    Args:
        steps: fp32 scalars that count each parameter's updates so far.
        state: A list of tensors for each name in the format.
        firsts: The index of each shard's first element in its whole parameter, for `noise`.
    """

    def __init__(
        self,
        form: StateFormat,
        params: Sequence[torch.Tensor],
        grads: Sequence[torch.Tensor],
        steps: Sequence[torch.Tensor],
        state: Mapping[str, Sequence[torch.Tensor]],
        firsts: Sequence[int] = (),
    ) -> None:
        device = params[0].device
        self.form = form
        self.params = params
        self.grads = grads
        self.steps = steps
        self.state = state
        self.firsts = firsts or [0] * len(params)
        self.device = device
        self.counts = list(map(torch.Tensor.numel, params))
        dtype = torch.bfloat16 if form.corrected else torch.float32
        check_flat(params, dtype, device)
        check_flat(grads, dtype, device, self.counts)
        check_flat(steps, torch.float32, device)
        for name, dtype in form.dtypes().items():
            counts = self.counts
            if name.endswith("_scales"):
                counts = [math.prod(state_shape(name, param.shape)) for param in params]
            check_flat(state[name], dtype, device, counts)
