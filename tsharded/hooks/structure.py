"""Notices changes to a model after it has been sharded."""

from torch import nn

from tsharded._compat import _modules
from tsharded.shards.origin import origin


class StructureCheck:
    """Notices a parameter that is added after sharding, which nothing would reduce."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._remember()

    def _remember(self) -> None:
        modules = list(self._model.modules())
        self._children = [_modules.own_children(module) for module in modules]
        self._parameters = [_modules.own_parameters(module) for module in modules]
        self._gaps = [(own, name) for own in self._parameters for name in own if own[name] is None]
        self._seen = list(map(dict, self._children)), list(map(len, self._parameters))

    def check(self) -> bool:
        """Returns whether the model's modules may have changed."""
        same = (self._children, list(map(len, self._parameters))) == self._seen
        if same and all(own.get(name) is None for own, name in self._gaps):
            return False
        for path, param in self._model.named_parameters():
            if origin(param) is None:
                raise RuntimeError(
                    f"'{path}' was added after tsharded.shard(), so its gradient would not be "
                    "averaged over the ranks. Add adapters and heads first, then shard the model."
                )
        self._remember()
        return True
