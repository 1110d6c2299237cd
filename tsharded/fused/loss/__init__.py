"""A language model's loss, computed without ever holding all of its logits."""
