"""An optimizer's state by the names of its parameters, and back into an optimizer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from tsharded._compat import _dtensor
from tsharded.checkpoint import _dcp, _torchao
from tsharded.checkpoint.errors import check_fit, parsing
from tsharded.checkpoint.index import Item
from tsharded.checkpoint.json_codec import replace
from tsharded.checkpoint.model_state import stored_name
from tsharded.checkpoint.reader import Reader
from tsharded.checkpoint.state_dict import ShardedStateDict
from tsharded.shards.lone_shards import guard_optimizer

# These describe the process and not the run, so the optimizer keeps its own.
_LOCAL_OPTIONS = {"params", "param_names", "foreach", "fused", "capturable"}

# A checkpoint without a manifest records neither the optimizer's class nor what was a DTensor.
_TELLING_OPTIONS = {"betas", "momentum", "alpha", "rho", "lr_decay", "etas", "lambd"}
_COUNTERS = {"step", "mu_product", "eta", "mu"}

_ADVICE = "Build the optimizer as it was when the checkpoint was saved, or load the model alone."


def _unwrapped(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner  # Accelerate wraps it.
    return optimizer


def class_names(optimizer: torch.optim.Optimizer) -> list[str]:
    mro = type(_unwrapped(optimizer)).__mro__
    return [kind.__name__ for kind in mro if kind not in torch.optim.Optimizer.__mro__]


def _names_in_groups(
    optimizer: torch.optim.Optimizer, contents: ShardedStateDict
) -> list[list[str]]:
    """A tied parameter goes by its first name."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}."
        )
    names = {id(param.master): stored_name(key) for key, param in reversed(contents.params.items())}
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if id(param) not in names:
                raise ValueError(
                    f"the optimizer's group {index} has a parameter of shape {list(param.shape)} "
                    "that is not in the model's state dict. Put all that it trains in one module, "
                    "and build the optimizer after tsharded.shard()."
                )
    return [[names[id(param)] for param in group["params"]] for group in optimizer.param_groups]


def named_state(optimizer: torch.optim.Optimizer, contents: ShardedStateDict) -> dict[str, Any]:
    """As `get_state_dict` lays it out, but without the step that it takes to create state."""
    own_groups, packed = _names_in_groups(optimizer, contents), optimizer.state_dict()
    names: dict[int, str] = {}
    groups = []
    for group, own in zip(packed["param_groups"], own_groups, strict=True):
        names.update(zip(group["params"], own, strict=True))
        groups.append(group | {"params": own})
    state = {names.get(index, index): value for index, value in packed["state"].items()}
    return packed | {"state": state, "param_groups": groups}


