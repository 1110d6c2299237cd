"""A slice of `make gpu-rehearsal`: each stage's lines for a GPU run, and give no time."""

import json
import math
import sys

import pytest

from perf import blocks, gpu_tests, kernels, steps, sweep
from perf.report import RESULTS, SIMULATOR


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    """Runs a stage, and returns its exit code."""

    def rehearse(module, *arguments):
        monkeypatch.setattr(sys, "argv", ["stage", "--out", str(tmp_path), *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            module.main()
        return exit_info.value.code

    return rehearse


def rows_of(folder, name):
    record = json.loads((folder / f"{name}-simulated-gpu.json").read_text())
    assert SIMULATOR in record["hardware"]
    assert record["left out"] == []
    return record["rows"]


def numbers_in(row):
    return {key for key, value in row.items() if type(value) is float and not math.isnan(value)}


def test_a_kernel_is_checked_and_swept_and_gets_no_time(rehearse, tmp_path):
    chosen = ["cast and pack", "_cast_pack: block 512, 2 warps"]
    assert rehearse(kernels, "--sweep", "--no-compile", "--only", *chosen) == 0
    (timed,) = rows_of(tmp_path, "kernels")
    (swept,) = rows_of(tmp_path, "sweep")
    assert (timed["outcome"], swept["outcome"], swept["block"]) == ("passed", "passed", 512)
    assert (numbers_in(timed), numbers_in(swept)) == ({"MB"}, set())
    with pytest.raises(SystemExit, match="Only a real GPU"):
        sweep.apply(tmp_path / "sweep-simulated-gpu.json", tmp_path / "tilings.json")


def test_a_step_runs_beside_fsdp2_and_gets_no_time(rehearse, tmp_path):
    chosen = ["--only", "tsharded bf16: profile"]
    assert rehearse(steps, "--ranks", "fake", "--layers", 1, *chosen) == 0
    theirs, ours = rows_of(tmp_path, "steps-fake")
    assert (theirs["outcome"], ours["outcome"]) == ("passed", "skipped")
    assert (numbers_in(theirs), numbers_in(ours)) == ({"first loss", "peak GiB"}, {"first loss"})
    assert theirs["attention"] == "FA2"  # The simulator has no cuDNN.
    assert ours["first loss"] == pytest.approx(theirs["first loss"], rel=0.01)


def test_a_block_runs_and_gets_no_time(rehearse, tmp_path):
    assert rehearse(blocks, "--only", "tsharded bf16") == 0
    rows = rows_of(tmp_path, "blocks")
    jobs = ["tsharded bf16", "experts: tsharded bf16", "tsharded bf16, unfused"]
    assert [row["job"] for row in rows] == jobs
    assert all(row["outcome"] == "passed" and not numbers_in(row) for row in rows)
    assert all(math.isnan(row["ms"]) for row in rows)


@pytest.mark.parametrize("stage", [gpu_tests, kernels, steps, sweep, blocks])
def test_a_rehearsal_cannot_write_among_the_measurements(rehearse, stage):
    assert "cannot write to" in rehearse(stage, "--out", RESULTS, "--seconds", 0)
