"""Random models, programs and options against unsharded PyTorch.

`SEEDS=17` or `SEEDS=0:2000` in the environment runs those cases in place of the quick ones.
"""

import os
import sys
import warnings
from functools import cache
from itertools import combinations, product

import pytest
import torch
import torch.distributed as dist

from tests.fp8.support import CAPABILITY, RECIPES
from tests.pool import DEVICE
from tests.randomised import sharding, trees
from tests.randomised.cases import CHOICES, REFUSED, covering, draw
from tests.randomised.comparison import Comparison

AT_ONCE = 20  # Cases in one test, which the pool gives a limited time.


@cache
def quick():
    return covering([draw(seed) for seed in range(-100, 2000)])


def chosen():
    if not (seeds := os.environ.get("SEEDS")):
        return quick()
    first, _, end = seeds.partition(":")
    return [draw(seed) for seed in range(int(first), int(end) if end else int(first) + 1)]


def batches():
    recipes = [] if CAPABILITY and CAPABILITY < (8, 9) else RECIPES
    cases = [case for case in chosen() if not case.in_fp8 or case.precision in recipes]
    for world in CHOICES["world"]:
        same = [case for case in cases if case.world == world]
        for start in range(0, len(same), AT_ONCE):
            batch = same[start : start + AT_ONCE]
            name, mark = f"{world}ranks-from-{batch[0].seed}", pytest.mark.ranks(world)
            yield pytest.param(world, batch, id=name, marks=mark)


def pytest_generate_tests(metafunc):
    """Not a decorator, which every rank would run as it imports this file."""
    if "cases" in metafunc.fixturenames:
        metafunc.parametrize(("world", "cases"), list(batches()))


def test_sharded_training_agrees_with_unsharded(cases, tmp_path):
    for case in cases:
        if dist.get_rank() == 0:
            print(case, file=sys.stderr, flush=True)  # After a hang, the last line is the culprit.
        try:
            with warnings.catch_warnings(action="ignore"):
                Comparison(case, tmp_path).run()
        except Exception as error:
            error.add_note(str(case))
            raise


def test_every_pair_of_values_is_in_a_quick_case_or_refused():
    values = [[(name, value) for value in CHOICES[name]] for name in CHOICES]
    pairs = {pair for two in combinations(values, 2) for pair in product(*two)}
    assert pairs - set().union(*(case.pairs() for case in quick())) == set(REFUSED)


def shard_and_step(case):
    sharding.shard(case, model := trees.build(case).to(DEVICE))
    for param in model.parameters():
        param.grad = torch.zeros_like(param) if param.requires_grad else None
    torch.optim.SGD(model.parameters()).step()


@pytest.mark.ranks(2)
def test_a_refused_pair_says_why():
    usual = draw(0)._replace(
        world=2, mesh="default", precision="bf16", master="fp32", fp8_layers="default"
    )
    for pair, words in REFUSED.items():
        case = usual._replace(**{"offload": False} | dict(pair))
        with pytest.raises((ValueError, RuntimeError), match=words):
            shard_and_step(case)
