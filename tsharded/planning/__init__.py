"""`plan`: a training step, rehearsed through the real runtime on tensors that have no memory."""
