"""Finds the model and the optimizer in a state dict that someone else gave to `dcp.save`."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from tsharded.checkpoint.index import Item
from tsharded.checkpoint.model_state import is_extra_state, stored_name

Tree = dict[Any, Any]


def nest(items: Iterable[Item]) -> Tree:
    """The nested state dict, with lists still as dicts of their indices."""
    root: Tree = {}
    for item in items:
        node = root
        for part in item.path[:-1]:
            node = node.setdefault(part, {})
        node[item.path[-1]] = item
    return root


def find_model(tree: Tree, keys: Collection[str]) -> Tree:
    """The dict that has the most of the model's `keys`."""

    def score(path: tuple[Any, ...], node: Tree) -> tuple[int, bool]:
        held = (stored_name(str(key)) for key, value in node.items() if isinstance(value, Item))
        return sum(name in keys for name in held), path[-1:] == ("model",)

    nodes = dict(_nodes(tree))
    scores = {path: score(path, node) for path, node in nodes.items()}
    best = max(scores.values())
    paths = [path for path in nodes if scores[path] == best]
    if best[0]:
        _check_single(paths, "model")
    # A flat state dict may have other things beside it, and the model has no use for those.
    return {
        stored_name(str(key)): _with_lists(value)
        for key, value in nodes[paths[0]].items()
        if isinstance(value, Item) or is_extra_state(str(key))
        if paths[0] or key in keys or not isinstance(value, Item) or value.dtype is not None
    }


def find_optimizer(tree: Tree) -> Tree | None:
    nodes = {path: node for path, node in _nodes(tree) if "param_groups" in node}
    _check_single(list(nodes), "optimizer")
    return next(({"state": {}} | _with_lists(node) for node in nodes.values()), None)


def _check_single(paths: list[tuple[Any, ...]], what: str) -> None:
    if len(paths) > 1:
        names = " and ".join(repr(".".join(map(str, path))) for path in paths)
        raise ValueError(
            f"the checkpoint holds more than one {what}, under {names}, and nothing was loaded. "
            "Choose one with torch.distributed.checkpoint.load."
        )


def _nodes(node: Tree, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tree]]:
    yield path, node
    for key, child in node.items():
        if isinstance(child, dict):
            yield from _nodes(child, (*path, key))


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and set(node) == set(range(len(node))):
        return [_with_lists(node[index]) for index in range(len(node))]
    return {key: _with_lists(child) for key, child in node.items()}
