"""Loads pretrained models through `weights=`: their outputs, and the memory that it takes.

Run it under torchrun. `outputs` downloads five small public models. `memory` writes a Llama of a
billion parameters to a temporary folder, and reads each rank's peak resident memory from Linux.
"""

import argparse
import ctypes
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf

import tsharded
from perf.report import Row, add_out, print_table, save

MODELS = {
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "openai/whisper-tiny": "AutoModelForSpeechSeq2Seq",
}


def _inputs(model: Any) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    tokens = torch.randint(3, 1000, (1, 12))
    choices = {
        "input_ids": tokens,
        "pixel_values": torch.randn(1, 3, 224, 224),
        "input_features": torch.randn(1, 80, 3000),
    }
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return {model.main_input_name: choices[model.main_input_name], **decoder}


@torch.no_grad()
def outputs() -> list[Row]:
    rows: list[Row] = []
    for name, kind in MODELS.items():
        auto = getattr(hf, kind)
        with torch.device("meta"):
            model = auto.from_config(hf.AutoConfig.from_pretrained(name), dtype=torch.float32)
        tsharded.shard(model, weights=name, precision="fp32").eval()
        reference = auto.from_pretrained(name, dtype=torch.float32)
        ours, theirs = (m(**_inputs(m)).logits for m in (model, reference))
        rows.append({"model": name, "largest difference": (ours - theirs).abs().max().item()})
    return rows


def _rise(work: Callable[[], object]) -> int:
    """The most that `work` adds to any rank's resident bytes, mapped files included."""

    def read(field: str) -> int:
        match = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
        assert match is not None
        return int(match[1]) << 10

    ctypes.CDLL("libc.so.6").malloc_trim(0)  # Memory that is free but kept would hide a rise.
    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    work()
    rise = torch.tensor(read("VmHWM") - before)
    dist.all_reduce(rise, dist.ReduceOp.MAX)
    return int(rise)


def memory() -> list[Row]:
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
    config = hf.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=4)
    with torch.device("meta"):
        first, second = (hf.LlamaForCausalLM(config) for _ in range(2))
    shard = 4 * first.num_parameters() // dist.get_world_size()
    block = 4 * sum(param.numel() for param in first.model.layers[0].parameters())
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        rises = {"initialize": _rise(lambda: tsharded.initialize(tsharded.shard(first)))}
        rises["export"] = _rise(lambda: tsharded.export(folders[0], first))
        rises["load"] = _rise(lambda: tsharded.shard(second, weights=folders[0]))
    bounds = {
        "parameters": first.num_parameters(),
        "shard MB": shard / 1e6,
        "block MB": block / 1e6,
    }
    return [{"call": call, "rise MB": rise / 1e6, **bounds} for call, rise in rises.items()]


def main() -> None:
    parser = add_out(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("what", choices=["outputs", "memory"])
    options = parser.parse_args()
    dist.init_process_group("gloo")
    rows = outputs() if options.what == "outputs" else memory()
    if dist.get_rank() == 0:
        print_table(rows)
        world = dist.get_world_size()
        save(f"loading-{options.what}", torch.device("cpu"), options.out, ranks=world, rows=rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
