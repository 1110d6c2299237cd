"""Tokenizes data once into a file, which a resumed run finds again."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from tsharded import files
from tsharded.cli.data.chat import Chat
from tsharded.cli.data.documents import Document, read_documents
from tsharded.cli.data.tokenize import tokenize
from tsharded.cli.errors import UserError, writing

_TOKEN = np.dtype(np.int32)


@dataclass(frozen=True)
class TokenFile:
    """Sequences of `seq_len` + 1 tokens. Neighbours share a token, so each is predicted once."""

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

    def read(self, indices: Iterable[int]) -> torch.Tensor:
        """Return the sequences with these indices, as one batch."""
        stride = self.seq_len * _TOKEN.itemsize
        length = stride + _TOKEN.itemsize
        try:
            with self.path.open("rb", buffering=0) as file:
                data = [os.pread(file.fileno(), length, index * stride) for index in indices]
        except OSError as error:
            raise UserError(
                f"cannot read {self.path}: {error.strerror}. --resume will write it again."
            ) from error
        if any(len(sequence) != length for sequence in data):
            raise UserError(f"{self.path} has been cut short. --resume will write it again.")
        tokens = np.frombuffer(bytearray().join(data), _TOKEN)
        return torch.from_numpy(tokens).view(len(data), self.seq_len + 1)


def survey(paths: Sequence[Path] | None) -> str | None:
    """Check the files, far sooner than tokenizing would, and return their documents' digest.

    A pipe can be read only once, so there is no digest yet if one is among them.
    """
    rereadable = paths
    if paths:
        rereadable = [path for path in paths if not (path.is_fifo() or path.is_char_device())]
    digest = hashlib.sha256()
    for document in _hashed(read_documents(rereadable), digest.update):
        if not isinstance(document, Chat):
            for _ in document:  # A text is checked and hashed as its chunks are read.
                pass
    return digest.hexdigest() if rereadable == paths else None


def find_token_file(folder: Path, digest: str | None, seq_len: int) -> TokenFile | None:
    """Find what `write_token_file` left in `folder` for these documents, if it is still whole."""
    if digest is None:
        return None
    for path in folder.glob(f"{digest}-*"):
        with path.open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
            if path.name == f"{digest}-{checksum}":
                return TokenFile(path, digest, file.tell() // _TOKEN.itemsize, seq_len)
    return None


def write_token_file(
    folder: Path, paths: Sequence[Path] | None, tokenizer: Any, vocab_size: int | None, seq_len: int
) -> TokenFile:
    """Tokenize the documents into a file that is named after their digest and its own checksum."""
    digest = hashlib.sha256()
    checksum = hashlib.sha256()
    count = 0
    draft = folder / "partial"
    with writing(folder), tqdm(desc="Tokenizing", unit=" tokens", unit_scale=True, delay=5) as bar:
        files.make_folder(folder)
        try:
            with files.synced_file(draft) as file:
                for tokens in tokenize(_hashed(read_documents(paths), digest.update), tokenizer):
                    _check_in_vocabulary(tokens, vocab_size)
                    data = np.array(tokens, _TOKEN).tobytes()
                    file.write(data)
                    checksum.update(data)
                    count += len(tokens)
                    bar.update(len(tokens))
            path = folder / f"{digest.hexdigest()}-{checksum.hexdigest()}"
            files.rename(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    return TokenFile(path, digest.hexdigest(), count, seq_len)


def _check_in_vocabulary(tokens: Sequence[int], vocab_size: int | None) -> None:
    if vocab_size is not None and max(tokens, default=0) >= vocab_size:
        raise UserError(
            f"the tokenizer gives token {max(tokens)}, but the model has only {vocab_size}. "
            "Resize the model's embeddings, or use its own tokenizer."
        )


def _hashed(documents: Iterable[Document], update: Callable[[bytes], None]) -> Iterator[Document]:
    """Pass the documents on, and give their bytes to a hash's `update` as they are read."""

    def chunks(text: Iterable[str]) -> Iterator[str]:
        for chunk in text:
            update(chunk.encode())
            yield chunk

    # UTF-8 has neither of the bytes that mark a document's start.
    for document in documents:
        if isinstance(document, Chat):
            update(b"\xfe" + document.as_json().encode())
            yield document
        else:
            update(b"\xff")
            yield chunks(document)
