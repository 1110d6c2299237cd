"""What the command line reports without a traceback."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from tsharded.monitor.out_of_memory import is_out_of_memory

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The advice that an out-of-memory error gives in Python, and the same for the command line.
_FLAGS = {
    "a smaller batch, with gradient accumulation,": "a greater --accumulate",
    "recompute=True": "--recompute",
    "offload=True": "--offload",
    "Precision(master='bf16')": "--master bf16",
    "tsharded.AdamW(state='8bit')": "--state 8bit",
    "building the model on the meta device and passing weights=": "a model in safetensors files",
}


class UserError(Exception):
    """Something that the user can fix. The message says what and how."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` into a `UserError` that names `path`."""
    try:
        yield
    except OSError as error:
        codes = {getattr(each, "errno", None) for each in (error, error.__cause__)}
        full = [os.strerror(code) for code in _NO_ROOM if code in codes]
        reason = full[0] if full else (error.strerror or str(error)).rstrip(".")
        raise UserError(
            f"cannot write {path}: {reason}. Check the free space and the permissions there. No "
            "checkpoint was lost, and --resume goes on from the last one."
        ) from error


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn any error into a `UserError` that names the model."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The hub, transformers and safetensors each have their own.
        reason = first_line(error)
        raise UserError(
            f"cannot load the model {name!r}: {reason}. --model takes a Hugging Face name, such "
            "as distilbert/distilgpt2, or a folder written by save_pretrained."
        ) from error


@contextmanager
def advising_in_flags() -> Iterator[None]:
    """Spell the advice in an out-of-memory error as the command line does."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            for option, flag in _FLAGS.items():
                error.args = (str(error).replace(option, flag),)
        raise


def first_line(error: Exception) -> str:
    """The first line of another library's error, to be quoted within a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def say(message: str) -> None:
    """Tell the user something that is no result, without breaking a progress bar."""
    tqdm.write(message, file=sys.stderr)
