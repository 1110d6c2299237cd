"""A device tensor as the host sees it: a CPU tensor on the same memory, and its ranges of bytes."""

import itertools

import torch

CPU = torch.device("cpu")


def on_host(value):
    """An operator's argument, as its CPU kernel takes it."""
    if isinstance(value, torch.Tensor):
        return _alias(value) if value.is_cuda else value
    if isinstance(value, list | tuple):
        return [on_host(item) for item in value]
    if isinstance(value, torch.device):
        return CPU
    if isinstance(value, torch.Generator):
        return None  # The caller has seeded the CPU's own generator from it.
    return value


def _alias(tensor):
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        raise RuntimeError("FAKEGPU: an operator was given a tensor whose memory has been freed")
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), CPU, storage.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_complex() or tensor.is_neg():
        torch._C._set_conj(alias, tensor.is_conj())
        torch._C._set_neg(alias, tensor.is_neg())
    return alias


def device_tensors(value):
    """Those in an argument or a result, which may be a list."""
    if isinstance(value, torch.Tensor):
        return [value] if value.is_cuda else []
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in device_tensors(item)]
    return []


def byte_ranges(tensor):
    """Exactly the bytes that `tensor` holds: two streams may work on its columns side by side."""
    if not tensor.numel():
        return []
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return [(start, start + tensor.nbytes)]
    run = tensor.element_size()  # The length of a range without gaps.
    offsets = []  # For each dimension that leaves gaps.
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        step = stride * tensor.element_size()
        if step <= run:
            run += step * (size - 1)
        else:
            offsets.append(range(0, step * size, step))
    starts = (start + sum(steps) for steps in itertools.product(*offsets))
    return [(first, first + run) for first in starts]
