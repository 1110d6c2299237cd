"""Where a sharded model is entered: every way to call a module gathers the units that it needs.

Each module that has parameters, in itself or below, gets a `ModuleState`. That puts a
`MethodWrapper` in front of each of its methods, as an attribute of the instance, so the module
keeps its class. Follow `ModuleState._run` for what a call does.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial, wraps
from types import MethodType
from typing import Any, cast

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.distributed.tensor import DTensor

from tsharded._compat import _autograd, _dynamo, _modules
from tsharded.config.compatibility import check_context_parallel
from tsharded.hooks import compile
from tsharded.hooks.autograd import UnitCall, end_failed_backward
from tsharded.hooks.frames import in_own_frame, past_decorators
from tsharded.hooks.policy import Method, ModulePolicy
from tsharded.hooks.structure import StructureCheck
from tsharded.interop import kv_cache
from tsharded.interop.hf_flags import set_hf_flags
from tsharded.precision.casts import is_torch_layer
from tsharded.precision.function_mode import MixedDtypeMode, entering_model, is_on
from tsharded.pytree import find_tensors
from tsharded.runtime.runtime import Runtime, report_error
from tsharded.runtime.unit import Unit, UnitUser

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Interceptor = Callable[..., Any]  # It is given a method, and then the arguments to call that with.
Surrounding = Callable[..., Any]  # As an `Interceptor`, but it is first given the method's name.

_STATE = "_tsharded_state"

# torch's module hooks would not do. They miss `generate` and a direct call of `forward`, and
# nothing runs them after a KeyboardInterrupt.
_METHODS = (_modules.CALL_METHOD, "forward", "generate", _dynamo.COMPILED_CALL)


@dataclass(frozen=True)
class ModelState:
    """What all modules of one sharded model share."""

    runtime: Runtime
    structure: StructureCheck
    compiles: compile.CompileState
    mixed_dtypes: MixedDtypeMode


class ModuleState:
    """Runs the calls of one module."""

    def __init__(
        self, module: nn.Module, path: str, needs: Sequence[Unit], model: ModelState
    ) -> None:
        """`needs` are the units that must be gathered before the module's own code runs."""
        self.module = module
        self.path = path
        self.needs = tuple(needs)
        self.model = model
        self.runtime = runtime = model.runtime
        self.running: str | None = None  # The name of the method that is running.
        self.in_compile_wrapper = False
        # Only `forward` itself may see dealt experts. A hook would take them for all there are.
        self.gathers_inside_hooks = any(unit.whole is not unit for unit in needs)
        self.interceptor: Interceptor | None = None
        self._surrounding: Surrounding | None = None
        self._policy = ModulePolicy.of(
            module, path, needs, runtime.options.precision, runtime.mesh.device, model.mixed_dtypes
        )

        has_own_call = _modules.overrides_call(module)
        attributes = vars(module)
        attributes[_STATE] = self
        for name in _METHODS:
            hidden = attributes.get(name)
            # A method that `__getattr__` fetches from a submodule has that submodule's wrapper.
            is_own = hasattr(type(module), name) and inspect.ismethod(getattr(module, name, None))
            if callable(hidden) or is_own:
                attributes[name] = MethodWrapper(self, name, hidden)
        self._forward: MethodWrapper | None = attributes.get("forward")
        if path and self._forward:
            attributes["forward"] = self._forward.as_bound_method()
        self._shown_forward = attributes.get("forward")  # If that differs, it has been patched.
        self._has_short_cut = len(needs) == 1 and self._policy.is_plain and not has_own_call
        set_hf_flags(module, not path, runtime.mesh, runtime.options.precision.compute)

    def intercept(self, interceptor: Interceptor | None) -> None:
        """Have each eager forward go through `interceptor`, once the weights are gathered.

        Another `forward` on the instance would change the frames that Dynamo compiles.
        """
        self.interceptor = interceptor
        self._has_short_cut = False

    def surround(self, surrounding: Surrounding) -> None:
        """Have each call go through `surrounding`, outside its hooks and its all-gathers."""
        self._surrounding = surrounding
        self._has_short_cut = False

    @property
    def hidden_forward(self) -> Method | None:
        """The `forward` that the instance had before this state's, such as fp8's."""
        return None if self._forward is None else self._forward.hides

    @property
    def is_patched_since(self) -> bool:
        """Whether the instance has been given another `forward` since `shard`."""
        return bool(self._shown_forward != vars(self.module).get("forward"))

    def run(
        self, name: str, method: Method, args: Args, kwargs: Kwargs, watcher: object = None
    ) -> Any:
        """Call `method` with its weights gathered. `watcher` is Dynamo's, if that was compiling."""
        if not is_on():
            return self._enter(name, method, args, kwargs, watcher, converting=False)
        # The runtime's own operators need no converting, and the mode would slow each of them.
        mode = _autograd.pop_function_mode()
        try:
            converting = mode is self.model.mixed_dtypes
            return self._enter(name, method, args, kwargs, watcher, converting)
        finally:
            _autograd.push_function_mode(mode)

    def _enter(
        self,
        name: str,
        method: Method,
        args: Args,
        kwargs: Kwargs,
        watcher: object,
        converting: bool,
    ) -> Any:
        if self._surrounding is None:
            return self._run(name, method, args, kwargs, watcher, converting)

        def run(*args: Any, **kwargs: Any) -> Any:
            return self._run(name, method, args, kwargs, watcher, converting)

        return self._surrounding(name, run, *args, **kwargs)

    def _run(
        self,
        name: str,
        method: Method,
        args: Args,
        kwargs: Kwargs,
        watcher: object,
        converting: bool,
    ) -> Any:
        runtime = self.runtime
        end_failed_backward(runtime)
        outermost = runtime.depth == 0
        if outermost:
            self._before_outermost_call()
        if self.interceptor and watcher is None and name in (_modules.CALL_METHOD, "forward"):
            method = partial(self.interceptor, method)
        is_compiled = self.model.compiles.found
        if is_compiled:
            method, args, kwargs = self._for_compiled_model(name, method, args, kwargs, watcher)
        method = self._policy.wrap(self.module, method, outermost, converting, is_compiled)

        outer_method = self.running
        self.running = name
        if outermost:
            runtime.start_pass((self.path, name))
        try:
            # A unit that has a user is gathered already, as a block's is when it calls its layers.
            missing = [unit for unit in self.needs if unit.user is None]
            if not missing:
                return self._compute(method, args, kwargs, calls=[])
            with ExitStack() as stack:
                for observer in runtime.observers:
                    if context := observer.around_forward(self.path):
                        stack.enter_context(context)
                calls = [UnitCall(runtime, unit) for unit in missing]
                for call in calls:
                    call.pre_forward()
                    stack.callback(call.post_forward)
                return self._compute(method, args, kwargs, calls)
        except RuntimeError as error:
            report_error(error, [runtime])
            raise
        finally:
            self.running = outer_method
            if outermost:
                runtime.end_pass()

    def _compute(self, method: Method, args: Args, kwargs: Kwargs, calls: list[UnitCall]) -> Any:
        """Run the module's own code, and prepare its output for backward.

        `calls` are those that this module has started. Its other units belong to a caller.
        """
        graphs = _dynamo.graphs_compiled() if calls else 0
        output = method(*args, **kwargs)
        for call in calls:
            if graphs != _dynamo.graphs_compiled():  # A new graph may write through `.data`.
                call.write_back.refuse_unseen_writes()
            output = call.protect_outputs(output)

        policy = self._policy
        users = [cast(UnitUser, unit.user) for unit in self.needs]
        if policy.is_unit or self.runtime.depth == 1:
            for user in users:
                if user not in calls:
                    output = user.force_reduction_if_manual(output)
        if calls and policy.only_looks_up and self._is_unpatched():
            return output  # With no pre-backward hook, the table is not all-gathered again.
        if (calls or policy.holds_weights) and torch.is_grad_enabled():
            tensors = self._ways_in(output, check_attributes=True)
            if calls:  # A block may have left an auxiliary loss in a list that it was given.
                tensors += kv_cache.tensors_in_arguments(args, kwargs)
            for user in users:
                user.register_pre_backward(tensors)
            if compile.CompileState.has_traced:
                for call in calls:
                    compile.register_pre_backward_inside(call, self.module, tensors)
        return output

    def call(self, wrapper: "MethodWrapper", args: Args, kwargs: Kwargs) -> Any:
        """Do `run` for `module(...)`, with a short cut for the call that is by far the commonest.

        That is of a layer without hooks, inside the forward of the one unit that it needs.
        """
        module = self.module
        casts = self._policy.casts
        user = self.needs[0].user if self._has_short_cut else None
        if (
            user is None
            or not user.in_forward
            or not self.runtime.depth
            or self._forward is None
            or self._shown_forward != vars(module).get("forward")
            or _modules.has_hooks(module)
            or (casts is not None and casts.meets_other_dtype(args) and not is_on())
        ):
            return self.run(_modules.CALL_METHOD, wrapper.__wrapped__, args, kwargs)
        output = self._forward.__wrapped__(*args, **kwargs)
        if self._policy.holds_weights:
            user.register_pre_backward(self._ways_in(output, self._policy.may_keep_tensors))
        return output

    def _ways_in(self, output: Any, check_attributes: bool) -> list[torch.Tensor]:
        """Return the tensors through which backward can get from outside to this module's nodes.

        A block's own output is not the only way into its unit. A hook may have taken the output of
        one of its layers, and a layer may have left an auxiliary loss in an attribute.
        """
        tensors = [output] if type(output) is torch.Tensor else find_tensors(output)
        if check_attributes:
            attributes = vars(self.module).values()
            if not _NOT_TENSORS.issuperset(map(type, attributes)):
                tensors += [value for value in attributes if isinstance(value, torch.Tensor)]
        return tensors

    def _is_unpatched(self) -> bool:
        """Whether a call runs nothing but the `forward` of the module's class."""
        module = self.module
        if self.hidden_forward is not None or self.is_patched_since:
            return False
        return not (_modules.has_hooks(module) or _modules.own_children(module))

    def replacement_of(self, name: str) -> object:
        """Return what the instance runs in place of its class's method `name`, or None."""
        shown = vars(self.module).get(name)
        if name == "forward" and self._forward is not None and shown == self._shown_forward:
            return self._forward.hides
        return shown.hides if isinstance(shown, MethodWrapper) else shown

    def _before_outermost_call(self) -> None:
        modules_changed = self.model.structure.check()
        for wrapper in self.model.compiles.look(modules_changed):
            _wrap_compile_wrapper(wrapper)
        if self.model.compiles.found:
            check_context_parallel(self.runtime.options.context_parallel, "torch.compile")
        for listener in self.runtime.before_forward:
            listener(self.path)

    @contextmanager
    def converting(self) -> Iterator[None]:
        """Let tensors of other dtypes meet the weights, in code that uses those itself."""
        policy = self._policy
        with ExitStack() as stack:
            if policy.casts is not None and policy.compute_dtype != torch.float32 and not is_on():
                if not self.runtime.depth:
                    stack.enter_context(entering_model())
                stack.enter_context(self.model.mixed_dtypes)
            yield

    # The rest of this class, and most of `MethodWrapper`, serves torch.compile.

    def _for_compiled_model(
        self, name: str, method: Method, args: Args, kwargs: Kwargs, watcher: object
    ) -> tuple[Method, Args, Kwargs]:
        for unit in self.runtime.manually_gathered:
            unit.show_tp_weights_as(DTensor)  # A graph refuses any subclass as its input.
        if self._makes_kv_cache and name != "generate":
            args, kwargs = kv_cache.without_cache(self.module, args, kwargs)
        # transformers' blocks have this attribute if they checkpoint themselves.
        checkpoints_itself = bool(vars(self.module).get("gradient_checkpointing"))
        recomputes = self.runtime.options.recompute or checkpoints_itself
        return partial(compile.call, method, watcher, recomputes), args, kwargs

    def is_ready(self) -> bool:
        """Whether a call is within a pass and has nothing to gather, and so can be traced."""
        return self.runtime.depth > 0 and all(unit.user is not None for unit in self.needs)

    def trace(self, method: Method, args: Args, kwargs: Kwargs) -> Any:
        """Do what is left of `run` in a graph, once the module `is_ready`."""
        return self._policy.trace(self.module, method, args, kwargs)

    @cached_property
    def has_units_inside(self) -> bool:
        """Whether a submodule gathers more than this module does."""
        states = filter(None, map(state_of, self.module.modules()))
        return any(unit not in self.needs for state in states for unit in state.needs)

    @cached_property
    def _makes_kv_cache(self) -> bool:
        return kv_cache.makes_cache(self.module)


