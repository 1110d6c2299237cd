"""`shard(weights=...)`: each rank fills its own rows from a pretrained model's files."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from tsharded._compat import _tensors
from tsharded.checkpoint.errors import summarize
from tsharded.comm.mesh import ShardMesh, own_rows
from tsharded.desync import slow_work_then_barrier
from tsharded.hooks.idle import idle_units
from tsharded.hosts.group import HostGroup
from tsharded.interop import _transformers, adapters
from tsharded.interop.slots import Slot, slots_of
from tsharded.materialize.buffers import compute_buffers
from tsharded.materialize.initialize import give_first_values
from tsharded.params.buffers import replace_buffers
from tsharded.pretrained import ties
from tsharded.pretrained.hub import weight_files
from tsharded.pretrained.safetensors_io import ALL, StoredTensor, list_tensors


@dataclass(frozen=True, eq=False)
class _Converted:
    """A tensor that the files hold in another form, such as one expert at a time."""

    conversion: _transformers.Conversion
    stored: dict[str, StoredTensor]
    name: str
    like: torch.Tensor

    def read(self, rows: slice) -> torch.Tensor:
        if self.like.ndim and len(self.like[rows]) == 0:
            return torch.empty_like(self.like[rows], device="cpu")
        convert = partial(self.conversion.convert, lambda name: self.stored[name].read(ALL))
        if self.conversion.stacks_rows:
            return convert(rows)[self.name]
        full = convert(ALL)[self.name]
        return full[rows] if full.ndim else full


class Pretrained:
    """A pretrained model's files. They are checked against a model, and fill it once it is sharded.

    A *key* is from the model's state dict, with whatever PEFT has added to it. A *name* is what the
    plain model calls that tensor. Its *source* is the name that it is read from: a tied one's, if
    the files lack its own.
    """

    def __init__(self, model: nn.Module, weights: str | os.PathLike[str], mesh: ShardMesh) -> None:
        """Check the files against the unsharded model, and change nothing. All ranks call this."""
        self._model = model
        self._base = adapters.base_of(model)
        self._mesh = mesh
        self._weights = weights
        self._hosts = HostGroup(mesh, "in tsharded.shard")
        saved = self._base.state_dict(keep_vars=True)
        self._slots = {key: slot for key, slot in slots_of(self._base).items() if key in saved}
        self._names = adapters.plain_keys(self._base, self._slots)
        # A module that PEFT trains whole is a copy. The first key with a name is the original's.
        self._originals: dict[str, Slot] = {}
        for key, name in self._names.items():
            self._originals.setdefault(name, self._slots[key])

        self._hosts.run_all(self._open)
        groups = ties.tie_groups(self._originals, _transformers.declared_ties(self._base))
        self._sources = ties.choose_sources(groups, self._values, self._same)
        self._hosts.run_all(self._check)

    def _open(self) -> None:
        """Find the files, and work out which of their tensors make each of the model's."""
        self._folder, files = weight_files(self._weights)
        stored = list_tensors(files)
        own = {name: slot.get() for name, slot in self._originals.items()}
        # A pipeline's last stage has a head, but not the embedding that it is stored as.
        declared = _transformers.declared_ties(self._base)
        cut_ties = {
            name: leader for name, leader in declared.items() if name in own and leader not in own
        }
        own |= {leader: own[name] for name, leader in cut_ties.items()}
        self._naming = _transformers.Naming(self._base, own)
        self._values: dict[str, StoredTensor | _Converted] = {}
        self._unused: list[str] = []
        for conversion in self._naming.conversions(stored):
            if conversion.first not in own:
                if not _transformers.may_be_unused(self._base, conversion.first):
                    self._unused += conversion.sources
            elif conversion.converter is None:
                self._values[conversion.first] = stored[next(iter(conversion.sources))]
            else:
                try:
                    likes = conversion.convert(lambda name: stored[name].like, ALL)
                except (RuntimeError, ValueError, KeyError) as error:
                    problem = f"the parts of '{conversion.first}' do not fit: {error}"
                    raise self._misfit([problem]) from error
                for name, like in likes.items():
                    self._values[name] = _Converted(conversion, stored, name, like)
        for name, leader in cut_ties.items():
            if leader in self._values:
                self._values.setdefault(name, self._values[leader])

    def _same(self, first: str, second: str) -> bool:
        """Whether two stored tensors are equal. Each rank compares its own rows."""
        one = self._values[first]
        other = self._values[second]
        if one.like.shape != other.like.shape:
            return False
        rows = ALL
        if one.like.ndim:
            rows = own_rows(len(one.like), self._mesh.shard.rank, self._mesh.shard.size)
        equal = self._hosts.run_and_gather(lambda: torch.equal(one.read(rows), other.read(rows)))
        return all(equal)

    def _check(self) -> None:
        for name in self._unused:
            if ".quant_state.bitsandbytes__" in name:
                raise ValueError(
                    f"weights={os.fspath(self._weights)!r} was quantized by bitsandbytes, as "
                    f"'{name}' shows. Use the original model's files, which "
                    "Precision(frozen='nf4') quantizes as they are loaded."
                )
        problems = list(self._problems())
        if problems:
            raise self._misfit(problems)

    def _problems(self) -> Iterator[str]:
        # In a model that is otherwise on the meta device, values were put there on purpose.
        on_meta = any(param.is_meta for param in self._base.parameters())
        source_by_slot: dict[Slot, str] = {}
        for name, slot in self._originals.items():
            own = slot.get()
            if name not in self._sources:
                kept = not own.is_meta and (on_meta or not slot.is_parameter)
                optional = _transformers.may_be_missing(self._base, name)
                if not (kept or optional or slot.name == "num_batches_tracked"):
                    yield f"'{name}' is missing"
                continue
            source = self._sources[name]
            like = self._values[source].like
            if like.shape != own.shape:
                yield f"'{name}' has shape {list(like.shape)}, not {list(own.shape)}"
            elif slot.is_parameter and _is_wide(own) != _is_wide(like):
                yield f"'{name}' is {like.dtype}, not {own.dtype}, so one of them is quantized"
            elif source_by_slot.setdefault(slot, source) != source:
                other = source_by_slot[slot]
                yield f"'{other}' and '{name}' are one module's, but their values differ"

    def _misfit(self, problems: list[str]) -> ValueError:
        return ValueError(
            f"weights={os.fspath(self._weights)!r} does not fit the model: "
            f"{summarize(problems)}. Build the model from the config that came with "
            "them. To train a new part, such as a head, build that part on a real device."
        )

    def adapt_model(self) -> None:
        """Before sharding: tie as the files do, and keep frozen weights as narrow as they are."""
        ties.retie(self._originals, self._sources)
        declared = _transformers.declared_ties(self._base)
        for follower, leader in list(declared.items()):
            if self._sources.get(follower) != self._sources.get(leader):
                del declared[follower]
        for key, name in self._names.items():
            own = self._slots[key].get()
            is_frozen = self._slots[key].is_parameter and not own.requires_grad
            if is_frozen and name in self._sources:
                dtype = self._values[self._sources[name]].like.dtype
                if own.is_meta and own.dtype == torch.float32 and dtype.itemsize == 2:
                    own.data = own.data.to(dtype)

    def fill(self) -> None:
        """After sharding: read this rank's rows, and initialise what the files do not hold."""
        self._hosts.run_all(self._read)
        with slow_work_then_barrier(self._mesh, "in tsharded.shard"):
            compute_buffers(self._model, self._mesh.device)
            tensors = (*self._model.parameters(), *self._model.buffers())
            rest = [tensor for tensor in tensors if tensor.is_meta]  # Such as adapters.
            if rest:
                give_first_values(self._model, rest, self._mesh)
        if self._unused and self._hosts.rank == 0:
            more = f" and {len(self._unused) - 1} more" if len(self._unused) > 1 else ""
            warnings.warn(
                f"weights={os.fspath(self._weights)!r} holds '{self._unused[0]}'{more}, which the "
                "model has no place for.",
                stacklevel=4,
            )

    @torch.no_grad()
    def _read(self) -> None:
        _, units = idle_units(self._model, "shard")
        params = {id(param.master): param for unit in units for param in unit.params}
        values = {
            self._slots[key].get(): self._values[self._sources[name]]
            for key, name in self._names.items()
            if name in self._sources
        }
        buffers = {}
        for own, value in values.items():
            param = params.get(id(own))
            if param is not None:
                # Only rows can be read apart. Any columns are cut out afterwards.
                rows, *columns = param.source_slices or (ALL,)
                part = value.read(rows)
                param.replace_shard(param.shard_from(part[(ALL, *columns)] if columns else part))
                param.orig_dtype = value.like.dtype if own.requires_grad else own.dtype
            elif own.is_meta or not _tensors.is_plain(own):
                buffers[own] = value.read(ALL).to(self._mesh.device, own.dtype, copy=True)
            else:
                own.copy_(value.read(ALL))
        replace_buffers(self._model, buffers)
        self._naming.remember()
        if _transformers.is_model(self._base):
            _transformers.adopt_settings(self._base, os.fspath(self._weights), self._folder)


def _is_wide(tensor: torch.Tensor) -> bool:
    """Whether it has floats of 16 bits or more, and so is not quantized."""
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1
