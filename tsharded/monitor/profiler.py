"""Ranges for torch's profiler that say which module the runtime's work is for."""

from torch.profiler import record_function

from tsharded._compat import _autograd
from tsharded.runtime.runtime import Observer
from tsharded.runtime.schedule import Action, Op


class ProfilerRanges(Observer):
    def around_forward(self, path: str) -> record_function | None:
        return _range("forward", path) if _autograd.profiling() else None

    def watched_ops(self) -> list[Op]:
        if not _autograd.profiling():
            return []
        return [Op.PREPARE, Op.LAUNCH, Op.FINISH, Op.WAIT, Op.WAIT_ON_HOST]

    def around_action(self, action: Action) -> record_function:
        op, transfer, job = action
        names = {
            Op.PREPARE: transfer.prepare_name,
            Op.LAUNCH: transfer.name,
            Op.FINISH: transfer.finish_name,
            Op.WAIT: f"wait_for_{transfer.name}",
            Op.WAIT_ON_HOST: f"wait_for_{transfer.name}",
        }
        return _range(names[op], self.runtime.units[job.unit].path)


def _range(what: str, path: str) -> record_function:
    return record_function(f"tsharded::{what} {path or '(root)'}")
