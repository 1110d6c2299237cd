"""One run of autograd's engine, as a sharded model sees it: its start, its open calls, its end."""

import weakref
from typing import TYPE_CHECKING

from tsharded._compat import _autograd, _dynamo
from tsharded.hooks import threads
from tsharded.monitor.out_of_memory import after_failed_backward
from tsharded.runtime.runtime import Runtime

if TYPE_CHECKING:
    from tsharded.hooks.autograd import UnitCall

# Reentrant checkpoints start one run inside another, so there can be several, outermost first.
_tasks: dict[tuple[Runtime, int], "Task"] = {}


class Task:
    def __init__(self, runtime: Runtime, number: int) -> None:
        self._runtime, self._key = runtime, (runtime, number)
        self._outermost = all(other is not runtime for other, _ in _tasks)
        self.open_calls: list[UnitCall] = []
        if self._outermost:
            runtime.backlog.forget_zeroed()
        runtime.start_pass("backward")
        _tasks[self._key] = self

        @_dynamo.skip_all
        def succeeded() -> None:
            try:
                self.close_calls_after(-1)
            except BaseException:
                self._end(succeeded=False)
                raise
            self._end(succeeded=True)

        _autograd.after_backward(succeeded)
        # The engine has no callback for failure, but it then drops this one without calling it.
        weakref.finalize(succeeded, self._dropped).atexit = False

    @_dynamo.skip_all
    def _dropped(self) -> None:
        try:
            if self._key in _tasks:
                after_failed_backward(self._runtime)
        finally:
            self._end(succeeded=False)
            threads.after_backward()  # Unlike a callback, this runs outside the engine.

    def close_calls_after(self, time: float) -> None:
        """Backward has got back to `time`, so it is done with the calls that began later."""
        later = [call for call in self.open_calls if call.start > time]
        for call in sorted(later, key=lambda call: -call.start):
            self.forget(call)
            call.close_unreached()

    def forget(self, call: "UnitCall") -> None:
        if call in self.open_calls:
            self.open_calls.remove(call)

    def _end(self, succeeded: bool) -> None:
        if _tasks.pop(self._key, None) is None:
            return
        try:
            while self.open_calls:
                self.open_calls.pop().close()
            if self._outermost:
                self._runtime.finish_gradients(succeeded)
        finally:
            self._runtime.end_pass()


def current(runtime: Runtime) -> Task:
    """The task of the backward that is running on this thread."""
    number = _autograd.running_backward()
    assert number is not None
    return _tasks.get((runtime, number)) or Task(runtime, number)


def end_failed(runtime: Runtime) -> None:
    """Clean up after a failed backward whose graph a traceback still holds."""
    if _tasks and _autograd.running_backward() is None:
        for (owner, _), task in reversed(list(_tasks.items())):
            if owner is runtime:
                task._end(succeeded=False)
