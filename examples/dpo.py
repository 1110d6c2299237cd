"""Teach a language model to prefer dates in ISO format, with TRL's DPO.

    torchrun --nproc-per-node 8 examples/dpo.py

Only the import differs from a script without sharding. No rank loads a whole model.
"""

import argparse
import random
from datetime import date, timedelta

import torch
from datasets import Dataset
from trl import DPOConfig

from tsharded.trl import DPOTrainer  # Not from trl.

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", default="runs/dpo")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--batch-size", type=int, default=4, help="on each rank")
parser.add_argument("--lr", type=float, default=1e-5)
parser.add_argument("--precision", default="bf16", help="or fp8")
args = parser.parse_args()


def pair(number):
    day = date(1950, 1, 1) + timedelta(days=number)
    return {"prompt": f"{day:%d %b %Y} is", "chosen": f" {day}", "rejected": f" {day:%m/%d/%y}"}


pairs = [pair(number) for number in random.Random(0).sample(range(30_000), 500)]

trainer = DPOTrainer(
    model=args.model,
    args=DPOConfig(
        output_dir=args.out,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.lr,
        logging_steps=1,
        pad_to_multiple_of=16,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=Dataset.from_list(pairs),
    shard_options={"precision": args.precision},  # Optional.
)
trainer.train()
trainer.save_model()
