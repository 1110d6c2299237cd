"""An allocation that fails on any machine."""

import torch

from tests.pool import DEVICE

HUGE = 2**56


def too_much(*_):
    return torch.empty(HUGE, dtype=torch.uint8, device=DEVICE)
