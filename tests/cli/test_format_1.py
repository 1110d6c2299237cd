"""A run that the first release (commit e7e1450) stopped must go on as it would have.

That release wrote everything in both archives, on two CPU ranks and with the tests' options. Never
write them again with newer code: the tests would then agree with any change to the data's order.

| In `format_1.tar.xz` | Is |
|---|---|
| `model`, `data.txt` | A tiny Llama, and 13 sequences to train on: a pass ends within step 3 |
| `run` | The run's folder, after a SIGTERM in step 3 |
| `unbroken` | The metrics and the last weights of the same run without the SIGTERM |

`format_1_chats.tar.xz` has the same for a LoRA run on `chats.jsonl` and `table.csv`. Its `run` had
`--steps 3`, so its tokens are gone, and must be made again as they were.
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
    output = run(tmp_path / "model", tmp_path / "data.txt", out, *OPTIONS, "--resume")
    assert_ends_as_the_unbroken_run(tmp_path, output)


@pytest.mark.ranks(2)
def test_a_released_run_goes_on_reading_chats_and_tables_as_text(tmp_path):
    archive = ARCHIVE.with_name("format_1_chats.tar.xz")
    on_first(lambda: shutil.unpack_archive(archive, tmp_path, filter="data"))
    arguments = [tmp_path / "model", tmp_path / "chats.jsonl", tmp_path / "run", "--resume"]
    options = ["--data", tmp_path / "table.csv", "--lr", 0.01, "--lora", 2]
    output = run(*arguments, *options, "--steps", 4)
    run(*arguments, *options, "--steps", 6)  # Now from a checkpoint that this version has written.
    assert_ends_as_the_unbroken_run(tmp_path, output)


def assert_ends_as_the_unbroken_run(folder, output):
    out = folder / "run"
    unbroken = folder / "unbroken"
    assert "Resuming from step 3" in output
    for name in ("step", "lr", "loss", "grad_norm", "eval_loss"):
        assert metric(out, name) == pytest.approx(metric(unbroken, name), abs=1e-5)
    weights = "model/model.safetensors"
    torch.testing.assert_close(load_file(out / weights), load_file(unbroken / weights))
