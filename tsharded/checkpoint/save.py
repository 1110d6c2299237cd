"""`save`: every rank writes its own shards, and rank 0 then commits them."""

import errno
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from tsharded import desync, files
from tsharded.checkpoint import _dcp, async_save, frozen
from tsharded.checkpoint.index import Box, Chunk, Item
from tsharded.checkpoint.manifest import Digest, file_name
from tsharded.checkpoint.pipeline import as_module, tree_of_all_stages
from tsharded.checkpoint.snapshot import PendingChunk, Snapshot, tree_of
from tsharded.checkpoint.state_dict import ShardedStateDict, meet_all_stages
from tsharded.checkpoint.transaction import Output, Transaction, agreed_folder
from tsharded.hosts.group import BackgroundHostGroup, HostGroup


class Written(NamedTuple):
    """A data file. It ends with a JSON list of its chunks, which starts at `index_start`."""

    name: str
    digest: Digest
    index_start: int


def save(
    path: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
    background: bool = False,
) -> Future[None] | None:
    """Write a checkpoint to the folder `path`, which all ranks share. Every rank must call this.

    It holds the model, the optimizer and each rank's random state. A checkpoint that is already
    there is replaced atomically, and other files in the folder are left alone.

    Args:
        model: Or, of a pipeline, a list of this rank's stages.
        extra: Plain values and tensors for `load` to return. Rank 0's are the ones saved.
        background: Return a future as soon as the state has been copied to host memory. If
            nobody asks it for its result, a failure is raised by the next `save` or `load`, or
            at exit.
    """
    draft = Draft(path, model, optimizer, extra, background=background)
    if not background:
        draft.finish(draft.hosts)
        return None
    with ExitStack() as stack:
        stack.callback(draft.close)
        writers = BackgroundHostGroup(draft.mesh)
        stack.pop_all()
    future = async_save.start(draft.folder, lambda: draft.finish(writers))
    desync.note_background_save(draft.stage_mesh.device_mesh, future)
    return future


class Draft:
    """A save that has begun: all ranks have checked the state, and rank 0 has locked the folder.

    What is left is `write` on every rank, `commit` on rank 0, and `close`. None is a collective.

    Args:
        background: Copy the state to host memory, so that `write` may run beside training.
        without_frozen: Leave out the frozen parameters. Only `load_onto_frozen` reads the result.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: nn.Module | Sequence[nn.Module],
        optimizer: torch.optim.Optimizer | None,
        extra: Any,
        *,
        background: bool,
        without_frozen: bool = False,
    ) -> None:
        model = as_module(model)
        mesh = meet_all_stages(model, "save")
        hosts = HostGroup(mesh, "in tsharded.save")
        sharded = hosts.run_all(lambda: ShardedStateDict(model, "save"))
        hosts.run_all(async_save.wait_for_pending)
        folder = agreed_folder(hosts, path)
        tree = hosts.run_all(lambda: tree_of(sharded, optimizer))
        if without_frozen:
            tree = frozen.left_out_of(tree, sharded)
        stages = hosts.run_all(lambda: sharded.pipeline)
        if stages is not None:
            tree = hosts.run_all(lambda: tree_of_all_stages(tree, stages))
        snapshot = hosts.run_all(lambda: Snapshot(tree, mesh, optimizer, extra))
        shared = snapshot.shared | {"background": bool(background)}
        hosts.assert_same(lambda: dict(sorted(shared.items())), _ranks_differ)
        if background:
            hosts.run_all(snapshot.copy_to_host)

        transaction = Transaction(folder)
        with ExitStack() as stack:
            stack.callback(snapshot.release)  # An error's traceback would keep the copies alive.
            stack.callback(transaction.close)
            with _explained(folder):
                save_id = hosts.run_on_rank0(transaction.begin)
                hosts.run_on_rank0(lambda: _data_file(folder, save_id, 0).touch(exist_ok=False))
                hosts.run_all(lambda: _check_visible(_data_file(folder, save_id, 0), hosts.rank))
            self._cleanup = stack.pop_all()  # From here on it is up to `close`.
        self.mesh = mesh
        self.stage_mesh = sharded.mesh
        self.hosts = hosts
        self.folder = folder
        self._snapshot = snapshot
        self._transaction = transaction
        self._save_id = save_id

    def finish(self, hosts: HostGroup) -> None:
        """Do all that is left, together with the other ranks."""
        with _explained(self.folder), closing(self):
            written = hosts.run_and_gather(lambda: self.write(hosts.report_progress))
            hosts.run_on_rank0(lambda: self.commit(written))

    def write(self, report_progress: Callable[[], None]) -> list[Written]:
        """Write this rank's data files."""
        snapshot = self._snapshot
        file = _data_file(self.folder, self._save_id, self.mesh.rank)
        written = [_write_chunks(file, snapshot.chunks, report_progress)]
        if snapshot.extra_chunks:
            file = _data_file(self.folder, self._save_id, "extra")
            written.append(_write_chunks(file, snapshot.extra_chunks, report_progress))
        snapshot.release()
        return written

    def commit(self, written: list[list[Written]]) -> None:
        """On rank 0: make a checkpoint of what all ranks have written."""
        _commit(self._transaction, self._snapshot, written)

    def close(self) -> None:
        """Free the copies and unlock the folder. If nothing was committed, delete the files."""
        self._cleanup.close()


