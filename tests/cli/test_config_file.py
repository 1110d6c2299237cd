"""`--config`: a YAML file of options."""

import argparse
from pathlib import Path

import pytest

from tests.cli.runs import assert_same_run, run
from tsharded.cli.main import _parse
from tsharded.cli.train.config_file import flags_from_config

FILE = """\
# A comment.
Model: 010
DATA: &files [é.jsonl, "b c.csv"]
eval-data: *files
seq_len: 64
lr: 1e-4
decay: none
recompute: yes
offload: no
fuse: false
no_fuse_loss: true
wandb: true
timeout:
out: ~/run
"""
FLAGS = [
    *("--model", "010", "--data", "é.jsonl", "b c.csv", "--eval-data", "é.jsonl", "b c.csv"),
    *("--seq-len", "64", "--lr", "1e-4", "--recompute", "--no-fuse", "--no-fuse-loss", "--wandb"),
    *("--out", str(Path.home() / "run")),
]


def parsed(tmp_path, text, *flags, encoding="utf-8"):
    (path := tmp_path / "a.yaml").write_bytes(text.encode(encoding))
    return _parse(["train", *flags, "--config", str(path)]) | {"config": None}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_means_what_its_flags_mean(tmp_path, encoding):
    text = FILE.replace("\n", "\r\n")
    assert parsed(tmp_path, text, encoding=encoding) == _parse(["train", *FLAGS])


def test_flags_win_and_a_list_replaces_the_files(tmp_path):
    options = parsed(tmp_path, FILE, "--data", "x", "--seq", "128", "--wandb", "mine")
    assert (options["data"], options["seq_len"], options["wandb"]) == ([Path("x")], 128, "mine")
    assert options["lr"] == 1e-4


def test_any_parsers_flags_work_and_a_flag_displaces_its_rival(tmp_path):
    parser = argparse.ArgumentParser()
    parser.add_argument("--config", type=Path)
    parser.add_argument("--pack", action=argparse.BooleanOptionalAction)
    parser.add_argument("--shift", type=float)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps")
    length.add_argument("--epochs")
    (path := tmp_path / "a.yaml").write_text("steps: 5\nshift: -1e-3\npack: false")
    flags = flags_from_config(parser, ["--epochs", "2", "--config", str(path)])
    assert flags == ["--shift=-1e-3", "--no-pack"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: a\nbatchsize: 2", "line 2: 'batchsize' is no option. The nearest is batch-size"),
        ("config: b.yaml", "line 1: 'config' is no option"),
        ("seq_len: 1\n\nSeq-Len: 2", "line 3: Seq-Len was set on line 1 too"),
        ("fuse: true\nno-fuse: true", "line 2: no-fuse was set on line 1 too"),
        ("steps: 0", "line 1: steps: '0' is not a whole number of 1 or more"),
        ("lr: 0,001", "line 1: lr: '0,001' is not a number"),
        ("decay: no", "line 1: decay: invalid choice: 'no'"),
        ("resume: maybe", "line 1: --resume is true or false"),
        ("lr: [1, 2]", "line 1: --lr takes a plain value"),
        ("lora: {rank: 8}", "line 1: --lora takes a plain value"),
        ("data: &a [*a]", "line 1: --data takes a plain value"),
        ("data: [a, --resume]", "line 1: --data cannot take the value '--resume'"),
        ("model: !ENV NAME", "line 1: --model has the tag !ENV"),
        ("model: !!python/name:os.system ''", "line 1: --model has the tag"),
        ("model: a\n\tsteps: 1", "line 2: this is not valid YAML"),
        ("lr: *rate", "line 1: this is not valid YAML .*undefined alias"),
        ("lr: 1\n---\nlr: 2", "line 2: this is not valid YAML .*single document"),
        ("lr=1", "holds no options"),
        ("", "holds no options"),
        ("a: " + "[" * 600, "is not valid YAML"),
        ("#" * (2**20 + 1), "more than 1,048,576 bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(SystemExit, match=f"tsharded train: .*a.yaml.*{message}"):
        parsed(tmp_path, text)


def test_what_neither_gives_is_still_required(tmp_path, capsys):
    with pytest.raises(SystemExit):
        parsed(tmp_path, "steps: 1")
    assert "required: --model" in capsys.readouterr().err
    with pytest.raises(SystemExit, match=r"cannot read missing\.yaml"):
        _parse(["train", "--config", "missing.yaml"])


@pytest.mark.ranks(1)
def test_a_run_from_a_file_equals_one_from_flags(llama, data, tmp_path):
    (tmp_path / "a.yaml").write_text("warmup: 2\nsteps: 99\nseed: 3")
    run(llama, data, tmp_path / "file", "--config", tmp_path / "a.yaml")
    run(llama, data, tmp_path / "flags", "--warmup", 2, "--seed", 3)
    assert_same_run(tmp_path / "file", tmp_path / "flags")
