"""`shard(weights=...)`: each rank fills its own rows from a pretrained model's files."""

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from tsharded._compat import _tensors
from tsharded.checkpoint.state_dict import ShardedStateDict
from tsharded.comm.mesh import ShardMesh, own_rows
from tsharded.desync import slow_work_then_barrier
from tsharded.hosts.group import HostGroup
from tsharded.interop import _transformers, adapters
from tsharded.interop.slots import slots_of
from tsharded.materialize.buffers import compute_buffers
from tsharded.materialize.initialize import give_first_values
from tsharded.params.buffers import replace_buffers
from tsharded.pretrained import ties
from tsharded.pretrained.hub import weight_files
from tsharded.pretrained.safetensors_io import ALL, Stored, list_tensors


@dataclass(frozen=True, eq=False)
class _Converted:
    """A tensor that the files hold in another form, such as one expert at a time."""

    recipe: _transformers.Recipe
    stored: dict[str, Stored]
    name: str
    like: torch.Tensor

    def read(self, rows: slice) -> torch.Tensor:
        if self.like.ndim and not len(self.like[rows]):
            return torch.empty_like(self.like[rows], device="cpu")
        convert = partial(self.recipe.convert, lambda name: self.stored[name].read(ALL))
        if self.recipe.stacks_rows:
            return convert(rows)[self.name]
        whole = convert(ALL)[self.name]
        return whole[rows] if whole.ndim else whole


class Pretrained:
    """Files that are checked against an unsharded model, and fill it once it is sharded."""

    def __init__(self, model: nn.Module, source: str | os.PathLike[str], mesh: ShardMesh) -> None:
        """Every rank must call this. It changes nothing."""
        self._model, self._base, self._mesh = model, adapters.base_of(model), mesh
        self._source, self._hosts = source, HostGroup(mesh, "in tsharded.shard")
        saved = self._base.state_dict(keep_vars=True)
        self._slots = {key: slot for key, slot in slots_of(self._base).items() if key in saved}
        self._names = adapters.plain_keys(self._base, self._slots)
        # A module that PEFT trains whole is a copy. The first key with a name is the original's.
        self._originals = {name: self._slots[key] for key, name in reversed(self._names.items())}
        self._originals = dict(reversed(self._originals.items()))

        self._hosts.run_all(self._open)
        groups = ties.tie_groups(self._originals, _transformers.declared_ties(self._base))
        self._sources = ties.choose_sources(groups, self._values, self._same)
        self._hosts.run_all(self._check)

    def _open(self) -> None:
        self._folder, files = weight_files(self._source)
        stored = list_tensors(files)
        own = {name: slot.get() for name, slot in self._originals.items()}
        # A pipeline's last stage has a head, but not the embedding that it is stored as.
        declared = _transformers.declared_ties(self._base)
        cut = {
            name: leader for name, leader in declared.items() if name in own and leader not in own
        }
        own |= {leader: own[name] for name, leader in cut.items()}
        self._naming = _transformers.Naming(self._base, own)
        self._values: dict[str, Stored | _Converted] = {}
        self._unused: list[str] = []
        for recipe in self._naming.recipes(stored):
            if recipe.first not in own:
                if not _transformers.may_be_unused(self._base, recipe.first):
                    self._unused += recipe.sources
            elif recipe.converter is None:
                self._values[recipe.first] = stored[next(iter(recipe.sources))]
            else:
                try:
                    likes = recipe.convert(lambda name: stored[name].like, ALL)
                except (RuntimeError, ValueError, KeyError) as error:
                    raise self._misfit(
                        [f"the parts of '{recipe.first}' do not fit: {error}"]
                    ) from error
                self._values |= {k: _Converted(recipe, stored, k, v) for k, v in likes.items()}
        for name, leader in cut.items():
            if leader in self._values:
                self._values.setdefault(name, self._values[leader])

    def _same(self, first: str, second: str) -> bool:
        one, other = self._values[first], self._values[second]
        if one.like.shape != other.like.shape:
            return False
        rows = self._rows(one.like)
        return all(
            self._hosts.run_and_gather(lambda: torch.equal(one.read(rows), other.read(rows)))
        )

    def _rows(self, like: torch.Tensor) -> slice:
        return (
            own_rows(len(like), self._mesh.shard.rank, self._mesh.shard.size) if like.ndim else ALL
        )

    def _check(self) -> None:
        if problems := list(self._problems()):
            raise self._misfit(problems)

    def _problems(self) -> Iterator[str]:
        # In a model that is otherwise on the meta device, values were put there on purpose.
        on_meta = any(param.is_meta for param in self._base.parameters())
        by_slot: dict[object, str] = {}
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
            elif (other := by_slot.setdefault(slot, source)) != source:
                yield f"'{other}' and '{name}' are one module's, but their values differ"

    def _misfit(self, problems: list[str]) -> ValueError:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        return ValueError(
            f"weights={os.fspath(self._source)!r} does not fit the model: "
            f"{'; '.join(problems[:5])}{more}. Build the model from the config that came with "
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
            if self._slots[key].is_parameter and not own.requires_grad and name in self._sources:
                dtype = self._values[self._sources[name]].like.dtype
                if own.is_meta and own.dtype == torch.float32 and dtype.itemsize == 2:
                    own.data = own.data.to(dtype)

    def fill(self) -> None:
        """After sharding."""
        self._hosts.run_all(self._read)
        with slow_work_then_barrier(self._mesh, "in tsharded.shard"):
            compute_buffers(self._model, self._mesh.device)
            tensors = (*self._model.parameters(), *self._model.buffers())
            if rest := [tensor for tensor in tensors if tensor.is_meta]:  # Such as adapters.
                give_first_values(self._model, rest, self._mesh)
        if self._unused and self._hosts.rank == 0:
            more = f" and {len(self._unused) - 1} more" if self._unused[1:] else ""
            warnings.warn(
                f"weights={os.fspath(self._source)!r} holds '{self._unused[0]}'{more}, which the "
                "model has no place for.",
                stacklevel=4,
            )

    @torch.no_grad()
    def _read(self) -> None:
        params = {id(p.master): p for p in ShardedStateDict(self._model, "shard").params.values()}
        values = {
            self._slots[key].get(): self._values[self._sources[name]]
            for key, name in self._names.items()
            if name in self._sources
        }
        buffers = {}
        for own, value in values.items():
            if (param := params.get(id(own))) is not None:
                rows, *others = param.global_slices or (ALL,)
                part = value.read(rows)
                param.replace_shard(part[(ALL, *others)] if others else part)
                param.orig_dtype = value.like.dtype if own.requires_grad else own.dtype
            elif own.is_meta or not _tensors.is_plain(own):
                buffers[own] = value.read(ALL).to(self._mesh.device, own.dtype, copy=True)
            else:
                own.copy_(value.read(ALL))
        replace_buffers(self._model, buffers)
        self._naming.remember()
        if _transformers.is_model(self._base):
            _transformers.adopt_settings(self._base, os.fspath(self._source), self._folder)


def _is_wide(tensor: torch.Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1
