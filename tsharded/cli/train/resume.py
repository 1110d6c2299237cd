"""What a resumed run must share with the run that it continues."""

import hashlib
import os
from pathlib import Path
from typing import Any

from tsharded.cli.errors import UserError
from tsharded.cli.train.options import TrainOptions

# The names in both tuples are keys in tsharded.json and in every checkpoint.
# These decide what the weights mean, or which sequences a step takes.
_FIXED = ("model", "lora", "data", "seq_len", "batch_size", "seed", "eval_share")
# These may change, but forgetting one would change the run unnoticed.
_ANNOUNCED = ("lr", "warmup", "decay")

_MODEL_FILES = (
    *("config.json", "*.safetensors", "pytorch_model*.bin"),
    *("tokenizer*", "vocab*", "merges.txt", "chat_template*"),
)
_SAMPLES = 32  # Of each file.
_SAMPLE_BYTES = 2**16


def settings_of(options: TrainOptions) -> dict[str, Any]:
    """The options that are stored with a run. The caller fills in the digest of the data.

    The model and the data are compared by their digests, so that their files may move.
    """
    settings = {name: getattr(options, name) for name in _FIXED + _ANNOUNCED}
    settings["data"] = options.data and " ".join(map(str, options.data))
    return settings | {"digests": {"model": _model_digest(options.model), "data": None}}


def check_same(old: dict[str, Any], new: dict[str, Any], owner: Path) -> None:
    """Raise if the `new` settings cannot continue the run or checkpoint at `owner`.

    Data whose digest is not known yet passes.
    """
    changes = []
    for name in _FIXED:
        was = _flag(name, old.get(name))
        now = _flag(name, new[name])
        if name not in new["digests"]:
            same = was == now
        else:
            same = new["digests"][name] in (None, old.get("digests", {}).get(name))
        if not same:
            changes.append(f"{was}, not {now}" if was != now else f"other contents for {was}")
    if changes:
        raise UserError(
            f"{owner} was trained with {'; '.join(changes)}. Resume with what it had, or choose "
            "another --out."
        )


def announced_changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """A sentence for each setting that may change on resuming, and has."""
    return [
        f"The run had {_flag(name, old.get(name))}, and goes on with {_flag(name, new[name])}."
        for name in _ANNOUNCED
        if old.get(name) != new[name]
    ]


def _flag(name: str, value: Any) -> str:
    flag = "--" + name.replace("_", "-")
    return f"no {flag}" if value is None else f"{flag} {value}"


def _model_digest(name: str) -> str:
    """A hub name itself, or a hash of samples of a folder's files, which may be terabytes."""
    folder = Path(name)
    if not folder.is_dir():
        return name
    digest = hashlib.sha256()
    for path in sorted({path for glob in _MODEL_FILES for path in folder.glob(glob)}):
        if path.is_file():
            with path.open("rb") as file:
                size = path.stat().st_size
                digest.update(f"{size} ".encode())
                for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()
