"""Fused blocks and the fused loss: the same mathematics as the model's own, on fewer kernels."""
