"""Checks and compiles a sharded model when `Accelerator.prepare` is given one.

Accelerate must not wrap the model in DDP, and the only way to keep it from that is a flag which
says that the model has been prepared already. But then it also skips all else that its settings ask
for. So the flag is an object, which does those things at the moment when Accelerate tests it.
"""

import sys
from typing import Any

from torch import nn

from tsharded._compat import _dynamo
from tsharded.interop.accelerate_checks import check_prepare

_PREPARED = "_is_accelerate_prepared"
_COMPUTE = "_tsharded_compute"


def note_compute_format(module: nn.Module, compute: str) -> None:
    """Record a sharded module's compute format, to check Accelerate's precision against it."""
    vars(module)[_COMPUTE] = compute


def expect_prepare(model: nn.Module) -> None:
    """Set the flag. `prepare` ends by overwriting it with True, so each forward sets it again."""
    own = vars(model)
    if type(own.get(_PREPARED)) is not _Prepared:
        own[_PREPARED] = _Prepared(model)


class _Prepared:
    """A flag that is always true, and runs `_prepare` whenever Accelerate tests it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __bool__(self) -> bool:
        if "accelerate" in sys.modules:
            from accelerate.state import AcceleratorState, is_initialized

            if is_initialized():
                _prepare(self._model, AcceleratorState())
        return True


def _prepare(model: nn.Module, settings: Any) -> None:
    """Apply Accelerate's `settings`, its `AcceleratorState`. This may run several times."""
    # Another sharded model, such as a teacher, may have been attached to this one.
    formats = dict.fromkeys(vars(module).get(_COMPUTE) for module in model.modules())
    for compute in formats:
        if compute is not None:
            check_prepare(compute, settings.mixed_precision)
    _compile(model, settings.dynamo_plugin)


def _compile(model: nn.Module, plugin: Any) -> None:
    """Compile as `plugin` asks, in place, since `prepare` returns the model that it was given."""
    from accelerate.utils import DynamoBackend, compile_regions

    if plugin.backend == DynamoBackend.NO or _dynamo.compiled_call(model):
        return
    if plugin.use_regional_compilation:
        # See hooks/regions.py. A model with no repeated blocks comes back in a wrapper.
        _dynamo.compile_like(model, compile_regions(model, **plugin.to_kwargs()))
    else:
        model.compile(**plugin.to_kwargs())
