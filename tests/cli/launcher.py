"""Runs the real launcher in forks of one process, which has done the slow imports."""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.pool import PATIENCE


def warm_process():
    """An executor whose jobs may use `Launched`."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), _warm_up)


def _warm_up():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch
    import transformers

    from tsharded.cli.train import launch
    from tsharded.cli.train.metrics import MetricsLogger

    torch.set_num_threads(1)
    launch.START_METHOD = "fork"
    MetricsLogger.draw = lambda *_: None  # A picture takes longer than one of these runs.
    for name in ("AutoModelForCausalLM", "AutoTokenizer", "GPT2LMHeadModel", "LlamaForCausalLM"):
        getattr(transformers, name)


class Launched:
    def __init__(self, arguments, log, program):
        self._log = Path(log)
        self.process = multiprocessing.get_context("fork").Process(
            target=_main, args=(arguments, log, program)
        )
        self.process.start()

    @property
    def output(self):
        return self._log.read_text()

    def ranks(self):
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
        return list(map(int, children.read_text().split()))

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.process.is_alive(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.002)

    def exit_code(self):
        self.process.join(PATIENCE)
        return self.process.exitcode


@contextmanager
def launched(arguments, program=None):
    """By default, the program is `tsharded`."""
    with tempfile.NamedTemporaryFile() as log:
        run = Launched(arguments, log.name, program)
        try:
            yield run
        finally:
            run.process.kill()
            run.process.join()


def lines(out):
    file = out / "metrics.jsonl"
    return file.read_text().count("\n") if file.exists() else 0


def _main(arguments, log, program):
    from tsharded.cli.main import main

    sys.stdout = sys.stderr = Path(log).open("a", buffering=1)  # noqa: SIM115
    for stream in (1, 2):
        os.dup2(sys.stdout.fileno(), stream)
    (program or main)(arguments)
