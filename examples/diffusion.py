"""Train a diffusion transformer of diffusers from scratch, to draw stripes of four directions.

torchrun --nproc-per-node 8 examples/diffusion.py
"""

import argparse
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers import DDPMScheduler, DiTTransformer2DModel

import tsharded

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--out", default="runs/diffusion")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch-size", type=int, default=8, help="on each rank")
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--size", type=int, default=16, help="of an image, in pixels")
parser.add_argument("--lr", type=float, default=1e-3)
args = parser.parse_args()

DIRECTIONS = 4
model = DiTTransformer2DModel(
    num_layers=args.layers,
    num_attention_heads=4,
    attention_head_dim=16,
    in_channels=1,
    sample_size=args.size,
    num_embeds_ada_norm=DIRECTIONS,
)
model = tsharded.shard(model).train()  # Timesteps and labels reach the model unrounded.
optimizer = tsharded.AdamW(model.parameters(), lr=args.lr, max_grad_norm=1.0)
scheduler = DDPMScheduler()
torch.manual_seed(dist.get_rank())  # Each rank draws its own images.


def loss_of(model, count):
    """The error in predicting the noise that was added to `count` new images."""
    labels = torch.randint(DIRECTIONS, (count,))
    angle = labels.view(-1, 1, 1, 1) * math.pi / DIRECTIONS
    x = torch.linspace(0, 4 * math.pi, args.size)
    images = torch.sin(x * angle.cos() + x[:, None] * angle.sin())
    noise = torch.randn_like(images)
    timesteps = torch.randint(len(scheduler), (count,))
    noisy = scheduler.add_noise(images, noise, timesteps)
    predicted = model(noisy, timestep=timesteps, class_labels=labels).sample
    return F.mse_loss(predicted.float(), noise.to(predicted.device))


for step in range(1, args.steps + 1):
    loss = loss_of(model, args.batch_size)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

tsharded.export(args.out, model)  # For DiTTransformer2DModel.from_pretrained.
