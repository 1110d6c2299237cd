"""The shard of a frozen weight that is held in a compressed form, such as 4 bits.

Note [Encoded shards]
Such a master has the weight's shape and dtype, so code that counts or describes parameters sees
nothing unusual. But its local tensor is an `EncodedShard`, which has no floats. The encoding makes
the whole weight into one matrix of bytes, and ranks share out the rows of that matrix. Those need
not end where the weight's own rows do. So the bytes are the same on any number of ranks, but no
rank can decode "its rows" alone. An `EncodedShard` can therefore be copied and moved, and refuses
every operator that would read or change values.
"""

from abc import ABC, abstractmethod
from typing import Any, NoReturn

import torch
from torch.distributed.tensor import DTensor

from tsharded._compat import _dtensor, _dynamo, _tensors
from tsharded.pytree import find_tensors

_aten = torch.ops.aten


class Encoding(ABC):
    """How one weight is compressed. It holds no tensor."""

    path: str  # Of the weight.
    shape: tuple[int, ...]  # Of the weight.
    stored_shape: tuple[int, int]  # Of the bytes of the whole weight.
    name: str  # For checkpoints. Encodings of one name read the same bytes as the same weight.
    option: str  # For errors: the option that asks for it.

    @abstractmethod
    def source_slices(self, rows: slice) -> tuple[slice, ...]:
        """Return the index of the part of the weight that these rows of bytes are made from."""

    @abstractmethod
    def encode(self, source: torch.Tensor, rows: slice, device: torch.device) -> torch.Tensor:
        """Make these rows of bytes on `device`, from the weight's `source_slices`."""

    @abstractmethod
    def decode(self, stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Make the whole weight from all of its bytes."""

    def read_error(self) -> RuntimeError:
        return RuntimeError(
            f"{self._subject}, so its shard has no values to compute with or to save. On every "
            "rank, call .full_tensor(), read the weight inside `with tsharded.gathered(module):`, "
            "or use tsharded.save, export or full_state_dict."
        )

    def write_error(self) -> RuntimeError:
        return RuntimeError(
            f"{self._subject}, so it cannot be edited. Edit it before tsharded.shard(), give it "
            "new values with tsharded.load_full_state_dict, or add an adapter in with "
            "tsharded.export(merge=True)."
        )

    def training_error(self) -> RuntimeError:
        return RuntimeError(
            f"{self._subject}, so it cannot be trained. Freeze it again, or make it trainable "
            "before tsharded.shard()."
        )

    @property
    def _subject(self) -> str:
        return f"'{self.path}' is quantized by {self.option}"


class EncodedShard(torch.Tensor):
    """Has the shape of this rank's rows of a weight. See Note [Encoded shards]."""

    stored: torch.Tensor  # This rank's rows of the bytes.
    encoding: Encoding

    __torch_function__ = _tensors.PLAIN_TORCH_FUNCTION

    @staticmethod
    def of(
        stored: torch.Tensor, encoding: Encoding, shape: tuple[int, ...], dtype: torch.dtype
    ) -> "EncodedShard":
        shard = _tensors.make_wrapper(EncodedShard, shape, dtype, stored.device)
        shard.stored = stored
        shard.encoding = encoding
        return shard

    def holding(self, stored: torch.Tensor) -> "EncodedShard":
        """Return a shard like this one, with other bytes."""
        return EncodedShard.of(stored, self.encoding, self.shape, self.dtype)

    @classmethod
    @_dynamo.skip_all
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        shard = next(each for each in find_tensors((args, kwargs)) if isinstance(each, cls))
        views_all = func is _aten.view.default and tuple(args[1]) == shard.shape  # In `to_local`.
        if views_all or func in (_aten.detach.default, _aten.alias.default):
            with torch.inference_mode(shard.is_inference()):  # It will share the version counter.
                return _tensors.as_alias(shard, shard.holding(shard.stored))
        if func is _aten.copy_.default and _are_alike(*args[:2]):
            func(args[0].stored, args[1].stored, *args[2:], **kwargs)
            return args[0]
        moves = func in (_aten.clone.default, _aten._to_copy.default, _aten.empty_like.default)
        if moves and kwargs.get("dtype") in (None, shard.dtype):
            options = {name: value for name, value in kwargs.items() if name != "dtype"}
            return shard.holding(func(shard.stored, **options))
        # Under inference mode, `to` and its kin arrive before torch has reduced them to the above.
        decomposed = func.decompose(*args, **kwargs)
        if decomposed is not NotImplemented:
            return decomposed
        name = func.overloadpacket.__name__
        if name.endswith("_like") or name.startswith("new_"):  # These read no values.
            blank = shard.stored.new_empty((), dtype=shard.dtype).expand(shard.shape)
            return func(blank, *args[1:], **kwargs)
        written = args[0] if name.endswith("_") else kwargs.get("out")
        for tensor in find_tensors(written):
            if isinstance(tensor, cls):
                raise tensor.encoding.write_error()
        raise shard.encoding.read_error()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"EncodedShard({self.encoding.name}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "EncodedShard":
        return self.holding(self.stored.clone())

    def _refuse_read(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.encoding.read_error()

    # These are no operators. A pickle would hold this class, which `torch.load` refuses to open.
    __reduce_ex__ = data_ptr = numpy = tolist = _refuse_read


def _are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether both are encoded shards, and the bytes of one would mean the same in the other."""
    if not (isinstance(first, EncodedShard) and isinstance(second, EncodedShard)):
        return False
    return first.encoding.name == second.encoding.name and first.stored.shape == second.stored.shape


def stored_in(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that has the memory of this rank's part of `tensor`."""
    shard = _dtensor.local(tensor)
    return shard.stored if isinstance(shard, EncodedShard) else shard


def distributed_bytes(master: torch.Tensor) -> DTensor:
    """Return the bytes of a master that has an `EncodedShard`, as a DTensor on the same memory."""
    shard = _dtensor.shard_in(master)
    assert isinstance(shard, EncodedShard)
    mesh, placements = _dtensor.split_of(master)
    return _dtensor.distribute(shard.stored, mesh, placements, shard.encoding.stored_shape)
