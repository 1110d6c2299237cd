"""The memory of one gathered weight, which can be freed and filled again."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from tsharded._compat import _tensors
from tsharded.params.param import ShardedParam


class GatheredStorage(ABC):
    """What a format allocates for one parameter. The weight cache decides when it is freed."""

    def __init__(self, param: ShardedParam, tensor: torch.Tensor) -> None:
        self.param = param
        self.tensor = tensor  # What the module holds during a call.
        self.saved = [tensor]  # What an autograd graph may have saved for this weight.

    @abstractmethod
    def free(self) -> None:
        """Give the memory back to the allocator. `tensor` stays the same object."""

    @abstractmethod
    def restore(self) -> None:
        """Undo `free`, before an all-gather fills the weight."""

    @abstractmethod
    def memory(self) -> list[torch.Tensor]:
        """Return the plain tensors that hold the weight's bytes, for `stats` to count."""

    @abstractmethod
    def write_error(self) -> RuntimeError:
        """Return the error for a write to `tensor` that cannot be repeated on the master."""


class SharedMemory:
    """One storage, in which several weights of one dtype lie side by side."""

    def __init__(self, params: Sequence[ShardedParam], device: torch.device) -> None:
        sizes = [math.prod(param.shape) for param in params]
        flat = torch.empty(sum(sizes), dtype=params[0].dtype, device=device)
        # Unlike a view, `.data` has a version counter of its own. With a shared one, a write to one
        # weight would make autograd refuse the backward of its neighbours.
        parts = zip(params, flat.split(sizes), strict=True)
        self.tensors = {param: part.view(param.shape).data for param, part in parts}
        paths = "' or '".join(param.path for param in params)
        self.storage = _tensors.ResizableStorage(flat, freed_message(paths))


class DenseStorage(GatheredStorage):
    """An ordinary tensor in the compute dtype.

    Autograd saves `tensor` for backward, so dropping it would free nothing. Instead its storage is
    resized to zero bytes, and backward refills that very storage.
    """

    def __init__(
        self,
        param: ShardedParam,
        device: torch.device,
        editable: bool = False,
        shared: SharedMemory | None = None,
    ) -> None:
        """A weight is `editable` only if it is its master, rounded to the compute dtype.

        Writes to such a weight are repeated on the master. Writes to any other are refused.
        Weights that lie in `shared` memory are freed and restored together.
        """
        if shared is None:
            tensor = torch.empty(param.shape, dtype=param.dtype, device=device)
            self._storage = _tensors.ResizableStorage(tensor, freed_message(param.path))
        else:
            tensor = shared.tensors[param]
            self._storage = shared.storage
        super().__init__(param, tensor)
        self.editable = editable and param.takes_writes
        self.data = self.tensor.data  # Fill the weight through this, which autograd does not see.

    def free(self) -> None:
        self._storage.free()

    def restore(self) -> None:
        self._storage.restore()

    def memory(self) -> list[torch.Tensor]:
        return [self.tensor]

    def write_error(self) -> RuntimeError:
        if not self.editable:
            return RuntimeError(
                f"'{self.param.path}' is not gathered exactly, so a forward cannot edit it. Edit "
                "it inside `with tsharded.gathered(module):`."
            )
        return RuntimeError(
            f"'{self.param.path}' is gathered in {self.param.dtype}, and was written to in a way "
            "that tsharded cannot repeat on its master: by a torch function, in compiled code or "
            "under tensor parallelism. The master is unchanged. Use the weight's own methods or "
            "its `.data` in eager code, or edit it outside forward and `tsharded.gathered`."
        )


def freed_message(path: str) -> str:
    return (
        f"the gathered weight '{path}' was read after it was freed. Return what its module "
        "computes from it instead of keeping it elsewhere, or run the module inside "
        "`with tsharded.gathered(module):`."
    )
