"""Ties and unties a model's parameters as `from_pretrained` would for a checkpoint."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import nn

from tsharded.interop.slots import Slot
from tsharded.params.tensor_parallel import TPSpec


def tie_groups(slots: Mapping[str, Slot], declared: Mapping[str, str]) -> list[list[str]]:
    """The names of each tensor, with those that others are declared to follow first.

    Declared ties count too, as accelerate's `init_empty_weights` builds a model without them.
    """
    groups: dict[int, list[str]] = {}
    for name, slot in slots.items():
        groups.setdefault(id(slot.get()), []).append(name)
    group_of = {name: group for group in groups.values() for name in group}
    for follower, leader in declared.items():
        if follower in slots and leader in slots and group_of[follower] is not group_of[leader]:
            first, second = slots[leader].get(), slots[follower].get()
            if first.is_meta and second.is_meta and first.shape == second.shape:
                group_of[leader] += (joined := group_of[follower])
                group_of.update(dict.fromkeys(joined, group_of[leader]))
    distinct = {id(group): group for group in group_of.values()}.values()
    return [sorted(group, key=declared.__contains__) for group in distinct]


def choose_sources(
    groups: Iterable[list[str]], stored: Mapping[str, object], same: Callable[[str, str], bool]
) -> dict[str, str]:
    """For each name that can be filled, the stored name that fills it and its ties."""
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
        key = source, old.requires_grad, TPSpec.of(old)
        if key not in chosen:
            new = old
            if id(old) in taken:
                new = old.detach().clone()
                if slots[name].is_parameter:
                    new = nn.Parameter(new, old.requires_grad)
                vars(new).update(vars(old))
            taken.add(id(old))
            chosen[key] = new
        slots[name].put(chosen[key])
