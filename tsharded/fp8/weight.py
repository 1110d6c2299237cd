"""A gathered fp8 weight: its bytes in either layout, and the tensor that a module holds for it."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from tsharded._compat import _dynamo, _tensors
from tsharded.fp8.weight_scales import WeightScaleSpec
from tsharded.pytree import map_tensors
from tsharded.weights.storage import GatheredStorage, freed_message
from tsharded.weights.tensor import GatheredTensor
from tsharded_kernels.fp8.scaled_tensor import Quantized
from tsharded_kernels.fp8.unflatten_transposed import UNFLATTEN_TRANSPOSED
from tsharded_kernels.fsdp.spans import Span
from tsharded_kernels.registry import KernelSet

_by_id: weakref.WeakValueDictionary[int, "Fp8WeightData"] = weakref.WeakValueDictionary()


class Fp8WeightData:
    """The bytes and scales of one all-gathered weight.

    A matmul needs both operands contiguous along its contraction, so forward and backward need the
    weight in opposite layouts. An all-gather fills the one that is needed next, and the other is
    made from it on demand.

    A weight may be part of a `stack`: see Note [Stacked fp8 weights] in format.py. That of experts
    has a first dimension more, and each expert's matrix is transposed on its own.
    """

    def __init__(self, spec: WeightScaleSpec, stack: "Fp8Stack | None" = None) -> None:
        self.spec = spec
        self.stack = stack
        self.path = spec.param.path
        self.layouts: dict[bool, torch.Tensor] = {}  # By whether it is the master's transpose.
        self.scales = torch.empty(0)  # Those that dequantize, always in the master's orientation.

    def new_handle(self) -> torch.Tensor:
        """Return a tiny CPU tensor that stands for the weight in a compiled graph."""
        _by_id[id(self)] = self
        handle = torch.tensor([id(self)], device="cpu")
        vars(handle)["fp8_data"] = self  # A graph that saves the handle keeps this object alive.
        return handle

    @staticmethod
    def from_handle(handle: torch.Tensor) -> "Fp8WeightData":
        """Look a handle up. The compiler may pass a copy, which has only the number."""
        return vars(handle).get("fp8_data") or _by_id[int(handle)]

    def for_forward(self, kernels: KernelSet) -> Quantized:
        """Return the weight as [outputs, inputs]."""
        return self._in_layout(self.spec.inputs_first, kernels)

    def for_backward(self, kernels: KernelSet) -> Quantized:
        """Return the weight as [inputs, outputs]."""
        return self._in_layout(not self.spec.inputs_first, kernels)

    def dequantize(self) -> torch.Tensor:
        """Return the weight in bf16, in the master's orientation."""
        transposed = self._present_layout()
        values = self._quantized(transposed).dequantize().bfloat16()
        return values.mT.contiguous() if transposed else values

    def _in_layout(self, transposed: bool, kernels: KernelSet) -> Quantized:
        if transposed not in self.layouts:
            source = self.layouts[self._present_layout()].contiguous()
            target = source.new_empty(source.mT.shape)
            # To the kernel, the other layout is the all-gather buffer of a single rank.
            size = source.numel()
            buffer = source.view(torch.uint8).view(1, size)
            kernels[UNFLATTEN_TRANSPOSED]([buffer], [Span(0, size, size, size)], [target])
            self.layouts[transposed] = target
        elif not self.layouts[transposed].is_contiguous():  # It is some columns of its stack.
            self.layouts[transposed] = self.layouts[transposed].contiguous()
        return self._quantized(transposed)

    def _present_layout(self) -> bool:
        """Return a key of `layouts`: that of the master's own layout if it is there."""
        if not self.layouts:
            raise RuntimeError(freed_message(self.path))
        return False not in self.layouts

    def _quantized(self, transposed: bool) -> Quantized:
        if transposed:
            return Quantized(self.layouts[True], self.scales.mT, self.spec.transposed_granularity)
        return Quantized(self.layouts[False], self.scales, self.spec.granularity)


class Fp8Stack(Fp8WeightData):
    """The one matrix whose rows are those of several weights. Its `spec` is that of the first."""

    def __init__(self, specs: Sequence[WeightScaleSpec]) -> None:
        super().__init__(specs[0])
        # The weights' data refer to this object. A reference back would keep their memory until
        # the next garbage collection.
        self.specs = list(specs)

    def fill_from(self, members: Sequence[Fp8WeightData]) -> None:
        """Join the transposes of `members`, if an all-gather has given each one of its own."""
        if not self.layouts and all(member.layouts for member in members):
            parts = [member.layouts[True].view(torch.uint8) for member in members]
            self.layouts[True] = torch.cat(parts, dim=1).view(torch.float8_e4m3fn)


