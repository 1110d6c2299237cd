"""Ties and unties a model's parameters as `from_pretrained` would for a checkpoint."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import nn

from tsharded.interop.slots import Slot
from tsharded.params.tensor_parallel import TPSpec


def tie_groups(slots: Mapping[str, Slot], declared: Mapping[str, str]) -> list[list[str]]:
    """Group the names that share a tensor. `declared` maps followers to leaders, which go first.

    Declared ties count too, as accelerate's `init_empty_weights` builds a model without them.
    """
    groups: dict[int, list[str]] = {}
    for name, slot in slots.items():
        groups.setdefault(id(slot.get()), []).append(name)
    group_of = {name: group for group in groups.values() for name in group}
    for follower, leader in declared.items():
        if follower not in slots or leader not in slots or group_of[follower] is group_of[leader]:
            continue
        first = slots[leader].get()
        second = slots[follower].get()
        if first.is_meta and second.is_meta and first.shape == second.shape:
            joining = group_of[follower]
            group_of[leader].extend(joining)
            group_of.update(dict.fromkeys(joining, group_of[leader]))
    distinct = {id(group): group for group in group_of.values()}.values()
    return [sorted(group, key=lambda name: name in declared) for group in distinct]


def choose_sources(
    groups: Iterable[list[str]], stored: Mapping[str, object], same: Callable[[str, str], bool]
) -> dict[str, str]:
    """For each name that can be filled, choose the stored name that fills it.

    Tied names stay tied if their stored values are the `same`, or if only one of them is stored.
    """
    sources = {}
    for group in groups:
        distinct: list[str] = []
        for name in group:
            if name in stored:
                sources[name] = next((other for other in distinct if same(other, name)), name)
                if sources[name] == name:
                    distinct.append(name)
        if distinct:
            sources |= {name: distinct[0] for name in group if name not in stored}
    return sources


def retie(slots: Mapping[str, Slot], sources: Mapping[str, str]) -> None:
    """Give names one tensor if they have one source, and otherwise each its own."""
    chosen: dict[tuple[str, bool, TPSpec | None], torch.Tensor] = {}
    taken = set()
    for name, source in sources.items():
        old = slots[name].get()
        # One tensor cannot be both frozen and trained, or split in two ways.
        key = (source, old.requires_grad, TPSpec.of(old))
        if key not in chosen:
            new = old
            if id(old) in taken:  # It was tied to a name with another source.
                new = old.detach().clone()
                if slots[name].is_parameter:
                    new = nn.Parameter(new, old.requires_grad)
                vars(new).update(vars(old))
            taken.add(id(old))
            chosen[key] = new
        slots[name].put(chosen[key])
