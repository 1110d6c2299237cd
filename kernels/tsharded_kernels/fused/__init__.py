"""Kernels for what a transformer block does between its matmuls, and for its loss."""