class Fp8Weight(GatheredTensor):
    """Looks like the bf16 weight. Its layer uses the bytes; any other operator dequantizes it."""

    handle: torch.Tensor  # From `Fp8WeightData.new_handle`.
    inputs_first: bool

    @staticmethod
    def from_handle(
        handle: torch.Tensor, inputs_first: bool, shape: torch.Size, device: torch.device
    ) -> "Fp8Weight":
        with torch.inference_mode(False):  # An inference tensor would have no version counter.
            weight = _tensors.make_wrapper(Fp8Weight, shape, torch.bfloat16, device)
        weight.handle = handle
        weight.inputs_first = inputs_first
        return weight

    def __tensor_flatten__(self) -> tuple[list[str], tuple[bool, torch.device]]:
        return ["handle"], (self.inputs_first, self.device)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor],
        settings: tuple[bool, torch.device],
        shape: torch.Size,
        strides: Sequence[int],
    ) -> "Fp8Weight":
        inputs_first, device = settings
        return Fp8Weight.from_handle(inner["handle"], inputs_first, shape, device)

    def _stable_hash_for_caching(self) -> str:
        """The key of the compiler's cache on disk."""
        return f"{self!r} on {self.device}, requires_grad={self.requires_grad}"

    @classmethod
    @_dynamo.skip_all
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            (weight,) = args
            return cls.from_handle(weight.handle, weight.inputs_first, weight.shape, weight.device)
        if func.namespace == "tsharded":  # The operators in ops.py, which take the handle.
            return func(*(arg.handle if isinstance(arg, cls) else arg for arg in args))
        args, kwargs = map_tensors(_as_plain_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Fp8Weight(shape={list(self.shape)}, inputs_first={self.inputs_first})"

    def data_ptr(self) -> int:
        raise RuntimeError(
            f"'{fp8_data_of(self).path}' is gathered in fp8, so it has no bf16 memory for a kernel "
            "to read. Name its layer in Precision(fp8_exclude=...)."
        )

    @property
    def data(self) -> torch.Tensor:
        return self.detach()  # It shares the version counter, so an edit is noticed.

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        raise _write_error(fp8_data_of(self).path)


def fp8_data_of(weight: Fp8Weight) -> Fp8WeightData:
    """Return the bytes and scales that `weight` stands for."""
    return Fp8WeightData.from_handle(weight.handle)


def _as_plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, Fp8Weight):
        return tensor
    return _dequantize(tensor.handle, tensor.shape, tensor.device)


@_dynamo.operator_named("fp8_dequantize")
def _dequantize(handle: torch.Tensor, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """Serve code that reads an fp8 weight itself, as `F.linear(x, layer.weight)` does."""
    data = Fp8WeightData.from_handle(handle)
    warnings.warn(
        f"'{data.path}' is gathered in fp8 but was read without calling its layer. That "
        "costs fp8's rounding and gains no speed: name the layer in Precision(fp8_exclude=...).",
        stacklevel=1,
    )
    return data.dequantize()


@_dequantize.register_fake
def _(handle: torch.Tensor, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device)


def _write_error(path: str) -> RuntimeError:
    return RuntimeError(
        f"'{path}' is gathered in fp8, so a forward cannot edit it. Edit it inside `with "
        "tsharded.gathered(module):`, or name its layer in Precision(fp8_exclude=...)."
    )


class Fp8Storage(GatheredStorage):
    """Autograd saves no bytes of an fp8 weight, so freeing them is dropping them."""

    def __init__(
        self, spec: WeightScaleSpec, device: torch.device, stack: Fp8Stack | None = None
    ) -> None:
        self.fp8_data = Fp8WeightData(spec, stack)
        self._owners = [self.fp8_data] if stack is None else [self.fp8_data, stack]
        handle = self.fp8_data.new_handle()
        tensor = Fp8Weight.from_handle(
            handle, spec.inputs_first, torch.Size(spec.param.shape), device
        )
        super().__init__(spec.param, tensor)
        self.saved = [tensor, handle]

    def free(self) -> None:
        for owner in self._owners:
            owner.layouts.clear()

    def restore(self) -> None:
        """`Fp8Format.unflatten` allocates, since only it knows which layouts are needed."""

    def memory(self) -> list[torch.Tensor]:
        return [layout for owner in self._owners for layout in owner.layouts.values()]

    def write_error(self) -> RuntimeError:
        return _write_error(self.param.path)
