"""Kernels of the optimizer: the norm of gradients, and AdamW."""
