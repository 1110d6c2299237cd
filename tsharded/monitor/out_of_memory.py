"""Adds to an out-of-memory error what tsharded holds, and which options would help.

The error stays the same object with the same first words, since batch-size finders match on them.
"""

import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from tsharded.comm.mesh import ShardMesh
from tsharded.config.compatibility import allows_bf16_masters, allows_offload
from tsharded.config.options import Options
from tsharded.monitor.memory import count, held_by
from tsharded.optim.registry import optimizers_of
from tsharded.runtime.runtime import Observer, Runtime
from tsharded.shards.master import MasterTensor

_SIGNS = ("CUDA out of memory", "CUDA error: out of memory", "DefaultCPUAllocator: ")
_OPENING = "\ntsharded holds on this rank: "
_NAMES = {"optimizer": "optimizer state", "gathered": "gathered weights"}
_BF16_MASTERS = "Precision(master='bf16') halves shards and gradients"
_META = "building the model on the meta device and passing weights= makes none whole"
_OFFLOAD = "offload=True moves shards, gradients and optimizer state to the host"


def is_out_of_memory(error: BaseException) -> bool:
    has_sign = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return has_sign or isinstance(error, torch.OutOfMemoryError)


class OutOfMemoryAdvice(Observer):
    """Any other error, and one that has been explained already, is left as it is."""

    def on_error(
        self, error: BaseException, runtimes: Sequence[Runtime], in_optimizer: bool
    ) -> None:
        if _needs_words(error):
            _add(error, _describe(runtimes, in_optimizer))

    def on_failed_backward(self) -> None:
        """Explain the error that is on its way out of autograd's engine, if there is one.

        It passes through no frame of ours. So the frame that started the engine is traced until
        the error reaches it, unless a debugger is tracing already.
        """
        starts = (torch.autograd.backward.__code__, torch.autograd.grad.__code__)
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next((frame for frame in frames if frame.f_code in starts), None)
        if caller is None or sys.gettrace() is not None:
            return
        words = _describe([self.runtime], in_optimizer=False)  # Now, before the weights are freed.

        def trace(frame: FrameType, event: str, details: Any) -> None:
            sys.settrace(None)
            if event == "exception" and _needs_words(details[1]):
                _add(details[1], words)

        caller.f_trace = trace
        sys.settrace(lambda *_: None)


@contextmanager
def while_sharding(model: nn.Module, options: Options, mesh: ShardMesh) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if _needs_words(error):
            params = [param for param in model.parameters() if not param.is_meta]
            shards = [param for param in params if isinstance(param, MasterTensor)]
            held = count(shards=shards, **{"weights not yet sharded": params})
            advice = _for_shards(options, mesh)
            if len(shards) < len(params):
                advice.insert(0, _META)
            _add(error, _words(held, "", advice))
        raise


def _needs_words(error: BaseException) -> bool:
    return is_out_of_memory(error) and _OPENING not in str(error)


def _add(error: BaseException, words: str) -> None:
    error.args = (str(error).rstrip() + words,)


def _describe(runtimes: Sequence[Runtime], in_optimizer: bool) -> str:
    held: Counter[str] = Counter()
    for runtime in runtimes:
        held.update(held_by(runtime))
    runtime = runtimes[0]
    advice = []
    options = runtime.options
    if not in_optimizer:
        advice.append("a smaller batch, with gradient accumulation, has fewer activations")
        if not options.recompute:
            advice.append("recompute=True keeps only each unit's inputs for backward")
        if not options.reshard:
            advice.append("reshard=True frees weights between forward and backward")
        if not runtime.reduces_grads:
            advice.append("accumulating without no_sync keeps no whole gradients")
    if not any(getattr(each, "_in_8_bits", False) for each in optimizers_of(runtime)):
        advice.append("tsharded.AdamW(state='8bit') quarters the moments")
    advice += _for_shards(options, runtime.mesh)
    note = " The first three are in host memory." if options.offload else ""
    return _words(held, f"{note} Activations are not counted.", advice)


def _for_shards(options: Options, mesh: ShardMesh) -> list[str]:
    precision = options.precision
    advice = []
    if precision.master == "fp32" and allows_bf16_masters(precision.compute):
        advice.append(_BF16_MASTERS)
    tensor_parallel = mesh.tensor is not None
    can_offload = torch.cuda.is_available() and allows_offload(tensor_parallel=tensor_parallel)
    if can_offload and not options.offload:
        advice.append(_OFFLOAD)
    return [*advice, "sharding over more ranks divides shards, gradients and optimizer state"]


def _words(held: dict[str, int], note: str, advice: list[str]) -> str:
    sizes = (f"{_NAMES.get(kind, kind)} {_size(size)}" for kind, size in held.items())
    lines = "".join(f"\n- {each}" for each in advice)
    return f"{_OPENING}{', '.join(sizes)}.{note} These would help:{lines}"


def _size(size: int) -> str:
    return f"{size} B" if size < 1000 else tqdm.format_sizeof(size, "B")