class MethodWrapper:
    """An instance attribute that hides a module's method. Unlike a closure, it can be copied."""

    def __init__(self, state: ModuleState, name: str, hides: Method | None) -> None:
        """`hides` is what the instance had under `name` before. None means the class's method."""
        self._state = state
        self.__name__ = name
        self.hides = hides

    @property
    def __wrapped__(self) -> Method:
        """The hidden method. Under this name, `inspect.signature` also shows its signature."""
        module = self._state.module
        return self.hides or getattr(type(module), self.__name__).__get__(module)

    @_dynamo.skip
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._trace(args, kwargs)
        if _dynamo.watcher() is not None:
            # Dynamo must not compile the runtime, so it looks away until the user's code runs.
            watcher = _dynamo.watch_with(None)
            try:
                return self._run_under_compile(args, kwargs, watcher)
            finally:
                _dynamo.watch_with(watcher)
        state = self._state
        name = self.__name__
        if name == _modules.CALL_METHOD:
            if state.gathers_inside_hooks:
                return self.__wrapped__(*args, **kwargs)
            return state.call(self, args, kwargs)
        if name == "forward" and state.running == _modules.CALL_METHOD:
            return self.__wrapped__(*args, **kwargs)  # `module(...)` has done the rest.
        return state.run(name, self.__wrapped__, args, kwargs)

    __code__ = __call__.__code__  # `module.compile()` takes only what has one.

    def _run_under_compile(self, args: Args, kwargs: Kwargs, watcher: object) -> Any:
        """Run a call that is made under a compiled function, but that Dynamo has not traced."""
        state = self._state
        method = self.__wrapped__
        state.model.compiles.found = True
        if self.__name__ == _modules.CALL_METHOD and state.gathers_inside_hooks:
            return method(*args, **kwargs)
        if self.__name__ == "forward":
            module = state.module
            # A lone layer would gain nothing, so it is compiled only if that was asked for.
            asked = state.in_compile_wrapper or _dynamo.compiled_call(module)
            if asked or _modules.own_children(module):
                method = self._for_dynamo(method)
            if state.running == _modules.CALL_METHOD:
                return compile.call_with_watcher(watcher, method, args, kwargs)
        return state.run(self.__name__, method, args, kwargs, watcher)

    def _for_dynamo(self, forward: Method) -> Method:
        """Have Dynamo start at a frame of the module's own class. See Note [Dynamo's limit]."""
        module = self._state.module
        can_start_there = not (self.hides or is_torch_layer(module))
        if can_start_there and self._state.has_units_inside:
            # The graph breaks at those units, so any frame above `forward` would be traced in vain.
            return past_decorators(forward)
        return in_own_frame(type(module), forward)

    def _trace(self, args: Args, kwargs: Kwargs) -> Any:
        """All that this reads becomes a guard, so it must be the same for equal blocks."""
        state = self._state
        if not state.is_ready():
            return _outside_graph(self, args, kwargs)
        compile.note_tracing()
        if self.hides is not None:
            return state.trace(self.hides, args, kwargs)
        module = state.module
        method = getattr(type(module), self.__name__)
        return state.trace(lambda *args, **kwargs: method(module, *args, **kwargs), args, kwargs)

    def as_bound_method(self) -> Method:
        """Return this wrapper in the form that a `forward` in a module's dict should have.

        Of anything but a bound method there, Dynamo guards the identity, so that no two blocks
        would share a graph.
        """
        shown = inspect.unwrap(self, stop=inspect.ismethod)
        return MethodType(_caller(shown.__func__), self) if inspect.ismethod(shown) else self


