"""Tokenizes data once into a file, which a resumed run finds again."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from tsharded.cli.data.chat import Chat
from tsharded.cli.data.documents import Document, read_documents
from tsharded.cli.data.tokenize import tokenize
from tsharded.cli.errors import UserError, writing

_TOKEN = np.dtype(np.int32)


@dataclass(frozen=True)
class TokenFile:
    """Rows of `seq_len` + 1 tokens. Neighbours share one, so that each is predicted once."""

    path: Path
    digest: str  # Of the documents, however their files were saved.
    tokens: int
    seq_len: int

    def __len__(self) -> int:
        return max(0, self.tokens - 1) // self.seq_len

    def is_here(self) -> bool:
        """Whether this process can read the file. One on another node may not."""
        try:
            with self.path.open("rb") as file:
                return file.seek(0, os.SEEK_END) == self.tokens * _TOKEN.itemsize
        except OSError:
            return False

    def read(self, rows: Iterable[int]) -> torch.Tensor:
        stride = self.seq_len * _TOKEN.itemsize
        try:
            with self.path.open("rb", buffering=0) as file:
                data = [os.pread(file.fileno(), stride + _TOKEN.itemsize, r * stride) for r in rows]
        except OSError as error:
            raise UserError(
                f"cannot read {self.path}: {error.strerror}. --resume will write it again."
            ) from error
        if any(len(row) != stride + _TOKEN.itemsize for row in data):
            raise UserError(f"{self.path} has been cut short. --resume will write it again.")
        tokens = np.frombuffer(bytearray().join(data), _TOKEN)
        return torch.from_numpy(tokens).view(len(data), self.seq_len + 1)


def survey(paths: Sequence[Path] | None) -> str | None:
    """Check the files, far sooner than tokenizing would, and return their documents' digest.

    A pipe can be read only once, so there is no digest yet if one is among them.
    """
    files = paths and [path for path in paths if not (path.is_fifo() or path.is_char_device())]
    digest = hashlib.sha256()
    for document in _digested(read_documents(files), digest):
        for _ in () if isinstance(document, Chat) else document:
            pass
    return digest.hexdigest() if files == paths else None


def find_token_file(folder: Path, digest: str | None, seq_len: int) -> TokenFile | None:
    """What `write_token_file` left in `folder` for these documents, if it is still whole."""
    for path in folder.glob(f"{digest}-*") if digest else ():
        with path.open("rb") as file:
            if path.name == f"{digest}-{hashlib.file_digest(file, 'sha256').hexdigest()}":
                return TokenFile(path, str(digest), file.tell() // _TOKEN.itemsize, seq_len)
    return None


def write_token_file(
    folder: Path, paths: Sequence[Path] | None, tokenizer: Any, known: int | None, seq_len: int
) -> TokenFile:
    """`known` is the number of tokens that the model has."""
    documents, content, count = hashlib.sha256(), hashlib.sha256(), 0
    partial = folder / "partial"
    with writing(folder), tqdm(desc="Tokenizing", unit=" tokens", unit_scale=True, delay=5) as bar:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                for run in tokenize(_digested(read_documents(paths), documents), tokenizer):
                    if known is not None and max(run, default=0) >= known:
                        raise UserError(
                            f"the tokenizer gives token {max(run)}, but the model has only "
                            f"{known}. Resize the model's embeddings, or use its own tokenizer."
                        )
                    file.write(data := np.array(run, _TOKEN).tobytes())
                    content.update(data)
                    count += len(run)
                    bar.update(len(run))
            path = partial.replace(folder / f"{documents.hexdigest()}-{content.hexdigest()}")
        finally:
            partial.unlink(missing_ok=True)
    return TokenFile(path, documents.hexdigest(), count, seq_len)


def _digested(documents: Iterable[Document], digest: Any) -> Iterator[Document]:
    def chunks(text: Iterable[str]) -> Iterator[str]:
        for chunk in text:
            digest.update(chunk.encode())
            yield chunk

    # UTF-8 has neither of the bytes that mark a document's start.
    for document in documents:
        if isinstance(document, Chat):
            digest.update(b"\xfe" + document.as_json().encode())
            yield document
        else:
            digest.update(b"\xff")
            yield chunks(document)
