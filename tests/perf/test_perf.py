"""The benchmarks run, at small sizes, and check their own results. Nothing here is about speed."""

import json
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._pytree import tree_map_only

from perf import (
    bandwidth,
    blocks,
    contenders,
    counts,
    fp8_counts,
    host,
    long_run,
    overlap,
    profiling,
    report,
    steps,
    sweep,
)
from perf.expert_jobs import EXPERT_JOBS
from perf.fake_ranks import filled_reductions
from perf.fused_jobs import FUSED_JOBS
from perf.report import RESULTS, SIMULATOR
from perf.shapes import BLOCKS
from perf.traffic import counting
from tests.fp8.support import needs_torchao
from tests.kernels.examples import NOT_STREAMING, all_kernels
from tests.models import generator
from tests.pool import DEVICE
from tests.programs import output_of
from tsharded_kernels.fp8.emit import Fp8Request
from tsharded_kernels.fp8.quantize import quantize
from tsharded_kernels.fp8.rounding import Scaling
from tsharded_kernels.fp8.scaled_tensor import ScaleGranularity
from tsharded_kernels.launch import TILINGS, Kernel
from tsharded_kernels.registry import KERNEL_SETS

pytestmark = pytest.mark.cpu


def rows_of(folder, name, *arguments):
    output_of(*arguments, "--out", folder, CUDA_VISIBLE_DEVICES="")
    record = json.loads((folder / f"{name}-cpu.json").read_text())
    assert {"torch", "triton"} <= set(record["versions"])
    return record["rows"]


def counted(script, folder, name, *arguments):
    """The rows of a script that counts on a CPU. Without a GPU it needs no process of its own."""
    if DEVICE != "cpu":
        return rows_of(folder, name, "-m", script.__name__, *arguments)
    with mock.patch.object(sys, "argv", [name, *arguments, "--out", str(folder)]):
        script.main()
    return json.loads((folder / f"{name}-cpu.json").read_text())["rows"]


@pytest.mark.slow
def test_the_kernel_benchmark_covers_every_job(tmp_path):
    rows = rows_of(tmp_path, "kernels", "-m", "perf", "kernels")
    assert [row["kernel"] for row in rows if row.get("us", 0) > 0] == list(bandwidth.jobs())
    assert {row["kernel"] for row in rows if "compiled twin us" in row} == set(bandwidth.jobs())


def test_a_kernel_whose_result_is_not_atens_fails_and_is_still_timed():
    job = bandwidth.build("gradient norm", "minute", 2)
    row = bandwidth.beside_aten(job._replace(aten=lambda: 1.01 * job.aten()))
    assert (row["outcome"], row["us"] > 0) == ("failed", True)


def test_every_kernel_is_timed_and_every_streaming_one_is_swept():
    launched = set()
    for name, benchmark in bandwidth.jobs().items():
        call = bandwidth.build(name, *sweep.SIZE).call(KERNEL_SETS["triton"])
        with mock.patch.object(Kernel, "run", autospec=True) as run:
            call()
        own = {each.args[0] for each in run.call_args_list}
        assert own >= set(benchmark.kernels), name
        launched |= {kernel.name for kernel in own}
    assert launched == set(all_kernels())
    assert {subject.kernel.name for subject in sweep.subjects()} >= launched - NOT_STREAMING


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_kernel_is_right_at_its_default_tiling_and_at_another(fused):
    trials = sweep.trials().items()
    fused_jobs = FUSED_JOBS | EXPERT_JOBS
    names = [name for name, (subject, _) in trials if (subject.jobs[0] in fused_jobs) == fused]
    rows = list(map(sweep.do, names))
    assert [row["default"] for row in rows] == [True, False] * len({row["kernel"] for row in rows})
    assert rows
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
    fsdp2, packed, direct = counted(counts, tmp_path, "counts", "--layers", "1")
    moved, sent = "memory bytes a parameter", "bytes sent a parameter"
    assert (fsdp2[moved], fsdp2[sent]) == pytest.approx((21.45, 6.98), rel=0.005)
    assert 7.9 < direct[moved] <= 8.2 < packed[moved] < fsdp2[moved]
    assert 5.2 < direct[sent] <= 5.3
    assert direct["peak bytes"] <= fsdp2["peak bytes"]


def test_a_fused_kernel_whose_result_is_not_its_twins_fails():
    job = bandwidth.build("SwiGLU", "minute", 2)
    call = job.call(KERNEL_SETS["torch"])
    assert bandwidth.check(call, job) == {}
    off = tree_map_only(torch.Tensor, lambda tensor: 1.05 * tensor, call())
    assert bandwidth.check(lambda: off, job)["outcome"] == "failed"


@pytest.mark.skipif(DEVICE == "cuda", reason="the counts are taken on a CPU")
def test_an_eager_block_is_counted_as_it_adds_up_by_hand():
    figures = blocks.do("PyTorch bf16", "narrow", count=True)
    # Gate, up, their product and the activation 28, the norms 16, q, k, v and attention's output 5.
    assert figures["saved"] == pytest.approx(49, abs=0.1)
    by_kernel = figures["traffic by kernel"]
    assert (by_kernel["silu"], by_kernel["silu_backward"]) == (2 * 7, 3 * 7)
    assert figures["launches by kernel"]["rsqrt"] == 2


