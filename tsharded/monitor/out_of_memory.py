"""Adds to an out-of-memory error what tsharded holds, and which options would help.

The error stays the same object with the same first words, since batch-size finders match on them.
"""

import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from tqdm import tqdm

from tsharded.config.options import Options
from tsharded.monitor.memory import count, held_by
from tsharded.shards.master import MasterTensor

if TYPE_CHECKING:
    from tsharded.runtime.runtime import Runtime

_SIGNS = ("CUDA out of memory", "CUDA error: out of memory", "DefaultCPUAllocator: ")
_OPENING = "\ntsharded holds on this rank: "
_NAMES = {"optimizer": "optimizer state", "gathered": "gathered weights"}
_BF16_MASTERS = "Precision(master='bf16') halves shards and gradients"
_OFFLOAD = "offload=True moves shards, gradients and optimizer state to the host"


def is_out_of_memory(error: BaseException) -> bool:
    has_sign = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return has_sign or isinstance(error, torch.OutOfMemoryError)


def explain(error: BaseException, runtimes: Sequence["Runtime"], stepping: bool = False) -> None:
    """Any other error, and one that is explained already, is left as it is."""
    if runtimes and _needs_words(error):
        _add(error, _describe(runtimes, stepping))


@contextmanager
def while_sharding(model: nn.Module, options: Options) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if _needs_words(error):
            params = [param for param in model.parameters() if not param.is_meta]
            shards = [param for param in params if isinstance(param, MasterTensor)]
            held = count(shards=shards, **{"weights not yet sharded": params})
            meta = "building the model on the meta device and passing weights= makes none whole"
            advice = [meta] * (len(shards) < len(params)) + _for_shards(options)
            _add(error, _words(held, "", advice))
        raise


def after_failed_backward(runtime: "Runtime") -> None:
    """Explain the error that is on its way out of autograd's engine, if there is one.

    It passes through no frame of ours, and the engine shows it to no callback. So the frame that
    started the engine is traced until the error reaches it, unless a debugger is tracing already.
    """
    starts = (torch.autograd.backward.__code__, torch.autograd.grad.__code__)
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next((frame for frame in frames if frame.f_code in starts), None)
    if caller is None or sys.gettrace() is not None:
        return
    words = _describe([runtime], stepping=False)  # Now, before the weights are freed.

    def trace(frame: FrameType, event: str, details: Any) -> None:
        sys.settrace(None)
        if event == "exception" and _needs_words(details[1]):
            _add(details[1], words)

    caller.f_trace = trace
    sys.settrace(lambda *_: None)


def _needs_words(error: BaseException) -> bool:
    return is_out_of_memory(error) and _OPENING not in str(error)


def _add(error: BaseException, words: str) -> None:
    error.args = (str(error).rstrip() + words,)


def _describe(runtimes: Sequence["Runtime"], stepping: bool) -> str:
    from tsharded.optim.registry import optimizers_of

    held: Counter[str] = Counter()
    for runtime in runtimes:
        held.update(held_by(runtime))
    runtime, advice = runtimes[0], []
    options = runtime.options
    if not stepping:
        advice.append("a smaller batch, with gradient accumulation, has fewer activations")
        if not options.recompute:
            advice.append("recompute=True keeps only each unit's inputs for backward")
        if not options.reshard:
            advice.append("reshard=True frees weights between forward and backward")
        if not runtime.syncing:
            advice.append("accumulating without no_sync keeps no whole gradients")
    if not any(getattr(each, "_in_8_bits", False) for each in optimizers_of(runtime)):
        advice.append("tsharded.AdamW(state='8bit') quarters the moments")
    advice += _for_shards(options, replicated=runtime.mesh.replicate is not None)
    note = " The first three are in host memory." * options.offload
    return _words(held, f"{note} Activations are not counted.", advice)


def _for_shards(options: Options, replicated: bool = False) -> list[str]:
    precision = options.precision
    can_halve = precision.master == "fp32" and precision.compute != "fp16"
    can_offload = torch.cuda.is_available() and not (options.offload or replicated)
    more_ranks = "sharding over more ranks divides shards, gradients and optimizer state"
    return [*[_BF16_MASTERS] * can_halve, *[_OFFLOAD] * can_offload, more_ranks]


def _words(held: dict[str, int], note: str, advice: list[str]) -> str:
    sizes = (f"{_NAMES.get(kind, kind)} {_size(size)}" for kind, size in held.items())
    lines = "".join(f"\n- {each}" for each in advice)
    return f"{_OPENING}{', '.join(sizes)}.{note} These would help:{lines}"


def _size(size: int) -> str:
    return f"{size} B" if size < 1000 else tqdm.format_sizeof(size, "B")
