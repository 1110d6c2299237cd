"""Where a sharded model is entered: every way to call a module gathers what the module needs."""

import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tsharded._compat import _autograd, _dynamo, _modules
from tsharded.hooks import backward, compile
from tsharded.hooks.autograd import UnitCall
from tsharded.hooks.inputs import Moves, call_on
from tsharded.hooks.method import MethodWrapper, stand_before
from tsharded.hooks.structure import StructureCheck
from tsharded.interop import kv_cache
from tsharded.interop.hf_flags import mark
from tsharded.monitor.out_of_memory import explain
from tsharded.monitor.profiler import forward_range
from tsharded.params.tensor_parallel import GatheredTPWeight
from tsharded.precision.casts import DTYPES, Casts, call_in_fp32, has_statistics, is_torch_layer
from tsharded.precision.function_mode import MixedDtypeMode, entering_model, is_on
from tsharded.pytree import find_tensors
from tsharded.runtime.runtime import Runtime
from tsharded.runtime.unit import Unit

_ENTRY = "_tsharded_entry"

# Module hooks would not do: they miss `generate` and a direct call of `forward`, and nothing
# runs them after a KeyboardInterrupt.
_METHODS = (_modules.CALL_METHOD, "forward", "generate", _dynamo.COMPILED_CALL)


