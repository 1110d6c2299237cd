"""Trainer's `checkpoint-N` folders: an exported model, `sharded/`, and Trainer's own files."""

import json
import re
from pathlib import Path

SHARDED = "sharded"
STATE = "trainer_state.json"  # Trainer writes it last, so it marks a complete checkpoint.


def sharded_part(checkpoint: str) -> Path:
    """Return the folder inside `checkpoint` that `tsharded.load` reads."""
    folder = Path(checkpoint)
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no checkpoint at {folder}.")
    if not (folder / SHARDED).is_dir():
        raise ValueError(
            f"{folder} has no '{SHARDED}' folder to resume from. It was cut short, or written with "
            "save_only_model or by another Trainer. To start a new run from its weights, load "
            "them as you would a pretrained model's."
        )
    return folder / SHARDED


def last_complete(output_dir: str) -> str:
    """Return the newest checkpoint whose save was not cut short."""
    by_step = {}
    for path in Path(output_dir).glob("checkpoint-*"):
        match = re.fullmatch(r"checkpoint-(\d+)", path.name)
        if match:
            by_step[int(match[1])] = path
    for _, path in sorted(by_step.items(), reverse=True):
        try:
            json.loads((path / STATE).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            continue
        return str(path)
    raise ValueError(
        f"{output_dir} holds no whole checkpoint. To start a new run, leave out "
        "resume_from_checkpoint."
    )
