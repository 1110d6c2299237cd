"""Weights in 4-bit NormalFloat: the format, and the kernel that expands it."""