class ModuleState:
    """Stands in front of the methods of one module."""

    def __init__(
        self,
        module: nn.Module,
        path: str,
        needs: Sequence[Unit],
        runtime: Runtime,
        structure: StructureCheck,
        compiles: compile.Compiles,
        mixed: MixedDtypeMode,
    ) -> None:
        self.module, self.path, self.needs, self.runtime = module, path, tuple(needs), runtime
        self._structure, self.compiles = structure, compiles
        self.running: str | None = None
        self.wrapped = False  # By torch.compile.
        precision = runtime.options.precision
        self._dtype = DTYPES[precision.compute]
        self._in_fp32 = has_statistics(module)
        is_unit = self._is_unit = not path or any(unit.path == path for unit in needs)
        self._holds_weights = is_unit or any(True for _ in module.parameters(recurse=False))
        self._may_keep_tensors = not is_torch_layer(module)
        self._only_looks_up = type(module).forward is nn.Embedding.forward and is_unit
        self._moves_inputs = (
            precision.cast_inputs and not path and runtime.mesh.device.type != "cpu"
        )
        self._mixed = mixed
        self._casts: Casts | None = None
        if precision.cast_inputs:
            gathered_in = {param.dtype for unit in needs for param in unit.params}
            self._casts = Casts(module, mixed, runtime.mesh.device, gathered_in)

        own_call = _modules.overrides_call(module)
        vars(module)[_ENTRY] = self
        for name in _METHODS:
            hidden = vars(module).get(name)
            # A method that `__getattr__` fetches from a submodule has that submodule's entry.
            own = hasattr(type(module), name) and inspect.ismethod(getattr(module, name, None))
            if callable(hidden) or own:
                vars(module)[name] = MethodWrapper(self, name, hidden)
        self._forward: Any = vars(module).get("forward")
        if path and self._forward:
            vars(module)["forward"] = self._forward.as_bound_method()
        self._shown_forward = vars(module).get("forward")
        simple = len(needs) == 1 and not (self._in_fp32 or self._moves_inputs or is_unit)
        simple = simple and (self._casts is None or self._casts.is_plain)
        self._only_unit = needs[0] if simple and self._forward and not own_call else None
        mark(module, not path, runtime.mesh)

    def repeat_on(self, copy: nn.Module) -> None:
        """Stand in front of a shallow copy of the module too."""
        ModuleState(
            copy, self.path, self.needs, self.runtime, self._structure, self.compiles, self._mixed
        )

    def run(
        self, name: str, method: Callable[..., Any], args: Any, kwargs: Any, watcher: Any = None
    ) -> Any:
        """`watcher` is Dynamo's, if it was watching until this call."""
        if not is_on():
            return self._run(name, method, args, kwargs, watcher, converting=False)
        # The runtime's own operators need no converting, and the mode would slow each of them.
        mode = _autograd.pop_function_mode()
        try:
            return self._run(name, method, args, kwargs, watcher, converting=mode is self._mixed)
        finally:
            _autograd.push_function_mode(mode)

    def _run(
        self,
        name: str,
        method: Callable[..., Any],
        args: Any,
        kwargs: Any,
        watcher: Any,
        converting: bool,
    ) -> Any:
        runtime = self.runtime
        backward.end_failed(runtime)
        outermost = runtime.depth == 0
        if outermost:
            for wrapper in self.compiles.look(self._structure.check()):
                stand_before(wrapper, state_of(_dynamo.inside_wrapper(wrapper)))
            for listener in runtime.before_forward:
                listener(self.path)
        if self.compiles.found:
            for unit in runtime.lent:
                unit.show_splits_as(DTensor)
            if self._makes_cache and name != "generate":
                args, kwargs = kv_cache.without_cache(self.module, args, kwargs)
            # transformers' blocks have that attribute if they checkpoint themselves.
            recomputes = runtime.options.recompute or vars(self.module).get(
                "gradient_checkpointing"
            )
            method = partial(compile.call, method, watcher, bool(recomputes))
        if self._in_fp32:
            method = partial(call_in_fp32, self.module, self._dtype, method)
        if self._casts is not None:
            inherited = None if outermost or self._is_unit else converting
            method = partial(self._casts.run, inherited, outermost, self.compiles.found, method)
        if self._moves_inputs:
            method = partial(call_on, runtime.mesh.device, False, method)
        elif Moves.put_back and _autograd.running_backward() is not None:
            method = partial(call_on, runtime.mesh.device, True, method)

        outer, self.running = self.running, name
        if outermost:
            runtime.start_pass((self.path, name))
        try:
            missing = [unit for unit in self.needs if unit.user is None]
            if not missing:
                return self._compute(method, args, kwargs, ())
            with ExitStack() as stack:
                if _autograd.profiling():
                    stack.enter_context(forward_range(self.path))
                calls = [_start(stack, UnitCall.of_module(runtime, unit)) for unit in missing]
                return self._compute(method, args, kwargs, calls)
        except RuntimeError as error:
            explain(error, [runtime])
            raise
        finally:
            self.running = outer
            if outermost:
                runtime.end_pass()

    def call(self, method: MethodWrapper, args: Any, kwargs: Any) -> Any:
        """`run` for a call of the module, with a short cut for the usual one.

        That is of a module without hooks, inside the forward of the one unit that it needs.
        """
        call: UnitCall | None = None if self._only_unit is None else self._only_unit.user
        module = self.module
        if (
            call is None
            or call.end < math.inf
            or not self.runtime.depth
            or self._shown_forward != vars(module).get("forward")
            or _modules.has_hooks(module)
            or (self._casts is not None and self._casts.meets_other_dtype(args) and not is_on())
        ):
            return self.run(_modules.CALL_METHOD, method.__wrapped__, args, kwargs)
        forward: Any = self._forward
        output = forward.__wrapped__(*args, **kwargs)
        if self._holds_weights:
            call.watch(self._reachable(output))
        return output

    @contextmanager
    def converting(self) -> Iterator[None]:
        """For code that uses the weights itself, as a fused loss does with fp32 hidden states."""
        with ExitStack() as stack:
            if self._casts is not None and self._dtype != torch.float32 and not is_on():
                if not self.runtime.depth:
                    stack.enter_context(entering_model())
                stack.enter_context(self._mixed)
            yield

    def is_ready(self) -> bool:
        """Whether a call is within a pass, and has nothing to gather."""
        return self.runtime.depth > 0 and all(unit.user is not None for unit in self.needs)

    def trace(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """What is left of `run` in a graph, once the entry `is_ready`."""
        if self._in_fp32:
            method = partial(call_in_fp32, self.module, self._dtype, method)
        if self._casts is not None:
            return self._casts.trace(method, args, kwargs)
        return method(*args, **kwargs)

    @cached_property
    def has_units_inside(self) -> bool:
        """Whether a submodule gathers more than this module does."""
        entries = filter(None, map(state_of, self.module.modules()))
        return any(unit not in self.needs for entry in entries for unit in entry.needs)

    @cached_property
    def _makes_cache(self) -> bool:
        return kv_cache.makes_cache(self.module)

    def _compute(
        self, method: Callable[..., Any], args: Any, kwargs: Any, calls: Sequence[UnitCall]
    ) -> Any:
        graphs = _dynamo.graphs_compiled()
        output = method(*args, **kwargs)
        for call in calls:
            if graphs != _dynamo.graphs_compiled():
                call.loan.refuse_unseen_writes()
            output = call.secure(output)
        if self._is_unit or self.runtime.depth == 1:
            for unit in self.needs:
                if unit.user not in calls:
                    output = unit.user.tie_lent(output)
        if calls and self._only_looks_up and self._is_unchanged():
            return output  # Its backward reads no weight, so nothing need gather for it.
        if (calls or self._holds_weights) and torch.is_grad_enabled():
            tensors = self._reachable(output, hooked=True)
            if calls:  # A block may have left an auxiliary loss in a list that it was given.
                tensors += kv_cache.tensors_in_arguments(args, kwargs)
            for unit in self.needs:
                unit.user.watch(tensors)
            for call in calls if compile.Compiles.has_traced else ():
                compile.watch_inside(call, self.module, tensors)
        return output

    def _is_unchanged(self) -> bool:
        """Whether a call runs nothing but the `forward` of the module's class."""
        replaced = self._forward.hides or self._shown_forward != vars(self.module).get("forward")
        return not (
            replaced or _modules.has_hooks(self.module) or _modules.own_children(self.module)
        )

    def _reachable(self, output: Any, hooked: bool = False) -> list[torch.Tensor]:
        """Where backward may enter a unit from the side.

        That is through a submodule's output that something took, or through an auxiliary loss
        that was left on the module.
        """
        tensors = [output] if type(output) is torch.Tensor else find_tensors(output)
        if hooked or self._may_keep_tensors:
            values = vars(self.module).values()
            if not _NO_TENSORS.issuperset(map(type, values)):
                tensors += [value for value in values if isinstance(value, torch.Tensor)]
        return tensors


# Enough to describe most modules, and much quicker to test for than a tensor is.
_NO_TENSORS = {bool, int, float, str, dict, OrderedDict, set, tuple, type(None)}
_NO_TENSORS |= {ModuleState, MethodWrapper, MethodType}


def _start(stack: ExitStack, call: UnitCall) -> UnitCall:
    stack.callback(call.finish)
    return call


def state_of(module: nn.Module) -> ModuleState | None:
    return vars(module).get(_ENTRY)


def states_in(module: nn.Module, caller: str) -> list[ModuleState]:
    """The entries of `module` and all below it, which may span several sharded models."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"tsharded.{caller} takes a module, not {type(module).__name__}.")
    entries = [entry for below in module.modules() if (entry := state_of(below))]
    if not entries:
        raise ValueError(
            f"tsharded.{caller} got a {type(module).__name__} that is not sharded. Call "
            "tsharded.shard(model) first."
        )
    return entries


def runtimes_in(module: nn.Module, caller: str) -> list[Runtime]:
    runtimes = list(dict.fromkeys(entry.runtime for entry in states_in(module, caller)))
    for runtime in runtimes:
        backward.end_failed(runtime)
    return runtimes


@contextmanager
def lend(runtime: Runtime, units: Sequence[Unit]) -> Iterator[None]:
    """Hold `units` gathered. What is computed from them has no hook, so they are not tracked."""
    with ExitStack() as stack:
        runtime.start_pass("gathered")
        try:
            missing = [u for u in units if u.user is None or u.user.cargo is not u.exact]
            if missing and runtime.depth > 1:
                stack.callback(runtime.masters_changed, missing)
            calls = [_start(stack, UnitCall(runtime, u, u.exact, tracked=False)) for u in missing]
        finally:
            runtime.end_pass()
        for unit in missing:
            unit.show_splits_as(GatheredTPWeight)
        outer, runtime.lent = runtime.lent, [*runtime.lent, *units]
        runtime.may_be_stepped_early = True
        try:
            yield
            runtime.tagger.announce_edit([param for call in calls for param in call.loan.edited()])
        finally:
            runtime.lent = outer
