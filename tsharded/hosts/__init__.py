"""What the ranks' processes do outside a training step: starting, waiting, and sharing errors."""
