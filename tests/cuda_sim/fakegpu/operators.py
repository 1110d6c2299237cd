"""Gives ATen's CUDA operators their values.

Each operator first runs its real CUDA host code, which checks the arguments, allocates the outputs
and launches kernels that do nothing. Then its CPU kernel runs on the same memory. Last, the race
check is told what it read and wrote. An operator that has no CPU kernel and none in `references`
raises, and so does a launch from anything that is not wrapped here.
"""

import threading
import warnings
from functools import cached_property

import torch

from . import driver
from .references import REFERENCES
from .tensors import CPU, byte_ranges, device_tensors, on_host

# These launch no kernel: they allocate, make views, choose, or copy with calls that `driver` knows.
_LEFT_ALONE = {
    *("empty", "empty_strided", "_efficientzerotensor", "resize_", "_resize_output_", "set_"),
    *("as_strided", "as_strided_", "view", "_reshape_alias", "unfold"),
    *("view_as_real", "view_as_complex", "is_set_to", "is_pinned", "_pin_memory", "record_stream"),
    *("_local_scalar_dense", "_fused_sdp_choice"),
}

# The host code of these waits for the device, and goes by what a kernel has computed, so it is
# left out. The same holds for indexing with a mask.
_READ_BACK = {
    *("nonzero", "masked_select", "bincount", "repeat_interleave", "equal"),
    *("_unique", "_unique2", "unique_consecutive", "unique_dim"),
    *("linalg_qr", "_linalg_svd", "_linalg_eigh", "_linalg_solve_ex", "linalg_inv_ex"),
}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}

# Their host code passes a number on as a tensor, which cannot be done from Python.
_NO_HOST_CODE = {"pow.Scalar", "pow.Scalar_out"}

_library = torch.library.Library("aten", "IMPL")
_thread = threading.local()


