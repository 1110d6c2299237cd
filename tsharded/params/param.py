"""One parameter: its master shard, and the places where modules hold it."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.utils.hooks import unserializable_hook

from tsharded._compat import _autograd, _dtensor, _modules, _tensors
from tsharded.comm.mesh import ShardMesh, own_rows
from tsharded.params.tensor_parallel import TPSpec
from tsharded.precision.function_mode import KEPT
from tsharded.shards.master import MasterTensor, as_master
from tsharded.shards.origin import Origin

REPLACED = "_tsharded_replaced"  # Set, to its path, on a parameter that `shard` has replaced.

Place = tuple[nn.Module, str]

_BY_ROWS = Shard(0)
_CASTABLE = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Dtypes(NamedTuple):
    """What a trainable floating parameter is gathered in, and what it is kept in."""

    compute: torch.dtype
    master: torch.dtype
    kept: bool = False  # In fp32 by request: also while it is frozen, and in a matmul.

    def of_master(self, tensor: torch.Tensor) -> torch.dtype:
        if not (tensor.requires_grad or self.kept):
            return tensor.dtype
        return torch.complex64 if tensor.is_complex() else self.master


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """Kernels see a complex number as two real ones."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _refuse_stale(path: str) -> None:
    raise RuntimeError(
        f"'{path}' was used as it was before sharding, so it would never be trained. Something "
        "still refers to the old Parameter, such as a plain list. Read it from its module in "
        "forward, or keep it in an nn.ParameterList."
    )


class ShardedParam:
    """Takes over a parameter. Its unit puts the master wherever the parameter was."""

    def __init__(
        self,
        places: Sequence[Place],
        origin: Origin,
        dtypes: Dtypes,
        direct: bool,
        mesh: ShardMesh,
        home: ShardMesh,
    ) -> None:
        """`home` is `mesh` itself, or the same ranks on the host."""
        module, name = places[0]
        original = _modules.own_parameters(module)[name]
        self.path = origin.path
        self.places = tuple(places)
        self.split = TPSpec.of(original)
        part = _dtensor.local(original)
        self.shape = tuple(part.shape)  # Of what is gathered.
        self.orig_dtype: torch.dtype = original.dtype
        self.storage_device = home.device  # Of the master and its gradient.
        self.offloaded = home is not mesh
        self._pinned = self.offloaded and mesh.device.type == "cuda"
        self._origin, self._dtypes, self._mesh = origin, dtypes, home

        dtype, compute = dtypes.of_master(original), dtypes.compute
        # Of the gathered weight. Integers and other formats travel as they are.
        self.dtype = (
            torch.complex64 if dtype.is_complex else compute if dtype in _CASTABLE else dtype
        )
        self.direct = direct and (dtype in _CASTABLE or mesh.shard.size == 1)

        for axis in () if part.is_meta else mesh.axes:
            if axis is not mesh.tensor or self.split is None or self.split.dim is None:
                part = axis.broadcast(part)
        self.master = self._new_master(self.rows_of(part), dtype, like=original)
        if dtypes.kept:
            setattr(self.master, KEPT, True)
        setattr(original, REPLACED, self.path)
        if original.requires_grad:
            original.register_hook(unserializable_hook(lambda _: _refuse_stale(origin.path)))

    @property
    def rows(self) -> slice | EllipsisType:
        """This rank's, in a tensor of the parameter's shape. All of a scalar is everyone's."""
        return (
            own_rows(self.shape[0], self._mesh.shard.rank, self._mesh.shard.size)
            if self.shape
            else ...
        )

    def rows_of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[self.rows] if self.shape else whole

    @property
    def global_slices(self) -> tuple[slice, ...]:
        """The index of this rank's shard in the whole parameter."""
        starts, mesh = [0] * len(self.shape), self._mesh
        if self.split is not None and (dim := self.split.dim) is not None:
            assert mesh.tensor is not None
            starts[dim] = own_rows(self.split.shape[dim], mesh.tensor.rank, mesh.tensor.size).start
        box = [slice(start, start + size) for start, size in zip(starts, self.shape, strict=True)]
        if box:
            rows = own_rows(self.shape[0], mesh.shard.rank, mesh.shard.size)
            box[0] = slice(starts[0] + rows.start, starts[0] + rows.stop)
        return tuple(box)

    def distribute(self, shard: torch.Tensor) -> DTensor:
        placements: list[Placement] = [Replicate()] * self._mesh.device_mesh.ndim
        if self.shape:
            placements[-1] = _BY_ROWS
        if self.split is not None and self.split.dim is not None:
            placements[-2] = Shard(self.split.dim)
        shape = self.shape if self.split is None else self.split.shape
        shard = shard if shard.is_meta else shard.to(self.storage_device)
        return _dtensor.distribute(shard, self._mesh.device_mesh, placements, shape)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Memory at home. Only if it is pinned can a GPU copy it while the host goes on."""
        return torch.empty(shape, dtype=dtype, device=self.storage_device, pin_memory=self._pinned)

    def check_ready(self) -> None:
        """Before a gather: the master must have values."""
        shard = _dtensor.shard_in(self.master)
        if shard.device != self.storage_device:
            fill = "Pass `weights` to shard, or call tsharded.initialize or load_full_state_dict."
            raise RuntimeError(
                f"'{self.path}' is on {shard.device}, but the model was sharded for "
                f"{self.storage_device}. {fill if shard.is_meta else 'Leave it there.'}"
            )
        if shard.dtype != self._dtypes.of_master(self.master):
            # It was frozen until now.
            self.replace_shard(shard)

    def replace_shard(self, shard: torch.Tensor) -> None:
        """Move the master onto a copy of `shard`. It stays the object that optimizers hold."""
        with torch.inference_mode(False):
            new = self._new_master(shard, self._dtypes.of_master(self.master), like=self.master)
            grad = self.master.grad
            torch.utils.swap_tensors(self.master, new)
            if grad is not None and not grad.is_meta:
                self.master.grad = grad.to(self.master.dtype)

    def _new_master(
        self, shard: torch.Tensor, dtype: torch.dtype, like: torch.Tensor
    ) -> MasterTensor:
        if shard.is_meta:
            own = shard.new_empty(shard.shape, dtype=dtype)
        else:
            own = self.allocate(shard.shape, dtype).copy_(shard)
        # As `nn.Parameter` would, but for a `detach` that DTensor plans anew for every shape.
        master: Any = self.distribute(own).requires_grad_(like.requires_grad)
        setattr(master, _tensors.PARAMETER_MARK, True)
        vars(master).update(vars(like))
        vars(master).pop(REPLACED, None)
        master = as_master(master, self._origin)
        for register, hook in _autograd.grad_hooks(like):
            getattr(master, register)(hook)
        return master
