"""Kernels that fill and empty the buffers of all-gathers and reduce-scatters."""
