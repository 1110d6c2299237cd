"""Builds the library that stands in for CUDA, cuBLAS and NCCL, and prints its folder.

`driver/` defines the functions that the simulator knows. Every other one that this Python's torch
or Triton could call gets a definition that reports a fault, so that none reaches a real library.
"""

import fcntl
import hashlib
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
SOURCES = sorted((HERE / "driver").iterdir())
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cuda-sim"

# The error that each library returns for what it does not support, by the start of the name.
NOT_SUPPORTED = {"nccl": 5, "cublas": 15, "cu": 801, "__cuda": 801}
CUPTI_NOT_INITIALIZED = 15


def package_folder(name):
    try:
        return Path(find_spec(name).submodule_search_locations[0])
    except (AttributeError, ModuleNotFoundError):
        sys.exit(f"The simulator needs a CUDA 13 build of torch, and {name} is not installed.")


def symbols(option, *files):
    listing = subprocess.check_output(["nm", "--format=just-symbols", *option, *files], text=True)
    return {line.partition("@")[0] for line in listing.splitlines()}


def functions_wanted(torch, headers):
    """Those that torch links to, and all of the driver's, which are looked up by name."""
    names = ("c10_cuda", "torch_cpu", "torch_cuda", "torch_python")
    linked = symbols(["-D", "--undefined-only"], *(torch / f"lib/lib{name}.so" for name in names))
    ours = {name for name in linked if re.match(r"_*cuda[A-Z]|nccl|cublas|cupti", name)}
    return ours | set(re.findall(r"\bcu[A-Z]\w+", (headers / "cuda.h").read_text()))


def refusal(name):
    if name.startswith("cupti"):
        # As where profiling is not permitted: torch's profiler warns, and records the host alone.
        return f"int {name}(void) {{ return {CUPTI_NOT_INITIALIZED}; }}\n"
    code = next(code for start, code in NOT_SUPPORTED.items() if name.startswith(start))
    return f'int {name}(void) {{ sim_unknown_call("{name}"); return {code}; }}\n'


def nccl_version():
    """That of the NCCL which came with torch, since torch chooses its calls by it."""
    header = (package_folder("nvidia.nccl") / "include/nccl.h").read_text()
    return re.search(r"#define NCCL_VERSION_CODE (\d+)", header)[1]


def build(folder, torch):
    headers = package_folder("nvidia.cu13") / "include"
    # NVIDIA's wheels lack the compiler's headers, which Triton ships.
    more_headers = package_folder("triton") / "backends/nvidia/include"

    # One translation unit compiles several times as fast as one for each file.
    known = folder / "known.cpp"
    known.write_text("".join(f'#include "{f}"\n' for f in SOURCES if f.suffix == ".cpp"))
    compiler = ["g++", "-std=c++20", "-O1", "-fPIC", "-Wall", "-Wno-deprecated-declarations"]
    includes = ["-isystem", headers, "-isystem", more_headers, f"-DNCCL_VERSION={nccl_version()}"]
    subprocess.run([*compiler, *includes, "-c", known, "-o", folder / "known.o"], check=True)

    missing = functions_wanted(torch, headers) - symbols(["--defined-only"], folder / "known.o")
    unknown = folder / "unknown.c"
    declaration = "void sim_unknown_call(const char *);\n"
    unknown.write_text(declaration + "".join(map(refusal, sorted(missing))))
    subprocess.run(["gcc", "-fPIC", "-c", unknown, "-o", folder / "unknown.o"], check=True)

    # The library is preloaded, so its C++ runtime is kept private, lest it replace torch's.
    private = ["-static-libstdc++", "-Wl,--exclude-libs,ALL", "-Wl,-Bsymbolic"]
    objects = [folder / "known.o", folder / "unknown.o"]
    library = ["-shared", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run(["g++", *library, *private, *objects, "-ldl"], check=True)
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


def main():
    torch = package_folder("torch")
    inputs = [*SOURCES, Path(__file__), torch / "version.py"]
    folder = CACHE / hashlib.sha256(b"".join(map(Path.read_bytes, inputs))).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "libcuda.so").exists():
            build(folder, torch)
    print(folder)


if __name__ == "__main__":
    main()
