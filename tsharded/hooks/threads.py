"""Keeps backward on the calling thread, for as long as a sharded model's graph waits for one.

Autograd orders nodes by a counter that each thread has to itself. With a GPU's own thread, the
nodes that a backward makes would have numbers unrelated to the forward's, and a second-order graph
would run in an order that can differ between ranks. torch reads its switch as `backward` starts,
before any hook, so the switch must stay off from the forward until then.
"""

import threading
import weakref
from typing import Any

import torch

from tsharded._compat import _autograd, _dynamo


class _Hold:
    """The calls that keep autograd's threads off for one thread."""

    def __init__(self) -> None:
        self.calls: dict[int, weakref.ref[Any]] = {}
        self.turned_off = False
        self.thread = threading.get_ident()

    def add(self, call: object) -> None:
        key = id(call)
        self.calls[key] = weakref.ref(call, lambda _: self.remove(key))

    @_dynamo.skip_all  # A graph may be freed inside a compiled function.
    def remove(self, key: int) -> None:
        self.calls.pop(key, None)
        self.end_if_unused()

    def end_if_unused(self) -> None:
        if self.calls or not self.turned_off:
            return
        # The switch belongs to its thread, and torch puts it back after a backward's node or
        # callback, and after `inference_mode`.
        lasts = _autograd.running_backward() is None and not torch.is_inference_mode_enabled()
        if lasts and self.thread == threading.get_ident():
            self.turned_off = False
            torch.autograd.set_multithreading_enabled(True)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.hold = _Hold()


_thread = _Thread()


def hold_for(call: object, device: torch.device) -> None:
    """Turn the threads off until `call` is released, or is freed with its graph."""
    if device.type != "cuda":  # Only a GPU has a thread of its own.
        return
    if _autograd.running_backward() is None:
        _thread.hold.add(call)
        _thread.hold.turned_off |= torch.autograd.is_multithreading_enabled()
    torch.autograd.set_multithreading_enabled(False)


def release(call: object) -> None:
    """Backward has passed `call`. Unless it keeps the graph, none will again."""
    if _thread.hold.calls and not _autograd.backward_keeps_graph():
        _thread.hold.calls.pop(id(call), None)


def after_backward() -> None:
    _thread.hold.end_if_unused()
