"""The benchmarks run, at small sizes, and check their own results. Nothing here is about speed."""

import json
from unittest import mock

import pytest
import torch

from perf import bandwidth, long_run, overlap, profiling, report, sweep
from perf.fake_ranks import filled_reductions
from perf.fp8_jobs import FP8_JOBS
from perf.jobs import JOBS
from perf.report import RESULTS, SIMULATOR
from perf.traffic import counting
from tests.fp8.support import needs_torchao
from tests.kernels.examples import all_kernels
from tests.kernels.test_compile import NOT_STREAMING
from tests.programs import output_of
from tsharded_kernels.fp8.quantize import quantize
from tsharded_kernels.fp8.rounding import Scaling
from tsharded_kernels.fp8.scaled_tensor import ScaleGranularity
from tsharded_kernels.launch import TILINGS, Kernel
from tsharded_kernels.multi_tensor import MultiTensorKernel

pytestmark = pytest.mark.cpu


def rows_of(folder, name, *arguments):
    output_of(*arguments, "--out", folder, CUDA_VISIBLE_DEVICES="")
    record = json.loads((folder / f"{name}-cpu.json").read_text())
    assert {"torch", "triton"} <= set(record["versions"])
    return record["rows"]


@pytest.mark.slow
def test_the_kernel_benchmark_covers_every_job(tmp_path):
    rows = rows_of(tmp_path, "kernels", "-m", "perf", "kernels")
    assert [row["kernel"] for row in rows if row.get("us", 0) > 0] == [*JOBS, *FP8_JOBS]
    assert {row["kernel"] for row in rows if "compiled twin us" in row} == {*JOBS, *FP8_JOBS}


def test_a_kernel_whose_result_is_not_atens_fails_and_is_still_timed():
    job = bandwidth.build("gradient norm", "minute", 2)
    row = bandwidth.beside_aten(job._replace(aten=lambda: 1.01 * job.aten()))
    assert (row["outcome"], row["us"] > 0) == ("failed", True)


def test_the_sweep_covers_every_streaming_kernel_that_is_timed():
    with mock.patch.object(Kernel, "run", autospec=True, side_effect=Kernel.run) as run:
        rows = [sweep.do(name) for name in sweep.trials()]
    launched = {call.args[0].name for call in run.call_args_list}
    assert {row["kernel"] for row in rows} == launched - NOT_STREAMING
    for name, kernel in all_kernels().items():
        assert name in launched or not isinstance(kernel, MultiTensorKernel)
    assert [row["default"] for row in rows] == [True, False] * len(sweep.subjects())
    assert [row for row in rows if "cause" in row] == []


def swept(block, us, **others):
    row = {"kernel": "_adamw", "block": block, "edge": 1, "warps": 4, "us": us, "spills": False}
    return row | {"outcome": "passed", "default": block == 1} | others


def test_only_a_clear_winner_that_is_right_and_does_not_spill_beats_the_default():
    unsound = [swept(3, 50, spills=True), swept(4, 40, outcome="failed")]
    assert sweep.winners([swept(1, 100), swept(2, 99), *unsound])[0]["block"] == 1
    assert sweep.winners([swept(1, 100), swept(2, 90), *unsound])[0]["block"] == 2
    assert sweep.winners([swept(2, 90)]) == []


def test_a_saved_sweep_sets_the_tilings_only_if_a_real_gpu_measured_it(tmp_path):
    tilings, results = tmp_path / "tilings.json", tmp_path / "sweep.json"
    tilings.write_text(text := TILINGS.read_text())

    def apply(hardware, versions, rows):
        results.write_text(json.dumps({"hardware": hardware, "versions": versions, "rows": rows}))
        sweep.apply(results, tilings)

    rows = [swept(1, 100), swept(2, 90)]
    for hardware, versions in [("2 CPU cores", {}), (f"1 x {SIMULATOR}", {"cuda": "13.0"})]:
        with pytest.raises(SystemExit, match="Only a real GPU"):
            apply(hardware, versions, rows)
    apply("1 x NVIDIA H100", {"cuda": "13.0"}, [])
    assert tilings.read_text() == text
    apply("1 x NVIDIA H100", {"cuda": "13.0"}, rows)
    changed = {"_adamw": {"block": 2, "edge": 1, "warps": 4}}
    assert json.loads(tilings.read_text()) == json.loads(text) | changed


def test_a_profile_counts_overlapping_kernels_once_as_busy_time():
    spans = [("b", 8000, 2000), ("void at::native::a", 0, 4000), ("b", 1000, 1000)]
    events = [{"name": name, "ts": 5e6 + start, "dur": length} for name, start, length in spans]
    assert profiling.summarise(events, steps=2) == {
        "profiled ms": 5,
        "idle share": 0.4,
        "launches": 1.5,
        "kernels": [
            {"kernel": "a", "ms": 2, "share": 0.4, "launches": 0.5},
            {"kernel": "b", "ms": 1.5, "share": 0.3, "launches": 1},
        ],
    }


