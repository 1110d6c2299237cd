"""From a seed to a number of ranks and the options of `shard`. Plain Python."""

import random
from itertools import combinations
from typing import NamedTuple

# Each option's values, with how often they are drawn.
CHOICES = {
    "world": {1: 7, 2: 9, 3: 2, 4: 2},
    "mesh": {"default": 15, "1-D": 4, "replicas": 8, "tensor": 2, "replicas+tensor": 1},
    "precision": {"fp32": 9, "bf16": 4, "fp16": 1, "fp8": 2, "fp8-rowwise": 1, "fp8-blockwise": 1},
    "master": {"fp32": 3, "bf16": 1},
    "cast_inputs": {True: 3, False: 1},
    "fp8_layers": {"default": 2, "fp8_exclude": 1, "fp8_include": 1},
    "units": {"auto": 4, "classes": 2, "some": 3, "all": 1, "none": 1},
    "reshard": {True: 3, False: 2},
    "transport": {"auto": 1, "packed": 1, "direct": 1},
    "kernels": {"auto": 120, "torch": 79, "triton": 1},  # The interpreter is slow.
    "weights": {False: 4, True: 1},
    "recompute": {False: 3, True: 2},
    "offload": {False: 3, True: 2},
    "optimizer": {"SGD": 1, "AdamW": 3, "AdamW-8bit": 1},
}

# The only pairs that do not work, each with words from its error.
REFUSED = {
    (("precision", "fp16"), ("master", "bf16")): "does not go with",
    (("master", "bf16"), ("optimizer", "SGD")): "has a bf16 master",
    **{
        (("mesh", mesh), ("offload", True)): "does not go with tensor parallelism"
        for mesh in ("tensor", "replicas+tensor")
    },
    **{
        (("precision", precision), ("fp8_layers", field)): "needs a recipe"
        for precision in ("fp32", "bf16", "fp16")
        for field in ("fp8_exclude", "fp8_include")
    },
}


class Case(NamedTuple):
    """The seed also gives the model and the program."""

    seed: int
    world: int
    mesh: str
    precision: str
    master: str
    cast_inputs: bool
    fp8_layers: str
    units: str
    reshard: bool
    transport: str
    kernels: str
    weights: bool
    recompute: bool
    offload: bool
    optimizer: str

    def __str__(self):
        options = " ".join(f"{name}={getattr(self, name)}" for name in CHOICES)
        return f"SEEDS={self.seed}: {options}"

    def random(self, purpose):
        """A generator for each purpose, so that a change to one leaves the others' draws alone."""
        return random.Random(f"{self.seed} {purpose}")

    def pairs(self):
        return set(combinations([(name, getattr(self, name)) for name in CHOICES], 2))

    @property
    def in_fp8(self):
        return self.precision.startswith("fp8")

    @property
    def compute(self):
        return "bf16" if self.in_fp8 else self.precision

    @property
    def has_tensor_parallelism(self):
        return "tensor" in self.mesh


def draw(seed):
    """A negative seed always has Triton's kernels, which are otherwise rare."""
    source, chosen = random.Random(seed), {}
    for name, weights in CHOICES.items():
        allowed = [v for v in weights if not any((c, (name, v)) in REFUSED for c in chosen.items())]
        (chosen[name],) = source.choices(allowed, [weights[value] for value in allowed])
    return Case(seed, **chosen | ({"kernels": "triton"} if seed < 0 else {}))


def covering(cases):
    """A few of `cases` that have every pair of values that any of them has."""
    pairs, chosen = {case: case.pairs() for case in cases}, []
    missing = set().union(*pairs.values())
    while missing:
        chosen.append(max(pairs, key=lambda case: len(pairs[case] & missing)))
        missing -= pairs[chosen[-1]]
    return chosen
