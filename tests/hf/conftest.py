import pytest

from tests.cli.conftest import tokenizer  # noqa: F401
from tests.conftest import _pools
from tests.pool import Pool, RankError, backend_for


@pytest.fixture
def run_on():
    """For a test that needs groups of several sizes: runs a function in the shared pool of one."""

    def run(world, function, **arguments):
        if world not in _pools:
            _pools[world] = Pool(world, backend_for(world))
        try:
            _pools[world].run(function, arguments)
        except RankError:
            _pools.pop(world).close()
            raise

    return run
