"""Compares a real model's logits on an NF4 base with those of bitsandbytes' own 4-bit model.

    torchrun --nproc-per-node 2 -m perf.nf4_agreement

It computes in fp32, so that nothing but the weights can differ.
"""

import argparse
from typing import Any

import torch
import torch.distributed as dist
import transformers

import tsharded
from perf.report import add_out, print_table, save
from tsharded.shards.encoded import EncodedShard, stored_in

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
TEXT = "Most people who shard a model are fine-tuning one, and many do so on a 4-bit base."


def logits_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Without dropout, but in training mode: else bitsandbytes may compute in bf16 on a CPU."""
    model.eval()
    for module in model.modules():
        if type(module).__name__ == "Linear4bit":
            module.train()
    return model(tokens).logits.cpu()


@torch.no_grad()
def compare(name: str) -> dict[str, Any]:
    auto = transformers.AutoModelForCausalLM
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    in_floats = logits_of(auto.from_pretrained(name, dtype=torch.float32), tokens)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"quantization_config": config, "dtype": torch.float32, "device_map": "cpu"}
    theirs = logits_of(auto.from_pretrained(name, **options), tokens)

    with torch.device("meta"):
        model = auto.from_config(transformers.AutoConfig.from_pretrained(name))
    precision = tsharded.Precision(compute="fp32", frozen="nf4")
    tsharded.shard(model.requires_grad_(False), precision=precision, weights=name)
    base = [param for param in model.parameters() if isinstance(param.to_local(), EncodedShard)]
    held = torch.tensor(sum(stored_in(param).nbytes for param in base), device=base[0].device)
    dist.all_reduce(held)
    return {
        "model": name,
        "bytes a weight": held.item() / sum(param.numel() for param in base),
        "from bitsandbytes": (logits_of(model, tokens) - theirs).abs().max().item(),
        "bitsandbytes from floats": (theirs - in_floats).abs().max().item(),
    }


def main() -> None:
    options = add_out(argparse.ArgumentParser(description=__doc__)).parse_args()
    rows = [compare(name) for name in MODELS]
    if dist.get_rank() == 0:
        print_table(rows)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        save("nf4-agreement", device, options.out, ranks=dist.get_world_size(), rows=rows)


if __name__ == "__main__":
    main()
