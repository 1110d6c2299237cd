"""Makes Accelerate's `compile_regions` work on a sharded model.

That function builds a second model. The blocks and the modules above them are shallow copies, and
the blocks and all other children are in torch.compile's wrappers. A shallow copy still has the
original's `ModuleState`, so calling it would run the original: nothing would be compiled, and the
copy's `eval()` would have no effect.

A hook of torch's shows us each child that the second model is given. We compile the original child
in place, and put that there instead. A copy that has all its children gets a `ModuleState` of its
own.
"""

from functools import cache
from types import MethodType

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_module_registration_hook

from tsharded._compat import _dynamo, _modules
from tsharded.hooks.module import MethodWrapper, ModuleState, state_of
from tsharded.precision.casts import is_torch_layer


@cache
def watch_copies() -> None:
    """Register the hook, once for the process."""
    # torch documents that the hook may return a module, but its annotation says otherwise.
    register_module_module_registration_hook(_choose_child)  # type: ignore[arg-type]


@_dynamo.skip_all
def _choose_child(parent: nn.Module, name: str, child: nn.Module | None) -> nn.Module | None:
    """Return what `parent` gets in place of `child`, or None to leave it."""
    if is_dynamo_compiling():  # Slicing a `ModuleList` in a forward comes here too.
        return None
    original = _original_of(parent)
    if original is not None:
        return _child_of_copy(parent, original, name, child)
    inner = _dynamo.inside_wrapper(child)
    block = None if inner is child else _original_of(inner)
    if block is not None:
        _compile_like(block, child)
        return block
    return None


def _original_of(module: nn.Module) -> nn.Module | None:
    """Return the sharded module of which `module` is a shallow copy, or None."""
    state = state_of(module)
    return None if state is None or state.module is module else state.module


def _child_of_copy(
    copy: nn.Module, original: nn.Module, name: str, child: nn.Module | None
) -> nn.Module | None:
    """Return the original's child `name`, compiled as `child` is, unless `copy` has it already."""
    children = dict(original.named_children())
    missing = children.keys() - _modules.own_children(copy).keys()
    if name not in missing:
        return None
    _compile_like(children[name], child)
    if missing == {name}:
        _give_own_state(copy, original)
    return children[name]


def _compile_like(module: nn.Module, compiled: nn.Module | None) -> None:
    if isinstance(module, nn.ModuleList) and isinstance(compiled, nn.ModuleList):
        for block, compiled_block in zip(module, compiled, strict=False):
            _compile_like(block, compiled_block)
    elif state_of(module) or not is_torch_layer(module):
        # Dynamo would find no frame in a dropout layer, which is an error with `fullgraph=True`.
        _dynamo.compile_like(module, compiled)


def _give_own_state(copy: nn.Module, original: nn.Module) -> None:
    """Remove the original's method wrappers from `copy`, and wrap its methods anew."""
    state = state_of(original)
    assert state is not None
    own = vars(copy)
    for name, value in list(own.items()):
        method = value.__self__ if isinstance(value, MethodType) else value
        if not isinstance(method, MethodWrapper):
            continue
        if method.hides is None:
            del own[name]
        else:
            own[name] = method.hides
    _modules.share_children(copy, original)
    ModuleState(copy, state.path, state.needs, state.model)
