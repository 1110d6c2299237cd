"""What a resumed run must share with the run that it continues."""

import hashlib
import os
from pathlib import Path
from typing import Any

from tsharded.cli.errors import UserError
from tsharded.cli.train.frozen_base import hub_name_of
from tsharded.cli.train.options import TrainOptions

# The names in both tuples are keys in tsharded.json and in every checkpoint.
# These decide what the weights mean, or which sequences a step takes.
_FIXED = (
    *("model", "lora", "lora_alpha", "lora_targets", "frozen", "weight_decay"),
    *("data", "fields", "train_on", "seq_len", "batch_size", "seed", "eval_share"),
)
# These may change, but forgetting one would change the run unnoticed.
_ANNOUNCED = ("lr", "warmup", "decay", "max_grad_norm", "lora_dropout")

# The settings that format 1 does not store, with the values that its runs have. Any other is None.
_IN_FORMAT_1 = {
    "started_in_format": 1,
    "train_on": "all",
    "whole_epochs": False,
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
    "lora_dropout": 0.0,
}

_MODEL_FILES = (
    *("config.json", "*.safetensors", "pytorch_model*.bin"),
    *("tokenizer*", "vocab*", "merges.txt", "chat_template*"),
)
_SAMPLES = 32  # Of each file.
_SAMPLE_BYTES = 2**16


def stored_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Complete the settings that a run or a checkpoint of any format has stored."""
    lora = stored.get("lora")
    return _IN_FORMAT_1 | {"lora_alpha": lora and 2.0 * lora} | stored


def settings_of(options: TrainOptions) -> dict[str, Any]:
    """The options that are stored with a run. The caller fills in what the data decides.

    The model and the data are compared by their digests, so that their files may move.
    """
    settings = {name: getattr(options, name) for name in _FIXED + _ANNOUNCED}
    settings["data"] = options.data and " ".join(map(str, options.data))
    settings["fields"] = options.fields and " ".join(sorted(map("=".join, options.fields)))
    settings["lora_targets"] = options.lora_targets and " ".join(sorted(options.lora_targets))
    return settings | {"digests": {"model": _model_digest(options.model), "data": None}}


def check_same(old: dict[str, Any], new: dict[str, Any], owner: Path) -> None:
    """Raise if the `new` settings cannot continue the run or checkpoint at `owner`.

    Data whose digest is not known yet passes.
    """
    old = stored_settings(old)
    changes = []
    for name in _FIXED:
        was = _flag(name, old.get(name))
        now = _flag(name, new[name])
        if name not in new["digests"]:
            same = was == now
        else:
            same = new["digests"][name] in (None, old.get("digests", {}).get(name))
        if name == "model" and new["lora"] and not same:  # The checkpoint has the base's checksums.
            same = hub_name_of(new["model"]) == old.get("digests", {}).get("model", "")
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
