"""`plan`: simulates a training step through the real runtime, on tensors that have no memory."""
