"""Lays out an optimizer's state by the names of its parameters, and loads it back."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from tsharded._compat import _dtensor
from tsharded.checkpoint import _dcp, _torchao
from tsharded.checkpoint.errors import check_fit, parsing
from tsharded.checkpoint.index import Box, Item
from tsharded.checkpoint.json_codec import replace
from tsharded.checkpoint.reader import Reader
from tsharded.checkpoint.state_dict import ShardedStateDict, stored_name
from tsharded.shards.lone_shards import guard_optimizer

# These describe the process and not the run, so the optimizer keeps its own.
_LOCAL_OPTIONS = {"params", "param_names", "foreach", "fused", "capturable"}

# A checkpoint without a manifest records neither the optimizer's class nor what was a DTensor. So
# these options tell the kinds of optimizer apart, and these scalars are taken to be plain tensors.
_TELLING_OPTIONS = {"betas", "momentum", "alpha", "rho", "lr_decay", "etas", "lambd"}
_COUNTERS = {"step", "mu_product", "eta", "mu"}

_ADVICE = "Build the optimizer as it was when the checkpoint was saved, or load the model alone."


def _unwrapped(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner  # Accelerate wraps it.
    return optimizer


def class_names(optimizer: torch.optim.Optimizer) -> list[str]:
    """The names of the optimizer's class and its bases. A checkpoint must share one of them."""
    mro = type(_unwrapped(optimizer)).__mro__
    return [kind.__name__ for kind in mro if kind not in torch.optim.Optimizer.__mro__]


def _names_in_groups(
    optimizer: torch.optim.Optimizer, sharded: ShardedStateDict
) -> list[list[str]]:
    """The names of each group's parameters. A tied parameter goes by its first name."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}."
        )
    names: dict[int, str] = {}
    for key, param in sharded.params.items():
        names.setdefault(id(param.master), stored_name(key))
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if id(param) not in names:
                raise ValueError(
                    f"the optimizer's group {index} has a parameter of shape {list(param.shape)} "
                    "that is not in the model's state dict. Put all that it trains in one module, "
                    "and build the optimizer after tsharded.shard()."
                )
    return [[names[id(param)] for param in group["params"]] for group in optimizer.param_groups]


def named_state(optimizer: torch.optim.Optimizer, sharded: ShardedStateDict) -> dict[str, Any]:
    """The optimizer's state dict, with the parameters' names in place of their indices.

    That is the layout of torch's `get_state_dict`, which would also take a step to create state.
    """
    own_groups = _names_in_groups(optimizer, sharded)
    packed = optimizer.state_dict()
    names: dict[int, str] = {}
    groups = []
    for group, own in zip(packed["param_groups"], own_groups, strict=True):
        names.update(zip(group["params"], own, strict=True))
        groups.append(group | {"params": own})
    state = {names.get(index, index): value for index, value in packed["state"].items()}
    return packed | {"state": state, "param_groups": groups}


@dataclass(frozen=True)
class _UnreadShard:
    """Stands in the state for a DTensor, which is read only once the old state has been freed."""

    item: Item
    box: Box
    master: DTensor
    placements: tuple[Placement, ...]


class OptimizerLoad:
    """Making one checks everything and changes nothing. `apply` then loads."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        sharded: ShardedStateDict,
        reader: Reader,
        saved: dict[str, Any] | None,
        other_stages: set[str],
    ) -> None:
        """`other_stages` are the names of the parameters that other ranks of a pipeline load."""
        self._optimizer = optimizer
        self._reader = reader
        self._masters = {stored_name(key): param.master for key, param in sharded.params.items()}
        own_groups = _names_in_groups(optimizer, sharded)
        own_names = [name for names in own_groups for name in names]
        if saved is None:
            check_fit(["it holds no optimizer"], "optimizer", _ADVICE)
        assert saved is not None

        with parsing(reader.state_file):
            self._rest = reader.read_all({key: saved[key] for key in saved if key != "state"})
            groups = self._rest["param_groups"]
            aliases = self._aliases(groups, own_names)
            saved_groups = []
            for group in groups:
                names = [aliases.get(str(name), str(name)) for name in group["params"]]
                saved_groups.append([name for name in names if name not in other_stages])
            state = {aliases.get(name, name): value for name, value in saved["state"].items()}
        problems = self._wrong_kind(groups) or _wrong_groups(saved_groups, own_groups)
        check_fit(problems, "optimizer", _ADVICE)

        # `load_state_dict` wants indices in place of the names.
        indices = {name: index for index, name in enumerate(own_names)}
        self._rest["param_groups"] = [
            _merge_options(own, group) | {"params": [indices[name] for name in names]}
            for own, group, names in zip(optimizer.param_groups, groups, own_groups, strict=True)
        ]
        self._state: dict[Any, Any] = {}
        for name, value in state.items():
            if name in indices:
                prepare = partial(self._prepare, name, problems)
                self._state[indices[name]] = replace(value, Item, prepare)
            elif name not in other_stages:  # State of the optimizer as a whole.
                self._state[name] = reader.read_all(value)
        check_fit(problems, "optimizer", _ADVICE)

    def _aliases(self, groups: list[dict[str, Any]], own_names: list[str]) -> dict[Any, str]:
        """Map what a checkpoint may call each parameter to its name in `own_names`."""
        if any(type(name) is int for group in groups for name in group["params"]):
            # `dcp.save` was given a plain `optimizer.state_dict()`, which has only indices.
            return {str(index): name for index, name in enumerate(own_names)}
        # A tied parameter may have been saved under any of its names.
        by_master = {id(self._masters[name]): name for name in own_names}
        return {name: by_master.get(id(master), name) for name, master in self._masters.items()}

    def _wrong_kind(self, groups: list[dict[str, Any]]) -> list[str]:
        own = class_names(self._optimizer)
        saved = self._reader.state.get("optimizer_classes")
        if saved and not set(own) & set(saved):
            return [f"it is for {saved[0]}, not {own[0]}"]
        needed = sorted(_TELLING_OPTIONS & set(self._optimizer.defaults))
        lacking = [name for name in needed if any(name not in group for group in groups)]
        return [f"it is not for {own[0]}, as it has no '{name}'" for name in lacking]

    def _prepare(self, name: str, problems: list[str], item: Item) -> Any:
        """Read a plain value of the parameter `name`, or check a sharded one for `apply`."""
        master = self._masters[name]
        kind = item.kind or _guess_kind(item, master)
        if kind == "plain":
            return self._reader.read(item)
        placements = master.placements
        if kind == "replicated":
            placements = (Replicate(),) * len(placements)
        elif not _can_shard_like(item.shape, master):
            problems.append(f"'{item.key}' has shape {list(item.shape)}, unlike '{name}'")
            return None
        box = _dcp.own_box(item.shape, master.device_mesh, placements)
        self._reader.check_covers(item, box)
        return _UnreadShard(item, box, master, placements)

    def apply(self) -> None:
        """Load the state. The model must have its memory by now."""
        self._optimizer.state.clear()  # There may be no room for the old state beside the new.
        state = replace(self._state, _UnreadShard, self._read_shard)
        self._optimizer.load_state_dict(self._rest | {"state": state})
        guard_optimizer(_unwrapped(self._optimizer))

    def _read_shard(self, unread: _UnreadShard) -> DTensor:
        item = unread.item
        master = unread.master
        device = _dtensor.shard_in(master).device
        shard = torch.empty(unread.box.sizes, dtype=item.dtype, device=device)
        self._reader.read_into(shard, item, unread.box)
        moment = _torchao.new_moment(_unwrapped(self._optimizer), master, item.path[-1])
        if moment is not None:
            codes = self._reader.items.get(_torchao.codes_key(item.key, unread.box))
            _torchao.fill(moment, shard, {} if codes is None else self._reader.read(codes))
            return moment
        layout = (item.shape, item.dtype, unread.placements)
        if layout == (master.shape, master.dtype, master.placements):
            return _dtensor.distribute_like(shard, master)  # The usual case, and far quicker.
        return _dtensor.distribute(shard, master.device_mesh, unread.placements, item.shape)