def _ranks_differ(first: dict[str, Any], rank: int, other: dict[str, Any]) -> ValueError:
    name = next(name for name in first | other if first.get(name) != other.get(name))
    return ValueError(
        f"ranks 0 and {rank} differ in {name}, and nothing was saved. Give tsharded.save the "
        "same model, optimizer and options on every rank."
    )


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"could not save a checkpoint to {folder}: {error.strerror or error}"
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from error


def _data_file(folder: Path, save_id: str, part: int | str) -> Path:
    return folder / file_name(save_id, f"{part}.distcp")


def _check_visible(file: Path, rank: int) -> None:
    """Raise unless this rank sees the file that rank 0 has just made."""
    if not file.exists():
        # NFS remembers that a name was missing, until its folder is opened again.
        for folder in reversed(file.parents):
            with suppress(OSError):
                os.scandir(folder).close()
    if not file.exists():
        message = f"rank {rank} does not see what rank 0 wrote there. Use a shared file system"
        raise OSError(errno.ENOENT, message)


def _write_chunks(
    file: Path, chunks: list[PendingChunk], report_progress: Callable[[], None]
) -> Written:
    """Write a data file. Its own index saves an all-gather of every rank's list of chunks."""
    index = []
    with files.synced_file(file) as stream:
        output = Output(stream)
        for chunk in chunks:
            start = output.size
            output.write(chunk.serialized())
            index.append([chunk.key, *chunk.box, start, output.size - start])
            report_progress()
        index_start = output.size
        output.write(json.dumps(index, separators=(",", ":")).encode())
    return Written(file.name, output.digest(), index_start)


def _commit(transaction: Transaction, snapshot: Snapshot, written: list[list[Written]]) -> None:
    """On rank 0: join the indexes of all ranks' files into the metadata, and switch to them."""
    data_files = [file for own in written for file in own]
    chunks = defaultdict(list)
    for name, _, index_start in data_files:
        with (transaction.folder / name).open("rb") as stream:
            stream.seek(index_start)
            for key, offsets, sizes, start, length in json.load(stream):
                chunks[key].append(Chunk(Box(tuple(offsets), tuple(sizes)), name, start, length))
        desync.report_progress()
    # Rank 0 knows nothing of the items that belong to one other rank, such as its random state.
    others = [key for key in chunks if key not in snapshot.sources]
    items = [
        item._replace(chunks=tuple(chunks[snapshot.sources.get(item.key, item.key)]))
        for item in snapshot.items + [Item.of_one_rank(key) for key in others]
    ]
    digests = {file.name: file.digest for file in data_files}
    transaction.commit(digests, snapshot.state, _dcp.dump_metadata(items))
    transaction.close()  # Unlock before any rank returns, since it may save to this folder next.
