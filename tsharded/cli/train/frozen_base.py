"""Tells whether a model from the hub still has the weights that a LoRA checkpoint left out.

A folder's files are in the run's settings, as a digest. A hub name is there only as a name, and
its owner may upload other weights under it.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

from tsharded.cli.errors import UserError, loading
from tsharded.desync import report_progress
from tsharded.pretrained.safetensors_io import files_in

_SHA256 = re.compile("[0-9a-f]{64}")


def describe_base(model: str) -> dict[str, Any] | None:
    """The revision and the weights' checksums of a hub model that has been loaded, or None."""
    with loading(model):
        folder = _snapshot(model)
        if folder is None:
            return None
        files = [folder / name for name in files_in(folder)]
        files = files or sorted(folder.glob("pytorch_model*.bin"))
        return {"revision": folder.name, "weights": [_sha256(file) for file in files]}


def check_same_base(saved: dict[str, Any] | None, now: dict[str, Any] | None, model: str) -> None:
    """Raise if the weights differ. A new revision that changes only other files is fine."""
    if saved is None or (now is not None and now["weights"] == saved["weights"]):
        return
    name = hub_name_of(model) or model
    raise UserError(
        f"the weights of {model} are not those that the adapters were trained on, which were of "
        f"revision {saved['revision']}. Run `hf download {name} --revision {saved['revision']}`, "
        "and resume with the folder that it prints as --model."
    )


def hub_name_of(model: str) -> str | None:
    """The hub's name for `model`, if that is the folder of one revision in the hub's cache."""
    match = re.fullmatch(r".*/models--([^/]+)/snapshots/[0-9a-f]{40}", str(Path(model).absolute()))
    return match[1].replace("--", "/") if match else None


def _snapshot(model: str) -> Path | None:
    if Path(model).is_dir():
        return Path(model) if hub_name_of(model) else None
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, "config.json", local_files_only=True)).parent


def _sha256(file: Path) -> str:
    # The cache keeps a large file under its checksum, and links to it.
    if file.is_symlink() and _SHA256.fullmatch(file.readlink().name):
        return file.readlink().name
    report_progress()
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
