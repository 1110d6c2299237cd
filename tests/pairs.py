"""Leaves a few cases of a parametrised test in `make test`, and marks the others `slow`.

`@pytest.mark.pairwise` keeps every pair of values of two options. `@pytest.mark.each_value` keeps
every value once. An option is one `parametrize`, the number of ranks, or the transport. Either mark
may be a file's `pytestmark`, and a test's own mark overrides the file's.
"""

import zlib
from collections import Counter, defaultdict
from itertools import combinations

import pytest

# For each mark, how many options' values are covered together.
STRENGTHS = {"each_value": 1, "pairwise": 2}

_ONE_RANK = ("world", "one rank")


def slow(*values):
    """These values of one `parametrize`, for `make test-all` alone."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def covering(needs):
    """Chooses a few keys of `needs`, a dict of sets, whose sets hold all that any of them holds.

    Of two keys that add as much, the one that repeats the least wins, and then the earlier one.
    """
    missing = set().union(*needs.values())
    uses = Counter()
    chosen = []

    def merit(key):
        return len(needs[key] & missing), -sum(uses[need] for need in needs[key])

    while missing:
        best = max(needs, key=merit)
        chosen.append(best)
        missing -= needs[best]
        uses.update(needs[best])
    return chosen


def mark_the_rest_slow(items):
    """Marks each case outside its test's covering set. One that is slow already covers nothing."""
    tests = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and _strength(item) and not item.get_closest_marker("slow"):
            tests[item.parent, item.originalname].append(item)
    for (_, name), cases in tests.items():
        # Each test starts at another case, so that a file's tests do not all choose alike.
        start = zlib.crc32(name.encode()) % len(cases)
        kept = covering(_needs(cases[start:] + cases[:start]))
        for case in cases:
            if case not in kept:
                case.add_marker("slow")


def _strength(item):
    return next((STRENGTHS[m.name] for m in item.iter_markers() if m.name in STRENGTHS), None)


def _needs(cases):
    """The combinations of values that each case covers."""
    always_alone = all(case.callspec.params.get("world") == 1 for case in cases)
    needs = {}
    for case in cases:
        options = _options(case)
        needs[case] = set(combinations(options, min(_strength(case), len(options))))
        if _ONE_RANK in options and not always_alone:
            # One rank shards nothing, so each other value must also run on more ranks.
            needs[case] = {need for need in needs[case] if _ONE_RANK in need}
    return needs


def _options(case):
    """The case's value of each option. Values need not be hashable, so most go by identity."""
    values = dict(case.callspec.params)
    options = []
    if values.get("world") == 1:
        options.append(_ONE_RANK)
        del values["world"]
        values.pop("transport", None)  # One rank sends nothing, so it tests neither transport.
    for mark in case.iter_markers("parametrize"):
        names = mark.args[0]
        if isinstance(names, str):
            names = names.replace(",", " ").split()
        options.append(tuple((name, id(values.pop(name, None))) for name in names))
    return options + [(name, id(value)) for name, value in values.items()]
