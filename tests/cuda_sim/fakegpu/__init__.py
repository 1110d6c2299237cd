"""The Python half of the simulated H100, and what tests can ask of it. See docs/simulator.md."""

import os

import torch

from . import driver, kernels, operators
from .driver import communicators, counts, expect_faults, faults

__all__ = ["communicators", "counts", "expect_faults", "faults"]

driver.print_stacks_of_faults()
kernels.install()
if not os.environ.get("FAKE_DRY"):
    operators.install()

# cuDNN is not simulated, so torch takes its own kernels for convolutions, norms and attention.
torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)
