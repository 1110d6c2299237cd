"""Trainer's `checkpoint-N` folders: an exported model, `sharded/`, and Trainer's own files."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tsharded.comm.mesh import ShardMesh
from tsharded.desync import all_gather_after_slow_work, slow_work

SHARDED = "sharded"
STATE = "trainer_state.json"  # Trainer writes it last.


def sharded_part(checkpoint: str) -> Path:
    if not (folder := Path(checkpoint)).is_dir():
        raise FileNotFoundError(f"there is no checkpoint at {folder}.")
    if not (folder / SHARDED).is_dir():
        raise ValueError(
            f"{folder} has no '{SHARDED}' folder to resume from. It was cut short, or written with "
            "save_only_model or by another Trainer. To start a new run from its weights, load "
            "them as you would a pretrained model's."
        )
    return folder / SHARDED


def last_whole(output_dir: str) -> str:
    """The newest checkpoint whose save was not cut short."""
    steps = {
        int(match[1]): path
        for path in Path(output_dir).glob("checkpoint-*")
        if (match := re.fullmatch(r"checkpoint-(\d+)", path.name))
    }
    for _, path in sorted(steps.items(), reverse=True):
        try:
            json.loads((path / STATE).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            continue
        return str(path)
    raise ValueError(
        f"{output_dir} holds no whole checkpoint. To start a new run, leave out "
        "resume_from_checkpoint."
    )


@contextmanager
def together(mesh: ShardMesh) -> Iterator[None]:
    """All ranks leave the block at once, and with an error if one of them had one."""
    doing = "reading or writing Trainer's files"
    try:
        with slow_work():
            yield
    except Exception as error:
        all_gather_after_slow_work(mesh, doing, f"{type(error).__name__}: {error}")
        raise
    for rank, message in enumerate(all_gather_after_slow_work(mesh, doing, "")):
        if message:
            raise OSError(f"rank {rank} failed on a checkpoint's files: {message}")
