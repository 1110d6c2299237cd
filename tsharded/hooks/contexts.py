"""`gathered` and `no_sync`: the two blocks in which users change how a sharded model runs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import nn

from tsharded.hooks.autograd import UnitCall
from tsharded.hooks.module import runtimes_in, states_in
from tsharded.params.moved_buffers import MovedBuffers
from tsharded.params.tensor_parallel import GatheredTPWeight
from tsharded.runtime.runtime import Runtime
from tsharded.runtime.unit import Unit


@contextmanager
def no_sync(model: nn.Module, *, replicas_only: bool = False) -> Iterator[None]:
    """Add up whole fp32 gradients on each rank, at 4 bytes a parameter, instead of reducing them.

    The first backward outside this block reduces the sum.

    Args:
        replicas_only: Reduce as usual, and put off only the all-reduce over a mesh's replicas. That
            takes no memory. It does nothing if there are no replicas, or with `offload=True`.
    """
    with ExitStack() as stack:
        for runtime in runtimes_in(model, "no_sync"):
            stack.enter_context(runtime.no_sync(only_postpone=replicas_only))
        yield


@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Make the weights of `module` and all below it whole, in the compute dtype, on every rank.

    They meet tensors of other dtypes as in a forward, and gradients flow to the sharded parameters.
    An edit is also made to the masters, in their own precision. Each rank keeps those to its own
    rows, so make the same edit on all.
    """
    states = states_in(module, "gathered")
    with ExitStack() as stack:
        for runtime in runtimes_in(module, "gathered"):
            for listener in runtime.before_forward:
                if isinstance(listener, MovedBuffers) and not runtime.depth:
                    listener.before_gathered(module)
            own_states = [state for state in states if state.runtime is runtime]
            units = {unit.whole for state in own_states for unit in state.needs}
            in_order = sorted(units, key=lambda unit: unit.index)
            stack.enter_context(_gather_manually(runtime, in_order))
        stack.enter_context(states[0].converting())
        yield


@contextmanager
def _gather_manually(runtime: Runtime, units: Sequence[Unit]) -> Iterator[None]:
    """Treat the block as one forward of all `units`, with their weights in plain tensors."""
    missing = [u for u in units if u.user is None or u.user.layout is not u.plain_layout]
    calls = [UnitCall(runtime, unit, manual=True) for unit in missing]
    with ExitStack() as stack:
        if missing and runtime.depth:
            # The block may edit the weights, and the pass around it must not go on with old ones.
            stack.callback(runtime.masters_changed, missing)
        runtime.start_pass("gathered")
        try:
            for call in calls:
                call.pre_forward()
                stack.callback(call.post_forward)
        finally:
            runtime.end_pass()
        for unit in missing:
            unit.show_tp_weights_as(GatheredTPWeight)
        with runtime.gathering_manually(units):
            yield
            edited = [param for call in calls for param in call.write_back.edited()]
            runtime.tagger.announce_edit(edited)
