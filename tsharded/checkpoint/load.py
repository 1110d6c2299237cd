"""`load`: all ranks check a checkpoint, and only then does any of them change anything."""

import os
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch
from torch import nn

from tsharded.checkpoint import async_save, dcp_import, frozen, rng_state
from tsharded.checkpoint.errors import DamagedCheckpoint, parsing
from tsharded.checkpoint.model_state import ModelLoad
from tsharded.checkpoint.optimizer_state import OptimizerLoad
from tsharded.checkpoint.pipeline import as_module, join_stages
from tsharded.checkpoint.reader import Reader
from tsharded.checkpoint.state_dict import ShardedStateDict, meet_all_stages, stored_name
from tsharded.checkpoint.transaction import agreed_folder
from tsharded.comm.mesh import ShardMesh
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
    return _load(path, as_module(model), optimizer, has_frozen=False)


def load_onto_frozen(
    path: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer
) -> Any:
    """`load`, but if the checkpoint leaves out the frozen parameters, the model keeps its own."""
    return _load(path, model, optimizer, has_frozen=True)


def _load(
    path: str | os.PathLike[str],
    module: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    has_frozen: bool,
) -> Any:
    mesh = meet_all_stages(module, "load")
    hosts = HostGroup(mesh, "in tsharded.load", keep=(DamagedCheckpoint,))
    sharded = hosts.run_all(lambda: ShardedStateDict(module, "load"))
    other_stages = _keys_of_other_stages(sharded, hosts)
    hosts.run_all(async_save.wait_for_pending)
    folder = agreed_folder(hosts, path)

    with closing(hosts.run_all(lambda: Reader(folder))) as reader:
        hosts.assert_same(
            lambda: None if reader.manifest is None else reader.manifest.save_id,
            lambda *_: OSError(
                f"the ranks see different checkpoints in {folder}. Use a shared file system, and "
                "load while no other job saves there."
            ),
        )
        hosts.run_all(lambda: reader.verify(mesh.rank, mesh.size))
        checked = hosts.run_all(
            lambda: _CheckedLoad(reader, module, sharded, optimizer, mesh, other_stages, has_frozen)
        )
        with torch.inference_mode(False), torch.no_grad():
            hosts.run_all(lambda: compute_buffers(module, mesh.device))
            hosts.run_all(checked.apply)
    return checked.extra


def _keys_of_other_stages(sharded: ShardedStateDict, hosts: HostGroup) -> set[str]:
    """The keys that a pipeline's checkpoint holds for the stages on other ranks."""
    stages = hosts.run_all(lambda: sharded.pipeline)
    if stages is None:
        return set()
    own = dict.fromkeys(stored_name(key) for key in sharded.state)
    return hosts.run_all(lambda: set(join_stages(stages.all_gather_object(own))) - set(own))


class _CheckedLoad:
    """Making one checks that the checkpoint fits, and changes nothing. `apply` then loads it."""

    def __init__(
        self,
        reader: Reader,
        model: nn.Module,
        sharded: ShardedStateDict,
        optimizer: torch.optim.Optimizer | None,
        mesh: ShardMesh,
        other_stages: set[str],
        has_frozen: bool,
    ) -> None:
        self.extra = None
        self._rng_state = None
        self._device = mesh.device
        optimizer_state = None
        if reader.manifest is None:
            with parsing(reader.state_file):
                tree = dcp_import.nest(reader.items.values())
            keys = {stored_name(key) for key in sharded.state} | other_stages
            model_state = dcp_import.find_model(tree, keys)
            if optimizer is not None:
                optimizer_state = dcp_import.find_optimizer(tree)
        else:
            with parsing(reader.state_file):
                model_state = dict(reader.section("model"))
                self.extra = reader.read_all(reader.section("extra"))
                # Weights alone start a new run, which must follow its own seed.
                if optimizer is not None:
                    self._rng_state = _read_rng_state(reader, mesh)
                if optimizer is not None and "optimizer" in reader.state:
                    optimizer_state = reader.section("optimizer")

        own_state = {key: value for key, value in model_state.items() if key not in other_stages}
        kept = frozen.keys_to_keep(reader, sharded, has_frozen)
        self._model = ModelLoad(model, sharded, reader, own_state, kept)
        self._optimizer = None
        if optimizer is not None:
            self._optimizer = OptimizerLoad(
                optimizer, sharded, reader, optimizer_state, other_stages
            )

    def apply(self) -> None:
        try:
            self._model.apply()
            if self._optimizer is not None:
                self._optimizer.apply()
        except Exception as error:
            raise RuntimeError(
                "loading failed part of the way through, so the model and the optimizer now hold "
                f"a mix of old and new values. {type(error).__name__}: {error}"
            ) from error
        if self._rng_state is not None:
            rng_state.restore(self._rng_state, self._device)


def _read_rng_state(reader: Reader, mesh: ShardMesh) -> dict[str, Any]:
    """This rank's own state or, on another number of ranks, one that is seeded from rank 0's."""
    same_world_size = reader.state["world_size"] == mesh.size
    source = mesh.rank if same_world_size else 0
    saved = reader.read(reader.items[f"random.{source}"])
    return rng_state.prepare(saved, mesh.rank, same_world_size, mesh.device)
