"""The marks of `tests/pairs.py`, through this suite's own conftest."""

from itertools import combinations, product

import pytest

pytest_plugins = ["pytester"]

TEST = """
import pytest

pytestmark = pytest.mark.each_value

{mark}
@pytest.mark.cuda
@pytest.mark.ranks({worlds})
@pytest.mark.both_transports
@pytest.mark.parametrize("model", ["a", "b", "c", pytest.param("d", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("left", "right"), [(0, []), (0, None), (1, None)], ids=["first", "second", "third"]
)
def {name}(model, left, right):
    pass
"""
OPTIONS = [("packed", "direct"), ("2ranks", "3ranks"), "abc", ("first", "second", "third")]


@pytest.fixture
def collect(pytester):
    pytester.makeconftest(
        "from tests.conftest import pytest_collection_modifyitems, pytest_generate_tests\n"
        "from tests.conftest import transport, world"
    )
    pytester.makeini("[pytest]\nfilterwarnings = ignore::pytest.PytestUnknownMarkWarning")

    def cases(mark="", select="not slow", worlds="2, 3", name="test_it"):
        pytester.makepyfile(TEST.format(mark=mark, worlds=worlds, name=name))
        run = pytester.inline_run("--collect-only", "-m", select, "--assert=plain")
        items = run.getcall("pytest_collection_finish").session.items
        return [set(item.callspec.id.split("-")) for item in items]

    return cases


@pytest.mark.cpu
def test_pairwise_keeps_every_pair_in_a_third_of_the_cases(collect):
    kept = collect("@pytest.mark.pairwise")
    assert len(kept) <= 12
    for one, other in combinations(OPTIONS, 2):
        for pair in product(one, other):
            assert any(case >= set(pair) for case in kept), pair
    assert collect("@pytest.mark.pairwise") == kept
    assert len(collect("@pytest.mark.pairwise", select="cuda")) == 48


@pytest.mark.cpu
def test_each_value_keeps_as_many_cases_as_the_longest_option_has_values(collect):
    kept = collect()
    assert len(kept) == 3
    assert set().union(*kept) == set().union(*OPTIONS)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["test_it", "test_another"])
def test_one_rank_covers_no_other_value(collect, name):
    kept = collect(worlds="1, 2", name=name)
    assert any("1ranks" in case for case in kept)
    on_two = set().union(*(case for case in kept if "2ranks" in case))
    assert on_two == set().union(*OPTIONS) - {"3ranks"}
