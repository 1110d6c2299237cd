"""Runs the kernels that Triton loads and launches, by executing their PTX."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cached_property

from . import driver
from .cubin import Cubin

_SUCCESS = 0
_LAUNCH_FAILED = 719


class Kernel:
    def __init__(self, name, cubin):
        self.name = name
        self.cubin = cubin

    @cached_property
    def program(self):
        import ptx  # Only a process that launches a kernel pays for this.

        return ptx.Program(self.cubin.ptx)


_kernels = {}  # By the driver's handle.


def _load(handle, name, image, size):
    _kernels[handle] = Kernel(name.decode(), Cubin(ctypes.string_at(image, size)))
    return _SUCCESS


def _resource(handle, registers):
    cubin = _kernels[handle].cubin
    return cubin.registers if registers else cubin.spilled_bytes


def _run(handle, params, sizes, stream):
    kernel = _kernels[handle]
    *grid, threads, shared_bytes = sizes[:5]
    try:
        touched = kernel.program.launch(
            params, grid, threads, shared_bytes, driver.is_device_memory
        )
    except BaseException as error:  # ctypes would print it, and tell the driver of a success.
        driver.fault(f"kernel {kernel.name}: {type(error).__name__}: {error}")
        return _LAUNCH_FAILED
    moved = touched.bytes_read + touched.bytes_written
    driver.enter_kernel(stream, f"kernel {kernel.name}", touched.reads, touched.writes, moved)
    return _SUCCESS


def install():
    driver.set_callback("load_kernel", _load, c_int, c_void_p, c_char_p, c_void_p, c_size_t)
    driver.set_callback("kernel_resource", _resource, c_int, c_void_p, c_bool)
    driver.set_callback("run_kernel", _run, c_int, c_void_p, c_void_p, POINTER(c_uint), c_void_p)
