"""`export`: writes a sharded model as a folder that `from_pretrained` opens."""

import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from tsharded.checkpoint.pipeline import LocalStages, as_module
from tsharded.checkpoint.state_dict import meet_all_stages
from tsharded.desync import report_progress
from tsharded.hooks.compile import sees_through_wrappers
from tsharded.hosts.group import HostGroup
from tsharded.interop import _transformers, adapters
from tsharded.pretrained import custom_export
from tsharded.pretrained.export_tensors import LazyFullTensor, LazyState, check_dtype, whole_model
from tsharded.pretrained.hub import TOKENIZER_FILES, tokenizer_files
from tsharded.pretrained.safetensors_io import ALL, Writer
from tsharded.pretrained.staging import MERGED, publish, staging_folder

FILE_BYTES = 2 * 10**9

State = dict[str, torch.Tensor]


class _Batch(NamedTuple):
    """Tensors that are gathered together, because the files hold them in another form."""

    keys: list[str]
    to_stored: Callable[[State], State]


@sees_through_wrappers
def export(
    path: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    *,
    dtype: torch.dtype | None = None,
    tokenizer: Any = None,
    merge: bool = False,
) -> None:
    """Write the weights to the folder `path` as safetensors. Every rank must call this.

    A transformers model also gets its config and tokenizer, so `from_pretrained` opens the folder.
    Of a PEFT model, the adapter is written. Rank 0 does the writing, one tensor at a time. The
    folder's files are replaced only once all the new ones are whole.

    Args:
        model: Or, of a pipeline, a list of this rank's stages.
        dtype: Of floating parameters. By default, each has the dtype that it arrived in.
        tokenizer: Or a processor. By default the one that came with the weights, unless the folder
            has one already.
        merge: Write a PEFT model's base with the adapter added in. The model is not changed.
    """
    check_dtype(dtype)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer is a {type(tokenizer).__name__}, which has no save_pretrained.")
    folder = Path(path)
    local_stages = as_module(model)
    mesh = meet_all_stages(local_stages, "export")
    hosts = HostGroup(mesh, "in tsharded.export")
    tensors = whole_model(local_stages, mesh, "export", dtype, merge)
    module = local_stages.stages[0] if isinstance(local_stages, LocalStages) else local_stages
    base = adapters.base_of(module)
    written = base if merge else module
    # The stages of a pipeline may be of different classes, so rank 0 chooses.
    write = hosts.all_gather_object(_choose_writer(written, merge))[0]

    is_adapter = adapters.has_adapters(module) and not merge
    with ExitStack() as cleanup:  # It is empty on all ranks but rank 0.
        try:
            staging = hosts.run_on_rank0(
                lambda: cleanup.enter_context(staging_folder(folder, is_adapter))
            )
            write(written, tensors, staging, hosts)
            hosts.run_on_rank0(partial(_add_tokenizer, base, tokenizer, staging, folder))
            if merge:
                hosts.run_on_rank0((staging / MERGED).touch)
            hosts.run_on_rank0(partial(publish, staging, folder))
            # Unlock before any rank returns, since it may export to this folder next.
            hosts.run_on_rank0(cleanup.close)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise OSError(f"could not export the model to {folder}: {error}") from error


def _choose_writer(
    model: nn.Module, merged: bool
) -> Callable[[nn.Module, LazyState, Path, HostGroup], None]:
    """Stream the tensors, unless the model has a `save_pretrained` that does something else."""
    if not hasattr(model, "save_pretrained"):
        return _stream
    if not merged and adapters.saves_only_adapters(model):
        return custom_export.save_adapter
    if _transformers.saves_as_usual(model) or (merged and _transformers.is_model(model)):
        return _stream
    return custom_export.save_model


