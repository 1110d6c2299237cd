"""The DTensors that users hold between calls: masters, their gradients, and writes to them."""
