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
from tsharded.shards.encoded import EncodedShard, Encoding
from tsharded.shards.master import MasterTensor, as_master
from tsharded.shards.origin import Origin

# The attribute that marks a parameter which `shard` has replaced with a master. It holds the path.
REPLACED = "_tsharded_replaced"

Place = tuple[nn.Module, str]  # A module, and its name for a parameter.

_BY_ROWS = Shard(0)
CASTABLE = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Dtypes(NamedTuple):
    """The dtypes in which a trainable floating parameter is gathered and stored."""

    compute: torch.dtype
    master: torch.dtype
    # Whether the user or the model asks for fp32. Then it is fp32 even while it is frozen, and no
    # matmul rounds it.
    kept: bool = False

    def of_master(self, tensor: torch.Tensor) -> torch.dtype:
        """Return the dtype of the master of `tensor`. A frozen parameter keeps its own."""
        if not (tensor.requires_grad or self.kept):
            return tensor.dtype
        return torch.complex64 if tensor.is_complex() else self.master


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """View each complex number as two real ones, which is how kernels take it."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _gathered_dtype(master: torch.dtype, compute: torch.dtype) -> torch.dtype:
    if master.is_complex:
        return torch.complex64
    return compute if master in CASTABLE else master  # Integers and fp8 travel as they are.


def _refuse_stale(path: str) -> None:
    raise RuntimeError(
        f"'{path}' was used as it was before sharding, so it would never be trained. Something "
        "still refers to the old Parameter, such as a plain list. Read it from its module in "
        "forward, or keep it in an nn.ParameterList."
    )


class ShardedParam:
    """One parameter of a sharded model, like FSDP2's `FSDPParam`.

    It makes the master from the first rank's values. Its unit then puts the master in `places`.
    """

    takes_writes = True  # Whether a write to its gathered weight can be repeated on the master.

    def __init__(
        self,
        places: Sequence[Place],
        origin: Origin,
        dtypes: Dtypes,
        direct: bool,
        mesh: ShardMesh,
        storage_mesh: ShardMesh,
        encoding: Encoding | None = None,
    ) -> None:
        """Shard the parameter at `places`. Every rank must call this.

        `storage_mesh` is where the master lives: `mesh`, or under offload its ranks on the CPU.
        With an `encoding`, it is held in that form: see Note [Encoded shards].
        """
        module, name = places[0]
        original = _modules.own_parameters(module)[name]
        self.path = origin.path
        self.places = tuple(places)
        self.split = TPSpec.of(original)
        part = _dtensor.local(original)  # All of it, unless tensor parallelism has split it.
        self.shape = tuple(part.shape)  # Of the gathered weight.
        self.orig_dtype: torch.dtype = original.dtype
        self.storage_device = storage_mesh.device  # Of the master and its gradient.
        self.offloaded = storage_mesh is not mesh
        self._pin_memory = self.offloaded and mesh.device.type == "cuda"
        self.encoding = encoding
        self._compute_device = mesh.device
        self._origin = origin
        self._dtypes = dtypes
        self._mesh = storage_mesh

        master_dtype = dtypes.of_master(original)
        self._first_dtype = master_dtype  # An encoded master, which is frozen, never has another.
        self.dtype = _gathered_dtype(master_dtype, dtypes.compute)
        self.direct = direct and (master_dtype in CASTABLE or mesh.shard.size == 1)

        if not part.is_meta:
            part = self._from_first_rank(part, mesh)
        if encoding is None:
            shard = self.rows_of(part)
        else:
            shard = self.shard_from(part[self.source_slices])
        self.master = self._new_master(shard, master_dtype, like=original)
        if dtypes.kept:
            setattr(self.master, KEPT, True)
        setattr(original, REPLACED, self.path)
        if original.requires_grad:
            original.register_hook(unserializable_hook(lambda _: _refuse_stale(origin.path)))

    def _from_first_rank(self, part: torch.Tensor, mesh: ShardMesh) -> torch.Tensor:
        """Broadcast `part` along each axis, except the one that has split it."""
        is_split = self.split is not None and self.split.dim is not None
        for axis in mesh.axes:
            if not (is_split and axis is mesh.tensor):
                part = axis.broadcast(part)
        return part

    @property
    def rows(self) -> slice | EllipsisType:
        """The index of this rank's rows in the gathered weight. Every rank owns all of a scalar."""
        if not self.shape:
            return ...
        return own_rows(self.shape[0], self._mesh.shard.rank, self._mesh.shard.size)

    def rows_of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[self.rows] if self.shape else whole

    def gathered_part(self, whole: torch.Tensor) -> torch.Tensor:
        """Of a tensor with a row for each of the master's, the rows that this rank gathers."""
        return whole

    @property
    def global_slices(self) -> tuple[slice, ...]:
        """The index of this rank's shard in the whole parameter."""
        mesh = self._mesh
        starts = [0] * len(self.shape)
        if self.split is not None and self.split.dim is not None:
            dim = self.split.dim
            assert mesh.tensor is not None
            starts[dim] = own_rows(self.split.shape[dim], mesh.tensor.rank, mesh.tensor.size).start
        slices = [
            slice(start, start + size) for start, size in zip(starts, self.shape, strict=True)
        ]
        if slices:
            rows = own_rows(self.shape[0], mesh.shard.rank, mesh.shard.size)
            slices[0] = slice(starts[0] + rows.start, starts[0] + rows.stop)
        return tuple(slices)

    @property
    def source_slices(self) -> tuple[slice, ...]:
        """The index of the part of the whole parameter that `shard_from` needs."""
        if self.encoding is None:
            return self.global_slices
        return self.encoding.source_slices(self._stored_rows(self.encoding))

    def shard_from(self, source: torch.Tensor) -> torch.Tensor:
        """Make this rank's shard from the parameter's `source_slices`. It may be `source`."""
        encoding = self.encoding
        if encoding is None:
            return source
        rows = self._stored_rows(encoding)
        if source.is_meta:
            shape = (rows.stop - rows.start, encoding.stored_shape[1])
            return self.shard_holding(source.new_empty(shape, dtype=torch.uint8))
        # Rounding first gives the same bytes as loading the model first, and then sharding it.
        stored = encoding.encode(source.to(self._first_dtype), rows, self._compute_device)
        return self.shard_holding(stored.to(self.storage_device))

    def shard_holding(self, stored: torch.Tensor) -> EncodedShard:
        """Make the shard of an encoded parameter from this rank's rows of its bytes."""
        assert self.encoding is not None
        shape = tuple(each.stop - each.start for each in self.global_slices)
        return EncodedShard.of(stored, self.encoding, shape, self._first_dtype)

    def _stored_rows(self, encoding: Encoding) -> slice:
        return own_rows(encoding.stored_shape[0], self._mesh.shard.rank, self._mesh.shard.size)

    def distribute(self, shard: torch.Tensor) -> DTensor:
        """Wrap this rank's `shard` of the parameter, or of its gradient, as a DTensor."""
        placements: list[Placement] = [Replicate()] * self._mesh.device_mesh.ndim
        if self.shape:
            placements[-1] = _BY_ROWS
        if self.split is not None and self.split.dim is not None:
            placements[-2] = Shard(self.split.dim)
        shape = self.shape if self.split is None else self.split.shape
        shard = shard if shard.is_meta else shard.to(self.storage_device)
        return _dtensor.distribute(shard, self._mesh.device_mesh, placements, shape)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Allocate on the master's device. Host memory is pinned, so copies are asynchronous."""
        return torch.empty(
            shape, dtype=dtype, device=self.storage_device, pin_memory=self._pin_memory
        )

    def check_ready(self) -> None:
        """Before an all-gather, refuse a master that has no values or has been moved."""
        shard = _dtensor.shard_in(self.master)
        if shard.device != self.storage_device:
            fill = "Pass `weights` to shard, or call tsharded.initialize or load_full_state_dict."
            raise RuntimeError(
                f"'{self.path}' is on {shard.device}, but the model was sharded for "
                f"{self.storage_device}. {fill if shard.is_meta else 'Leave it there.'}"
            )
        if self.encoding is not None and self.master.requires_grad:
            raise self.encoding.training_error()
        if shard.dtype != self._dtypes.of_master(self.master):
            # The parameter was frozen, and so kept its own dtype. Now it is to be trained.
            self.replace_shard(shard)

    def replace_shard(self, shard: torch.Tensor) -> None:
        """Move the master onto a copy of `shard`. It stays the object that optimizers hold."""
        if self.encoding is not None and not isinstance(shard, EncodedShard):
            raise self.encoding.write_error()  # This rank's rows are not enough to encode.
        with torch.inference_mode(False):
            new = self._new_master(shard, self._dtypes.of_master(self.master), like=self.master)
            grad = self.master.grad
            torch.utils.swap_tensors(self.master, new)
            if grad is not None and not grad.is_meta:
                self.master.grad = grad.to(self.master.dtype)

    def _new_master(
        self, shard: torch.Tensor, dtype: torch.dtype, like: torch.Tensor
    ) -> MasterTensor:
        """Make a master from a copy of `shard`, with the attributes and hooks of `like`."""
        own: torch.Tensor
        if isinstance(shard, EncodedShard):
            stored = shard.stored
            if not stored.is_meta:
                stored = self.allocate(stored.shape, stored.dtype).copy_(stored)
            own = self.shard_holding(stored)
        elif shard.is_meta:
            own = shard.new_empty(shard.shape, dtype=dtype)
        else:
            own = self.allocate(shard.shape, dtype).copy_(shard)
        # This is what `nn.Parameter(...)` does, without its `detach`, for which DTensor would run
        # its slow sharding propagation once for every shape.
        master: Any = self.distribute(own).requires_grad_(like.requires_grad)
        setattr(master, _tensors.PARAMETER_MARK, True)
        vars(master).update(vars(like))
        vars(master).pop(REPLACED, None)
        master = as_master(master, self._origin)
        for register, hook in _autograd.grad_hooks(like):
            getattr(master, register)(hook)
        return master
