"""Finds the model and the optimizer in a state dict that someone else gave to `dcp.save`."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from tsharded.checkpoint.index import Item
from tsharded.checkpoint.state_dict import is_extra_state, stored_name

Tree = dict[Any, Any]


def nest(items: Iterable[Item]) -> Tree:
    """Rebuild the nested state dict, with lists still as dicts of their indices."""
    root: Tree = {}
    for item in items:
        node = root
        for part in item.path[:-1]:
            node = node.setdefault(part, {})
        node[item.path[-1]] = item
    return root


def find_model(tree: Tree, keys: Collection[str]) -> Tree:
    """Return the dict that has the most of the model's `keys`. In a tie, "model" wins."""

    def score(path: tuple[Any, ...], node: Tree) -> tuple[int, bool]:
        held = (stored_name(str(key)) for key, value in node.items() if isinstance(value, Item))
        return sum(name in keys for name in held), path[-1:] == ("model",)

    nodes = dict(_nodes(tree))
    scores = {path: score(path, node) for path, node in nodes.items()}
    best = max(scores.values())
    paths = [path for path in nodes if scores[path] == best]
    keys_found, _ = best
    if keys_found:
        _check_single(paths, "model")

    is_top_level = not paths[0]
    state = {}
    for key, value in nodes[paths[0]].items():
        if not isinstance(value, Item) and not is_extra_state(str(key)):
            continue  # A nested dict, such as an optimizer's.
        is_object = isinstance(value, Item) and value.dtype is None
        if is_top_level and is_object and key not in keys:
            continue  # Such as a step number that was saved beside the weights.
        state[stored_name(str(key))] = _with_lists(value)
    return state


def find_optimizer(tree: Tree) -> Tree | None:
    """Return the dict that has "param_groups", if there is one."""
    nodes = {path: node for path, node in _nodes(tree) if "param_groups" in node}
    if not nodes:
        return None
    _check_single(list(nodes), "optimizer")
    (node,) = nodes.values()
    return {"state": {}} | _with_lists(node)  # DCP stores nothing for an empty dict.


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
    """Turn each dict with the keys 0, 1, 2 and so on back into the list that it was."""
    if not isinstance(node, dict):
        return node
    if node and set(node) == set(range(len(node))):
        return [_with_lists(node[index]) for index in range(len(node))]
    return {key: _with_lists(child) for key, child in node.items()}
