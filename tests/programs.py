"""Runs Python programs on this checkout, in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python(*arguments, cwd=ROOT, **variables):
    paths = os.pathsep.join(
        [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.getenv("PYTHONPATH")])]
    )
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": paths} | variables,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )


def output_of(*arguments, **options):
    result = python(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
