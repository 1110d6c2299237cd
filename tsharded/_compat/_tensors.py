"""Private API of torch's tensors, storages and allocator."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.optim.optimizer import _foreach_supported_types as _optimizer_types
from torch.utils._foreach_utils import _foreach_supported_types

# Tensor subclasses

no_torch_function: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
torch_function: Callable[[], Any] = torch._C._EnableTorchFunction
torch_function_enabled: Callable[[], bool] = torch._C._is_torch_function_enabled
PLAIN_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
PARAMETER_MARK = "_is_param"  # The attribute that makes any tensor an instance of nn.Parameter.


def in_dispatch_handler() -> bool:
    """Whether a `__torch_dispatch__` is running, to which operators have been handed down."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.PythonTLSSnapshot)


class ParameterForModes:
    """As `PARAMETER_MARK` of a tensor class, makes it pass for a parameter in dispatch modes alone.

    The mode that checks a compiled graph's first run fails on any subclass, unless it is a
    parameter whose `.data` is plain.
    """

    def __get__(self, *_: object) -> bool:
        return in_dispatch_handler()


def allow_foreach(cls: type[torch.Tensor]) -> None:
    """Stock optimizers choose their fast path by exact type. DTensor signs up the same way."""
    _optimizer_types.append(cls)
    _foreach_supported_types.append(cls)


def make_wrapper(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """A tensor of a class that has `__torch_dispatch__` and no memory of its own."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether operators treat `tensor` as ordinary dense memory."""
    cls = type(tensor)
    return tensor.layout is torch.strided and (
        cls in (torch.Tensor, FakeTensor)
        or (
            cls.__torch_function__ is PLAIN_TORCH_FUNCTION
            and cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        )
    )


version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


view_base: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")


def has_values(tensor: torch.Tensor) -> bool:
    """Not on the meta device, where the storages of fake tensors are too."""
    return tensor.untyped_storage().device.type != "meta"


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


# A freed storage can raise an error when it is read, but older versions cannot take that back.
_clear_error = getattr(torch._C, "_clear_storage_data_ptr_access_error_msg", None)
GUARDS_FREED_STORAGE = _clear_error is not None


class ResizableStorage:
    """A tensor's storage. While it is freed, reading it raises `message` where torch can."""

    def __init__(self, tensor: torch.Tensor, message: str) -> None:
        self._storage, self._message = tensor.untyped_storage(), message
        self.size = tensor.nbytes  # That which `restore` gives it.
        self._id, self._freed = storage_id(tensor), False

    def free(self) -> None:
        if self._freed:
            return
        self._freed = True
        self._storage.resize_(0)
        if _clear_error is not None:
            torch._C._set_storage_data_ptr_access_error_msg(self._id, self._message)

    def restore(self) -> None:
        self._freed = False
        if _clear_error is not None:
            _clear_error(self._id)
        self._storage.resize_(self.size)


def allocator_settings() -> str | None:
    """The last that CUDA's caching allocator was given, or None if another allocator is in use."""
    torch.cuda.init()
    try:
        return torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]
    except RuntimeError:  # Only torch's own takes snapshots.
        return None


def configure_allocator(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)


# fp8


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    *,
    bias: torch.Tensor | None,
    fast: bool,
) -> torch.Tensor:
    return torch._scaled_mm(
        a, b, scale_a, scale_b, bias=bias, out_dtype=torch.bfloat16, use_fast_accum=fast
    )
