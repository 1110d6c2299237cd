"""Tells whether what was built from some objects is still up to date."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any


class IdentitySnapshot:
    """Remembers tensors without keeping their memory. A copy remembers nothing."""

    def __init__(self, tensors: Sequence[Any] = ()) -> None:
        self._references = list(map(weakref.ref, tensors))

    def __reduce__(self) -> tuple[Any, ...]:
        return IdentitySnapshot, ()

    def are(self, tensors: Sequence[Any]) -> bool:
        if len(tensors) != len(self._references):
            return False
        return all(map(operator.is_, tensors, map(operator.call, self._references)))
