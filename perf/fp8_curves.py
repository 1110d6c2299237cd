"""Trains a small Llama on real text in bf16 and each fp8 recipe, and compares the losses."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from matplotlib.figure import Figure
from tokenizers import Tokenizer, models, pre_tokenizers

from perf.report import add_out, print_table, save
from tsharded.config.options import FP8_FORMATS

PRECISIONS: tuple[str, ...] = ("bf16", *FP8_FORMATS)
PICTURE = Path(__file__).parent.parent / "docs" / "fp8-curves.png"
OPTIONS = ("--seq-len", "128", "--batch-size", "8", "--lr", "5e-4")

Losses = dict[str, list[list[float]]]  # By precision, seed and step.


def write_model(folder: Path, seed: int) -> None:
    """An untrained Llama of 1.5 million parameters that reads bytes."""
    vocabulary = {s: i for i, s in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 256, "intermediate_size": 640, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=256, num_attention_heads=4, num_key_value_heads=2
    )
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def train(precision: str, seed: int, steps: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        model, out = Path(folder, "model"), Path(folder, "out")
        write_model(model, seed)
        command = [sys.executable, "-m", "tsharded", "train", "--model", model, "--out", out]
        command += ["--precision", precision, "--seed", seed, "--steps", steps, *OPTIONS]
        subprocess.run(list(map(str, command)), check=True)
        lines = (out / "metrics.jsonl").read_text().splitlines()
    return [round(json.loads(line)["loss"], 4) for line in lines]


def summary(losses: Losses) -> list[dict[str, Any]]:
    """The mean loss of the last quarter of each run, and how far it is from bf16's."""
    ends = {
        precision: [statistics.mean(run[-max(1, len(run) // 4) :]) for run in runs]
        for precision, runs in losses.items()
    }
    return [
        {"precision": precision}
        | {
            f"seed {seed}": f"{end:.4f} ({end / base - 1:+.2%})"
            for seed, (end, base) in enumerate(zip(ends[precision], ends["bf16"], strict=True))
        }
        for precision in losses
    ]


def draw(losses: Losses, path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    smooth = {name: _smoothed(runs) for name, runs in losses.items()}
    base = smooth["bf16"]
    steps = range(1, base.shape[1] + 1)
    spread = 100 * (base / base.mean(0) - 1)
    band = {"color": "0.85", "label": "bf16, from seed to seed"}
    left.fill_between(steps, base.amin(0), base.amax(0), **band)
    right.fill_between(steps, spread.amin(0), spread.amax(0), **band)
    for index, (name, runs) in enumerate(smooth.items()):
        left.plot(steps, runs.mean(0), color=f"C{index}", linewidth=1, label=name)
        right.plot(steps, 100 * (runs / base - 1).t(), color=f"C{index}", linewidth=0.8)
    left.set(xlabel="step", ylabel="loss, mean of the seeds")
    right.set(xlabel="step", ylabel="% above bf16 with the same seed")
    left.legend(frameon=False)
    figure.savefig(path, dpi=90)


def _smoothed(runs: list[list[float]], window: int = 10) -> torch.Tensor:
    losses = torch.tensor(runs)
    means = [losses[:, max(0, i + 1 - window) : i + 1].mean(1) for i in range(losses.shape[1])]
    return torch.stack(means, dim=1)


def main() -> None:
    parser = add_out(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--picture", type=Path, default=PICTURE)
    options = parser.parse_args()
    losses = {
        precision: [train(precision, seed, options.steps) for seed in range(options.seeds)]
        for precision in PRECISIONS
    }
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    save("fp8-curves", device, options.out, options=" ".join(OPTIONS), losses=losses)
    print_table(summary(losses))
    draw(losses, options.picture)


if __name__ == "__main__":
    main()
