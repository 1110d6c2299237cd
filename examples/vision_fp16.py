"""Teach a vision transformer which way stripes run, in fp16 with loss scaling.

torchrun --nproc-per-node 8 examples/vision_fp16.py

It also runs on a CPU, where fp16 is very slow.
"""

import argparse
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from transformers import AutoModelForImageClassification

import tsharded

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="google/vit-base-patch16-224")
parser.add_argument("--out", default="runs/vision-fp16")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--batch-size", type=int, default=4, help="on each rank")
parser.add_argument("--lr", type=float, default=1e-4)
args = parser.parse_args()

# The head is new, and random. All ranks start from rank 0's.
LABELS = dict(enumerate(["vertical", "rising", "horizontal", "falling"]))
model = AutoModelForImageClassification.from_pretrained(
    args.model, id2label=LABELS, ignore_mismatched_sizes=True
)
model = tsharded.shard(model, precision="fp16").train()
optimizer = tsharded.AdamW(model.parameters(), lr=args.lr, max_grad_norm=1.0)
scaler = torch.amp.GradScaler(model.device.type, init_scale=2.0**10)
torch.manual_seed(dist.get_rank())  # Each rank draws its own images.


def stripes(count):
    labels = torch.randint(len(LABELS), (count,))
    angle = labels.view(-1, 1, 1, 1) * math.pi / len(LABELS)
    x = torch.linspace(0, 8 * math.pi, model.config.image_size)
    waves = torch.sin(x * angle.cos() + x[:, None] * angle.sin() + torch.rand(count, 1, 1, 1))
    return waves + 0.2 * torch.randn(count, 3, len(x), len(x)), labels.to(model.device)


for step in range(1, args.steps + 1):
    images, labels = stripes(args.batch_size)
    logits = model(pixel_values=images).logits  # The model moves its inputs to the GPU.
    loss = F.cross_entropy(logits.float(), labels)
    scaler.scale(loss).backward()
    scaler.step(optimizer)  # Unscales and clips. If one rank overflows, all skip the step.
    scaler.update()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}, scale {scaler.get_scale():g}")

tsharded.export(args.out, model)
