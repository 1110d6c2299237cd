"""Tells what a model's linear layers are for: the output head, a router, or an adapter."""

import re
from collections.abc import Iterator

from torch import nn

from tsharded._compat.foreign import foreign_classes
from tsharded.params.auto_units import is_list

_HEAD_NAME = re.compile(r"(.*_)?head|classifier|score|output")

Paths = dict[nn.Module, str]  # Each module of a model, with its path.


def conv1d_class(module: nn.Module) -> type | None:
    """Return GPT-2's class of linear layer, which stores [inputs, outputs], if `module` is one."""
    return foreign_classes(module, "transformers.pytorch_utils").get("Conv1D")


def last_name(path: str) -> str:
    return path.rpartition(".")[2]


def adapter_layers(paths: Paths) -> Iterator[nn.Module]:
    """Yield all modules of low-rank adapters."""
    for module in paths:
        for name, child in module.named_children():
            if name.startswith("lora_"):
                yield from child.modules()


def routers(paths: Paths) -> Iterator[nn.Module]:
    """Yield all modules that route tokens to experts."""
    for module in paths:
        children = dict(module.named_children())
        for name, child in children.items():
            if name in ("gate", "router") and "experts" in children:
                yield from child.modules()


def output_heads(layers: list[nn.Module], paths: Paths) -> list[nn.Module]:
    """Return the layers that are declared or named as heads, or else a last one outside blocks."""
    in_blocks = _modules_in_blocks(paths)
    outside = [layer for layer in layers if layer not in in_blocks]
    heads = [head for head in map(_declared_head, paths) if head is not None and head in paths]
    heads += [layer for layer in outside if _HEAD_NAME.fullmatch(last_name(paths[layer]))]
    if not heads and len(layers) > 1 and layers[-1] in outside:
        return [layers[-1]]
    return heads


def _declared_head(module: nn.Module) -> nn.Module | None:
    """Ask a model of transformers for its head."""
    get_head = getattr(type(module), "get_output_embeddings", None)
    try:
        return get_head(module) if callable(get_head) else None
    except (AttributeError, NotImplementedError):  # A model with no head.
        return None


def _modules_in_blocks(paths: Paths) -> set[nn.Module]:
    """Return all that lies below a member of a list. In an `nn.Sequential` it must be repeated."""
    in_blocks: set[nn.Module] = set()
    for container in filter(is_list, paths):
        classes = [type(child) for child in container.children()]
        for child in container.children():
            if not isinstance(container, nn.Sequential) or classes.count(type(child)) > 1:
                in_blocks.update(below for below in child.modules() if below is not child)
    return in_blocks
