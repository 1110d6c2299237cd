"""Records what a runtime puts on each stream, and proves that no two streams race.

The runtime is given its real CUDA stream code, over stand-ins that only take notes. So the check
covers which event each wait really gets, and runs on a CPU.
"""

from collections import Counter, defaultdict
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from tsharded.comm import streams
from tsharded.hooks.module import state_of
from tsharded.runtime.schedule import Stream, Verb


class Work(NamedTuple):
    stream: str
    name: str
    reads: tuple
    writes: tuple


class Record(NamedTuple):
    stream: str
    event: int


class Wait(NamedTuple):
    stream: str
    event: int


# The buffers that each action (reads, writes). Letting memory go counts as a write on the compute
# stream, and so does allocating it: the allocator hands it to that stream's next kernel. What
# a direct reduction sends and receives is held exactly as long as the reduce input and output.
ACCESSES = {
    Verb.PACK: (["masters"], ["gather buffer"]),
    Verb.GATHER: (["gather buffer"], ["gather buffer"]),
    Verb.UNFLATTEN: (["gather buffer"], ["weights"]),
    Verb.RELEASE: ([], ["gather buffer"]),
    Verb.FREE: ([], ["weights"]),
    Verb.PACK_GRADS: ([], ["reduce input", "reduce output"]),
    Verb.REDUCE: (["reduce input"], ["reduce output"]),
    Verb.DELIVER: (["reduce output"], ["reduce input", "reduce output"]),
    Verb.PACK_SHARDS: ([], ["average buffer"]),
    Verb.AVERAGE: (["average buffer"], ["average buffer"]),
    Verb.UNPACK_SHARDS: (["average buffer"], ["average buffer"]),
}

# With offload. The host lets a downloaded gradient's device memory go, so that is the host's write.
OFFLOAD_ACCESSES = ACCESSES | {
    Verb.STAGE: ([], ["staged masters"]),
    Verb.UPLOAD: (["masters"], ["staged masters"]),
    Verb.PACK: (["staged masters"], ["gather buffer"]),
    Verb.UNSTAGE: ([], ["staged masters"]),
    Verb.DELIVER: (["reduce output"], ["reduce input", "reduce output", "device gradients"]),
    Verb.DOWNLOAD: (["device gradients"], ["host gradients"]),
    Verb.SETTLE: (["host gradients"], ["host gradients", "device gradients"]),
}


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


@contextmanager
def recording(model):
    """Yields the list that the steps of `model` are noted in."""
    runtime, trace = state_of(model).runtime, []
    current, names = [_Stream("compute", trace)], iter(streams.SIDE_STREAMS)
    pending, handlers, end_pass = [], runtime._handlers, runtime.end_pass
    accesses = OFFLOAD_ACCESSES if runtime.options.offload else ACCESSES

    def note():
        (verb, unit, stream, _), subject = pending.pop()
        reads, writes = (tuple((name, unit) for name in names) for names in accesses[verb])
        # A direct gather writes into gathered weights, and frees them if they were not wanted.
        if verb in (Verb.GATHER, Verb.RELEASE) and (target := runtime._gathers[unit].target):
            alone = set(target.holders) == {runtime._gathers[unit]}
            assert alone or runtime.mesh.shard.size == 1, "the weights are in use"
            writes += (("memory", id(target)),)
        elif verb in (Verb.UNFLATTEN, Verb.FREE):
            writes += (("memory", id(subject)),)
        name = "host" if stream is Stream.HOST else current[-1].name
        trace.append(Work(name, verb.name, reads, writes))

    def leave_pass():
        """Between passes, the host may write to offloaded masters."""
        end_pass()
        if runtime.options.offload and not runtime.depth:
            numbers = range(-len(runtime.units), len(runtime.units))
            trace.append(Work("host", "EDIT", (), tuple(("masters", n) for n in numbers)))

    @contextmanager
    def switch(stream):
        current.append(stream)
        note()
        yield
        current.pop()

    def perform(owner, action, subject):
        if action.verb is not Verb.WAIT:
            pending.append((action, subject))
            if action.stream not in streams.SIDE_STREAMS:
                note()
        handlers[action.verb](owner, action, subject)
        assert not pending, f"{action} did not go to a side stream"

    cuda = SimpleNamespace(
        Stream=lambda device, priority: _Stream(next(names).name.lower(), trace),
        current_stream=lambda device: current[-1],
        stream=switch,
    )
    with (
        mock.patch.object(streams, "torch", SimpleNamespace(cuda=cuda)),
        mock.patch.object(runtime, "_streams", streams.CudaStreams(None)),
        mock.patch.object(runtime, "_handlers", dict.fromkeys(Verb, perform)),
        mock.patch.object(runtime, "end_pass", leave_pass),
    ):
        yield trace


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


def is_implied(trace, index):
    """Whether all work is ordered just the same without the wait at `index`."""
    return list(clocks(trace)) == list(clocks(trace[:index] + trace[index + 1 :]))
