"""`offload=True`: masters, their gradients and optimizer state in host memory."""
