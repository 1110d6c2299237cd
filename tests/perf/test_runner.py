"""The runner behind `make gpu`: whatever one job does, the others still give their results."""

import json
import signal
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from perf import gpu_tests, rivals, runner
from perf.runner import Batch
from perf.stage import Stage, conclude, parser_for

pytestmark = pytest.mark.cpu

# Does what each job's name says.
WORKER = """
import atexit, json, os, pathlib, subprocess, sys, time
from perf.journal import Journal, serve

def hang_with_a_child():
    print("child", subprocess.Popen(["sleep", "600"]).pid)
    time.sleep(600)

def do(name):
    if name == "raise":
        raise MemoryError("out of memory")
    if name == "crash":
        os.kill(os.getpid(), 11)
    if name == "hang":
        hang_with_a_child()
    if name == "crash at exit":
        atexit.register(os.abort)
    if name.startswith("read "):
        while not json.loads(pathlib.Path(name[5:]).read_text())["rows"]:
            time.sleep(0.01)
    return {"pid": os.getpid()}

serve(Journal(pathlib.Path(sys.argv[-1].partition("=")[2])), do)
"""


def batch(*names, patience=60):
    return Batch(list(names), ["-c", WORKER], patience)


def rows_of(*batches, lanes=1):
    rows = []
    runner.run(batches, rows.append, float("inf"), lanes)
    return {row["job"]: row for row in rows}


def stage_in(folder, *arguments, **options):
    given = ["--out", folder, *arguments]
    return Stage("test", parser_for("").parse_args(map(str, given)), **options)


def saved(stage):
    return json.loads(stage.path.read_text())


def test_an_exception_or_a_crash_fails_one_job_and_the_rest_get_a_new_process():
    rows = rows_of(batch("a", "b", "raise", "c", "crash", "d"))
    assert {name: row.get("cause") for name, row in rows.items()} == {
        **dict.fromkeys("abcd"),
        "raise": "MemoryError: out of memory",
        "crash": f"the process crashed: {signal.strsignal(11)}",
    }
    assert rows["a"]["pid"] == rows["b"]["pid"]
    assert len({rows[name]["pid"] for name in "bcd"}) == 3


def test_a_hang_is_ended_with_its_children_and_says_where_it_was():
    rows = rows_of(batch("hang", patience=3), batch("a"), lanes=2)
    assert list(rows) == ["a", "hang"]
    assert rows["hang"]["cause"] == "the process hung: no progress in 3 s"
    assert any("hang_with_a_child" in line for line in rows["hang"]["log"])
    child = rows["hang"]["log"][0].removeprefix("child ")
    with suppress(FileNotFoundError):  # Otherwise it is dead, but nobody has reaped it yet.
        assert Path(f"/proc/{child}/stat").read_text().split()[2] == "Z"


def test_a_process_that_cannot_start_fails_its_jobs_at_once():
    rows = rows_of(Batch(["a", "b"], ["-c", "import no_such_rival"], 60), batch("c"))
    assert [row["outcome"] for row in rows.values()] == ["failed", "failed", "passed"]
    assert "no_such_rival" in rows["b"]["log"][-1]


def test_a_crash_at_exit_fails_the_last_job_and_keeps_its_figures():
    first, last = rows_of(batch("a", "crash at exit")).values()
    assert (first["outcome"], last["outcome"], last["pid"]) == ("passed", "failed", first["pid"])


def test_a_result_is_on_disk_before_the_next_job_ends(tmp_path):
    stage = stage_in(tmp_path)
    stage.run([batch("a", f"read {stage.path}")])
    assert [row["outcome"] for row in saved(stage)["rows"]] == ["passed", "passed"]
    assert {"hardware", "versions"} <= set(saved(stage))
    assert conclude(stage)


def test_a_second_run_does_what_was_left_out_and_then_what_failed(tmp_path, capsys):
    first = stage_in(tmp_path / "first")
    first.run([batch("raise", "a")])
    first.deadline = time.monotonic() + 0.3
    first.run([batch("hang", "b")])
    assert saved(first)["left out"] == ["hang", "b"]
    assert not conclude(first)

    second = stage_in(tmp_path / "second", "--resume", tmp_path / "first", "--only", "raise", "b")
    capsys.readouterr()
    second.run([batch("raise", "a", "hang", "b")])
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["b", "raise:"]
    assert second.rows["a"] == first.rows["a"]
    assert saved(second)["left out"] == ["hang"]


def test_results_of_other_settings_are_not_resumed(tmp_path):
    stage_in(tmp_path, settings={"layers": 8}).plan(["a"])
    with pytest.raises(SystemExit, match=r"its settings are \{'layers': 8\}"):
        stage_in(tmp_path, "--resume", tmp_path, settings={"layers": 2})


TESTS = {
    "test_a_crash_on_import.py": "import os; os.abort()",
    "test_broken_import.py": "import no_such_module",
    "test_faults.py": """
import os, sys, types, pytest
pytestmark = pytest.mark.cuda
def test_fails(): assert 1 == 2
def test_crashes(): os.abort()
def test_skips(): pytest.skip("needs two GPUs")
def test_poisons():
    def synchronize(): raise RuntimeError("illegal memory access")
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
def test_after(): assert "torch" not in sys.modules
""",
    "kernels/test_first.py": """
import pytest
@pytest.mark.cuda
def test_marked(): pass
def test_unmarked(): assert False
""",
}


def test_each_cuda_test_has_an_outcome_whatever_the_others_do(tmp_path, monkeypatch):
    for name, source in TESTS.items():
        (tmp_path / "tests" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tests" / name).write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    stage = stage_in(tmp_path)
    stage.run(gpu_tests.batches(gpu_tests.collect(stage, [])))
    causes = [(row["job"].rpartition("/")[2], row.get("cause")) for row in saved(stage)["rows"]]
    aborted = f"the process crashed: {signal.strsignal(signal.SIGABRT)}"
    assert causes == [
        ("test_a_crash_on_import.py", aborted),
        ("test_broken_import.py", "E ModuleNotFoundError: No module named 'no_such_module'"),
        ("test_first.py::test_marked", None),
        ("test_faults.py::test_fails", "assert 1 == 2"),
        ("test_faults.py::test_crashes", aborted),
        ("test_faults.py::test_skips", "Skipped: needs two GPUs"),
        ("test_faults.py::test_poisons", "the test left CUDA unusable: illegal memory access"),
        ("test_faults.py::test_after", None),
    ]


def test_a_rival_is_imported_from_its_wheel_by_its_own_process_alone(tmp_path):
    with zipfile.ZipFile(tmp_path / "rival-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("rival/__init__.py", "")
    paths = rivals.paths("rival", tmp_path, tmp_path / "scratch")
    worker = ["-c", f"import rival\n{WORKER}"]
    rows = rows_of(Batch(["with"], worker, 60, paths), Batch(["without"], worker, 60))
    assert (rows["with"]["outcome"], rows["without"]["outcome"]) == ("passed", "failed")
    with pytest.raises(ModuleNotFoundError, match="absent is not installed"):
        rivals.paths("absent", tmp_path, tmp_path / "scratch")
    (tmp_path / "cut-1.0-py3-none-any.whl").write_text("PK")
    with pytest.raises(ImportError, match="is broken"):
        rivals.paths("cut", tmp_path, tmp_path / "scratch")
