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
    """List the model's repeated blocks, whatever their size."""
    return list(dict.fromkeys(_blocks(model)))


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """List the blocks that hold enough untied parameters to be worth a collective."""
    blocks = all_blocks(model)
    holders = Counter(id(param) for block in blocks for param in block.parameters())
    for module in _outside(model, set(blocks)):
        holders.update(id(param) for param in module.parameters(recurse=False))

    def untied_elements(block: nn.Module) -> int:
        return sum(param.numel() for param in block.parameters() if holders[id(param)] == 1)

    return [block for block in blocks if untied_elements(block) >= MIN_ELEMENTS]


def find_parts(block: nn.Module) -> Iterator[nn.Module]:
    """Yield the largest children of a block that is too large, until the rest is small enough."""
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


def find_embedding_and_head(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """List a language model's embedding and head, if they are large and untied.

    Any other embedding table or head may serve only some batches. Then only some ranks would ask
    for its all-gather, so it cannot be a unit.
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
    if not blocks or len(pairs) != 1:
        return []
    return [
        layer
        for layer in pairs[0]
        if _is_leaf(layer) and all(holders[id(param)] == 1 for param in layer.parameters())
    ]


def outermost(units: Sequence[nn.Module]) -> list[nn.Module]:
    """Pick the blocks among the user's units: not single layers, stacks or parts of a block."""
    chosen = set(units)

    def is_stack_of_units(module: nn.Module) -> bool:
        children = module.children()
        return is_list(module) and any(each in chosen and not _is_leaf(each) for each in children)

    def is_block(unit: nn.Module) -> bool:
        is_single_layer = _is_leaf(unit) and is_torch_layer(unit)
        return not is_single_layer and not any(map(is_stack_of_units, unit.modules()))

    blocks = [unit for unit in units if is_block(unit)]
    parts = {part for block in blocks for part in block.modules() if part is not block}
    return [block for block in blocks if block not in parts]


def _size(module: nn.Module) -> int:
    """Count the elements that a rank gathers. Under tensor parallelism, that is only its part."""
    total = 0
    for param in module.parameters():
        split = TPSpec.of(param)
        parts = split.mesh.size() if split is not None and split.dim is not None else 1
        total += param.numel() // parts
    return total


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
            # A member that is like no other and has repeated blocks inside, such as a ResNet's
            # `layer1`, is a group of blocks.
            is_block = shapes[_shapes(child)] > 1 or not _holds_repeats(child)
        else:
            is_block = child in repeated and not _holds_repeats(child)
        if is_block:
            yield child
        else:
            yield from _blocks(child)


def _children(module: nn.Module) -> list[nn.Module]:
    """List the children that have parameters, except experts.

    Ranks call different experts, so their all-gathers would not match if experts were units.
    """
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
    """List the siblings that share their class with another and are more than a single layer."""
    large = [m for m in siblings if sum(p.ndim > 1 for p in m.parameters()) > 1]
    classes = Counter(map(type, large))
    return [module for module in large if classes[type(module)] > 1]


def _holds_repeats(module: nn.Module) -> bool:
    children = _children(module)
    return bool(is_list(module) and _repeated(children)) or any(map(_holds_repeats, children))


def _shapes(module: nn.Module) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(p.shape) for p in module.parameters())


def _outside(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield `module` and the modules below it that are in none of `blocks`."""
    if module not in blocks:
        yield module
        for child in module.children():
            yield from _outside(child, blocks)
