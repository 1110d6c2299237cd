"""`--wandb`, offline and against a local server that fails."""

import json
import os
import socket
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import pytest

from tests.cli.runs import metric, refusal, run
from tests.cli.test_rollback import harmful
from tsharded.cli.train import wandb_logger

pytestmark = pytest.mark.skipif(not find_spec("wandb"), reason="wandb is not installed")


@contextmanager
def isolated(folder, **variables):
    """W&B has no account of the user's, and its server is a local port that never answers."""
    with socket.create_server(("127.0.0.1", 0)) as silent, mock.patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            del os.environ[name]
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
            os.environ[name] = str(folder / name)
        os.environ["WANDB_BASE_URL"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        os.environ.update(WANDB_ERROR_REPORTING="false", **variables)
        import wandb

        log = mock.patch.object(wandb.Run, "log", autospec=True, side_effect=wandb.Run.log)
        try:
            with log as logged:
                yield logged
        finally:
            wandb.teardown()


def offline_runs(out):
    return sorted((out / "wandb").glob("offline-run-*/run-*.wandb"))


@pytest.mark.ranks(1)
def test_without_a_login_it_logs_offline_as_one_run(llama, data, tmp_path):
    out = tmp_path / "out"
    with isolated(tmp_path) as logged:
        output = run(llama, data, out, "--wandb", "mine", "--steps", 2)
        run(llama, data, out, "--wandb", "mine", "--resume")
    assert "logs offline: you are not logged in" in output
    runs, numbers = zip(*(call.args for call in logged.call_args_list), strict=True)
    assert [(each["step"], each["loss"]) for each in numbers] == list(
        enumerate(metric(out, "loss"), 1)
    )
    assert "stats/memory_bytes/shards" in numbers[-1]
    (name,) = {file.name for file in offline_runs(out)}
    assert {(f"run-{each.id}.wandb", each.project) for each in runs} == {(name, "mine")}
    assert json.dumps(numbers[-1]["loss"]).encode() in offline_runs(out)[-1].read_bytes()


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_rollback_stays_in_the_run(llama, data, tmp_path):
    options = ["--steps", 17, "--save-every", 3, "--batch-size", 2, "--rollback", 1, "--wandb"]
    with isolated(tmp_path, WANDB_MODE="offline") as logged, harmful([8], 1e4):
        assert "logs offline" not in run(llama, data, tmp_path / "out", *options)
    steps = [call.args[1]["step"] for call in logged.call_args_list]
    assert steps in ([], [*range(1, 17), *range(4, 18)])  # Only rank 0 logs.
    assert len(offline_runs(tmp_path / "out")) == 1


@pytest.mark.slow
@pytest.mark.ranks(1)
def test_a_server_that_never_answers_does_not_stop_the_run(llama, data, tmp_path):
    with (
        isolated(tmp_path, WANDB_API_KEY="0" * 40) as logged,
        mock.patch.object(wandb_logger, "PATIENCE", 2),
    ):
        assert "logs offline: " in run(llama, data, tmp_path / "out", "--wandb")
    assert logged.call_count == 4


@pytest.mark.ranks(1)
def test_a_login_resumes_the_same_run_and_a_failing_log_is_survived(llama, data, tmp_path):
    wandb = mock.Mock(Error=OSError, __spec__=mock.Mock())
    wandb.setup().settings.mode = "online"
    wandb.init.return_value.log.side_effect = [None, None, BrokenPipeError("gone")]
    with mock.patch.dict(sys.modules, wandb=wandb):
        run(llama, data, tmp_path, "--wandb", "--steps", 2)
        assert "no more numbers: gone" in run(llama, data, tmp_path, "--wandb", "--resume")
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert (second["id"], second["resume"]) == (first["id"], "allow")
    assert (first["config"]["steps"], second["config"]["steps"]) == (2, 4)
    wandb.init.return_value.finish.assert_called_once_with(exit_code=0)


def test_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in refusal("unused", None, tmp_path, "--wandb")
