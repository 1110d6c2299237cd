"""What a resumed run must share with the run that it continues."""

import hashlib
import os
from pathlib import Path
from typing import Any

from tsharded.cli.errors import UserError
from tsharded.cli.train.options import TrainOptions

# These decide what the weights mean, or which rows a step takes.
_FIXED = ("model", "lora", "data", "seq_len", "batch_size", "seed", "eval_share")
# These may change, but forgetting one would change the run unnoticed.
_ANNOUNCED = ("lr", "warmup", "decay")

_MODEL_FILES = (
    *("config.json", "*.safetensors", "pytorch_model*.bin"),
    *("tokenizer*", "vocab*", "merges.txt", "chat_template*"),
)
_SAMPLES, _SAMPLE_BYTES = 32, 2**16


def settings_of(options: TrainOptions, data_digest: str | None) -> dict[str, Any]:
    """Models and data are known by their contents, so that they may move."""
    settings = {name: getattr(options, name) for name in _FIXED + _ANNOUNCED}
    settings["data"] = options.data and " ".join(map(str, options.data))
    return settings | {"digests": {"model": _model_digest(options.model), "data": data_digest}}


def check_same(old: dict[str, Any], new: dict[str, Any], owner: Path) -> None:
    """Data whose digest is not known yet passes."""
    changes = []
    for name in _FIXED:
        was, now = _flag(name, old.get(name)), _flag(name, new[name])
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


def announcements(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [
        f"The run had {_flag(name, old.get(name))}, and goes on with {_flag(name, new[name])}."
        for name in _ANNOUNCED
        if old.get(name) != new[name]
    ]


def _flag(name: str, value: Any) -> str:
    flag = "--" + name.replace("_", "-")
    return f"no {flag}" if value is None else f"{flag} {value}"


def _model_digest(name: str) -> str:
    """A folder's files are only sampled, as they may hold hundreds of gigabytes."""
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