@pytest.mark.skipif(DEVICE == "cuda", reason="the counts are taken on a CPU")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "traffic", "launches"),
    [("bf16", 120, 20), ("fp8", 180, 40), ("fp8-blockwise", 135, 40)],
)
def test_a_fused_block_stays_within_its_budget(recipe, traffic, launches):
    figures = blocks.do(f"tsharded {recipe}", "narrow", count=True)
    assert 0.85 * traffic < figures["traffic"] <= traffic
    assert figures["launches"] <= launches
    assert 22 < figures["saved"] <= 24


@pytest.mark.skipif(DEVICE == "cuda", reason="the counts are taken on a CPU")
@pytest.mark.slow
def test_a_block_of_experts_stays_within_its_budget():
    figures = blocks.do("experts: tsharded bf16", "narrow", count=True)
    # Each of 8 rows and the token itself are moved three times one way, and twice the other.
    by_kernel = figures["traffic by kernel"]
    assert (by_kernel["_spread"], by_kernel["_combine"]) == pytest.approx((54, 36), rel=0.01)
    assert figures["traffic"] <= 230
    assert 31 < figures["saved"] <= 33


class Clock:
    """Stands in for the `time` module. It moves only when something sleeps."""

    def __init__(self):
        self.now = 0.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def test_the_host_benchmark_counts_only_what_a_runtime_adds_after_its_warm_up(monkeypatch):
    def taking(*milliseconds):
        left = [1000, 1000, 1000, *milliseconds]
        return lambda model: lambda tokens: clock.sleep(left.pop(0) / 1000)

    clock = Clock()
    runtimes = {
        "model alone": taking(1, 2, 3),
        "FSDP2": taking(11, 12, 13),
        "ours": taking(3, 6, 11),
    }
    monkeypatch.setattr(host, "time", clock)
    monkeypatch.setattr(host, "CONTENDERS", runtimes)
    fsdp2, ours = host.measure(layers=1, repeats=3)
    shares = ["lower quartile", "share of FSDP2's", "upper quartile"]
    assert [fsdp2[key] for key in ["ms added", *shares]] == pytest.approx([10, 1, 1, 1])
    assert [ours[key] for key in ["ms added", *shares]] == pytest.approx([4, 0.3, 0.4, 0.6])


@pytest.mark.slow
def test_the_host_benchmark_runs(tmp_path):
    rows = rows_of(tmp_path, "host", "-m", "perf.host", "--layers", 1, "--repeats", 1)
    assert [row["runtime"] for row in rows] == ["FSDP2", "packed", "direct"]


@pytest.mark.ranks(2)
def test_our_benchmarked_step_lowers_the_loss_as_fsdp2s_does():
    tokens = torch.randint(256, (1, 16), generator=generator(0, dist.get_rank()))
    losses = []
    for contender in (contenders.fsdp2, contenders.ours):
        torch.manual_seed(0)
        step = contender(BLOCKS["minute"].llama(1).to(DEVICE))
        losses.append(torch.stack([step(tokens.to(DEVICE)) for _ in range(3)]))
    theirs, ours = losses
    assert ours[0].item() == pytest.approx(theirs[0].item(), rel=1e-3)
    assert (theirs.diff() < 0).all()
    torch.testing.assert_close(ours.diff(), theirs.diff(), rtol=0.05, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["2", "fake"])
def test_the_step_benchmark_runs_every_runtime(tmp_path, ranks):
    sizes = ["--block", "minute", "--layers", 1, "--seq-len", 16, "--steps", 1, "--warm-up", 1]
    only = ["--only", "tsharded"] if ranks == "fake" else []
    rows = rows_of(tmp_path, f"steps-{ranks}", "-m", "perf.steps", "--ranks", ranks, *sizes, *only)
    timed = {row["runtime"] for row in rows if row.get("ms", 0) > 0}
    on_a_cpu = {name for name, entry in steps.ENTRIES.items() if not entry.needs_gpu}
    assert timed >= {name for name in on_a_cpu if name.startswith("tsharded")}
    assert {row["attention"] for row in rows if "ms" in row} == {"flash on a CPU"}
    assert steps.BASELINE in timed or ranks == "fake"


@pytest.mark.skipif(DEVICE == "cuda", reason="the benchmark is for a CPU")
@pytest.mark.usefixtures("one_rank_of_eight")
def test_the_overlap_benchmark_finds_that_prefetch_hides_all_gathers(monkeypatch):
    """A block's forward takes a second on this clock, its backward two, and all else nothing."""

    def compute(module, args, output):
        if type(module).__name__ == "LlamaMLP":
            clock.sleep(1)
            if output.requires_grad:
                output.register_hook(lambda grad: clock.sleep(2))

    clock, layers = Clock(), 4
    monkeypatch.setattr(overlap, "time", clock)
    with filled_reductions(), register_module_forward_hook(compute):
        rows = overlap.measure("minute", layers, tokens=8, repeats=1)
    for row in rows:
        computing, gathering = 3000 * layers, row["ms of gathers"]
        assert gathering == 1000 * row["gather / block's forward"] * (1 + 2 * layers)
        assert row["ms a step, no prefetch"] == computing + gathering
        assert row["ms a step"] == pytest.approx(computing + (1 - row["share hidden"]) * gathering)
    assert rows[0]["share hidden"] > 0.6


