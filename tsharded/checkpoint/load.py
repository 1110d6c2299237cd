"""`load`: all ranks check a checkpoint, and only then does any of them change anything."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tsharded.checkpoint import async_save, dcp_import, rng_state
from tsharded.checkpoint.errors import DamagedCheckpoint, parsing
from tsharded.checkpoint.model_state import ModelLoad, stored_name
from tsharded.checkpoint.optimizer_state import OptimizerLoad
from tsharded.checkpoint.pipeline import as_module, join
from tsharded.checkpoint.reader import Reader
from tsharded.checkpoint.state_dict import ShardedStateDict, convene, everyone
from tsharded.checkpoint.transaction import agreed_folder
from tsharded.hosts.group import HostGroup
from tsharded.materialize.buffers import compute_buffers


def load(
    path: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    optimizer: torch.optim.Optimizer | None = None,
) -> Any:
    """Load a checkpoint in place, and return its `extra`. Every rank must call this.

    It may come from any number of ranks, and from `save` or `torch.distributed.checkpoint.save`.
    With an optimizer the run is resumed, so the random state is restored too. A model on the meta
    device is given memory. If the checkpoint is damaged or does not fit, nothing is changed.
    """
    module = as_module(model)
    mesh = convene(module, "load")
    hosts = HostGroup(mesh, "in tsharded.load", keep=(DamagedCheckpoint,))
    contents = hosts.run_all(lambda: ShardedStateDict(module, "load"))
    elsewhere: set[str] = set()
    if (stages := hosts.run_all(lambda: contents.pipeline)) is not None:
        own = dict.fromkeys(map(stored_name, contents.state))
        elsewhere = hosts.run_all(lambda: set(join(stages.all_gather_object(own))) - set(own))
    hosts.run_all(async_save.settle)
    folder = agreed_folder(hosts, path)
    reader = hosts.run_all(lambda: Reader(folder))
    hosts.assert_same(
        lambda: reader.manifest and reader.manifest.save_id,
        lambda *_: OSError(
            f"the ranks see different checkpoints in {folder}. Use a shared file system, and load "
            "while no other job saves there."
        ),
    )
    hosts.run_all(lambda: reader.verify(mesh.rank, mesh.size))
    plan = hosts.run_all(lambda: _Plan(reader, contents, module, optimizer, elsewhere))
    with torch.inference_mode(False), torch.no_grad():
        hosts.run_all(lambda: compute_buffers(module, contents.mesh.device))
        hosts.run_all(plan.apply)
    return plan.extra


class _Plan:
    def __init__(
        self,
        reader: Reader,
        contents: ShardedStateDict,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        elsewhere: set[str],
    ) -> None:
        """`elsewhere` are the keys of a pipeline's other stages."""
        mesh = everyone(model, "load")
        self.extra, self._random, self._device = None, None, contents.mesh.device
        if reader.manifest is None:
            with parsing(reader.state_file):
                tree = dcp_import.nest(reader.items.values())
            weights = dcp_import.find_model(tree, {*map(stored_name, contents.state), *elsewhere})
            state = None if optimizer is None else dcp_import.find_optimizer(tree)
        else:
            with parsing(reader.state_file):
                weights = dict(reader.section("model"))
                state = reader.section("optimizer") if "optimizer" in reader.state else None
                self.extra = reader.read_all(reader.section("extra"))
                # Weights alone start a new run, which must follow its own seed.
                if optimizer is not None:
                    same = reader.state["world_size"] == mesh.size
                    saved = reader.read(reader.items[f"random.{mesh.rank if same else 0}"])
                    self._random = rng_state.prepare(saved, mesh.rank, same, self._device)
        weights = {key: value for key, value in weights.items() if key not in elsewhere}
        self._parts: list[ModelLoad | OptimizerLoad] = [ModelLoad(model, contents, reader, weights)]
        if optimizer is not None:
            self._parts.append(OptimizerLoad(optimizer, contents, reader, state, elsewhere))

    def apply(self) -> None:
        try:
            for part in self._parts:
                part.apply()
        except Exception as error:
            raise RuntimeError(
                "loading failed part of the way through, so the model and the optimizer now hold "
                f"a mix of old and new values. {type(error).__name__}: {error}"
            ) from error
        if self._random is not None:
            rng_state.restore(self._random, self._device)
