"""Builds and loads the C++ interpreter, and mirrors the structures that it shares with Python."""

import ctypes
import enum
import fcntl
import functools
import hashlib
import os
import re
import subprocess
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int32, c_int64, c_uint64, c_void_p
from pathlib import Path

from .errors import PtxError

_SOURCES = Path(__file__).parent / "interpreter"
_FLAGS = (
    "-std=c++20",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-O2",
    "-march=native",
    "-ftree-vectorize",
    "-fvect-cost-model=dynamic",
    "-fno-math-errno",  # These two let loops over lanes be vectorised, and change no value.
    "-fno-trapping-math",
    "-ffp-contract=off",  # A product must be rounded before it is added, unless PTX says fma.
    "-fno-strict-aliasing",  # Kernels read memory as another type than they wrote.
)

NO_REGISTER = -1


class Rounding(enum.IntEnum):
    rn = 0
    rz = 1
    rm = 2
    rp = 3


class Space(enum.IntEnum):
    GLOBAL = 0
    SHARED = 1
    LOCAL = 2
    PARAMETER = 3


class Outcome(enum.IntFlag):
    LESS = 1
    EQUAL = 2
    GREATER = 4
    UNORDERED = 8


class Flag(enum.IntEnum):
    ftz = 1
    sat = 2
    satfinite = 4
    relu = 8


class Type(ctypes.Structure):
    _fields_ = (
        ("bits", c_int32),
        ("parts", c_int32),
        ("is_signed", c_int32),
        ("mantissa_bits", c_int32),
    )


class Instruction(ctypes.Structure):
    """See interpreter/instruction.h."""

    _fields_ = (
        ("execute", c_void_p),
        ("offset", c_int64),
        ("type", Type),
        ("source", Type),
        ("rounding", c_int32),
        ("flags", c_int32),
        ("outcomes", c_int32),
        ("space", c_int32),
        ("count", c_int32),
        ("guard", c_int32),
        ("is_negated", c_int32),
        ("members", c_int32),
        ("operands", c_int32 * 17),
    )


Pair = c_uint64 * 2
IsMapped = ctypes.CFUNCTYPE(c_bool, c_uint64, c_uint64)


class Kernel(ctypes.Structure):
    """See interpreter/launch.cpp, also for the next two."""

    _fields_ = (
        ("code", POINTER(Instruction)),
        ("register_count", c_int64),
        ("constants", POINTER(Pair)),
        ("constant_count", c_int64),
        ("parameters", POINTER(Pair)),
        ("parameter_count", c_int64),
        ("variables", c_char_p),
        ("variable_bytes", c_int64),
        ("variables_address", c_uint64),
        ("local_bytes", c_int64),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("arguments", c_void_p),
        ("grid", c_int64 * 3),
        ("threads", c_int64),
        ("shared_bytes", c_int64),
        ("max_steps", c_int64),
        ("is_mapped", IsMapped),
    )


class Report(ctypes.Structure):
    _fields_ = (
        ("bounds", POINTER(c_uint64) * 2),
        ("bound_count", c_int64 * 2),
        ("total_bytes", c_uint64 * 2),
        ("block", c_int32 * 3),
        ("warp", c_int32),
        ("instruction", c_int32),
        ("fault", c_char * 512),
    )


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(_build()))
    loaded.ptx_handler.argtypes = (c_char_p,)
    loaded.ptx_handler.restype = c_void_p
    loaded.ptx_launch.argtypes = (POINTER(Kernel), POINTER(Launch), POINTER(Report))
    loaded.ptx_launch.restype = c_bool
    return loaded


@functools.cache
def handler(name: str) -> int:
    """The address of the function that has this name in one of the interpreter's tables."""
    address = library().ptx_handler(name.encode())
    if address is None:
        raise PtxError(f"the interpreter has no handler {name}")
    return address


def _build() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cuda-sim"
    target = cache / f"ptx-{_fingerprint()}.so"
    if target.exists():
        return target
    cache.mkdir(parents=True, exist_ok=True)
    # Ranks start together. One builds while the others wait, and none sees half a file.
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            unfinished = target.with_suffix(".tmp")
            _compile(unfinished)
            unfinished.replace(target)
    return target


def _fingerprint() -> str:
    """Covers the processor's features too: a cache may move to a machine that lacks some."""
    features = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    digest = hashlib.sha256(repr((_FLAGS, features[:1])).encode())
    for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _compile(target: Path) -> None:
    command = ["g++", *_FLAGS, str(_SOURCES / "launch.cpp"), "-o", str(target)]
    # The simulator preloads its CUDA library, which the compiler has no use for.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, env=environment)
    except FileNotFoundError:
        raise PtxError("the PTX interpreter is C++20: install g++ 11 or newer") from None
    except subprocess.CalledProcessError as error:
        raise PtxError(f"g++ could not build the PTX interpreter:\n{error.stderr}") from None
