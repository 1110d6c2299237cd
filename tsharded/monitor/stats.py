"""`stats`: reads every counter, and compares the ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from tsharded import desync
from tsharded._compat import _autograd
from tsharded.hooks.module import runtimes_in
from tsharded.monitor.counters import Counters
from tsharded.monitor.drift import drifted
from tsharded.monitor.expert_load import expert_load
from tsharded.monitor.fp8 import fp8_layers
from tsharded.monitor.memory import held_by
from tsharded.optim.adamw import read_skipped_steps
from tsharded.optim.registry import optimizers_of
from tsharded.runtime.runtime import Runtime


def stats(model: nn.Module) -> dict[str, Any]:
    """Figures for monitoring, as data that `json.dumps` takes. Every rank must call this.

    It waits for the device, so call it every so many steps.

    Returns:
        memory_bytes: What this rank holds: "shards", "gradients", "optimizer", "gathered" and
            "buffers".
        seconds: The time since the last call, or since `shard`. The next four cover that span.
        bytes_sent: By this rank, for weights and gradients, and for the tokens that it exchanges.
        gather_wait_seconds, reduce_wait_seconds: How long this rank's compute stood still for
            them. On a GPU the first call starts the clock, and has None.
        slowest_rank: The global rank that waited least, or None if none waited.
        skipped_steps: All that `tsharded.AdamW` has skipped.
        non_finite: The parameters whose gradients were not finite in the last of those.
        drifted: The parameters whose copies on several ranks are no longer the same.
        fp8: By layer, figures for its "weight", and for its "input" and "gradient" in the first
            forward and backward after the last call.
        expert_load: By layer of experts, how many tokens each expert has had on all ranks since
            the last call. The first call starts the count, and has zeros.
    """
    runtime, *others = runtimes_in(model, "stats")
    if others:
        raise ValueError("this module holds several sharded models. Call tsharded.stats on each.")
    if runtime.depth:
        raise RuntimeError("tsharded.stats cannot run inside a forward or a backward.")
    desync.barrier(runtime.mesh.device_mesh, "in tsharded.stats")
    with runtime.tagger.waiting:
        return _collect(runtime, model)


def _collect(runtime: Runtime, model: nn.Module) -> dict[str, Any]:
    own: dict[str, Any] = {
        "memory_bytes": held_by(runtime, model.buffers()),
        **Counters.of(runtime).take(),
    }
    with torch.no_grad(), _autograd.no_autograd():
        for unit in runtime.units:
            unit.trainable()  # Refuses masters that have no values yet.
        skips = [read_skipped_steps(optimizer) for optimizer in optimizers_of(runtime)]
        apart = drifted(runtime)
        layers = fp8_layers(runtime)
        load = expert_load(model, runtime.mesh)
    waited = (own["gather_wait_seconds"] or 0) + (own["reduce_wait_seconds"] or 0)
    culprits = [path for _, paths in skips for path in paths]
    reports = runtime.mesh.all_gather_object((waited, dist.get_rank(), culprits, apart))
    return own | {
        "slowest_rank": min(reports)[1] if max(reports)[0] else None,
        "skipped_steps": sum(count for count, _ in skips),
        "non_finite": list(dict.fromkeys(path for report in reports for path in report[2])),
        "drifted": list(dict.fromkeys(path for report in reports for path in report[3])),
        "fp8": layers,
        "expert_load": load,
    }
