"""An attention mask that tells a model, without a wait for the GPU, that nothing is padded."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tsharded._compat import _tensors

_ALL = (torch.Tensor.all, torch.all)
_SUM = (torch.Tensor.sum, torch.sum)
_KEEP_THE_VALUES = (torch.Tensor.to, torch.Tensor.bool, torch.Tensor.view, torch.Tensor.reshape)


class NoPadding(torch.Tensor):
    """A mask of ones, which answers `all()` and `sum()` on the host.

    Given no mask, transformers asks the GPU in every forward whether the positions start again
    within a sequence. Given a plain mask, it asks whether that is all ones. Either question drains
    the GPU. For every other use this is an ordinary tensor, so a model that asks in some other way
    only waits, and computes the same.
    """

    @staticmethod
    def like(tokens: torch.Tensor) -> "NoPadding":
        return torch.ones_like(tokens).as_subclass(NoPadding)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _ALL + _SUM and len(args) == 1 and not kwargs and _is_all_ones(args[0]):
            return torch.tensor(True if func in _ALL else args[0].numel(), device="cpu")
        # `Tensor` as the class makes the result a plain tensor: it need not be all ones.
        result = torch.Tensor.__torch_function__(func, (), args, kwargs)
        reinterprets = func is torch.Tensor.view and result.dtype != args[0].dtype
        if func in _KEEP_THE_VALUES and not reinterprets and _is_all_ones(args[0]):
            return result.as_subclass(NoPadding)
        return result


def _is_all_ones(tensor: torch.Tensor) -> bool:
    """Not once the model has written to it."""
    return isinstance(tensor, NoPadding) and _tensors.version(tensor) == 0
