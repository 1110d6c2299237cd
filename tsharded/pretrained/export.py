"""A sharded model as a folder that `from_pretrained` opens."""

import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tsharded.checkpoint.pipeline import Parts, as_module
from tsharded.checkpoint.state_dict import ShardedStateDict, convene
from tsharded.desync import report_progress
from tsharded.hooks.compile import sees_through_wrappers
from tsharded.hosts.group import HostGroup
from tsharded.interop import _transformers, adapters
from tsharded.pretrained import custom_export
from tsharded.pretrained.export_tensors import (
    LazyFullTensor,
    merged_wholes,
    of_all_stages,
    wholes_of,
)
from tsharded.pretrained.hub import TOKENIZER_FILES, tokenizer_files
from tsharded.pretrained.safetensors_io import ALL, Writer
from tsharded.pretrained.staging import MERGED, publish, staging_folder

FILE_BYTES = 2 * 10**9

State = dict[str, torch.Tensor]
Batch = tuple[list[str], Callable[[State], State]]  # Keys that are gathered together, and renamed.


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
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype={dtype!r} is not a floating dtype, such as torch.bfloat16.")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer is a {type(tokenizer).__name__}, which has no save_pretrained.")
    parts, folder = as_module(model), Path(path)
    mesh = convene(parts, "export")
    hosts = HostGroup(mesh, "in tsharded.export")
    contents = hosts.run_all(lambda: ShardedStateDict(parts, "export"))
    module: Any = parts.stages[0] if isinstance(parts, Parts) else parts
    if merge and (module is not parts or not adapters.has_adapters(module)):
        raise ValueError("merge=True needs one PEFT model, and this is none.")
    wholes = hosts.run_all(
        lambda: merged_wholes(module, contents, dtype) if merge else wholes_of(contents, dtype)
    )
    if hosts.run_all(lambda: contents.pipeline) is not None:
        wholes = of_all_stages(wholes, mesh)
    base = adapters.base_of(module)
    # The stages of a pipeline may be of different classes, so rank 0 chooses.
    write = hosts.all_gather_object(_choose_writer(base if merge else module, merge))[0]

    is_adapter = adapters.has_adapters(module) and not merge
    with ExitStack() as cleanup:  # It is empty on all ranks but rank 0.
        try:
            staging = hosts.run_on_rank0(
                lambda: cleanup.enter_context(staging_folder(folder, is_adapter))
            )
            write(base if merge else module, wholes, staging, hosts)
            hosts.run_on_rank0(partial(_add_tokenizer, base, tokenizer, staging, folder))
            if merge:
                hosts.run_on_rank0((staging / MERGED).touch)
            hosts.run_on_rank0(partial(publish, staging, folder))
            # Unlock before any rank returns, since it may export to this folder next.
            hosts.run_on_rank0(cleanup.close)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise OSError(f"could not export the model to {folder}: {error}") from error


def _choose_writer(model: nn.Module, merged: bool) -> Callable[..., None]:
    if not hasattr(model, "save_pretrained"):
        return _stream
    if not merged and adapters.saves_only_adapters(model):
        return custom_export.save_adapter
    if _transformers.saves_as_usual(model) or (merged and _transformers.is_model(model)):
        return _stream
    return custom_export.save_model


def _stream(
    model: nn.Module, wholes: dict[str, LazyFullTensor], stage: Path, hosts: HostGroup
) -> None:
    writer: Any
    writer, batches = hosts.run_all(
        lambda: _lay_out(model, wholes, stage) if hosts.rank == 0 else (None, [])
    )

    def write(index: int, state: State) -> None:
        for name, tensor in batches[index][1](state).items():
            writer.write(name, tensor)
            report_progress()

    for index, keys in enumerate(hosts.run_on_rank0(lambda: [batch[0] for batch in batches])):
        hosts.run_on_rank0(partial(write, index, {key: wholes[key].gather() for key in keys}))
    hosts.run_on_rank0(lambda: writer.check_complete())


def _lay_out(
    model: nn.Module, wholes: dict[str, LazyFullTensor], stage: Path
) -> tuple[Any, list[Batch]]:
    likes = {key: wholes[key].like for key in _keys_to_write(model, wholes)}
    batches: list[Batch] = [([key], dict) for key in likes]
    if not _transformers.is_model(model):
        # Only transformers' loader knows how to read several files.
        return Writer(stage, likes, math.inf), batches
    likes, batches = _in_stored_form(model, likes) or (likes, batches)
    _save_settings(model, wholes, stage)
    return Writer(stage, likes, FILE_BYTES), batches


def _keys_to_write(model: nn.Module, wholes: dict[str, LazyFullTensor]) -> list[str]:
    """safetensors stores no ties, so a tied weight is written under one name."""
    if not _transformers.is_model(model):
        first = {whole: key for key, whole in reversed(wholes.items())}
        return [key for key, whole in wholes.items() if first[whole] == key]
    # transformers restores only the ties that the model declares.
    leaders = _transformers.declared_ties(model)
    return [
        key
        for key, whole in wholes.items()
        if wholes.get(leaders.get(key, "")) is not whole
        and not _transformers.is_never_saved(model, key)
    ]


def _in_stored_form(model: nn.Module, likes: State) -> tuple[State, list[Batch]] | None:
    """Under the names that the architecture's checkpoints have, which other programs expect.

    Reading those names back shows which keys belong together. If that does not give the model
    again, there is no result, and the model's own names are used: `from_pretrained` takes both.
    """
    stored = _transformers.as_in_files(model, dict(likes))
    batches: list[Batch] = []
    back: State = {}
    for recipe in _transformers.Naming(model, likes).recipes(stored):
        if recipe.converter is None:
            name = next(iter(recipe.sources))
            made = {recipe.first: stored[name]}
            batches.append(([recipe.first], partial(_rename, name)))
        else:
            made = recipe.convert(stored.__getitem__, ALL)
            batches.append((list(made), partial(_transformers.as_in_files, model)))
        back |= made
    same = {k: v.shape for k, v in back.items()} == {k: v.shape for k, v in likes.items()}
    return (stored, batches) if same else None


def _rename(name: str, state: State) -> State:
    return dict(zip([name], state.values(), strict=True))


def _save_settings(model: nn.Module, wholes: dict[str, LazyFullTensor], stage: Path) -> None:
    sizes: Counter[torch.dtype] = Counter()
    for whole in set(wholes.values()):
        if whole.is_parameter and whole.like.is_floating_point():
            sizes[whole.like.dtype] += whole.like.numel()
    # An adapter on the embedding or the head parts them.
    ties = [(wholes.get(a), wholes.get(b)) for a, b in _transformers.declared_ties(model).items()]
    untied = bool(ties) and all(first is not second for first, second in ties)
    _transformers.save_settings(
        model, stage, max(sizes, key=sizes.__getitem__, default=None), untied
    )


def _add_tokenizer(base: nn.Module, tokenizer: Any, stage: Path, folder: Path) -> None:
    if tokenizer is not None:
        tokenizer.save_pretrained(stage)
    elif _transformers.is_model(base) and not any(any(folder.glob(p)) for p in TOKENIZER_FILES):
        for file in tokenizer_files(str(base.name_or_path)):
            shutil.copyfile(file, stage / file.name)