class Operator:
    def __init__(self, full_name):
        self.full_name = full_name
        self.name, _, self._overload = full_name.partition(".")
        self._cuda_kernel = torch._C._dispatch_get_computed_kernel_for_dispatch_key(
            f"aten::{full_name}", torch._C.DispatchKey.CUDA
        )

    @cached_property
    def op(self):
        return getattr(getattr(torch.ops.aten, self.name), self._overload or "default")

    @cached_property
    def _parameters(self):
        return [(argument.name, argument) for argument in self.op._schema.arguments]

    @cached_property
    def _written(self):
        return {name for name, each in self._parameters if each.is_write}

    @cached_property
    def _tensor_positions(self):
        return [i for i, (_, each) in enumerate(self._parameters) if str(each.type) == "Tensor"]

    @cached_property
    def _is_random(self):
        return torch.Tag.nondeterministic_seeded in self.op.tags

    @driver.hide_from_dynamo
    def run(self, keys, *args, **kwargs):
        is_transfer = self.name == "copy_" and not (args[0].is_cuda and _is_cuda(args[1]))
        if is_transfer or getattr(_thread, "in_operator", False):
            # A transfer is a copy that the driver makes. The other is part of a larger operator.
            return self._cuda_kernel.call_boxed(keys, *self._with_tensors(args), **kwargs)

        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            seed = _seed_of(kwargs.get("generator")) if self._is_random else None
            reads_back = self._reads_back(args)
            if reads_back or self.full_name in _NO_HOST_CODE:
                result = self._without_host_code(args, kwargs, seed)
            else:
                result = self._host_code(keys, args, kwargs)
                result = _filled(result, self._values(args, kwargs, seed), [args, *kwargs.values()])
            self._enter(args, kwargs, result)
            if reads_back:
                driver.wait_for_stream(_current_stream())
            return result

    def _reads_back(self, args):
        if self.name in _INDEXING:
            has_mask = any(index is not None and index.dtype is torch.bool for index in args[1])
            # `tensor[mask] = number` becomes a `masked_fill_`.
            fills = self.name != "index" and len(args[1]) == 1 and not _is_cuda(args[2])
            return has_mask and not fills
        return self.name in _READ_BACK

    def _with_tensors(self, args):
        """The dispatcher has unwrapped the number in `tensor * 2`, and does not take it back."""
        args = list(args)
        for position in self._tensor_positions:
            if position < len(args) and isinstance(args[position], int | float | complex):
                tensor = next((each for each in args if isinstance(each, torch.Tensor)), None)
                number = args[position]
                dtype = None if tensor is None else torch.result_type(tensor, number)
                args[position] = torch.tensor(number, dtype=dtype, device=CPU)
        return args

    def _host_code(self, keys, args, kwargs):
        _thread.in_operator = True
        driver.set_in_operator(True)
        try:
            return self._cuda_kernel.call_boxed(keys, *self._with_tensors(args), **kwargs)
        finally:
            driver.set_in_operator(False)
            _thread.in_operator = False

    def _values(self, args, kwargs, seed):
        if not torch._C._should_allow_numbers_as_tensors(self.name):
            args = self._with_tensors(args)
        args = on_host(args)
        kwargs = {name: on_host(value) for name, value in kwargs.items()}
        compute = REFERENCES.get(self.full_name, self.op)
        if seed is None:
            return compute(*args, **kwargs)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return compute(*args, **kwargs)

    def _without_host_code(self, args, kwargs, seed):
        outputs = [kwargs[name] for name in kwargs if name in self._written]
        if not outputs:
            values = self._values(args, kwargs, seed)
            return args[0] if self._written else _filled(None, values, [])
        # Outputs that were given may have to grow, which their aliases cannot.
        fresh = {name: kwargs[name].new_empty(0) for name in kwargs if name in self._written}
        values = self._values(args, kwargs | fresh, seed)
        for output, value in zip(outputs, values if len(outputs) > 1 else [values], strict=True):
            on_host(output.resize_(value.shape)).copy_(value)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def _enter(self, args, kwargs, result):
        reads, writes = [], {id(tensor): tensor for tensor in device_tensors(result)}
        given = zip((name for name, _ in self._parameters), args, strict=False)
        for name, value in (*given, *kwargs.items()):
            tensors = device_tensors(value)
            if name in self._written:
                writes.update((id(tensor), tensor) for tensor in tensors)
            # `x.add_(y)` also reads x, where `x.copy_(y)` and `out=x` do not.
            if name not in self._written or not (name in kwargs or self.name in _OVERWRITE):
                reads += tensors
        read = [each for tensor in reads for each in byte_ranges(tensor)]
        written = [each for tensor in writes.values() for each in byte_ranges(tensor)]
        moved = sum(end - start for start, end in (*read, *written))
        driver.enter_kernel(_current_stream(), f"aten::{self.name}", read, written, moved)


_OVERWRITE = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_"}


def _is_cuda(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def _current_stream():
    return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())


def _seed_of(generator):
    """The numbers are not a GPU's, but they too follow from the generator's seed and offset."""
    generator = generator or torch.cuda.default_generators[torch.cuda.current_device()]
    return hash((generator.initial_seed(), generator.get_offset())) & (2**63 - 1)


def _filled(result, values, arguments):
    """`result`, as the host code made it, with the `values` that the CPU kernel returned."""
    if isinstance(values, list | tuple):
        results = result or [None] * len(values)
        pairs = zip(results, values, strict=True)
        return type(result or ())(_filled(one, value, arguments) for one, value in pairs)
    if values is None:
        return result
    if not isinstance(values, torch.Tensor):
        return values
    if any(result is tensor for tensor in device_tensors(arguments)):
        return result  # The CPU kernel has written into it.
    if result is None or result.numel() != values.numel():
        # What an operator saves for its backward may have another size on a CPU.
        result = torch.empty(values.shape, dtype=values.dtype, device="cuda")
    on_host(result).copy_(values.reshape(result.shape))
    return result


def install():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = [name.removeprefix("aten::") for name in registered if name.startswith("aten::")]
    with warnings.catch_warnings(action="ignore"):  # That a kernel is being replaced.
        for name in [*names, "copy_"]:
            if name.partition(".")[0] not in _LEFT_ALONE:
                run = Operator(name).run
                _library.impl(name, run, "CUDA", with_keyset=True, allow_override=True)
