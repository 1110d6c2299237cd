"""Finds a model's repeated blocks and its other units, for `units="auto"`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from tsharded.params.tensor_parallel import TPSpec
from tsharded.precision.casts import is_torch_layer

# Below 128 KiB in bf16, a collective is all latency, and keeping the weights costs next to nothing.
MIN_ELEMENTS = 1 << 16
# From 2 GiB in bf16, a block and the next one's prefetch are too much to hold at once.
MAX_ELEMENTS = 1 << 30
# An embedding or a head of 8 MiB in bf16 is not worth holding through every block.
VOCABULARY_ELEMENTS = 1 << 22


def all_blocks(model: nn.Module) -> list[nn.Module]:
    return list(dict.fromkeys(_blocks(model)))


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The blocks that hold enough parameters of their own to be worth a collective."""
    blocks = all_blocks(model)
    inside = set(blocks)
    holders = Counter(id(p) for block in blocks for p in block.parameters())
    holders.update(id(p) for module in _outside(model, inside) for p in module.parameters(False))
    return [
        block
        for block in blocks
        if sum(p.numel() for p in block.parameters() if holders[id(p)] == 1) >= MIN_ELEMENTS
    ]


def find_parts(block: nn.Module) -> Iterator[nn.Module]:
    """Of a block that is too large, its largest children, until the rest is small enough."""
    rest = _size(block)
    if rest <= MAX_ELEMENTS:
        return
    # A parent may read a single layer's weight without calling it, and nothing calls a list.
    children = [
        child
        for child in _children(block)
        if not isinstance(child, nn.Linear | nn.ModuleList | nn.ModuleDict)
        and type(child).forward is not nn.Module.forward
    ]
    for child in sorted(children, key=_size, reverse=True):
        if rest > MAX_ELEMENTS and _size(child) >= MAX_ELEMENTS // 16:
            rest -= _size(child)
            yield child


def find_ends(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """A language model's embedding and head, if they are large and untied.

    Any other table or head may serve only some batches, and so only some ranks.
    """
    holders = Counter(id(p) for module in model.modules() for p in module.parameters(False))
    outside = list(dict.fromkeys(_outside(model, set(blocks))))
    pairs = [
        (table, head)
        for table in outside
        if isinstance(table, nn.Embedding) and _size(table) >= VOCABULARY_ELEMENTS
        for head in outside
        if isinstance(head, nn.Linear) and head.out_features == table.num_embeddings
    ]
    return [
        layer
        for layer in (pairs[0] if blocks and len(pairs) == 1 else ())
        if _is_leaf(layer) and all(holders[id(param)] == 1 for param in layer.parameters())
    ]


def outermost(units: Sequence[nn.Module]) -> list[nn.Module]:
    """Of the user's units, the blocks: not a single layer, a stack of units or a block's part."""
    chosen = set(units)
    blocks = [
        unit
        for unit in units
        if not (_is_leaf(unit) and is_torch_layer(unit))
        if not any(
            is_list(module) and any(m in chosen and not _is_leaf(m) for m in module.children())
            for module in unit.modules()
        )
    ]
    parts = {part for block in blocks for part in block.modules() if part is not block}
    return [block for block in blocks if block not in parts]


def _size(module: nn.Module) -> int:
    """Under tensor parallelism, only this rank's part is gathered."""
    splits = ((param, TPSpec.of(param)) for param in module.parameters())
    return sum(p.numel() // (s.mesh.size() if s and s.dim is not None else 1) for p, s in splits)


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _blocks(parent: nn.Module) -> Iterator[nn.Module]:
    children = _children(parent)
    listed = is_list(parent)
    repeated = _repeated(children)
    shapes = Counter(_shapes(child) for child in children)
    for child in children:
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            is_block = False  # Nothing calls these.
        elif listed:
            # A member that is like no other and has blocks of its own is a stage, as in a ResNet.
            is_block = shapes[_shapes(child)] > 1 or not _holds_repeats(child)
        else:
            is_block = child in repeated and not _holds_repeats(child)
        yield from [child] if is_block else _blocks(child)


def _children(module: nn.Module) -> list[nn.Module]:
    """Those with parameters, less experts: ranks call different ones, so they cannot be units."""
    if isinstance(module, nn.ModuleList) and "expert" in type(module).__name__.lower():
        return []
    return [
        child
        for name, child in module.named_children()
        if "expert" not in name.lower() and next(child.parameters(), None) is not None
    ]


def is_list(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleDict):
        return all(key.isdigit() for key in module)
    return isinstance(module, nn.ModuleList | nn.Sequential)


def _repeated(siblings: list[nn.Module]) -> list[nn.Module]:
    """Those that share their class with another and are more than a single layer."""
    large = [m for m in siblings if sum(p.ndim > 1 for p in m.parameters()) > 1]
    classes = Counter(map(type, large))
    return [module for module in large if classes[type(module)] > 1]


def _holds_repeats(module: nn.Module) -> bool:
    children = _children(module)
    return bool(is_list(module) and _repeated(children)) or any(map(_holds_repeats, children))


def _shapes(module: nn.Module) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(p.shape) for p in module.parameters())


def _outside(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    if module not in blocks:
        yield module
        for child in module.children():
            yield from _outside(child, blocks)
