"""A run that the first release (commit e7e1450) stopped must go on as it would have.

That release wrote everything in `format_1.tar.xz`, on two CPU ranks and with `OPTIONS`. Never write
it again with newer code: the test would then agree with any change to the order of the data.

| In the archive | Is |
|---|---|
| `model`, `data.txt` | A tiny Llama, and 13 sequences to train on: a pass ends within step 3 |
| `run` | The run's folder, after a SIGTERM in step 3 |
| `unbroken` | The metrics and the last weights of the same run without the SIGTERM |
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.cli.runs import metric, run
from tests.ranks import on_first

ARCHIVE = Path(__file__).with_name("format_1.tar.xz")
OPTIONS = [
    *("--steps", 9, "--seq-len", 16, "--batch-size", 5, "--seed", 7),
    *("--lr", 0.01, "--warmup", 2, "--decay", "cosine", "--eval-share", 0.2, "--eval-every", 4),
]


@pytest.mark.ranks(2, 3)
def test_the_released_run_folder_resumes_with_its_order_of_data(tmp_path):
    on_first(lambda: shutil.unpack_archive(ARCHIVE, tmp_path, filter="data"))
    out = tmp_path / "run"
    unbroken = tmp_path / "unbroken"
    output = run(tmp_path / "model", tmp_path / "data.txt", out, *OPTIONS, "--resume")
    assert "Resuming from step 3" in output
    for name in ("step", "lr", "loss", "grad_norm", "eval_loss"):
        assert metric(out, name) == pytest.approx(metric(unbroken, name), abs=1e-5)
    weights = "model/model.safetensors"
    torch.testing.assert_close(load_file(out / weights), load_file(unbroken / weights))
