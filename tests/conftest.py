"""Runs a test marked `ranks` in every process of a group. Its arguments must be picklable."""

import gc
import inspect
import os

import pytest
import torch

from perf.fake_ranks import fake_group
from tests import pairs
from tests import transport as transports
from tests.pool import DEVICE, SIMULATED, Pool, RankError, backend_for

# The tests build their own models and tokenizers.
os.environ["HF_HUB_OFFLINE"] = "1"

# Several processes of the suite share each core. A thread that waits for another would spin there.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

collect_ignore = ["cuda_sim"] if SIMULATED else ["cuda_sim", "simulated"]

# When each folder runs; any other has turn 2. On a GPU, time may run out, so kernels and the
# runtime go first, and what kills ranks goes last. On a CPU the long files and those that sleep go
# first, so that no worker is left to finish one of them alone.
_GPU_TURNS = {"kernels": 0, "runtime": 1, "hooks": 1, "fp8": 1, "cli": 3, "desync": 4}
_CPU_TURNS = {"kernels": 0, "perf": 0, "desync": 0, "cli": 1, "randomised": 1, "scale": 1}

_IDLE_GROUPS = 15

_pools = {}
_worlds = set()


@pytest.fixture(autouse=True)
def world():
    """The number of ranks; see `pytest_generate_tests`."""


@pytest.fixture(autouse=True)
def transport(request):
    """The default of `shard`. At the tests' sizes, "auto" packs everything."""
    transports.use(value := getattr(request, "param", "auto"))
    yield value
    transports.use("auto")


@pytest.fixture
def one_rank_of_eight():
    """This process in torch's fake process group, where collectives do nothing."""
    with fake_group(8):
        yield


@pytest.fixture(autouse=True, scope="module")
def _close_pools_with_many_groups():
    """Each gloo group wakes a thread on each rank a hundred times a second, even while idle.

    The groups of a few meshes on 4 and 8 ranks would take most of a core from all later files.
    """
    yield
    for world, pool in list(_pools.items()):
        if DEVICE == "cpu" and pool.groups > _IDLE_GROUPS:
            _pools.pop(world).close()


def pytest_configure(config):
    for mark in (
        "pairwise: `make test` runs cases that hold every pair of values of the test's options",
        "each_value: `make test` runs cases that hold every value of the test's options",
    ):
        config.addinivalue_line("markers", mark)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_transports"):
        metafunc.parametrize("transport", ["packed", "direct"], indirect=True)
    if mark := metafunc.definition.get_closest_marker("ranks"):
        worlds = list(mark.args)
        if len(worlds) > 1 and torch.cuda.device_count() > max(worlds):
            worlds.append(torch.cuda.device_count())
        metafunc.parametrize("world", worlds, ids="{}ranks".format)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    pairs.mark_the_rest_slow(items)
    for item in items:
        if item.path.parent.name == "simulated":
            item.add_marker("cuda")
    turns = _CPU_TURNS if DEVICE == "cpu" else _GPU_TURNS
    items.sort(key=lambda item: turns.get(item.path.parent.name, 2))


def pytest_collection_finish():
    gc.freeze()  # Tests that collect garbage need not walk through all that was imported.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A race leaves the values right, since the simulator runs one thing after another."""
    if not SIMULATED:
        return (yield)
    import fakegpu

    before = len(fakegpu.faults())
    result = yield
    if found := fakegpu.faults()[before:]:
        pytest.fail("\n".join(found), pytrace=False)
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("ranks"):
        return None
    function, given = pyfuncitem.obj, pyfuncitem.funcargs
    arguments = {name: given[name] for name in inspect.signature(function).parameters}
    _run_on(given["world"], function, arguments, given["transport"])
    return True


@pytest.fixture
def run_on(transport):
    """Calls a function in every process of a group, for tests that need groups of two sizes."""
    return lambda world, function, **arguments: _run_on(world, function, arguments, transport)


def _run_on(world, function, arguments, transport):
    if world not in _pools:
        _pools[world] = Pool(world, backend_for(world))
        _worlds.add(world)
    try:
        _pools[world].run(transports.use, {"transport": transport})
        _pools[world].run(function, arguments)
    except RankError as error:
        _pools.pop(world).close()
        failure = str(error)
    else:
        return
    pytest.fail(failure, pytrace=False)


def pytest_terminal_summary(terminalreporter):
    device = "simulated GPUs" if SIMULATED else DEVICE
    groups = (f"{world} ranks over {backend_for(world)}" for world in sorted(_worlds))
    terminalreporter.write_line("; ".join([f"torch {torch.__version__} on {device}", *groups]))


def pytest_unconfigure():
    while _pools:
        _pools.popitem()[1].close()