@pytest.mark.ranks(2)
def test_the_long_run_keeps_no_more_tensors_at_its_end():
    held = [row["tensor bytes"] for row in long_run.run(steps=30, warm_up=30)]
    assert 0 < held[-1] < held[0] + 64  # A set of flags for unused parameters may be cached.


@pytest.fixture
def figures(monkeypatch):
    """Each figure that the test saves, by its file's stem."""
    kind = pytest.importorskip("matplotlib.figure").Figure
    saved, savefig = {}, kind.savefig

    def save(figure, path, **options):
        savefig(figure, path, **options)
        assert path.read_bytes().startswith(b"\x89PNG")
        saved[path.stem] = figure

    monkeypatch.setattr(kind, "savefig", save)
    return saved


def bars_of(figure):
    """The length of each bar, by its group and its series."""
    (axes,) = figure.axes
    groups = [label.get_text() for label in axes.get_yticklabels()]
    return {
        (group, series.get_label()): bar.get_width()
        for series in axes.containers
        for group, bar in zip(groups, series, strict=True)
    }


def test_plots_show_the_results(tmp_path, figures):
    from perf import plots

    kernel = {"kernel": "AdamW", "block": "llama-8b", "ranks": 8, "share of copy": 0.5}
    times = [{"runtime": "FSDP2 bf16", "ms": 3}, {"runtime": "ours", "ms": 2}]
    times.append({"runtime": "wrong", "ms": 1, "outcome": "failed"})
    for name, rows in [("kernels-h100", [kernel]), ("steps-fake-h100", times)]:
        (tmp_path / f"{name}.json").write_text(json.dumps({"rows": rows}))
    plots.on_gpus(tmp_path, tmp_path)
    assert {name: bars_of(figure) for name, figure in figures.items()} == {
        "kernels-h100": {("AdamW", "llama-8b, 8 ranks"): 0.5},
        "steps-fake-h100": {("FSDP2 bf16", "speed"): 1, ("ours", "speed"): 1.5},
    }

    plots.without_a_gpu(RESULTS, tmp_path)
    fsdp2, _, direct = json.loads((RESULTS / "counts-cpu.json").read_text())["rows"]
    share = direct["bytes sent a parameter"] / fsdp2["bytes sent a parameter"]
    drawn = bars_of(figures["beside-fsdp2"])
    assert drawn["bytes sent (counted)", "direct"] == pytest.approx(share)


def test_traffic_counts_operators_and_kernels_exactly():
    x = torch.ones(128, 256, dtype=torch.bfloat16)
    with counting() as traffic:
        x.t().float()
        scaling = Scaling(torch.float8_e4m3fn, True, 1e-12)
        quantize(x, Fp8Request(ScaleGranularity.BLOCK_1x128, scaling, True, True))
    scales = 2 * x.numel() // 128
    assert +traffic.bytes == {"_to_copy": 6 * x.numel(), "_quantize": 4 * x.numel() + 4 * scales}


@needs_torchao
def test_fp8_halves_gathers_saves_less_and_quantizes_with_less_traffic(tmp_path):
    rows = counted(fp8_counts, tmp_path, "fp8-counts")
    assert len(rows) == 3
    for row in rows:
        assert 0.5 < row["llama gathers"] <= 0.52
        assert 0.5 < row["gpt2 gathers"] <= 0.52
        assert 0.5 < row["saved"] < 1
        assert 0.1 < row["quantization"] <= 0.5


def test_loss_curves_are_summed_up_and_drawn(tmp_path, figures):
    from perf import fp8_curves as curves

    losses = {"bf16": [[9, 9, 9, 2.0], [9, 9, 9, 4.0]], "fp8": [[1, 1, 1, 2.02], [1, 1, 1, 3.0]]}
    row = {"precision": "fp8", "seed 0": "2.0200 (+1.00%)", "seed 1": "3.0000 (-25.00%)"}
    assert curves.summary(losses)[1] == row
    curves.draw(losses, tmp_path / "curves.png")
    left, right = figures["curves"].axes
    # A point is the mean of up to ten steps, so the last is that of all four.
    ends = {line.get_label(): line.get_ydata()[-1] for line in left.lines}
    assert ends == pytest.approx({"bf16": 7.5, "fp8": 1.3775})
    above = [0, 0, 100 * (5.02 / 29 - 1), 100 * (6 / 31 - 1)]
    assert [line.get_ydata()[-1] for line in right.lines] == pytest.approx(above)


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
