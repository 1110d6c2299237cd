"""Finds a pretrained model's files, in a folder or on the Hugging Face hub."""

import errno
import os
import re
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tsharded.desync import report_progress
from tsharded.pretrained.safetensors_io import ENTRY_FILES, INDEX, SINGLE, files_in

# What tokenizers and processors of images and sound save.
TOKENIZER_FILES = (
    *("tokenizer*.json", "tokenizer.model*", "*piece*.model", "*.spm", "*.tiktoken", "merges.txt"),
    *("vocab.*", "*_tokens*.json", "normalizer.json", "chat_template.*", "*processor_config.json"),
)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def weight_files(source: str | os.PathLike[str], **hub_options: Any) -> tuple[Path, list[Path]]:
    """Return a model's folder and its safetensors files. What is not cached is downloaded.

    `hub_options` are keywords of `snapshot_download`, such as `revision`.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return path.parent, [path]
    if path.is_dir() and os.fspath(source):
        folder = path
    elif isinstance(source, str) and _HUB_NAME.fullmatch(source):
        folder = _download(source, hub_options)
    else:
        raise FileNotFoundError(
            errno.ENOENT, f"weights={os.fspath(source)!r} is no folder and no hub name."
        )
    names = files_in(folder)
    if not names:
        raise FileNotFoundError(
            errno.ENOENT,
            f"weights={os.fspath(source)!r} has neither {SINGLE} nor {INDEX}, nor diffusers' "
            "files of those kinds. Other formats are pickles, which are not read. Open it with "
            "from_pretrained and shard that model, or use tsharded.load for a checkpoint.",
        )
    return folder, [folder / name for name in names]


def _download(name: str, hub_options: dict[str, Any]) -> Path:
    if find_spec("huggingface_hub") is None:
        raise FileNotFoundError(
            errno.ENOENT,
            f"weights={name!r} is no folder. For a hub name, `pip install huggingface_hub`.",
        )
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        """Keeps the ranks that have the files already from timing out."""

        def update(self, n: float = 1) -> Any:
            report_progress()
            return super().update(n)

    # Many repositories hold the weights twice, so the index chooses the files.
    patterns = ["config.json", "generation_config.json", *ENTRY_FILES, *TOKENIZER_FILES]
    download = partial(snapshot_download, name, tqdm_class=Bar, **hub_options)
    try:
        folder = Path(download(allow_patterns=patterns))
        absent = [file for file in files_in(folder) if not (folder / file).exists()]
        if absent:
            download(revision=folder.name, allow_patterns=absent)
    except Exception as error:  # The hub's client has many kinds, and so has its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            errno.ENOENT,
            f"weights={name!r} is no folder, and could not be fetched from the hub: {reason}",
        ) from error
    return folder


def tokenizer_files(name: str) -> list[Path]:
    """The tokenizer's files in a folder, or in the cache for a hub name. Nothing is downloaded."""
    folder = Path(name).expanduser()
    if not name or not folder.is_dir():
        if not _HUB_NAME.fullmatch(name):
            return []
        from huggingface_hub import try_to_load_from_cache

        try:
            config = try_to_load_from_cache(name, "config.json")
        except ValueError:  # The hub's rules for names are stricter.
            return []
        if not isinstance(config, str):
            return []
        folder = Path(config).parent
    return [path for pattern in TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()]
