"""Runs a model's own initialisers for a few of its tensors, while the others have no memory."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from tsharded.runtime.unit import UnitUser

Init = Callable[[nn.Module], object]


class Initializer:
    """Computes first values for some of a model's tensors, and leaves the model as it was.

    The initialisers are those of transformers and PEFT, or else `reset_parameters`. They work on
    whole modules, so the tensors that are not wanted are swapped for meta tensors meanwhile.
    """

    def __init__(self, model: nn.Module, device: torch.device, init: Init | None = None) -> None:
        self._model = model
        self._device = device
        self._init = init
        self._slots = slots_of(model)
        self._tensors = {slot: slot.get() for slot in self._slots.values()}

    def values(
        self, groups: Sequence[Sequence[torch.Tensor]], seed: int
    ) -> Iterator[dict[int, torch.Tensor]]:
        """Yield new, full values for each group of tensors in turn, by the old tensors' ids."""
        paths = {id(self._tensors[slot]): path for path, slot in self._slots.items()}
        metas = {slot: meta_like(tensor) for slot, tensor in self._tensors.items()}
        with _ungathered(self._model), holding(metas):
            for group in groups:
                # Seed by name, so that a pipeline's stages draw what the whole model would.
                name = paths[id(group[0])] if group else ""
                with _seeded(self._device, seed + zlib.crc32(name.encode())):
                    values = self._compute(group)
                yield values
                del values  # Or it would stay in memory while the next group is computed.

    def _compute(self, group: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        # A tied tensor is set by its first holder alone, as an embedding's is.
        unclaimed = {id(tensor) for tensor in group}
        blanks = {}
        for slot, tensor in self._tensors.items():
            if id(tensor) in unclaimed:
                unclaimed.remove(id(tensor))
                blanks[slot] = self._blank(tensor)
        paths = {path: slot for path, slot in self._slots.items() if slot in blanks}

        values = {}
        with holding(blanks):
            wanted = _Wanted(blanks)
            with _NoReadOfMeta(paths):
                self._visit(self._model, None, wanted)
            for path, slot in paths.items():
                if not wanted.is_set(slot):
                    raise ValueError(
                        f"'{path}' is on the meta device, and nothing gives it values. Build its "
                        "module on a real device, or set it in the `init` of tsharded.initialize. "
                        "For an adapter other than plain LoRA, use a base from from_pretrained."
                    )
                values[id(self._tensors[slot])] = slot.get().detach()
        return values

    def _visit(self, module: nn.Module, owner: nn.Module | None, wanted: "_Wanted") -> bool:
        """Run the initialisers of `module`, and return whether it or any below has a wanted tensor.

        Children go first, as their parents may overrule them. `owner` is the nearest transformers
        model above, which has the initialiser for all of its modules.
        """
        if _transformers.is_model(module):
            owner = module
        wanted_below = [self._visit(child, owner, wanted) for child in module.children()]
        if module not in wanted.modules and not any(wanted_below):
            return False
        if owner is not None:
            _transformers.initializer(owner)(module)
        if owner is None or not wanted.all_set_in(module):
            for name in ("reset_parameters", "_reset_parameters"):
                if hasattr(type(module), name):
                    getattr(module, name)()
        adapters.reset_adapter(module, self._model)
        if self._init is not None:
            self._init(module)
        return True

    def _blank(self, like: torch.Tensor) -> torch.Tensor:
        """A full tensor for an initialiser to fill. A NaN that is left in it shows a gap."""
        value = torch.nan if _can_hold_nan(like) else 0
        return torch.full(like.shape, value, dtype=like.dtype, device=self._device)


class _Wanted:
    """The slots that hold a blank just now, and whether an initialiser has set each since."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        self._blanks = {slot: (slot.get(), _tensors.version(slot.get())) for slot in slots}
        self.modules = {slot.module for slot in self._blanks}

    def is_set(self, slot: Slot) -> bool:
        tensor = slot.get()
        if tensor.is_meta:
            return False
        if _can_hold_nan(tensor):
            return not tensor.isnan().any()
        blank, version = self._blanks[slot]
        return tensor is not blank or _tensors.version(tensor) != version

    def all_set_in(self, module: nn.Module) -> bool:
        return all(self.is_set(slot) for slot in self._blanks if slot.module is module)


def _can_hold_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _NoReadOfMeta(TorchFunctionMode):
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
    """Compute `buffers` on the CPU, as `from_pretrained` does. A GPU would round differently."""
    (values,) = Initializer(model, torch.device("cpu"), init).values([buffers], seed)
    return {buffer: values[id(buffer)].to(device) for buffer in buffers}


@contextmanager
def _ungathered(model: nn.Module) -> Iterator[None]:
    """An initialiser may call a module, as reading a parametrized weight does."""
    entries = filter(None, map(state_of, model.modules()))
    with ExitStack() as stack:
        for unit in dict.fromkeys(unit for entry in entries for unit in entry.needs):
            unit.install(UnitUser(), masters := list(unit.masters))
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
