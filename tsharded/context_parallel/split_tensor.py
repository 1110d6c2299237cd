"""What a block returns in place of all its tokens."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tsharded._compat import _tensors
from tsharded.context_parallel.neighbours import Neighbours, Share
from tsharded.pytree import map_tensors
from tsharded.weights.tensor import DESCRIPTIONS, name_of


class SplitTensor(Tensor):
    """Has the shape of whole sequences, and holds this rank's share of their tokens.

    The next block takes that share as it is. Any other use first gathers the whole tensor. So the
    model's code between and after its blocks computes what it would unsharded, whatever it does.
    """

    part: Tensor
    _dim: int
    _share: Share
    _neighbours: Neighbours
    _whole: Tensor | None

    @staticmethod
    def of(part: Tensor, dim: int, share: Share, neighbours: Neighbours) -> "SplitTensor":
        shape = list(part.shape)
        shape[dim] = shape[dim] // share.size * share.tokens
        with _tensors.no_torch_function():
            split: SplitTensor = _tensors.make_wrapper(SplitTensor, shape, part.dtype, part.device)
            if part.requires_grad:
                split.requires_grad_().register_hook(_refuse)
        dim %= part.ndim
        vars(split).update(part=part, _dim=dim, _share=share, _neighbours=neighbours, _whole=None)
        return split

    def whole(self) -> Tensor:
        if self._whole is None:
            # A first use under `no_grad` must not cut later ones off from the graph.
            with torch.set_grad_enabled(self.part.requires_grad):
                self._whole = self._neighbours.gather(self.part, self._dim, self._share)
        return self._whole

    def own(self, dim: int, share: Share) -> Tensor:
        """Return `share.of` the whole tensor, which may have been written to once gathered."""
        if self._whole is None and (dim % self.part.ndim, share) == (self._dim, self._share):
            return self.part
        return self._neighbours.own(self.whole(), dim, share)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if name_of(func) in DESCRIPTIONS:
            with _tensors.no_torch_function():
                return func(*args, **kwargs)
        args, kwargs = gathered((args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> NoReturn:  # type: ignore[override]
        _refuse()


def gathered(value: Any) -> Any:
    """Replace each `SplitTensor` in `value` by the whole tensor."""
    return map_tensors(lambda each: each.whole() if type(each) is SplitTensor else each, value)


def _refuse(*_: object) -> NoReturn:
    """`Function.apply` links its inputs to the graph without asking `__torch_function__`."""
    raise RuntimeError(
        "the model gave a block's output to a custom autograd function, such as reentrant "
        "checkpointing, which context_parallel cannot follow. Use recompute=True instead."
    )
