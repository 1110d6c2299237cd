"""`load`: all ranks check a checkpoint, and only then does any of them change anything."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tsharded.checkpoint import background, foreign, random_state
from tsharded.checkpoint.buffers import compute_buffers
from tsharded.checkpoint.errors import parsing
from tsharded.checkpoint.full import Contents, convene, everyone
from tsharded.checkpoint.model_state import ModelLoad, stored_name
from tsharded.checkpoint.optimizer_state import OptimizerLoad
from tsharded.checkpoint.parts import as_module, join
from tsharded.checkpoint.reader import Reader
from tsharded.checkpoint.team import team_of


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
    team = team_of(ranks := convene(module, "load"), "load")
    contents = team.run(lambda: Contents(module, "load"))
    elsewhere: set[str] = set()
    if (stages := team.run(lambda: contents.pipeline)) is not None:
        own = dict.fromkeys(map(stored_name, contents.state))
        elsewhere = team.run(lambda: set(join(stages.exchange(own))) - set(own))
    team.run(background.settle)
    folder = team.folder(path)
    reader = team.run(lambda: Reader(folder))
    if len(set(team.exchange(reader.manifest and reader.manifest.save_id))) > 1:
        raise OSError(
            f"the ranks see different checkpoints in {folder}. Use a shared file system, and load "
            "while no other job saves there."
        )
    team.run(lambda: reader.verify(ranks.rank, ranks.world))
    plan = team.run(lambda: _Plan(reader, contents, module, optimizer, elsewhere))
    with torch.inference_mode(False), torch.no_grad():
        team.run(lambda: compute_buffers(module, contents.ranks.device))
        team.run(plan.apply)
    return plan.extra


class _Plan:
    def __init__(
        self,
        reader: Reader,
        contents: Contents,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        elsewhere: set[str],
    ) -> None:
        """`elsewhere` are the keys of a pipeline's other stages."""
        ranks = everyone(model, "load")
        self.extra, self._random, self._device = None, None, contents.ranks.device
        if reader.manifest is None:
            with parsing(reader.state_file):
                tree = foreign.nest(reader.items.values())
            weights = foreign.find_model(tree, {*map(stored_name, contents.state), *elsewhere})
            state = None if optimizer is None else foreign.find_optimizer(tree)
        else:
            with parsing(reader.state_file):
                weights = dict(reader.section("model"))
                state = reader.section("optimizer") if "optimizer" in reader.state else None
                self.extra = reader.read_all(reader.section("extra"))
                # Weights alone start a new run, which must follow its own seed.
                if optimizer is not None:
                    same = reader.state["world_size"] == ranks.world
                    saved = reader.read(reader.items[f"random.{ranks.rank if same else 0}"])
                    self._random = random_state.prepare(saved, ranks.rank, same, self._device)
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
            random_state.restore(self._random, self._device)
