"""Train LoRA adapters with transformers' Trainer, to write dates in ISO format.

    torchrun --nproc-per-node 8 examples/trainer_lora.py

Two lines differ from a script without sharding. Both are marked.
"""

import argparse
import random
from datetime import date, timedelta

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    TrainingArguments,
)

import tsharded
from tsharded.hf import Trainer  # 1: not from transformers.

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", default="runs/trainer-lora")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--batch-size", type=int, default=4, help="on each rank")
parser.add_argument("--lr", type=float, default=1e-3)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


def example(number):
    day = date(1950, 1, 1) + timedelta(days=number)
    prompt = tokenizer(f"{day:%d %b %Y} is").input_ids
    answer = tokenizer(f" {day}{tokenizer.eos_token}", add_special_tokens=False).input_ids
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


examples = [example(number) for number in random.Random(0).sample(range(30_000), 1000)]

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
model = tsharded.shard(model)  # 2: after the adapters are added.

trainer = Trainer(
    model=model,
    args=TrainingArguments(
        output_dir=args.out,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.lr,
        bf16=True,
        logging_steps=10,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=min(25, args.steps),
        save_total_limit=1,
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=examples[16:],
    eval_dataset=examples[:16],
    data_collator=DataCollatorForSeq2Seq(tokenizer),
    processing_class=tokenizer,
)
trainer.train()
trainer.save_model()  # The adapter, which PeftModel.from_pretrained opens.

prompt = tokenizer("14 Mar 1879 is", return_tensors="pt")
output = model.eval().generate(**prompt, max_new_tokens=12, use_cache=True)  # On every rank.
if trainer.is_world_process_zero():
    print(tokenizer.decode(output[0], skip_special_tokens=True))
