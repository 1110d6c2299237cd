"""Runs `tsharded train` inside the test's own ranks, and reads what it left."""

import io
import json
import signal
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from tests.ranks import on_first
from tsharded.cli.main import main

STEPS, SEQ_LEN, BATCH, LR = 4, 16, 4, 3e-3


def command(model, data, out, *more, steps=STEPS, seq_len=SEQ_LEN):
    """None leaves a flag out."""
    given = {"--steps": steps, "--seq-len": seq_len, "--batch-size": BATCH, "--lr": LR}
    sizes = [word for pair in given.items() if pair[1] is not None for word in pair]
    files = ["--model", model, "--out", out, *(["--data", data] if data else [])]
    return list(map(str, ["train", *files, *sizes, *more]))


def attempt(*arguments, draw=False, **sizes):
    """The exit code or the error's message, and what rank 0 printed."""
    from tsharded.cli.train.metrics import MetricsLogger

    code, output = 0, io.StringIO()
    # A picture takes longer than one of these runs.
    drawing = nullcontext() if draw else mock.patch.object(MetricsLogger, "draw")
    # No test cuts the power, so none needs to wait for the disk.
    with redirect_stdout(output), redirect_stderr(output), drawing, mock.patch("os.fsync"):
        try:
            main(command(*arguments[:3], "--precision", "fp32", *arguments[3:], **sizes))
        except SystemExit as stop:
            code = stop.code
    return code, on_first(output.getvalue)


def run(*arguments, code=0, draw=False):
    actual, output = attempt(*arguments, draw=draw)
    assert actual == code, f"{actual}\n{output}"
    return output


def refusal(*arguments):
    code, output = attempt(*arguments)
    assert isinstance(code, str), output
    return code


@contextmanager
def after_step(step, action=lambda: signal.raise_signal(signal.SIGTERM)):
    """By default, a SIGTERM. Only the last rank gets it."""
    from tsharded.cli.train.step_runner import StepRunner

    take_step = StepRunner.take_step

    def watched(runner):
        values = take_step(runner)
        if runner.step == step and dist.get_rank() == dist.get_world_size() - 1:
            action()
        return values

    with mock.patch.object(StepRunner, "take_step", watched):
        yield


def with_stats_as_on_a_cpu():
    """On a GPU, a run as short as these has them only at its saves."""
    return mock.patch("tsharded.cli.train.loop._MIN_STATS_GAP_AHEAD", 1)


def metric(out, name):
    lines = (out / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line).get(name) for line in lines]


def saved(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def assert_same_run(out, expected):
    """Bit for bit on a CPU. Some of torch's CUDA kernels add in no fixed order."""
    close = {"rtol": 1e-2, "atol": 1e-2} if torch.cuda.is_available() else {"rtol": 0, "atol": 0}

    def results(run):
        names = ("step", "loss", "grad_norm", "lr", "eval_loss")
        metrics = {name: [-1.0 if x is None else x for x in metric(run, name)] for name in names}
        files = sorted(run.glob("[am]*/*.safetensors"))
        assert files
        return metrics, {str(file.relative_to(run)): load_file(file) for file in files}

    torch.testing.assert_close(results(out), results(expected), **close)