def _stream(model: nn.Module, tensors: LazyState, staging: Path, hosts: HostGroup) -> None:
    """Write the safetensors files ourselves, with only one batch of tensors gathered at a time."""
    writer: Writer  # Only rank 0 has these two.
    batches: list[_Batch]

    def start() -> list[list[str]]:
        nonlocal writer, batches
        writer, batches = _lay_out(model, tensors, staging)
        return [batch.keys for batch in batches]

    def write(index: int, state: State) -> None:
        for name, tensor in batches[index].to_stored(state).items():
            writer.write(name, tensor)
            report_progress()

    for index, keys in enumerate(hosts.run_on_rank0(start)):
        # No variable holds the batch, or it would stay in memory while the next is gathered.
        hosts.run_on_rank0(partial(write, index, {key: tensors[key].gather() for key in keys}))
    hosts.run_on_rank0(lambda: writer.check_complete())


def _lay_out(model: nn.Module, tensors: LazyState, staging: Path) -> tuple[Writer, list[_Batch]]:
    """Write the config and the files' headers, and decide which tensors are gathered together."""
    likes = {key: tensors[key].like for key in _keys_to_write(model, tensors)}
    batches = [_Batch([key], dict) for key in likes]
    if not _transformers.is_model(model):
        # Only transformers' loader knows how to read several files.
        return Writer(staging, likes, math.inf), batches
    likes, batches = _in_stored_form(model, likes) or (likes, batches)
    _save_settings(model, tensors, staging)
    return Writer(staging, likes, FILE_BYTES), batches


def _keys_to_write(model: nn.Module, tensors: LazyState) -> list[str]:
    """Leave out all but one name of a tied weight, since safetensors stores no ties."""
    if not _transformers.is_model(model):
        first_keys: dict[LazyFullTensor, str] = {}
        for key, lazy in tensors.items():
            first_keys.setdefault(lazy, key)
        return list(first_keys.values())
    # transformers restores only the ties that the model declares. Others are written twice.
    leaders = _transformers.declared_ties(model)
    keys = []
    for key, lazy in tensors.items():
        is_follower = key in leaders and tensors.get(leaders[key]) is lazy
        if not is_follower and not _transformers.is_never_saved(model, key):
            keys.append(key)
    return keys


def _in_stored_form(model: nn.Module, likes: State) -> tuple[State, list[_Batch]] | None:
    """Convert to the names and shapes of the architecture's files, which other programs expect.

    Converting back shows which keys belong together. If that does not give the model's tensors
    again, the result is None, and the model's own names are used: `from_pretrained` takes both.
    """
    stored = _transformers.as_in_files(model, dict(likes))
    batches = []
    converted_back: State = {}
    for conversion in _transformers.Naming(model, likes).conversions(stored):
        if conversion.converter is None:
            name = next(iter(conversion.sources))
            made = {conversion.first: stored[name]}
            batches.append(_Batch([conversion.first], partial(_rename, name)))
        else:
            made = conversion.convert(stored.__getitem__, ALL)
            batches.append(_Batch(list(made), partial(_transformers.as_in_files, model)))
        converted_back |= made
    return (stored, batches) if _shapes(converted_back) == _shapes(likes) else None


def _rename(name: str, state: State) -> State:
    (tensor,) = state.values()
    return {name: tensor}


def _shapes(state: State) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in state.items()}


def _save_settings(model: nn.Module, tensors: LazyState, staging: Path) -> None:
    """Write the config, with the dtype and the ties that the exported weights have."""
    elements: Counter[torch.dtype] = Counter()
    for lazy in set(tensors.values()):
        if lazy.is_parameter and lazy.like.is_floating_point():
            elements[lazy.like.dtype] += lazy.like.numel()
    main_dtype = max(elements, key=elements.__getitem__, default=None)
    # Merging an adapter into the embedding or the head unties them.
    ties = _transformers.declared_ties(model)
    untied = bool(ties) and all(
        tensors.get(follower) is not tensors.get(leader) for follower, leader in ties.items()
    )
    _transformers.save_settings(model, staging, main_dtype, untied)


def _add_tokenizer(base: nn.Module, tokenizer: Any, staging: Path, folder: Path) -> None:
    """Save `tokenizer`. Without one, copy the pretrained model's, unless `folder` has its own."""
    if tokenizer is not None:
        tokenizer.save_pretrained(staging)
        return
    has_tokenizer = any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)
    if _transformers.is_model(base) and not has_tokenizer:
        for file in tokenizer_files(str(base.name_or_path)):
            shutil.copyfile(file, staging / file.name)
