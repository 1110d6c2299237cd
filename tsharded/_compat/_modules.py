"""Private API of `nn.Module`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

CALL_METHOD = "_call_impl"  # What `module(...)` looks up on the instance; it runs the hooks too.
CONVERT_METHOD = "_apply"  # What `module.to`, `half` and their kin go through.


_HOOKS = [f"_{kind}_hooks" for kind in ("forward", "forward_pre", "backward", "backward_pre")]
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
_own_hooks = operator.attrgetter(*_HOOKS)
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}


def share_children(copy: nn.Module, original: nn.Module) -> None:
    """Make two modules share one dict of children, so that a later change shows in both."""
    vars(copy)["_modules"] = original._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def set_own_parameters(module: nn.Module, parameters: dict[str, Any]) -> None:
    vars(module)["_parameters"] = parameters


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Return `training` and what the module's class or its users have set, without torch's own."""
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def saved_buffer_names(module: nn.Module) -> list[str]:
    """Name the module's own persistent buffers, including those that are None for now."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def overrides_call(module: nn.Module) -> bool:
    return CALL_METHOD in vars(module) or type(module)._call_impl is not nn.Module._call_impl


def has_plain_call(module: nn.Module) -> bool:
    """Whether the module's class leaves a call to `nn.Module`."""
    cls = type(module)
    return cls.__call__ is nn.Module.__call__ and cls._call_impl is nn.Module._call_impl


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of `module` runs any hook. If not, it runs only `forward`."""
    return any(_own_hooks(module)) or any(_GLOBAL_HOOKS)


def hooks_see_output(module: nn.Module) -> bool:
    """Whether a hook of the module's own is given the output of a call, or its gradient."""
    return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


def only_forward_hooks(module: nn.Module) -> list[Callable[..., Any]] | None:
    """Return the hooks that run after the forward of `module`, or None if a call runs others."""
    after_forward, *others = _own_hooks(module)
    return None if any(others) or any(_GLOBAL_HOOKS) else list(after_forward.values())


def is_torch_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


class ParamBindings:
    """The places where modules hold a list of tensors as their parameters.

    A place is a module, the parameter's name there, and the tensor's index in the list.
    """

    def __init__(self, places: Sequence[tuple[Any, str, int]]) -> None:
        self._all = [(module._parameters, name, index) for module, name, index in places]
        # RNNs keep a second list of their weights, and weak references to tell if it is stale.
        self._in_rnns = [
            (module, module._flat_weights_names.index(name), index)
            for module, name, index in places
            if name in vars(module).get("_flat_weights_names", ())
        ]

    def put(self, tensors: Sequence[torch.Tensor]) -> None:
        """Make the modules hold `tensors`. `setattr` would refuse those that have a `grad_fn`."""
        for parameters, name, index in self._all:
            parameters[name] = tensors[index]
        for module, position, index in self._in_rnns:
            module._flat_weights[position] = tensors[index]
            module._flat_weight_refs[position] = None

    def first_not_held(self, tensors: Sequence[torch.Tensor]) -> int | None:
        """Return the index of the first of `tensors` that its module no longer holds, or None."""
        for parameters, name, index in self._all:
            if parameters.get(name) is not tensors[index]:
                return index
        return None
