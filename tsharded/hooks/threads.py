"""Keeps backward on the calling thread, while any graph of a sharded model awaits its backward.

Autograd orders nodes by a counter that each thread has to itself. By default backward runs on a
thread for each GPU, so the nodes that it makes would have numbers unrelated to the forward's. A
second-order graph would then run in an order that can differ between ranks, and so would their
collectives. torch reads its multithreading switch as `backward` starts, before any hook, so the
switch must stay off from the forward until then.
"""

import threading
import weakref
from typing import Any

import torch

from tsharded._compat import _autograd, _dynamo


class _ThreadsOff:
    """The unit calls that keep autograd's multithreading off for one thread."""

    def __init__(self) -> None:
        self.calls: dict[int, weakref.ref[Any]] = {}
        self.turned_off = False  # Whether it was on before, and so must be turned on again.
        self.thread = threading.get_ident()

    def add(self, call: object) -> None:
        key = id(call)
        self.calls[key] = weakref.ref(call, lambda _: self.remove(key))

    @_dynamo.skip_all  # A graph may be freed inside a compiled function.
    def remove(self, key: int) -> None:
        self.calls.pop(key, None)
        self.end_if_unused()

    def end_if_unused(self) -> None:
        """Turn multithreading on again, if no call is left and the change would last."""
        if self.calls or not self.turned_off:
            return
        # The switch is per thread, and a graph may be freed on another. Also, torch restores the
        # switch after each node or callback of a backward, and at the end of `inference_mode`.
        lasts = _autograd.running_backward() is None and not torch.is_inference_mode_enabled()
        if lasts and self.thread == threading.get_ident():
            self.turned_off = False
            torch.autograd.set_multithreading_enabled(True)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.threads_off = _ThreadsOff()


_thread = _Thread()


def hold_for(call: object, device: torch.device) -> None:
    """Turn multithreading off until `call` is released, or is freed with its graph."""
    if device.type != "cuda":  # Only a GPU has a thread of its own.
        return
    if _autograd.running_backward() is None:
        _thread.threads_off.add(call)
        _thread.threads_off.turned_off |= torch.autograd.is_multithreading_enabled()
    torch.autograd.set_multithreading_enabled(False)


def release(call: object) -> None:
    """Forget `call` once backward has passed it, unless the graph is retained for another."""
    if _thread.threads_off.calls and not _autograd.backward_keeps_graph():
        _thread.threads_off.calls.pop(id(call), None)


def after_backward() -> None:
    _thread.threads_off.end_if_unused()
