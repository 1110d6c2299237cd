"""Runs every benchmark that suits this machine, each in a process of its own."""

import argparse
import os
import subprocess
import sys
from importlib.util import find_spec

import torch

from perf.report import add_out


def commands() -> dict[str, list[str]]:
    found = {
        name: ["-m", f"perf.{name}", "--seconds=inf"]
        for name in ("kernels", "steps", "blocks", "sweep")
    }
    if not torch.cuda.is_available():
        counts = ["counts", "host", *(["fp8_counts"] if find_spec("torchao") else [])]
        found |= {name: ["-m", f"perf.{name}"] for name in counts}
    return found


def main() -> None:
    parser, known = add_out(argparse.ArgumentParser(description=__doc__)), commands()
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(known)}")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"{unknown[0]!r} is not one of this machine's benchmarks: {', '.join(known)}")
    failed = []
    for name in options.names or known:
        print(f"\n# {name}", flush=True)
        command = [sys.executable, *known[name], "--out", os.fspath(options.out)]
        if subprocess.run(command, check=False).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"These benchmarks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
