"""Fine-tune a language model on Python's reference manual, with PyTorch Lightning.

    torchrun --nproc-per-node 8 examples/lightning_module.py

Run it again with more --steps, and it resumes from Lightning's own checkpoint.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tsharded

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", type=Path, default=Path("runs/lightning"))
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--batch-size", type=int, default=2, help="on each rank")
parser.add_argument("--seq-len", type=int, default=128)
parser.add_argument("--lr", type=float, default=5e-5)
args = parser.parse_args()


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = None

    def configure_model(self):  # Lightning calls this for each stage, once the ranks have met.
        if self.model is None:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model))
            mesh = self.device_mesh["data_parallel"]
            self.model = tsharded.shard(model, weights=args.model, mesh=mesh)

    def configure_optimizers(self):
        return tsharded.AdamW(self.parameters(), lr=args.lr, max_grad_norm=1.0)

    def training_step(self, batch):
        loss = self.model(input_ids=batch, labels=batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss


tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer("\n".join(topics.values())[:100_000], verbose=False).input_ids)
sequences = tokens.unfold(0, args.seq_len, args.seq_len)

ranks = int(os.environ.get("WORLD_SIZE", 1))
ranks_in_a_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
trainer = lightning.Trainer(  # Leave its `precision` alone: `shard` sets that.
    strategy=ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1),
    devices=ranks_in_a_node,
    num_nodes=ranks // ranks_in_a_node,
    max_steps=args.steps,
    logger=False,
    enable_checkpointing=False,
)
module = LanguageModel()
checkpoint = args.out / "checkpoint"
loader = DataLoader(sequences, args.batch_size)
trainer.fit(module, loader, ckpt_path=checkpoint if checkpoint.exists() else None)
trainer.save_checkpoint(checkpoint)
tsharded.export(args.out / "model", module.model, tokenizer=tokenizer)
