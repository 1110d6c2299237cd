"""Folders of safetensors files, read by rows and written a tensor at a time."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from tsharded.desync import report_progress

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# The first of these in a folder holds its weights or lists them. The last two are diffusers'.
ENTRY_FILES = (
    SINGLE,
    INDEX,
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
)
_WEIGHT_FILE = re.compile(r"(?!adapter_)(.+?)(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}

ALL = slice(None)


@dataclass(frozen=True, eq=False)
class StoredTensor:
    file: Path
    name: str
    like: torch.Tensor  # On the meta device.

    def read(self, rows: slice) -> torch.Tensor:
        """Read some rows, or all of a scalar.

        The file is mapped anew for each call, so that its pages leave memory with the result.
        """
        part = self.like[rows] if self.like.ndim else self.like
        if not part.numel():
            return torch.empty_like(part, device="cpu")
        report_progress()
        with safe_open(self.file, framework="pt") as file:
            return file.get_slice(self.name)[rows] if part.ndim else file.get_tensor(self.name)


def weights_stem(name: str) -> str | None:
    """What the files of one model's weights and their index are named after, such as "model".

    An adapter is always one file, so it has none.
    """
    match = _WEIGHT_FILE.fullmatch(name)
    return match[1] if match else None


def files_in(folder: Path) -> list[str]:
    """The names of the files with the weights. One whole file comes before an index."""
    for name in ENTRY_FILES:
        if (folder / name).is_file():
            return _indexed_by(folder / name) if name.endswith(".json") else [name]
    return []


def _indexed_by(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        outside = [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{index} is not an index of weights ({error!r}). Fetch or save it again."
        ) from error
    if outside:
        raise ValueError(f"{index} names {outside[0]!r}, which is outside its folder.")
    return names


def list_tensors(files: Iterable[Path]) -> dict[str, StoredTensor]:
    """Read the files' headers."""
    tensors = {}
    for path in files:
        try:
            with safe_open(path, framework="pt") as file:
                parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                kinds = {name: (part.get_shape(), part.get_dtype()) for name, part in parts.items()}
        except (SafetensorError, FileNotFoundError) as error:
            raise ValueError(
                f"{path} is missing, cut short or not a safetensors file ({error}). Fetch or save "
                "it again."
            ) from error
        for name, (shape, code) in kinds.items():
            if code not in _DTYPES:
                raise ValueError(
                    f"'{name}' in {path} is {code}. Use weights that are not quantized."
                )
            tensors[name] = StoredTensor(
                path, name, torch.empty(shape, dtype=_DTYPES[code], device="meta")
            )
    return tensors


class _Place(NamedTuple):
    file: Path
    start: int
    like: torch.Tensor


class Writer:
    """Lays out files for tensors like those in `likes`, and then takes them in any order.

    safetensors' own writer needs all of a file's tensors in memory at once.
    """

    def __init__(self, folder: Path, likes: Mapping[str, torch.Tensor], limit: float) -> None:
        """Write the headers and the index. Only a file with one tensor may pass `limit` bytes."""
        groups: list[dict[str, torch.Tensor]] = [{}]
        size = 0
        for name, like in likes.items():
            if size and size + like.nbytes > limit:
                groups.append({})
                size = 0
            groups[-1][name] = like
            size += like.nbytes
        self._places: dict[str, _Place] = {}  # Of the tensors that are not written yet.
        for number, group in enumerate(groups, 1):
            numbered = f"model-{number:05}-of-{len(groups):05}.safetensors"
            self._write_header(folder / (numbered if len(groups) > 1 else SINGLE), group)
        index = {
            "metadata": {"total_size": sum(like.nbytes for like in likes.values())},
            "weight_map": {name: place.file.name for name, place in self._places.items()},
        }
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")

    def _write_header(self, path: Path, likes: dict[str, torch.Tensor]) -> None:
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        starts = {}
        end = 0
        # The format allows no gaps, so the widest dtypes go first to keep every tensor aligned.
        for name, like in sorted(likes.items(), key=lambda item: -item[1].itemsize):
            if like.dtype not in _CODES or like.layout is not torch.strided:
                raise ValueError(f"safetensors cannot hold '{name}' ({like.dtype}, {like.layout})")
            starts[name] = end
            end += like.nbytes
            kind = {"dtype": _CODES[like.dtype], "shape": list(like.shape)}
            header[name] = kind | {"data_offsets": [starts[name], end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        for name, like in likes.items():
            self._places[name] = _Place(path, 8 + len(text) + starts[name], like)

    def write(self, name: str, tensor: torch.Tensor) -> None:
        path, start, like = self._places.pop(name)
        if (tensor.shape, tensor.dtype) != (like.shape, like.dtype):
            raise ValueError(f"'{name}' has changed its shape or dtype since it was laid out")
        flat = tensor.detach().cpu().resolve_conj().contiguous().view(-1)
        with path.open("r+b") as file:
            file.seek(start, os.SEEK_SET)
            file.write(flat.view(torch.uint8).numpy().data if flat.numel() else b"")

    def check_complete(self) -> None:
        if self._places:
            raise ValueError(f"'{next(iter(self._places))}' was laid out but never written")
