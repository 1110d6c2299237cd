"""Fully sharded PyTorch training through fused Triton kernels."""

from tsharded.api import bf16_layers, gathered, no_sync, shard
from tsharded.checkpoint.load import load
from tsharded.checkpoint.save import save
from tsharded.checkpoint.state_dict import full_state_dict, load_full_state_dict
from tsharded.config.options import Precision
from tsharded.materialize.initialize import initialize
from tsharded.monitor.stats import stats
from tsharded.optim.adamw import AdamW
from tsharded.optim.grad_norm import clip_grad_norm_
from tsharded.planning.api import plan
from tsharded.pretrained.export import export

__all__ = [
    "AdamW",
    "Precision",
    "bf16_layers",
    "clip_grad_norm_",
    "export",
    "full_state_dict",
    "gathered",
    "initialize",
    "load",
    "load_full_state_dict",
    "no_sync",
    "plan",
    "save",
    "shard",
    "stats",
]