def _merge_options(own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """One parameter group's options: the saved ones, but for those that describe the process."""
    options = dict(own)
    for name, value in saved.items():
        if name in _LOCAL_OPTIONS:
            continue
        if isinstance(value, torch.Tensor) and isinstance(own.get(name), torch.Tensor):
            value = value.to(own[name].device)  # A learning rate may be a tensor on the GPU.
        options[name] = value
    return options


def _can_shard_like(shape: tuple[int, ...], master: DTensor) -> bool:
    """Whether state of this shape, sharded as `master` is, gives each rank its own elements' state.

    It needs the master's rows. Along another split dimension it may be shorter, as the scales of
    8-bit state are, if each of its elements covers columns of only one rank.
    """
    master_shape = master.shape
    if shape[:1] != master_shape[:1]:
        return False
    for mesh_dim, placement in enumerate(master.placements):
        if isinstance(placement, Shard) and placement.dim != 0:
            if len(shape) != len(master_shape):
                return False
            size = shape[placement.dim]
            master_size = master_shape[placement.dim]
            ranks = master.device_mesh.size(mesh_dim)
            if size != master_size and (size % ranks or master_size % size):
                return False
    return True


def _guess_kind(item: Item, master: DTensor) -> str:
    """Whether an item that `dcp.save` wrote was "split" like its parameter, or "plain"."""
    if item.shape:
        return "split"
    if item.dtype is None or master.ndim or item.path[-1] in _COUNTERS:
        return "plain"
    return "split"  # The moment of a scalar parameter.


def _wrong_groups(saved: list[list[str]], own: list[list[str]]) -> list[str]:
    if len(saved) != len(own):
        return [f"it has {len(saved)} parameter groups, not {len(own)}"]
    problems = []
    for index, (saved_names, own_names) in enumerate(zip(saved, own, strict=True)):
        for name in sorted(set(own_names) - set(saved_names)):
            problems.append(f"'{name}' is missing from group {index}")
        for name in sorted(set(saved_names) - set(own_names)):
            problems.append(f"'{name}' is not in the optimizer's group {index}")
    return problems
