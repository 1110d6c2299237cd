"""Writes to a weight or a gradient. The same code runs on a sharded tensor and on a whole one."""

from typing import NamedTuple

import torch

# Where a write is made: on the parameter as it is between steps or inside `gathered`, and on its
# `.grad` after backward or in a hook.
TO_WEIGHTS = ("master", "gathered")
TO_GRADIENTS = ("grad", "hook")


def _odd_rows(tensor):
    """A plain mask that broadcasts to the whole tensor."""
    mask = torch.arange(len(tensor), device=tensor.device) % 2 == 1
    return mask.view(-1, *[1] * (tensor.ndim - 1))


def shrink(tensor):
    tensor.mul_(0.999)  # Less than the last bit of a bf16 number.


def assign_data(tensor):
    tensor.data = tensor.data / 4


def zero_rows(tensor):
    tensor[1:].zero_()


def assign_rows(tensor):
    tensor[: len(tensor) // 2] = 0


def shrink_rows_of_data(tensor):
    tensor.data[::2] *= 0.999


def fill_by_mask(tensor):
    tensor.masked_fill_(_odd_rows(tensor), 0)


def multiply_by_mask(tensor):
    tensor.mul_(_odd_rows(tensor))


_OF_ANY_SHAPE = (shrink, assign_data)
_OF_ROWS = (zero_rows, assign_rows, shrink_rows_of_data, fill_by_mask, multiply_by_mask)
_KINDS = {kind.__name__: kind for kind in _OF_ANY_SHAPE + _OF_ROWS}


class Write(NamedTuple):
    name: str  # Of the parameter.
    kind: str
    place: str

    def apply(self, tensor):
        kind = _KINDS[self.kind]
        (kind if tensor.ndim or kind in _OF_ANY_SHAPE else shrink)(tensor)

    def as_hook(self, grad):
        if grad is not None:  # None stands for a gradient that no rank has.
            self.apply(grad := grad.clone())
        return grad


def draw(source, names, places, tensor_parallel):
    name, place = source.choice(names), source.choice(places)
    if tensor_parallel and place == "gathered" and (".up." in name or ".down." in name):
        place = "master"  # A write to a gathered weight that is split is refused.
    return Write(name, source.choice(list(_KINDS)), place)
