"""Pretrain a small transformer on bytes, with sharding, tensor and pipeline parallelism together.

torchrun --nproc-per-node 8 examples/pretrain_3d.py --stages 2 --tensor 2
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tsharded
from tsharded.pipelining import PipelineStage

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--out", type=Path, default="runs/pretrain-3d")
parser.add_argument("--precision", default="bf16")
sizes = {"stages": 2, "tensor": 2, "replicas": 1, "layers": 4, "width": 256, "seq-len": 128}
for name, default in (sizes | {"microbatches": 4, "steps": 100}).items():
    parser.add_argument(f"--{name}", type=int, default=default)
args = parser.parse_args()
HEAD = 16


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        normed = self.norm1(x)
        # -1, because each tensor-parallel rank has only some of the heads.
        heads = (
            f(normed).unflatten(2, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Stage(nn.Module):
    """Its layers have the names that they have in the whole model, which is stage 0 of 1."""

    def __init__(self, index, count):
        super().__init__()
        own = [layer for layer in range(args.layers) if layer * count // args.layers == index]
        self.embedding = nn.Embedding(256, args.width) if index == 0 else nn.Identity()
        self.blocks = nn.ModuleDict({str(layer): Block(args.width) for layer in own})
        self.head = nn.Linear(args.width, 256) if index == count - 1 else nn.Identity()

    def forward(self, x):
        x = self.embedding(x)
        for block in self.blocks.values():
            x = block(x)
        return self.head(x)


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


kind = "cuda" if torch.cuda.is_available() else "cpu"
if not dist.is_initialized():
    dist.init_process_group("nccl" if kind == "cuda" else "gloo")
shards = dist.get_world_size() // (args.stages * args.replicas * args.tensor)
shape = {"pp": args.stages, "replica": args.replicas, "shard": shards, "tp": args.tensor}
mesh = init_device_mesh(kind, tuple(shape.values()), mesh_dim_names=tuple(shape))
index = mesh.get_local_rank("pp")

with torch.device("meta"):
    model = Stage(index, args.stages)
plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
plan |= {name: RowwiseParallel() for name in ("out", "down")}
for block in model.blocks.values():
    parallelize_module(block, mesh["tp"], plan)
tsharded.shard(model, mesh=mesh["replica", "shard"], units=[Block], precision=args.precision)
torch.manual_seed(0)
tsharded.initialize(model)

device = next(model.parameters()).device
stage = PipelineStage(model, index, args.stages, device, group=mesh.get_group("pp"))
schedule = Schedule1F1B(stage, args.microbatches, loss_of)
optimizer = tsharded.AdamW(model.parameters(), lr=2e-3, max_grad_norm=1.0)
done = tsharded.load(args.out / "last", model, optimizer) if (args.out / "last").exists() else 0

text = torch.tensor(list("".join(topics.values()).encode()))
rows = text.unfold(0, args.seq_len + 1, args.seq_len)
# Ranks that differ only in their stage or their tensor-parallel part need the same batch.
reader = mesh.get_local_rank("replica") * shards + mesh.get_local_rank("shard")
for step in range(done + 1, args.steps + 1):
    source = torch.Generator().manual_seed(step * dist.get_world_size() + reader)
    batch = rows[torch.randint(len(rows), (args.microbatches,), generator=source)].to(device)
    inputs = [batch[:, :-1]] if index == 0 else []
    schedule.step(*inputs, target=batch[:, 1:], losses=(losses := []))
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == dist.get_world_size() - 1:
        print(f"step {step}: loss {torch.stack(losses).mean().item():.3f}")

tsharded.save(args.out / "last", model, optimizer, extra=max(done, args.steps))
tsharded.export(args.out / "model", model)
