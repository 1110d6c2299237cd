"""Every use of torch's private or version-dependent API."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import (
    AllgatherOptions,
    AllToAllOptions,
    ReduceScatterOptions,
)
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.graph import Node
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.optim.optimizer import _foreach_supported_types as _optimizer_types
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._python_dispatch import (
    _disable_current_modes,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)

from tsharded import _nccl_group

# Collectives: torch 2.13 renamed them. The group's own methods skip the wrappers' checks.

all_gather: Callable[..., Any] = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def reduce_scatter(
    output: torch.Tensor, whole: torch.Tensor, group: Any, async_op: bool
) -> list[Any]:
    """A sum, and its handle."""
    options = _options(ReduceScatterOptions, async_op)
    reduce = getattr(group, "reduce_scatter_single", None) or group._reduce_scatter_base
    return _finished([reduce(output, whole, options)], async_op)


def all_gather_each(
    wholes: list[torch.Tensor], parts: list[torch.Tensor], group: Any, async_op: bool
) -> list[Any]:
    """Several all-gathers, as one NCCL kernel, and their handles."""
    backend = group._get_backend(wholes[0].device)
    # gloo's grouped gather would copy everything into one buffer and out again.
    if len(wholes) == 1 or not _nccl_group.takes_several(backend):
        pairs = zip(wholes, parts, strict=True)
        return [all_gather(whole, part, group=group, async_op=async_op) for whole, part in pairs]
    options = _options(AllgatherOptions, async_op)
    grouped = getattr(group, "all_gather_single_coalesced", None)
    with nullcontext() if async_op else _nccl_group.one_launch_on_new_backend(backend):
        work = (grouped or group.allgather_into_tensor_coalesced)(wholes, parts, options)
    return _finished([work], async_op)


def all_to_all_each(
    outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: Any, async_op: bool
) -> list[Any]:
    """`dist.all_to_all_single` with even splits for each pair."""
    options = _options(AllToAllOptions, async_op)
    exchange = getattr(group, "all_to_all_single", None) or group.alltoall_base
    pairs = zip(outputs, inputs, strict=True)
    return _finished([exchange(out, tensor, [], [], options) for out, tensor in pairs], async_op)


@cache
def _options(kind: Any, async_op: bool) -> Any:
    options = kind()
    options.asyncOp = async_op
    return options


def _finished(handles: list[Any], async_op: bool) -> list[Any]:
    """As torch's own wrappers end. On a GPU, a wait holds back a stream and not the host."""
    if not async_op:
        for handle in handles:
            if handle is not None:
                handle.wait()
    return handles


# DTensor, without the cost of its dispatch. `DTensor.from_local` may also move the tensor.


