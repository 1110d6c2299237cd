"""Teach a language model to answer in digits, with TRL's GRPO and a LoRA adapter.

    torchrun --nproc-per-node 8 examples/grpo.py

Only the import differs from a script without sharding.
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig

from tsharded.trl import GRPOTrainer  # Not from trl.

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", default="runs/grpo")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--batch-size", type=int, default=8, help="completions on each rank")
parser.add_argument("--length", type=int, default=8, help="of a completion, in tokens")
parser.add_argument("--lr", type=float, default=1e-3)
args = parser.parse_args()


def share_of_digits(completions, **_):
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


prompts = [{"prompt": f"{a} and {b} make "} for a in range(20) for b in range(20)]

trainer = GRPOTrainer(
    model=args.model,
    reward_funcs=share_of_digits,
    args=GRPOConfig(
        output_dir=args.out,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        num_generations=args.batch_size,
        max_completion_length=args.length,
        learning_rate=args.lr,
        logging_steps=1,
        pad_to_multiple_of=None,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=Dataset.from_list(prompts),
    peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
)
trainer.train()
trainer.save_model()  # The adapter, which PeftModel.from_pretrained opens.
