"""Finds the modules that an option names: by a pattern of paths, by class, or as objects."""

from fnmatch import fnmatchcase

from torch import nn


def modules_named(option: str, selector: object, paths: dict[nn.Module, str]) -> list[nn.Module]:
    """Return the modules in `paths` that `selector`, one item of the option `option`, matches."""
    if isinstance(selector, str):
        return [module for module, path in paths.items() if fnmatchcase(path, selector)]
    if isinstance(selector, type):
        return [module for module in paths if isinstance(module, selector)]
    if isinstance(selector, nn.Module):
        return [module for module in paths if module is selector]
    raise TypeError(f"{option} holds {selector!r}, which is no module, class or pattern.")


def shown(selector: object) -> str:
    """Describe `selector` for an error message."""
    if isinstance(selector, str):
        return repr(selector)
    if isinstance(selector, type):
        return f"the class {selector.__name__}"
    return f"a {type(selector).__name__}"