def distribute(
    shard: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    meta = TensorMeta(torch.Size(shape), make_contiguous_strides_for(tuple(shape)), shard.dtype)
    return DTensor(shard, DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)


def split_of(tensor: torch.Tensor) -> tuple[Any, tuple[Placement, ...]]:
    """A DTensor's mesh and placements."""
    spec = getattr(tensor, "_spec", None)
    return (None, ()) if spec is None else (spec.mesh, spec.placements)


def root_mesh(mesh: DeviceMesh) -> DeviceMesh:
    return mesh._get_root_mesh()


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """The result of one of DTensor's collectives, as a plain tensor."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def same_split(first: Any, second: Any) -> bool:
    spec = getattr(first, "_spec", None)
    return spec is None or spec is second._spec or spec.placements == second.placements


def distribute_like(shard: torch.Tensor, other: DTensor) -> DTensor:
    """`shard` must have the dtype of `other`."""
    # `__init__` is there for tracing only, and takes longer than the rest.
    return DTensor.__new__(DTensor, shard, other._spec, requires_grad=False)


shard_in: Callable[[torch.Tensor], torch.Tensor] = operator.attrgetter("_local_tensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, or all of a plain tensor, outside autograd."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.detach() if tensor.requires_grad else tensor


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


class Freeable:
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


# Modules

CALL_METHOD = "_call_impl"  # What `module(...)` looks up on the instance; it runs the hooks too.
CONVERT_METHOD = "_apply"  # What `module.to`, `half` and their kin go through.


_HOOKS = [f"_{kind}_hooks" for kind in ("forward", "forward_pre", "backward", "backward_pre")]
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
_own_hooks = operator.attrgetter(*_HOOKS)


def share_children(copy: nn.Module, original: nn.Module) -> None:
    """From now on, a child that either is given is the other's too."""
    vars(copy)["_modules"] = original._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def set_own_parameters(module: nn.Module, parameters: dict[str, Any]) -> None:
    vars(module)["_parameters"] = parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def saved_buffer_names(module: nn.Module) -> list[str]:
    """Of the module's own buffers, those that a state dict holds once they have a value."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def overrides_call(module: nn.Module) -> bool:
    return CALL_METHOD in vars(module) or type(module)._call_impl is not nn.Module._call_impl


def has_hooks(module: nn.Module) -> bool:
    """If not, calling the module is calling its `forward`."""
    return any(_own_hooks(module)) or any(_GLOBAL_HOOKS)


def is_torch_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


class Places:
    """Where modules hold a list of tensors as parameters: (module, name, index) for each."""

    def __init__(self, places: Sequence[tuple[Any, str, int]]) -> None:
        self._all = [(module._parameters, name, index) for module, name, index in places]
        # RNNs keep a second list of their weights, and weak references to tell if it is stale.
        self._in_rnns = [
            (module, module._flat_weights_names.index(name), index)
            for module, name, index in places
            if name in vars(module).get("_flat_weights_names", ())
        ]

    def put(self, tensors: Sequence[torch.Tensor]) -> None:
        """`setattr` without its checks, which refuse a tensor with a history."""
        for parameters, name, index in self._all:
            parameters[name] = tensors[index]
        for module, position, index in self._in_rnns:
            module._flat_weights[position] = tensors[index]
            module._flat_weight_refs[position] = None

    def first_not_held(self, tensors: Sequence[torch.Tensor]) -> int | None:
        for parameters, name, index in self._all:
            if parameters.get(name) is not tensors[index]:
                return index
        return None


# Modes of `__torch_function__`, and autocast

no_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction
push_function_mode: Callable[[Any], None] = torch._C._push_on_torch_function_stack
pop_function_mode: Callable[[], Any] = torch._C._pop_torch_function_stack


def innermost_function_mode() -> Any:
    count = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(count - 1) if count else None


def open_autocasts() -> int:
    """How many `autocast` blocks this thread is in, enabled or not."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


# Autograd

backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


def has_saved_tensor_hooks() -> bool:
    """True within a checkpoint that is not reentrant."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr


# Nodes are numbered as a thread makes them; backward runs the highest that is ready.
node_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")


class NodeHook:
    """Calls back before each node that it is added to. It is cheaper than `register_prehook`."""

    def __init__(self, callback: Callable[[Any], None]) -> None:
        self._holder: Any = _NOTHING.detach()
        self._holder._backward_hooks = {0: callback}

    def add_to(self, node: Any) -> None:
        node._register_hook_dict(self._holder)


_NOTHING = torch.empty(0, device="cpu")


def profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def running_backward() -> int | None:
    """A number for the innermost `backward` or `grad` that this thread is part of."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def running_node_number() -> int | None:
    """That of the node that backward is running on this thread, if it is running one."""
    node = torch._C._current_autograd_node()
    return None if node is None else node_number(node)


def backward_fills_all_grads() -> bool:
    """False in `autograd.grad` and in `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward succeeds. If it fails, `callback` is just dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def unseen_by_checkpoints() -> AbstractContextManager[Any]:
    """For work that a forward and its recomputation do not share.

    A selective checkpoint expects both to run the same operators.
    """
    if torch._C._len_torch_dispatch_stack():  # noqa: SIM102
        if type(_get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint":
            return _pop_mode_temporarily()
    return nullcontext()


class Housekeeping:
    """Work that autograd must not record, on tensors that can outlive `inference_mode`.

    It is entered several times for each unit, so it does only what is needed.
    """

    def __enter__(self) -> None:
        self._contexts: list[Any] = [no_torch_function()]
        if torch.is_inference_mode_enabled():
            self._contexts.append(torch.inference_mode(False))
        if torch._C._len_torch_dispatch_stack():
            self._contexts.append(unseen_by_checkpoints())
        for context in self._contexts:
            context.__enter__()
        self._grad_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        torch._C._set_grad_enabled(self._grad_enabled)
        for context in reversed(self._contexts):
            context.__exit__(None, None, None)


def sum_gradients_in(ctx: Any, dtypes: Sequence[torch.dtype]) -> None:
    """Set the dtypes of the gradients of a Function's outputs, which torch 2.11 cannot."""
    if hasattr(ctx, "set_output_grad_dtype"):
        ctx.set_output_grad_dtype(*dtypes)


def references(tensor: torch.Tensor) -> int:
    """Counts those in C++, and the Python object once."""
    return tensor._use_count()  # type: ignore[attr-defined]


def tensors_on_storage(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # That object is not a tensor.


no_dispatch_modes: Callable[[], Any] = _disable_current_modes


def has_grad_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def grad_hooks(tensor: torch.Tensor) -> Iterator[tuple[str, Callable[..., Any]]]:
    """The hooks on a leaf, each with the name of the method that registered it."""
    for hook in (tensor._backward_hooks or {}).values():
        yield "register_hook", hook
    for hook in (tensor._post_accumulate_grad_hooks or {}).values():
        yield "register_post_accumulate_grad_hook", hook
