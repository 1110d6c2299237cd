"""Tells who is calling, for libraries that offer no hook and would silently mishandle shards."""

import traceback
from collections.abc import Iterator
from types import FrameType


def callers() -> Iterator[tuple[str, FrameType]]:
    """Yield the running frames outside tsharded, innermost first, each with its module's name."""
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] != "tsharded":
            yield module, frame
