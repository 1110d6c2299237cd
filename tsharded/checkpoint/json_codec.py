"""Python values as JSON, and back with their types. Tensors are stored elsewhere."""

import base64
import io
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_FROM_TEXT = {"float": float, "complex": complex, "path": Path, "device": torch.device}
DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def encode(value: Any, where: str, store: Callable[[torch.Tensor, str], Any] | None = None) -> Any:
    """Return `value` as plain JSON data, in which a type that JSON lacks is `{type: contents}`.

    Args:
        where: What an error calls `value`, such as "extra['loader']".
        store: Is given each dense tensor and its `where`, and returns the contents for it.
    """
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value

    def each(items: Any) -> list[Any]:
        return [encode(item, f"{where}[{index}]", store) for index, item in enumerate(items)]

    def pairs() -> list[Any]:
        return [
            [encode(key, f"a key of {where}", store), encode(item, f"{where}[{key!r}]", store)]
            for key, item in value.items()
        ]

    if kind is list:
        return each(value)
    if kind in _SEQUENCES.values():
        return {kind.__name__: each(value)}
    if kind in _MAPPINGS.values():
        return {kind.__name__: pairs()}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return {"defaultdict": [value.default_factory.__name__, pairs()]}
    if kind is deque:
        return {"deque": [each(value), value.maxlen]}
    if kind in (float, complex, torch.dtype, torch.device):
        return {kind.__name__: str(value)}
    if isinstance(value, Path):
        return {"path": str(value)}
    if kind in (bytes, bytearray):
        return {kind.__name__: base64.b64encode(value).decode()}
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        text = _base64_of(lambda file: np.save(file, value, allow_pickle=False))
        return {"ndarray" if kind is np.ndarray else "numpy": text}
    if kind is torch.Tensor and value.layout is not torch.strided:
        return {"sparse": _base64_of(lambda file: torch.save(value.detach().cpu(), file))}
    if isinstance(value, torch.Tensor) and store is not None:
        return {"tensor": store(value, where)}
    raise TypeError(
        f"{where} is of type {kind.__name__}, which a checkpoint cannot hold without pickling it. "
        "Use numbers, strings, bytes, tensors, numpy arrays and plain containers, such as an "
        "object's state_dict()."
    )


def _base64_of(write: Callable[[io.BytesIO], None]) -> str:
    file = io.BytesIO()
    write(file)
    return base64.b64encode(file.getbuffer()).decode()


def decode(data: Any, fetch: Callable[[Any], Any] | None = None) -> Any:
    """Undo `encode`. For each tensor, `fetch` is given what `store` returned."""
    if isinstance(data, list):
        return [decode(item, fetch) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, contents),) = data.items()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(contents, fetch))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(decode(contents, fetch)))
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](contents)
    if kind == "defaultdict":
        return defaultdict(_FACTORIES[contents[0]], decode(contents[1], fetch))
    if kind == "deque":
        return deque(*decode(contents, fetch))
    if kind == "dtype":
        return DTYPES[contents]
    if kind == "tensor" and fetch is not None:
        return fetch(contents)
    raw = base64.b64decode(contents)
    if kind in ("ndarray", "numpy"):
        array = np.lib.format.read_array(io.BytesIO(raw), allow_pickle=False)
        return array if kind == "ndarray" else array[()]
    if kind == "sparse":
        with torch.sparse.check_sparse_tensor_invariants():
            return torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True)
    return {"bytes": bytes, "bytearray": bytearray}[kind](raw)


def replace(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Copy nested containers, with `change` applied to each member of type `kind`."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        copy = value.copy()
        for key, item in value.items():
            copy[key] = replace(item, kind, change)
        return copy
    if type(value) in (list, tuple, deque):
        items = [replace(item, kind, change) for item in value]
        return deque(items, value.maxlen) if type(value) is deque else type(value)(items)
    return value