def test_direct_moves_and_sends_the_least(tmp_path):
    fsdp2, packed, direct = rows_of(tmp_path, "counts", "-m", "perf.counts", "--layers", 1)
    moved, sent = "memory bytes a parameter", "bytes sent a parameter"
    assert (fsdp2[moved], fsdp2[sent]) == pytest.approx((21.45, 6.98), rel=0.005)
    assert 7.9 < direct[moved] <= 8.2 < packed[moved] < fsdp2[moved]
    assert 5.2 < direct[sent] <= 5.3
    assert direct["peak bytes"] <= fsdp2["peak bytes"]


def test_the_host_benchmark_runs(tmp_path):
    rows = rows_of(tmp_path, "host", "-m", "perf.host", "--layers", 1, "--repeats", 1)
    assert [row["runtime"] for row in rows] == ["FSDP2", "packed", "direct"]


@pytest.mark.parametrize("ranks", [pytest.param("2", marks=pytest.mark.slow), "fake"])
def test_the_step_benchmark_runs_every_runtime(tmp_path, ranks):
    sizes = ["--block", "minute", "--layers", 1, "--seq-len", 16, "--steps", 1, "--warm-up", 1]
    only = ["--only", "tsharded"] if ranks == "fake" else []
    rows = rows_of(tmp_path, f"steps-{ranks}", "-m", "perf.steps", "--ranks", ranks, *sizes, *only)
    assert len([row for row in rows if row.get("ms", 0) > 0]) >= 9


def test_the_overlap_benchmark_delays_every_gather(one_rank_of_eight):
    with filled_reductions():
        half, whole, double = (row["ms of gathers"] for row in overlap.measure("minute", 2, 8, 1))
    assert 0 < 4 * half == pytest.approx(double) == 2 * whole


@pytest.mark.ranks(2)
def test_the_long_run_keeps_no_more_tensors_at_its_end():
    held = [row["tensor bytes"] for row in long_run.run(steps=30, warm_up=30)]
    assert 0 < held[-1] < held[0] + 64  # A set of flags for unused parameters may be cached.


def test_plots_are_drawn_from_the_results(tmp_path):
    plots = pytest.importorskip("perf.plots")
    kernel = {"kernel": "AdamW", "block": "llama-8b", "ranks": 8, "share of copy": 0.5}
    step = {"runtime": "FSDP2 bf16", "ms": 1}
    for name, row in [("kernels-card", kernel), ("steps-fake-card", step)]:
        (tmp_path / f"{name}.json").write_text(json.dumps({"rows": [row]}))
    plots.without_a_gpu(RESULTS, tmp_path)
    plots.on_gpus(tmp_path, tmp_path)
    drawn = {path.stem for path in tmp_path.glob("*.png")}
    assert drawn == {"beside-fsdp2", "kernels-card", "steps-fake-card"}


def test_traffic_counts_operators_and_kernels_exactly():
    x = torch.ones(128, 256, dtype=torch.bfloat16)
    with counting() as traffic:
        x.t().float()
        quantize(
            x, ScaleGranularity.BLOCK_1x128, Scaling(torch.float8_e4m3fn, True, 1e-12), True, True
        )
    scales = 2 * x.numel() // 128
    assert +traffic.bytes == {"_to_copy": 6 * x.numel(), "_quantize": 4 * x.numel() + 4 * scales}


@needs_torchao
def test_fp8_halves_gathers_saves_less_and_quantizes_with_less_traffic(tmp_path):
    rows = rows_of(tmp_path, "fp8-counts", "-m", "perf.fp8_counts")
    assert len(rows) == 3
    for row in rows:
        assert 0.5 < row["llama gathers"] <= 0.52
        assert 0.5 < row["gpt2 gathers"] <= 0.52
        assert 0.5 < row["saved"] < 1
        assert 0.1 < row["quantization"] <= 0.5


def test_loss_curves_are_summed_up_and_drawn(tmp_path):
    curves = pytest.importorskip("perf.fp8_curves")
    losses = {"bf16": [[9, 9, 9, 2.0], [9, 9, 9, 4.0]], "fp8": [[1, 1, 1, 2.02], [1, 1, 1, 3.0]]}
    row = {"precision": "fp8", "seed 0": "2.0200 (+1.00%)", "seed 1": "3.0000 (-25.00%)"}
    assert curves.summary(losses)[1] == row
    curves.draw(losses, tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_simulator_saves_no_times_among_the_results(monkeypatch, tmp_path):
    results = tmp_path / "results"
    monkeypatch.setattr(report, "SIMULATED", True)
    monkeypatch.setattr(report, "RESULTS", results)
    device = torch.device("cpu")
    with pytest.raises(SystemExit, match="Pass --out"):
        report.save("times", device, results, rows=[])
    assert not results.exists()
    report.save("times", device, tmp_path, rows=[])
    report.save("memory", device, results, method="simulated", rows=[])
    assert {path.name for path in tmp_path.rglob("*.json")} == {"times-cpu.json", "memory-cpu.json"}
