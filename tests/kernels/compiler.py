"""Compiles, with no GPU, variants of kernels, and describes their machine code as JSON.

It is a program of its own, because it replaces Triton's driver for the whole process.
"""

import argparse
import json
import re
import subprocess
import tempfile
from unittest import mock

import torch
import triton
from torch import nn

import tsharded
from perf.fake_ranks import fake_group
from perf.no_gpu import compile_for
from tests.fp8.support import linear
from tests.kernels.examples import all_operations, arguments_for
from tests.models import Block, Stack, loss_of, rows
from tsharded.config.options import FORMATS, FP8_FORMATS
from tsharded_kernels.fp8.emit import Target
from tsharded_kernels.launch import Kernel
from tsharded_kernels.multi_tensor import MultiTensorKernel


def models():
    yield Stack()
    yield nn.Linear(7, 1, bias=False)  # Triton specialises on arguments that equal 1.
    mixed = Stack(Block(), nn.BatchNorm1d(7))
    for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.int64):
        frozen = nn.Parameter(torch.ones(3, dtype=dtype), requires_grad=False)
        mixed.register_parameter(str(dtype).replace(".", "_"), frozen)
    mixed.wide = nn.Linear(32, 32)
    mixed.unused = nn.Parameter(torch.ones(3))
    yield mixed


def fp8_model():
    """Layers of both kinds, trainable and frozen, with and without a gradient for their input."""
    layers = [linear(16, 16, conv1d) for conv1d in (False, True, False, True, False, False, False)]
    for layer, dtype in zip(layers[2:6], [torch.bfloat16, torch.float16] * 2, strict=True):
        layer.to(dtype).requires_grad_(False)
    return nn.Sequential(*layers)


def train(world, with_fp8):
    with fake_group(world):
        for precision in FORMATS:
            for model in models():
                tsharded.shard(model, precision=precision, kernels="triton", transport="direct")
                loss_of(model(rows())).backward()
                tsharded.AdamW(model.parameters(), max_grad_norm=1.0).step()
        for master in ("fp32", "bf16"):
            precision = tsharded.Precision(master=master)
            model = Stack(Block(hidden=64), nn.BatchNorm1d(7))
            tsharded.shard(model, precision=precision, kernels="triton", transport="direct")
            loss_of(model(rows())).backward()
            tsharded.AdamW(model.parameters(), state="8bit").step()
        for precision in FP8_FORMATS if with_fp8 else ():
            model = tsharded.shard(fp8_model(), precision=precision, kernels="triton")
            for tokens in (1, 16):
                loss_of(model(torch.ones(tokens, 16))).backward()


def launches(capability, training):
    """Each kernel with its arguments, from the examples and perhaps from real training too."""
    found = []
    with (
        mock.patch.object(Kernel, "run", lambda kernel, _, __, *args: found.append((kernel, args))),
        mock.patch.object(MultiTensorKernel, "tiling_on", lambda kernel, _: kernel.tiling),
    ):
        for operation in all_operations().values():
            for arguments in arguments_for(operation):
                operation.launcher(*arguments)
        if training:
            train(8, with_fp8=capability >= 89)
        if training and capability == 90:
            train(2, with_fp8=False)
    return found


def targets_in(args):
    return [arg for arg in args if isinstance(arg, Target)]


def describe(name, compiled, args):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return {
        "name": name,
        "takes_amax": any(target.TAKES_AMAX for target in targets_in(args)),
        "architecture": int(re.search(r"sm_(\d+)", text)[1]),
        "registers": int(re.search(r"REG:(\d+)", text)[1]),
        "stack": int(re.search(r"STACK:(\d+)", text)[1]),
        "branches": len(re.findall(r"\bbra\b", compiled.asm["ptx"])),
        "fp8_casts": sorted(set(re.findall(r"cvt[.\w]*\.e[45]m[32]x2\.\w+", compiled.asm["ptx"]))),
        "accesses": sorted(set(re.findall(r"\b(?:LDG|STG)\.E[.\w]*", text))),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, help="such as 90")
    parser.add_argument("kernels", nargs="+", help="their names, as in tilings.json")
    parser.add_argument("--training", action="store_true", help="add all that training launches")
    options = parser.parse_args()
    variants = {}
    launched = []
    compile_for(options.capability, lambda metadata, *how: launched.append((metadata.hash, *how)))
    for kernel, given in launches(options.capability, options.training):
        if kernel.name not in options.kernels:
            continue
        if options.capability < 89 and any(each.unquantized is None for each in targets_in(given)):
            continue  # Such a GPU has no fp8.
        # Our shortcut must reach the driver just as Triton's own dispatch does, and with code that
        # assumes nothing of the integers in a tuple.
        args = [(2**40 + 3,) * len(arg) if type(arg) is tuple else arg for arg in given]
        compiled = kernel.source[3, 2](*args, **kernel.options)
        kernel.run_compiled(None, (3, 2), *given)
        kernel.run_compiled(None, (3, 2), *args)
        assert launched[0] == launched[2], kernel.name
        assert launched[1][0] == compiled.hash, kernel.name
        launched.clear()
        variants[compiled.hash] = (kernel.name, compiled, given)
    print(json.dumps([describe(*variant) for variant in variants.values()]))


if __name__ == "__main__":
    main()
