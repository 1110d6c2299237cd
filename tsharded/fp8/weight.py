"""A gathered fp8 weight: its bytes in either layout, and the tensor that a module holds for it."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from tsharded._compat import _dynamo, _tensors
from tsharded.fp8.weight_scales import WeightScaleSpec
from tsharded.pytree import map_tensors
from tsharded.runtime.formats import GatheredStorage, freed_message
from tsharded.weights.tensor import GatheredTensor
from tsharded_kernels.fp8.scaled_tensor import Quantized, ScaleGranularity
from tsharded_kernels.fsdp.spans import Span
from tsharded_kernels.registry import KernelSet

_FLIPPED = {
    ScaleGranularity.ROW: ScaleGranularity.COLUMN,
    ScaleGranularity.COLUMN: ScaleGranularity.ROW,
}

_by_number: weakref.WeakValueDictionary[int, "Fp8WeightData"] = weakref.WeakValueDictionary()


class Fp8WeightData:
    """A matmul wants both operands contiguous along its contraction.

    So forward and backward need one weight in opposite layouts. A gather fills the one that is
    needed next, and the other is made from it on demand.
    """

    def __init__(self, weight: WeightScaleSpec) -> None:
        self.weight, self.path, self.grain = weight, weight.param.path, weight.grain
        self.data: dict[bool, torch.Tensor] = {}  # By whether it is the master's transpose.
        self.scales = torch.empty(0)  # Always in the master's orientation.

    def new_handle(self) -> torch.Tensor:
        """What stands for the weight in a compiled graph, whose operators look the bytes up."""
        _by_number[id(self)] = self
        handle = torch.tensor([id(self)], device="cpu")
        vars(handle)["layouts"] = self  # A graph that saves the handle keeps them.
        return handle

    @staticmethod
    def behind(handle: torch.Tensor) -> "Fp8WeightData":
        return vars(handle).get("layouts") or _by_number[int(handle)]

    def get(self, transposed: bool, kernels: KernelSet) -> Quantized:
        if transposed not in self.data:
            source = self.data[self._any()]
            size, target = source.numel(), source.new_empty(source.shape[::-1])
            buffer = source.view(torch.uint8).view(1, size)
            kernels.unflatten_transposed([buffer], [Span(0, size, size, size)], [target])
            self.data[transposed] = target
        return self._quantized(transposed)

    def dequantize(self) -> torch.Tensor:
        transposed = self._any()
        values = self._quantized(transposed).dequantize().bfloat16()
        return values.t().contiguous() if transposed else values

    def _any(self) -> bool:
        if not self.data:
            raise RuntimeError(freed_message(self.path))
        return min(self.data)

    def _quantized(self, transposed: bool) -> Quantized:
        if not transposed:
            return Quantized(self.data[False], self.scales, self.grain)
        return Quantized(self.data[True], self.scales.t(), _FLIPPED.get(self.grain, self.grain))


class Fp8Weight(GatheredTensor):
    """Looks like the bf16 weight. Its layer uses the bytes; any other operator dequantizes it."""

    handle: torch.Tensor
    inputs_first: bool

    @staticmethod
    def around(handle: torch.Tensor, inputs_first: bool, shape: Any, device: Any) -> "Fp8Weight":
        with torch.inference_mode(False):  # It needs a version counter.
            weight = _tensors.make_wrapper(Fp8Weight, shape, torch.bfloat16, device)
        weight.handle, weight.inputs_first = handle, inputs_first
        return weight

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["handle"], (self.inputs_first, self.device)

    @staticmethod
    def __tensor_unflatten__(inner: Any, settings: Any, shape: Any, strides: Any) -> "Fp8Weight":
        return Fp8Weight.around(inner["handle"], settings[0], shape, settings[1])

    def _stable_hash_for_caching(self) -> str:
        """The key of the compiler's cache on disk."""
        return f"{self!r} on {self.device}, requires_grad={self.requires_grad}"

    @classmethod
    @_dynamo.skip_all
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            (weight,) = args
            return cls.around(weight.handle, weight.inputs_first, weight.shape, weight.device)
        if func.namespace == "tsharded":
            return func(*(arg.handle if isinstance(arg, cls) else arg for arg in args))
        args, kwargs = map_tensors(_read, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Fp8Weight(shape={list(self.shape)}, inputs_first={self.inputs_first})"

    def data_ptr(self) -> int:
        raise RuntimeError(
            f"'{layouts_of(self).path}' is gathered in fp8, so it has no bf16 memory for a kernel "
            "to read. Name its layer in Precision(fp8_exclude=...)."
        )

    @property
    def data(self) -> torch.Tensor:
        return self.detach()  # It shares the version counter, so an edit is noticed.

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        raise _refusal(layouts_of(self).path)


def layouts_of(weight: Fp8Weight) -> Fp8WeightData:
    return Fp8WeightData.behind(weight.handle)


def _read(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, Fp8Weight):
        return tensor
    return _dequantize(tensor.handle, tensor.shape, tensor.device)


@_dynamo.operator_named("fp8_dequantize")
def _dequantize(handle: torch.Tensor, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    layouts = Fp8WeightData.behind(handle)
    warnings.warn(
        f"'{layouts.path}' is gathered in fp8 but was read without calling its layer. That "
        "costs fp8's rounding and gains no speed: name the layer in Precision(fp8_exclude=...).",
        stacklevel=1,
    )
    return layouts.dequantize()


@_dequantize.register_fake
def _(handle: torch.Tensor, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device)


def _refusal(path: str) -> RuntimeError:
    return RuntimeError(
        f"'{path}' is gathered in fp8, so a forward cannot edit it. Edit it inside `with "
        "tsharded.gathered(module):`, or name its layer in Precision(fp8_exclude=...)."
    )


class Fp8Storage(GatheredStorage):
    """Autograd saves no bytes of an fp8 weight, so freeing them is dropping them."""

    editable = False

    def __init__(self, weight: WeightScaleSpec, device: torch.device) -> None:
        self.param, self.layouts = weight.param, Fp8WeightData(weight)
        handle = self.layouts.new_handle()
        self.tensor = Fp8Weight.around(handle, weight.inputs_first, weight.param.shape, device)
        self.saved = [self.tensor, handle]
        self.free, self.restore = self.layouts.data.clear, lambda: None

    def landing(self, rank: int, world: int) -> None:
        return None

    def refusal(self) -> RuntimeError:
        return _refusal(self.param.path)
