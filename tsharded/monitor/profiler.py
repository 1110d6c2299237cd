"""Ranges for torch's profiler that say which module the work is for."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch.profiler import record_function

from tsharded.runtime.schedule import Action, Stream
from tsharded.runtime.unit import Unit


def forward_range(path: str) -> AbstractContextManager[Any]:
    return _range("forward", path)


def action_range(action: Action, units: Sequence[Unit]) -> AbstractContextManager[Any]:
    what = action.verb.name
    if action.after is not None and action.stream in (Stream.COMPUTE, Stream.HOST):
        what += f"_for_{action.after.name}"
    return _range(what.lower(), units[max(action.unit, ~action.unit)].path)


def _range(what: str, path: str) -> AbstractContextManager[Any]:
    return record_function(f"tsharded::{what} {path or '(root)'}")
