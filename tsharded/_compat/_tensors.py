"""Private API of torch's tensors, storages and allocator."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.optim.optimizer import _foreach_supported_types as _optimizer_types
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._python_dispatch import return_and_correct_aliasing

# Tensor subclasses

no_torch_function: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
torch_function: Callable[[], Any] = torch._C._EnableTorchFunction
torch_function_enabled: Callable[[], bool] = torch._C._is_torch_function_enabled
PLAIN_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
PARAMETER_MARK = "_is_param"  # The attribute that makes any tensor an instance of nn.Parameter.


def in_dispatch_handler() -> bool:
    """Whether this code is running inside a `__torch_dispatch__`."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.PythonTLSSnapshot)


class ParameterForModes:
    """A value for `PARAMETER_MARK` that makes a class pass for a parameter only in dispatch modes.

    torch checks a compiled graph's first run under such a mode. That mode fails on any tensor
    subclass, unless it is a parameter whose `.data` is plain.
    """

    def __get__(self, *_: object) -> bool:
        return in_dispatch_handler()


def allow_foreach(cls: type[torch.Tensor]) -> None:
    """Let torch's optimizers use foreach operators on `cls`. They go by a list of exact types."""
    _optimizer_types.append(cls)
    _foreach_supported_types.append(cls)


def make_wrapper(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """Make a tensor without memory, of a class that has `__torch_dispatch__`."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def as_alias(source: torch.Tensor, result: torch.Tensor) -> Any:
    """Give the wrapper `result`, which is a view of all of `source`, the same `storage_id`."""
    return return_and_correct_aliasing(torch.ops.aten.alias.default, (source,), {}, result)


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
    """Whether `tensor` has real memory, unlike a meta or a fake tensor."""
    return tensor.untyped_storage().device.type != "meta"


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Raise unless `condition` is true. A GPU prints `message` and fails later, with no wait."""
    torch._assert_async(condition, message)


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


# A freed storage can be made to raise an error when it is read.
# Until torch 2.14 at the latest, that may be unusable: 2.11 cannot clear the error for a refill.
_clear_error = getattr(torch._C, "_clear_storage_data_ptr_access_error_msg", None)
GUARDS_FREED_STORAGE = _clear_error is not None


class ResizableStorage:
    """Frees and reallocates a tensor's storage in place, so that views and saved tensors follow.

    While the storage is freed, a read raises `message`, if `GUARDS_FREED_STORAGE`.
    """

    def __init__(self, tensor: torch.Tensor, message: str) -> None:
        self._storage = tensor.untyped_storage()
        self._message = message
        self.size = tensor.nbytes  # The bytes that `restore` allocates.
        self._id = storage_id(tensor)
        self._freed = False

    def free(self) -> None:
        if self._freed:
            return
        self._freed = True
        self._storage.resize_(0)
        if _clear_error is not None:
            torch._C._set_storage_data_ptr_access_error_msg(self._id, self._message)

    def restore(self) -> None:
        if not self._freed:
            return
        self._freed = False
        if _clear_error is not None:
            _clear_error(self._id)
        self._storage.resize_(self.size)


def allocator_settings() -> str | None:
    """Return the settings of CUDA's caching allocator, or None if another one is in use."""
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


def scaled_grouped_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    ends: torch.Tensor,
    *,
    fast: bool,
) -> torch.Tensor:
    return torch._scaled_grouped_mm(
        a, b, scale_a, scale_b, ends, out_dtype=torch.bfloat16, use_fast_accum=fast
    )
