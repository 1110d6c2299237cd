"""Fine-tune a language model on Python's reference manual, in a plain training loop.

    torchrun --nproc-per-node 8 examples/plain_loop.py

No rank ever holds the whole model. Run it again with more --steps, and it resumes.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tsharded

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", type=Path, default=Path("runs/plain-loop"))
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--save-every", type=int, default=25)
parser.add_argument("--batch-size", type=int, default=2, help="on each rank")
parser.add_argument("--seq-len", type=int, default=128)
parser.add_argument("--lr", type=float, default=5e-5)
args = parser.parse_args()

with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model))
model = tsharded.shard(model, weights=args.model).train()
optimizer = tsharded.AdamW(model.parameters(), lr=args.lr, max_grad_norm=1.0)
rank, world = dist.get_rank(), dist.get_world_size()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer("\n".join(topics.values())[:100_000], verbose=False).input_ids)
sequences = tokens.unfold(0, args.seq_len, args.seq_len)

checkpoint = args.out / "checkpoint"
done = tsharded.load(checkpoint, model, optimizer)["step"] if checkpoint.exists() else 0

for step in range(done + 1, args.steps + 1):
    # Every rank draws the same rows and takes its share, so a resumed run sees the same data.
    generator = torch.Generator().manual_seed(step)
    rows = torch.randint(len(sequences), (world, args.batch_size), generator=generator)
    batch = sequences[rows[rank]]

    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

    if rank == 0:
        print(f"step {step}: loss {loss.item():.3f}")
    if step % args.save_every == 0 or step == args.steps:
        tsharded.save(checkpoint, model, optimizer, extra={"step": step})

tsharded.export(args.out / "model", model, tokenizer=tokenizer)
