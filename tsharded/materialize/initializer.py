"""Runs a model's own initialisers for a few of its tensors, while the others have no memory."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tsharded._compat import _tensors
from tsharded.hooks.module import state_of
from tsharded.interop import _transformers, adapters
from tsharded.interop.slots import Slot, holding, meta_like, slots_of
from tsharded.pytree import find_tensors

Init = Callable[[nn.Module], object]


class Initializer:
    """The initialisers are those of transformers and PEFT, or else `reset_parameters`."""

    def __init__(self, model: nn.Module, device: torch.device, init: Init | None = None) -> None:
        self._model, self._device, self._init = model, device, init
        self._slots = slots_of(model)
        self._tensors = {slot: slot.get() for slot in self._slots.values()}

    def values(
        self, groups: Sequence[Sequence[torch.Tensor]], seed: int
    ) -> Iterator[dict[int, torch.Tensor]]:
        """For each group of the model's tensors in turn, whole new values by the old ones' ids."""
        paths = {id(self._tensors[slot]): path for path, slot in self._slots.items()}
        blanks = {slot: meta_like(tensor) for slot, tensor in self._tensors.items()}
        with _ungathered(self._model), holding(blanks):
            for group in groups:
                # By name, so that the stages of a pipeline draw what the whole model would.
                name = paths[id(group[0])] if group else ""
                with _seeded(self._device, seed + zlib.crc32(name.encode())):
                    values = self._compute(group)
                yield values
                del values

    def _compute(self, group: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        blanks = {id(tensor): self._blank(tensor) for tensor in group}
        # A tied tensor is set by its first holder alone, as an embedding's is.
        slots = {s: blanks.pop(id(old)) for s, old in self._tensors.items() if id(old) in blanks}
        with holding(slots):
            given = {slot: (slot.get(), _tensors.version(slot.get())) for slot in slots}

            def is_set(slot: Slot) -> bool:
                tensor = slot.get()
                if tensor.is_meta:
                    return False
                if tensor.is_floating_point() or tensor.is_complex():
                    return not tensor.isnan().any()
                return tensor is not given[slot][0] or _tensors.version(tensor) != given[slot][1]

            wanted = {path: slot for path, slot in self._slots.items() if slot in slots}
            with _NoReadOfBlanks(wanted):
                self._visit(self._model, None, {slot.module for slot in slots}, slots, is_set)
            values = {id(self._tensors[s]): s.get().detach() for s in slots if is_set(s)}
        for path, slot in self._slots.items():
            if slot in slots and id(self._tensors[slot]) not in values:
                raise ValueError(
                    f"'{path}' is on the meta device, and nothing gives it values. Build its "
                    "module on a real device, or set it in the `init` of tsharded.initialize. "
                    "For an adapter other than plain LoRA, use a base from from_pretrained."
                )
        return values

    def _visit(
        self,
        module: nn.Module,
        owner: nn.Module | None,
        holders: set[nn.Module],
        slots: dict[Slot, torch.Tensor],
        is_set: Callable[[Slot], bool],
    ) -> bool:
        """Children first, as their parents may overrule them. False if nothing here is wanted."""
        owner = module if _transformers.is_model(module) else owner
        below = [self._visit(child, owner, holders, slots, is_set) for child in module.children()]
        if not (module in holders or any(below)):
            return False
        if owner is not None:
            _transformers.initializer(owner)(module)
        if owner is None or not all(is_set(slot) for slot in slots if slot.module is module):
            for name in ("reset_parameters", "_reset_parameters"):
                if hasattr(type(module), name):
                    getattr(module, name)()
        adapters.reset_adapter(module, self._model)
        if self._init is not None:
            self._init(module)
        return True

    def _blank(self, like: torch.Tensor) -> torch.Tensor:
        inexact = like.is_floating_point() or like.is_complex()
        value = torch.nan if inexact else 0
        return torch.full(like.shape, value, dtype=like.dtype, device=self._device)


class _NoReadOfBlanks(TorchFunctionMode):
    """Refuses `weight.mul_(other)` where `other` is on the meta device, which torch would skip."""

    def __init__(self, wanted: dict[str, Slot]) -> None:
        super().__init__()
        self._wanted = wanted

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        in_place = name.endswith("_") and not name.endswith("__")
        writes = in_place or name == "__setitem__" or name.startswith("__i")
        target = next(iter((*args, *kwargs.values())), None)
        if writes and isinstance(target, torch.Tensor) and not target.is_meta:  # noqa: SIM102
            if any(tensor.is_meta for tensor in find_tensors((args, kwargs))):
                raise ValueError(
                    f"an initialiser computes {self._name_of(target)} from a tensor that has "
                    "no values meanwhile, since tsharded fills one unit at a time, and buffers "
                    "apart. Build that module on a real device."
                )
        return func(*args, **kwargs)

    def _name_of(self, target: torch.Tensor) -> str:
        for path, slot in self._wanted.items():
            if _tensors.storage_id(slot.get()) == _tensors.storage_id(target):
                return f"'{path}'"
        return f"a tensor of shape {list(target.shape)}"


def buffer_values(
    model: nn.Module,
    buffers: Sequence[torch.Tensor],
    device: torch.device,
    seed: int,
    init: Init | None = None,
) -> dict[torch.Tensor, torch.Tensor]:
    """Computed on the CPU, as `from_pretrained` does: a GPU rounds powers and sines otherwise."""
    (values,) = Initializer(model, torch.device("cpu"), init).values([buffers], seed)
    return {buffer: values[id(buffer)].to(device) for buffer in buffers}


class _NoCall:
    """Takes the place of a unit's `Call`, so that its modules run on whatever they hold."""

    end = 0

    def watch(self, tensors: object) -> None:
        """No backward follows."""

    def tie_lent(self, output: Any) -> Any:
        return output


@contextmanager
def _ungathered(model: nn.Module) -> Iterator[None]:
    """An initialiser may call a module, as reading a parametrized weight does."""
    entries = filter(None, map(state_of, model.modules()))
    with ExitStack() as stack:
        for unit in dict.fromkeys(unit for entry in entries for unit in entry.needs):
            unit.install(_NoCall(), masters := list(unit.masters))
            stack.callback(unit.uninstall, masters)
        yield


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []), torch.device(device):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
