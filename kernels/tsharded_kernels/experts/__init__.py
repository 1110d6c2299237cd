"""The kernels around the grouped matmuls of a mixture of experts."""
