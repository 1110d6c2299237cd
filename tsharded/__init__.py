"""Fully sharded PyTorch training through fused Triton kernels."""

from typing import TYPE_CHECKING

from tsharded.api import bf16_layers, shard, unfused
from tsharded.checkpoint.errors import DamagedCheckpoint
from tsharded.checkpoint.load import load
from tsharded.checkpoint.save import save
from tsharded.checkpoint.state_dict import full_state_dict, load_full_state_dict
from tsharded.config.options import Precision
from tsharded.fused.loss.head import linear_cross_entropy
from tsharded.hooks.contexts import gathered, no_sync
from tsharded.materialize.initialize import initialize
from tsharded.monitor.stats import stats
from tsharded.optim.adamw import AdamW
from tsharded.optim.grad_norm import clip_grad_norm_
from tsharded.pretrained.export import export
from tsharded.pretrained.full_tensors import full_tensors

__all__ = [
    "AdamW",
    "DamagedCheckpoint",
    "Precision",
    "bf16_layers",
    "clip_grad_norm_",
    "export",
    "full_state_dict",
    "full_tensors",
    "gathered",
    "initialize",
    "linear_cross_entropy",
    "load",
    "load_full_state_dict",
    "no_sync",
    "plan",
    "save",
    "shard",
    "stats",
    "unfused",
]

# Training does not need the planner, so it is imported when `plan` is first asked for. Type
# checkers must not see `__getattr__`, or they would accept any misspelled name.
if TYPE_CHECKING:
    from tsharded.planning.api import plan
else:

    def __getattr__(name: str) -> object:
        if name != "plan":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tsharded.planning.api import plan

        globals()["plan"] = plan
        return plan

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__} - {"TYPE_CHECKING"})
