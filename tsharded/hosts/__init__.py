"""What the ranks' processes do together outside a step: starting, waiting, and sharing errors."""
