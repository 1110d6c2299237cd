"""Notices changes to a model after it has been sharded."""

from torch import nn

from tsharded._compat import _modules
from tsharded.shards.origin import origin


class StructureCheck:
    """Refuses a parameter that is added after sharding, whose gradient nothing would reduce.

    It runs before every forward, so it walks the model only if some module's dicts have changed.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._remember()

    def _remember(self) -> None:
        modules = list(self._model.modules())
        self._children = [_modules.own_children(module) for module in modules]
        self._parameters = [_modules.own_parameters(module) for module in modules]
        self._children_before = list(map(dict, self._children))
        self._counts_before = list(map(len, self._parameters))
        # A parameter that is None, such as a missing bias, can be set without changing a count.
        self._unset = [(own, name) for own in self._parameters for name in own if own[name] is None]

    def check(self) -> bool:
        """Raise if a parameter was added, and return whether the modules may have changed."""
        if (
            self._children == self._children_before
            and list(map(len, self._parameters)) == self._counts_before
            and all(own.get(name) is None for own, name in self._unset)
        ):
            return False
        for path, param in self._model.named_parameters():
            if origin(param) is None:
                raise RuntimeError(
                    f"'{path}' was added after tsharded.shard(), so its gradient would not be "
                    "averaged over the ranks. Add adapters and heads first, then shard the model."
                )
        self._remember()
        return True
