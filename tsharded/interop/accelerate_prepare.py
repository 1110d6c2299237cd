"""What `Accelerator.prepare` does to a sharded model.

Accelerate must not wrap the model in DDP, and the only way to keep it from that is a mark which
says that the model has been prepared already. But then it skips all else that its settings ask for.
So the mark is an object, which does those things at the moment when Accelerate tests it.
"""

import sys
from typing import Any

from torch import nn

from tsharded._compat import _dynamo
from tsharded.interop.accelerate_checks import check_prepare

_MARK = "_is_accelerate_prepared"


def expect_prepare(model: nn.Module) -> None:
    """Set the mark. `prepare` ends by overwriting it with True, so each forward sets it again."""
    own = vars(model)
    if type(own.get(_MARK)) is not _Prepared:
        own[_MARK] = _Prepared(model)


class _Prepared:
    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __bool__(self) -> bool:
        if "accelerate" in sys.modules:
            from accelerate.state import AcceleratorState, is_initialized

            if is_initialized():
                _prepare(self._model, AcceleratorState())
        return True


def _prepare(model: nn.Module, settings: Any) -> None:
    """`settings` is the `AcceleratorState`. This may run several times for one model."""
    from tsharded.hooks.module import runtimes_in

    for runtime in runtimes_in(model, "shard"):
        check_prepare(runtime.options.precision.compute, settings.mixed_precision)
    _compile(model, settings.dynamo_plugin)


def _compile(model: nn.Module, plugin: Any) -> None:
    """In place, since `prepare` returns the very model that it was given."""
    from accelerate.utils import DynamoBackend, compile_regions

    if plugin.backend == DynamoBackend.NO or _dynamo.compiled_call(model):
        return
    if plugin.use_regional_compilation:
        # See regions.py. A model with no repeated blocks comes back in a wrapper.
        _dynamo.compile_like(model, compile_regions(model, **plugin.to_kwargs()))
    else:
        model.compile(**plugin.to_kwargs())
