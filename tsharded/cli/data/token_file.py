"""Tokenizes data once into a file, which a resumed run finds again."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from tqdm import tqdm

from tsharded import files
from tsharded.cli.data.documents import Documents
from tsharded.cli.data.examples import Example
from tsharded.cli.data.marking import Marker
from tsharded.cli.data.packing import Packer
from tsharded.cli.data.rows import PADDING, TOKEN
from tsharded.cli.data.tokenize import Text, tokenize
from tsharded.cli.errors import UserError, writing

MAX_FITTED_SEQ_LEN = 2048
_SEQ_LEN_STEP = 128  # A fitted length is a multiple of this, which is also that of plain text.

_TOKEN = np.dtype(np.int32)


@dataclass(frozen=True)
class TokenFile:
    """Sequences of `seq_len` + 1 marked tokens, which rows.py describes.

    Neighbours share a token, so each is predicted once.
    """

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


@dataclass(frozen=True)
class Tokenizing:
    """How documents become rows of tokens."""

    tokenizer: Any
    vocab_size: int | None
    seq_len: int | None  # None fits it to the examples.
    max_seq_len: int = MAX_FITTED_SEQ_LEN
    train_on: str = "answers"
    # Whether a text's last tokens get a padded row. They always do if there are examples too.
    keeps_the_tail: bool = False


def find_token_file(folder: Path, digest: str, seq_len: int) -> TokenFile | None:
    """Find what `write_token_file` left in `folder` for these documents, if it is still whole."""
    for path in folder.glob(f"{digest}-*"):
        if path.name == f"{digest}-{_checksum(path)}":
            return TokenFile(path, digest, path.stat().st_size // _TOKEN.itemsize, seq_len)
    return None


def write_token_file(folder: Path, documents: Documents, how: Tokenizing) -> TokenFile:
    """Tokenize the documents into a file that is named after their digest and its own checksum.

    It has all texts as one stream, and then the examples, packed into whole rows.
    """
    draft = folder / "partial"
    with writing(folder):
        files.make_folder(folder)
        try:
            with files.synced_file(draft) as file, closing(Packer(folder)) as packer:
                _write_texts(file, packer, documents, how)
                seq_len = how.seq_len or _fitted_seq_len(packer.longest, how.max_seq_len)
                if documents.tally.has_examples or how.keeps_the_tail:
                    _write_rows(file, packer.rows(seq_len, documents.tally), seq_len)
                count = file.tell() // _TOKEN.itemsize
            path = folder / f"{documents.digest}-{_checksum(draft)}"
            files.rename(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    return TokenFile(path, documents.digest, count, seq_len)


def _write_texts(file: IO[bytes], packer: Packer, documents: Documents, how: Tokenizing) -> None:
    """Write the tokens of the texts, and give those of the examples to `packer`."""
    marker = Marker(how.tokenizer, how.train_on, how.seq_len or how.max_seq_len, documents.tally)
    bar = tqdm(desc="Tokenizing", unit=" tokens", unit_scale=True, delay=5)

    def texts() -> Iterator[Text]:
        for document in documents:
            if not isinstance(document, Example):
                yield document
                continue
            for marked in marker.mark(document):
                _check_in_vocabulary(marked & TOKEN, how.vocab_size)
                packer.add(marked)
                bar.update(len(marked))

    with bar:
        for tokens in tokenize(texts(), how.tokenizer):
            array = np.array(tokens, _TOKEN)
            _check_in_vocabulary(array, how.vocab_size)
            file.write(array.tobytes())
            bar.update(len(tokens))


def _write_rows(file: IO[bytes], rows: Iterable[np.ndarray], seq_len: int) -> None:
    """Fill up the last row of text, and write `rows` after it."""
    padding = np.array(PADDING, _TOKEN).tobytes()
    tail = file.tell() // _TOKEN.itemsize % seq_len
    if tail == 1:  # The last end-of-text token would make a row with nothing to predict.
        file.seek(-_TOKEN.itemsize, os.SEEK_CUR)
    elif tail:
        file.write(padding * (seq_len - tail))
    for row in rows:
        file.write(row.tobytes())
    file.write(padding)  # The last row has no neighbour to share its last token with.


def _fitted_seq_len(longest_example: int, limit: int) -> int:
    steps = max(1, math.ceil(longest_example / _SEQ_LEN_STEP))
    return min(steps * _SEQ_LEN_STEP, limit)


def _check_in_vocabulary(tokens: np.ndarray, vocab_size: int | None) -> None:
    if vocab_size is not None and tokens.max(initial=0) >= vocab_size:
        raise UserError(
            f"the tokenizer gives token {tokens.max()}, but the model has only {vocab_size}. "
            "Resize the model's embeddings, or use its own tokenizer."
        )


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
