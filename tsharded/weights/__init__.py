"""Gathered weights: their storage, the tensors that modules hold, and writes to them."""