class OptimizerLoad:
    """Making one checks everything and changes nothing. `apply` then loads."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        contents: ShardedStateDict,
        reader: Reader,
        saved: Any,
        elsewhere: set[str],
    ) -> None:
        self._optimizer, self._reader = optimizer, reader
        own_groups = _names_in_groups(optimizer, contents)
        check_fit(["it holds no optimizer"] if saved is None else [], "optimizer", _ADVICE)
        self._masters = {stored_name(key): param.master for key, param in contents.params.items()}
        firsts = {id(self._masters[name]): name for own in own_groups for name in own}
        aliases: dict[Any, str] = {n: firsts.get(id(m), n) for n, m in self._masters.items()}
        positions = [name for own in own_groups for name in own]

        with parsing(reader.state_file):
            self._rest = reader.read_all({key: saved[key] for key in saved if key != "state"})
            groups = self._rest["param_groups"]
            if any(type(name) is int for group in groups for name in group["params"]):
                aliases = {str(index): name for index, name in enumerate(positions)}
            members = [[aliases.get(str(n), str(n)) for n in group["params"]] for group in groups]
            state = {aliases.get(name, name): value for name, value in saved["state"].items()}
        members = [[name for name in names if name not in elsewhere] for names in members]
        state = {name: value for name, value in state.items() if name not in elsewhere}
        problems = self._wrong_kind(groups) or _wrong_groups(members, own_groups)
        check_fit(problems, "optimizer", _ADVICE)

        indices = {name: index for index, name in enumerate(positions)}
        self._rest["param_groups"] = [
            own
            | {key: _beside(own.get(key), group[key]) for key in group if key not in _LOCAL_OPTIONS}
            | {"params": [indices[name] for name in names]}
            for own, group, names in zip(optimizer.param_groups, groups, own_groups, strict=True)
        ]
        self._state = {}
        for name, value in state.items():
            plan = partial(self._plan, name, problems) if name in indices else reader.read
            self._state[indices.get(name, name)] = replace(value, Item, plan)
        check_fit(problems, "optimizer", _ADVICE)

    def _wrong_kind(self, groups: list[dict[str, Any]]) -> list[str]:
        own, saved = class_names(self._optimizer), self._reader.state.get("optimizer_classes")
        if saved and not set(own) & set(saved):
            return [f"it is for {saved[0]}, not {own[0]}"]
        needed = sorted(_TELLING_OPTIONS & set(self._optimizer.defaults))
        lacking = [name for name in needed if any(name not in group for group in groups)]
        return [f"it is not for {own[0]}, as it has no '{name}'" for name in lacking]

    def _plan(self, name: str, problems: list[str], item: Item) -> Any:
        """A small value itself. For a shard, a function that reads it."""
        master = self._masters[name]
        kind = item.kind or _guess_kind(item, master)
        if kind == "plain":
            return self._reader.read(item)
        placements = master.placements
        if kind == "replicated":
            placements = (Replicate(),) * len(placements)
        elif item.shape[:1] != master.shape[:1] or not _splits_alike(item, master):
            problems.append(f"'{item.key}' has shape {list(item.shape)}, unlike '{name}'")
            return None
        self._reader.check_covers(item, _dcp.own_box(item.shape, master.device_mesh, placements))
        return _Later(partial(self._read_shard, item, master, placements))

    def _read_shard(
        self, item: Item, master: DTensor, placements: tuple[Placement, ...]
    ) -> DTensor:
        box = _dcp.own_box(item.shape, master.device_mesh, placements)
        shard = torch.empty(box.sizes, dtype=item.dtype, device=_dtensor.local(master).device)
        self._reader.read_into(shard, item, box)
        moment = _torchao.new_moment(_unwrapped(self._optimizer), master, item.path[-1])
        if moment is None:
            return _dtensor.distribute(shard, master.device_mesh, placements, item.shape)
        codes = self._reader.items.get(_torchao.codes_key(item.key, box))
        _torchao.fill(moment, shard, {} if codes is None else self._reader.read(codes))
        return moment

    def apply(self) -> None:
        """The model must have its memory by now."""
        self._optimizer.state.clear()  # There may be no room for the old state beside the new.
        state = replace(self._state, _Later, lambda later: later.read())
        self._optimizer.load_state_dict(self._rest | {"state": state})
        guard_optimizer(_unwrapped(self._optimizer))


class _Later:
    def __init__(self, read: Callable[[], DTensor]) -> None:
        self.read = read


def _beside(own: Any, saved: Any) -> Any:
    """A learning rate may be a tensor on the GPU."""
    both = isinstance(own, torch.Tensor) and isinstance(saved, torch.Tensor)
    return saved.to(own.device) if both else saved


def _splits_alike(item: Item, master: DTensor) -> bool:
    """Whether a split along another dimension than the first gives each rank its own state."""
    for dim, placement in enumerate(master.placements):
        if isinstance(placement, Shard) and (along := placement.dim) != 0:
            if len(item.shape) != master.ndim:
                return False
            size, own = item.shape[along], master.shape[along]
            if size != own and (size % master.device_mesh.size(dim) or own % size):
                return False
    return True


def _guess_kind(item: Item, master: DTensor) -> str:
    if item.shape:
        return "split"
    return "plain" if item.dtype is None or master.ndim or item.path[-1] in _COUNTERS else "split"


def _wrong_groups(saved: list[list[str]], own: list[list[str]]) -> list[str]:
    if len(saved) != len(own):
        return [f"it has {len(saved)} parameter groups, not {len(own)}"]
    problems = []
    for index, (theirs, ours) in enumerate(zip(map(set, saved), map(set, own), strict=True)):
        problems += [f"'{name}' is missing from group {index}" for name in sorted(ours - theirs)]
        problems += [
            f"'{n}' is not in the optimizer's group {index}" for n in sorted(theirs - ours)
        ]
    return problems
