"""Sees through the `kernels` package, which lets a user swap functions for kernels from the hub.

If it is installed, transformers' rotation is a module around the function. Each attention holds its
own copy of that module, and a decorator on its forward sends calls there. `kernelize` replaces the
`forward` of those copies.
"""

from types import FunctionType

from torch import nn


def is_decorator(function: object) -> bool:
    """Whether `function` is that decorator's wrapper. It does nothing until `kernelize` has run."""
    return _is_from_package(function) and hasattr(function, "__wrapped__")


def plain_function(value: object) -> object:
    """Return the function inside one of the package's modules, or else `value` itself."""
    if not isinstance(value, nn.Module) or not _is_from_package(type(value).forward):
        return value
    held = [cell.cell_contents for cell in type(value).forward.__closure__ or ()]
    functions = [each for each in held if isinstance(each, FunctionType)]
    return functions[0] if len(functions) == 1 and "forward" not in vars(value) else value


def own_functions(module: nn.Module) -> list[nn.Module]:
    """Return the copies that `module` holds."""
    return list(vars(module).get("_kernel_funcs", {}).values())


def _is_from_package(function: object) -> bool:
    """Go by its globals, since the package gives a function the `__module__` of what it wraps."""
    home = function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""
    return home.startswith("kernels.")
