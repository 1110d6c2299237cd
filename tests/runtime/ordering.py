"""Records what a runtime puts on each stream, and proves that no two streams race.

The runtime is given its real CUDA stream code, over stand-ins that only take notes. So the check
covers which event each wait really gets, and runs on a CPU. It knows no transfer by name, and so
covers a new one as it is.
"""

from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from tsharded.comm import streams
from tsharded.hooks.module import state_of
from tsharded.runtime.runtime import Observer
from tsharded.runtime.schedule import Op
from tsharded.runtime.transfer import GatherJob
from tsharded.runtime.weight_cache import GatheredWeights


class Work(NamedTuple):
    stream: str
    name: str  # Such as "launch gather".
    unit: int | None
    reads: list
    writes: list


class Record(NamedTuple):
    stream: str
    event: int


class Wait(NamedTuple):
    stream: str
    event: int


class _Event(NamedTuple):
    number: int
    trace: list

    def synchronize(self):
        self.trace.append(Wait("host", self.number))


class _Stream:
    def __init__(self, name, trace):
        self.name, self._trace = name, trace

    def record_event(self):
        self._trace.append(Record(self.name, len(self._trace)))
        return _Event(self._trace[-1].event, self._trace)

    def wait_event(self, event):
        self._trace.append(Wait(self.name, event.number))


class _Recorder(Observer):
    """Works out which memory each action touches from the contract of `Work` alone.

    All of a transfer's buffers for a unit count as one. Freeing memory counts as a write, and so
    does allocating it: the allocator hands it to the next kernel of the stream that did so.
    """

    def __init__(self, runtime):
        super().__init__(runtime)
        self.trace = []
        self.current = [_Stream("compute", self.trace)]
        self.action = None

    def watched_ops(self):
        return list(Op)

    def around_action(self, action):
        self.action = action
        if action.op in (Op.PREPARE, Op.FINISH, Op.RELEASE):
            op, transfer, job = action
            on_host = transfer.uses_host_memory and not isinstance(job, GatherJob)
            self.note("host" if on_host and op is not Op.PREPARE else "compute")
        return nullcontext()

    @contextmanager
    def switch(self, stream):
        """Stands for `torch.cuda.stream`."""
        assert self.action.op is Op.LAUNCH
        self.current.append(stream)
        self.note(stream.name)
        yield
        self.current.pop()

    def note(self, stream):
        op, transfer, job = self.action
        gathers = isinstance(job, GatherJob)
        unit = self.runtime.units[job.unit]
        chain = unit.gather if gathers else unit.reduce
        link, key = chain.index(transfer), job.layout if gathers else job.unit
        reads, writes = [], [(transfer.name, key)]
        if gathers and op is Op.PREPARE and link > 0:
            reads.append((chain[link - 1].name, key))
        if gathers and op is Op.LAUNCH and transfer.uses_host_memory:
            reads.append(("masters", job.unit))
        if gathers and transfer is chain[-1]:
            if op is Op.FINISH:
                writes.append(("weights", id(job.weights)))
            elif op is not Op.PREPARE and (hold := self.runtime._works[transfer, job].hold):
                # A direct all-gather writes into gathered weights.
                alone = set(hold.weights.holds) == {hold}
                assert alone or not transfer.overlaps, "the weights are in use"
                writes.append(("weights", id(hold.weights)))
        name = f"{op.name.lower()} {transfer.name}"
        self.trace.append(Work(stream, name, job.unit, reads, writes))


@contextmanager
def recording(model):
    """Yields the list that the steps of `model` are noted in."""
    runtime = state_of(model).runtime
    recorder = _Recorder(runtime)
    trace, end_pass, free = recorder.trace, runtime.end_pass, GatheredWeights._free

    def note_free(weights):
        trace.append(Work("compute", "free", weights.layout.unit, [], [("weights", id(weights))]))
        free(weights)

    def leave_pass():
        """Between passes, the host may write to offloaded masters."""
        end_pass()
        if runtime.options.offload and not runtime.depth:
            masters = [("masters", unit.index) for unit in runtime.units]
            trace.append(Work("host", "edit", None, [], masters))

    cuda = SimpleNamespace(
        Stream=lambda device, priority: _Stream(recorder.action.transfer.name, trace),
        current_stream=lambda device: recorder.current[-1],
        stream=recorder.switch,
    )
    with (
        mock.patch.object(streams, "torch", SimpleNamespace(cuda=cuda)),
        mock.patch.object(GatheredWeights, "_free", note_free),
        mock.patch.multiple(
            runtime,
            _streams=streams.CudaStreams(None),
            _host_events={},
            observers=[*runtime.observers, recorder],
            end_pass=leave_pass,
        ),
    ):
        yield trace


def work_in(trace, *names):
    return [(step.name, step.unit) for step in trace if type(step) is Work and step.name in names]


def order_of(trace, **letters):
    """As "G0 U0 G1": the work that has these names, by a letter and its unit."""
    by_name = {name: letter for letter, name in letters.items()}
    return " ".join(f"{by_name[name]}{unit}" for name, unit in work_in(trace, *by_name))


def most_in_flight(trace, transfer):
    held = most = 0
    for name, _ in work_in(trace, f"prepare {transfer}", f"release {transfer}"):
        held += 1 if name.startswith("prepare") else -1
        assert held >= 0
        most = max(most, held)
    assert held == 0
    return most


def clocks(trace):
    """For each piece of work, how much of every stream's work has finished when it ends."""
    seen, events = defaultdict(Counter), {}
    for step in trace:
        if isinstance(step, Record):
            events[step.event] = seen[step.stream].copy()
        elif isinstance(step, Wait):
            seen[step.stream] |= events[step.event]
        else:
            seen[step.stream] |= seen["host"]  # Nothing runs before the host has queued it.
            seen[step.stream][step.stream] += 1
            yield step, seen[step.stream].copy()


def races(trace):
    """Pairs of accesses to one buffer, not both reads, that nothing puts in order."""
    found, latest = [], defaultdict(dict)
    for work, clock in clocks(trace):
        for buffer in {*work.reads, *work.writes}:
            writes = buffer in work.writes
            for (stream, wrote), (name, time) in latest[buffer].items():
                if (wrote or writes) and clock[stream] < time:
                    found.append(f"{work.name} races with {name} on {buffer}")
            latest[buffer][work.stream, writes] = work.name, clock[work.stream]
    return found


def streams_with_needed_waits(trace):
    """Checks that deleting any one wait gives a race, unless the other waits imply it."""
    expected, needed = list(clocks(trace)), set()
    for index, step in enumerate(trace):
        if isinstance(step, Wait):
            without = trace[:index] + trace[index + 1 :]
            is_implied = list(clocks(without)) == expected
            assert bool(races(without)) != is_implied, (index, step)
            if not is_implied:
                needed.add(step.stream)
    return needed