# Most modules hold only these, which is much quicker to test than that no attribute is a tensor.
_NOT_TENSORS = {bool, int, float, str, dict, OrderedDict, set, tuple, type(None)}
_NOT_TENSORS |= {ModuleState, MethodWrapper, MethodType}


@cache
def _caller(shown: Method) -> Method:
    """Return a function that calls a wrapper, and has the name and signature of `shown`."""

    @wraps(shown, updated=())
    @_dynamo.skip
    def forward(wrapper: MethodWrapper, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(*args, **kwargs)

    return forward


@torch.compiler.disable(recursive=False, reason="tsharded gathers a unit's weights between graphs")
@_dynamo.skip
def _outside_graph(wrapper: MethodWrapper, args: Args, kwargs: Kwargs) -> Any:
    return wrapper(*args, **kwargs)


def _wrap_compile_wrapper(wrapper: nn.Module) -> None:
    """Gather outside the module that `torch.compile` returns. Inside, a graph may have begun."""
    state = state_of(_dynamo.inside_wrapper(wrapper))
    hidden = vars(wrapper)["forward"]
    if state is not None and not isinstance(hidden, MethodWrapper):
        state.in_compile_wrapper = True
        vars(wrapper)["forward"] = MethodWrapper(state, _dynamo.COMPILED_CALL, hidden)


def state_of(module: nn.Module) -> ModuleState | None:
    return vars(module).get(_STATE)


def states_in(module: nn.Module, caller: str) -> list[ModuleState]:
    """Return the states of `module` and all below it, which may span several sharded models.

    Errors name `caller` as the function of tsharded that was given the module.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"tsharded.{caller} takes a module, not {type(module).__name__}.")
    states = list(filter(None, map(state_of, module.modules())))
    if not states:
        raise ValueError(
            f"tsharded.{caller} got a {type(module).__name__} that is not sharded. Call "
            "tsharded.shard(model) first."
        )
    return states


def runtimes_in(module: nn.Module, caller: str) -> list[Runtime]:
    """As `states_in`, but returns each model's runtime, with no failed backward left open."""
    runtimes = list(dict.fromkeys(state.runtime for state in states_in(module, caller)))
    for runtime in runtimes:
        end_failed_backward(runtime)
    return runtimes
