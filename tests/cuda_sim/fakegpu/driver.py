"""Calls into the preloaded library that stands in for CUDA, whose source is in `../driver`."""

import ctypes
import os
import traceback
from array import array
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from itertools import chain, count, takewhile
from pathlib import Path
from typing import NamedTuple

from torch._C._dynamo import eval_frame

_library = ctypes.CDLL("libcuda.so.1")
_callbacks = []  # ctypes frees a callback that nothing refers to.

_COUNTS = (
    *("sync", "h2d", "d2h", "malloc", "hostalloc", "aten", "triton", "nccl", "event", "free"),
    *("drain", "traffic"),
)


def _function(name, result, *parameters):
    return ctypes.CFUNCTYPE(result, *parameters)((f"sim_{name}", _library))


is_device_memory = _function("is_device_memory", c_bool, c_size_t, c_size_t)
set_in_operator = _function("set_in_operator", None, c_bool)
wait_for_stream = _function("wait_for_stream", None, c_void_p)
_communicator_state = _function("communicator_state", c_int, c_size_t)
_count = _function("count", c_int64, c_int)
_expect_faults = _function("expect_faults", c_char_p, c_bool)
_fault = _function("fault", None, c_char_p)
_enter_kernel = _function(
    "enter_kernel", None, c_void_p, c_char_p, c_void_p, c_size_t, c_size_t, c_int64
)


def counts():
    """What this process has asked of its devices so far. docs/simulator.md explains the keys."""
    return {name: _count(index) for index, name in enumerate(_COUNTS)}


class Communicator(NamedTuple):
    state: str


def communicators():
    """The NCCL communicators that this process has made, oldest first."""
    states = takewhile(lambda state: state >= 0, map(_communicator_state, count()))
    return [Communicator(("open", "destroyed", "aborted")[state]) for state in states]


def faults():
    """The faults that all processes of this run have met so far."""
    file = Path(os.environ["FAKE_FOLDER"], "faults")
    return file.read_text().splitlines() if file.exists() else []


@contextmanager
def expect_faults():
    """Yields a list that gets this process's faults as the block ends. They do not fail the run."""
    found = []
    _expect_faults(True)
    try:
        yield found
    finally:
        found += _expect_faults(False).decode().splitlines()


def fault(message):
    _fault(message.encode())


def enter_kernel(stream, name, reads, writes, bytes_moved):
    """Tell the race check of a kernel, and of the (start, end) ranges of bytes that it touched."""
    ranges = array("Q", chain(*reads, *writes))
    address = ranges.buffer_info()[0]
    _enter_kernel(stream, name.encode(), address, len(reads), len(writes), bytes_moved)


def hide_from_dynamo(function):
    """A compiled program reaches the device too, and Dynamo would trace it as the user's code."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def set_callback(name, function, result, *parameters):
    callback = ctypes.CFUNCTYPE(result, *parameters)(hide_from_dynamo(function))
    _callbacks.append(callback)
    c_void_p.in_dll(_library, f"sim_{name}").value = ctypes.cast(callback, c_void_p).value


def print_stacks_of_faults():
    def print_stack():
        traceback.print_stack(limit=25)

    set_callback("print_stack", print_stack, None)
