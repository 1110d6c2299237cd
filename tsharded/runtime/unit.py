"""A unit: parameters that are all-gathered and freed together, and the modules that hold them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar, cast

import torch
from torch.distributed.tensor import DTensor

from tsharded._compat import _autograd, _dtensor, _modules, _tensors
from tsharded.comm.mesh import ShardMesh
from tsharded.params.param import ShardedParam
from tsharded.runtime.all_gather import PlainFormat
from tsharded.runtime.formats import GatherLayout, ParamFormat
from tsharded.runtime.identity import IdentitySnapshot
from tsharded.runtime.transfer import GatherTransfer, GradTransfer
from tsharded.weights.write_back import WriteBack

Output = TypeVar("Output")


class UnitUser:
    """Whoever has put tensors into a unit's modules, so that a call of those need not gather.

    That is a `UnitCall` (hooks/autograd.py). This base class itself serves code that shows the
    modules other tensors for a while, and wants nothing done around their calls.
    """

    layout: GatherLayout | None = None
    write_back: WriteBack | None = None
    in_forward = False

    def register_pre_backward(self, tensors: Iterable[torch.Tensor]) -> None:
        """A module of the unit has returned `tensors`."""

    def force_reduction_if_manual(self, output: Output) -> Output:
        """A module of the unit is about to return `output` to the user."""
        return output


class _Installed(NamedTuple):
    user: UnitUser | None  # None for the masters.
    tensors: Sequence[torch.Tensor]
    shown: Sequence[torch.Tensor]  # The same, with a DTensor around tensor parallelism's parts.


class Unit:
    """It describes its own data path: a mesh, a format for each parameter, and two chains."""

    def __init__(
        self,
        index: int,
        path: str,
        params: Sequence[ShardedParam],
        mesh: ShardMesh,
        gather: Sequence[GatherTransfer],
        reduce: Sequence[GradTransfer],
        whole: "Unit | None" = None,
    ) -> None:
        """A unit with a `whole` gathers only some of its experts: see params/dealt.py.

        It then serves the calls of their module, and `whole` serves everything else.
        """
        self._whole = whole
        self._dealt: Unit | None = None
        self.index = index
        self.path = path  # Of its module. Empty for the root.
        self.params = tuple(params)
        self.mesh = mesh
        self.gather = tuple(gather)
        self.reduce = tuple(reduce)

        # `tsharded.gathered` always gets plain tensors. The unit's own calls may get other formats.
        plain = [PlainFormat()] * len(params)
        self.plain_layout = GatherLayout(index, path, params, plain, mesh, is_plain=True)
        self.compute_layout = self.plain_layout
        self.masters = self.plain_layout.masters

        self.sends_directly = mesh.shard.size > 1 and any(param.direct for param in params)
        self.much_tied = {p for p in params if len(p.places) > 2 and p.dtype.is_floating_point}

        self.user: UnitUser | None = None  # Whose tensors the modules hold now.
        places = [(*place, index) for index, param in enumerate(params) for place in param.places]
        self._bindings = _modules.ParamBindings(places)
        self._tp_specs = {index: param.split for index, param in enumerate(params) if param.split}
        self._tp_writes_checked = False
        # A stack, since calls nest: a backward may run inside `gathered`, or inside a forward.
        self._installed = [_Installed(None, self.masters, self.masters)]
        if whole is not None:
            whole._dealt = self
            self._installed = whole._installed  # Both put their tensors into the same modules.
        self._show_innermost()

        self._trainable: dict[ShardedParam, torch.Tensor] = {}
        self._checked_flags: list[bool] = []
        self._checked_shards = IdentitySnapshot()

    @property
    def whole(self) -> "Unit":
        """The unit that gathers all rows of these masters. Usually it is this one."""
        return self._whole or self

    @property
    def for_calls(self) -> "Unit":
        """The unit that a call of these masters' modules gathers. Usually it is this one."""
        return self._dealt or self

    @property
    def shows_whole(self) -> bool:
        """Whether the modules hold all rows now, as they do inside `tsharded.gathered`."""
        return self.user is not None and self.user.layout is self.whole.plain_layout

    def set_formats(self, formats: Mapping[ShardedParam, ParamFormat]) -> None:
        """Give `formats` to those of its parameters that are listed, for the unit's own calls."""
        if any(param in formats for param in self.params):
            pairs = zip(self.params, self.compute_layout.formats, strict=True)
            chosen = [formats.get(param, before) for param, before in pairs]
            self.compute_layout = GatherLayout(
                self.index, self.path, self.params, chosen, self.mesh
            )

    def set_plain_formats(self, formats: Mapping[ShardedParam, ParamFormat]) -> None:
        """Give `formats` to parameters that cannot be gathered in any other, such as encoded ones.

        They also serve `tsharded.gathered`, so they must give modules plain tensors. Call this
        before `set_formats`.
        """
        assert self.compute_layout is self.plain_layout
        if formats:
            pairs = zip(self.params, self.plain_layout.formats, strict=True)
            chosen = [formats.get(param, before) for param, before in pairs]
            self.plain_layout = GatherLayout(
                self.index, self.path, self.params, chosen, self.mesh, is_plain=True
            )
            self.compute_layout = self.plain_layout

    def trainable(self) -> dict[ShardedParam, torch.Tensor]:
        """Return the masters that need a gradient, after checking that all can be gathered."""
        with _tensors.no_torch_function():
            flags = [master.requires_grad for master in self.masters]
            shards = [_dtensor.shard_in(master) for master in self.masters]
            if flags != self._checked_flags or not self._checked_shards.are(shards):
                for param in self.params:
                    param.check_ready()  # This may give a master a new shard.
                self._trainable = {p: p.master for p in self.params if p.master.requires_grad}
                self._checked_flags = flags
                self._checked_shards = IdentitySnapshot(list(map(_dtensor.shard_in, self.masters)))
        return self._trainable

    # What the modules hold

    def install(self, user: UnitUser, tensors: Sequence[torch.Tensor]) -> None:
        """Put `tensors` wherever the modules had the parameters, until `uninstall`."""
        shown = list(tensors)
        for index, spec in self._tp_specs.items():
            if _tensors.is_plain(tensors[index]):  # Any other format sees to the split itself.
                with torch.inference_mode(False), torch.enable_grad():  # For a version counter.
                    shown[index] = spec.wrap(tensors[index])
        self._installed.append(_Installed(user, tensors, shown))
        self._show_innermost()

    def uninstall(self, tensors: Sequence[torch.Tensor]) -> None:
        self._installed[:] = [each for each in self._installed if each.tensors is not tensors]
        self._show_innermost()

    def check_installed(self) -> None:
        """Refuse to go on if the user has replaced a tensor that the modules were given."""
        index = self._bindings.first_not_held(self._installed[-1].shown)
        if index is not None:
            raise RuntimeError(
                f"'{self.params[index].path}' was replaced or removed after tsharded.shard(). "
                "Change the model before sharding it, and load weights in place: with "
                "tsharded.load_full_state_dict, or load_state_dict."
            )

    def show_tp_weights_as(self, cls: type[DTensor]) -> None:
        """Set the class of the installed weights that tensor parallelism has split."""
        _, tensors, shown = self._installed[-1]
        for index in self._tp_specs:
            if shown[index] is not tensors[index]:
                shown[index].__class__ = cls

    def _show_innermost(self) -> None:
        self.user, _, shown = self._installed[-1]
        self._bindings.put(shown)
        other = self._whole or self._dealt
        if other is not None:
            other.user = self.user

    # Writes

    def write_back(self, tensors: Sequence[torch.Tensor], in_pass: bool) -> None:
        """Keep or refuse the writes to installed `tensors`, as their forward or block ends."""
        user, _, shown = next(each for each in self._installed if each.tensors is tensors)
        write_back = cast(WriteBack, cast(UnitUser, user).write_back)
        for index in self._tp_specs:
            if shown[index] is tensors[index]:
                continue
            # A write to a DTensor moves no version counter of the tensor inside it, and one through
            # its `.data` moves none at all. Looking at the values waits for the device, which only
            # `gathered` can afford every time.
            if _tensors.version(shown[index]) or (
                not in_pass and write_back.has_unseen_write(index)
            ):
                write_back.note_write(index)
        write_back.settle()
        if self._tp_specs and in_pass and not self._tp_writes_checked:
            self._tp_writes_checked = True
            write_back.refuse_unseen_writes()

    def master_changed(self, index: int) -> None:
        """Make the installed weights show a write that went to the master itself."""
        users = [each.user for each in self._installed if each.user is not None]
        with _autograd.no_autograd():
            for write_back in dict.fromkeys(user.write_back for user in users):
                if write_back is not None:
                    write_back.master_changed(index)
