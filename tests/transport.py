"""Runs a test marked `both_transports` again with `transport="direct"` as the default."""

import tsharded

_DEFAULTS = tsharded.shard.__wrapped__.__kwdefaults__


def use(transport):
    _DEFAULTS["transport"] = transport


def size(uneven, even):
    """A layer's size: one that no number of ranks divides, or one that can go direct on all."""
    return even if _DEFAULTS["transport"] == "direct" else uneven
