"""A dry run of Llama 3 70B as one rank of eight: two whole training steps on fake tensors.

It shares no code with `tsharded.plan`. It runs every layer, in torch's fake process group and
through the Triton kernels' own launchers. Only the launches are left out.
"""

import argparse
import time
import warnings
import weakref
from typing import Any
from unittest import mock

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import tsharded
from perf.fake_ranks import fake_group, idle_collectives
from perf.llamas import llama
from perf.operators import dispatches_itself
from perf.report import add_out, print_table, save
from tsharded.pytree import find_tensors
from tsharded_kernels.launch import Kernel

WORLD, TOKENS, GIB = 8, 4096, 1 << 30
OPTIONS: dict[str, Any] = {"precision": tsharded.Precision(master="bf16"), "recompute": True}


class Held(TorchDispatchMode):
    """The bytes of all live fake storages. Unlike `Live`, it does not add them all up each time."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, int] = {}
        self.bytes = self.peak = 0

    def note(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = 0
            weakref.finalize(storage, self._drop, id(storage))
        self.bytes += storage.nbytes() - self._sizes[id(storage)]
        self._sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.bytes)

    def _drop(self, key: int) -> None:
        self.bytes -= self._sizes.pop(key)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(dispatches_itself, types)):
            return NotImplemented
        if func is torch.ops.c10d.allgather_into_tensor_coalesced_.default:
            # It has no fake version. The plain all-gather has, and also allocates nothing.
            whole, part, *rest = args
            return torch.ops.c10d._allgather_base_(whole[0], part[0], *rest, **kwargs or {})[1]
        result = func(*args, **(kwargs or {}))
        for tensor in find_tensors(result):
            self.note(tensor.untyped_storage())
        return result


def tracked_peak(config: Any, tokens: int, world: int = WORLD) -> int:
    """Of the second step, which finds the optimizer's state in place and prefetches."""
    held, resize = Held(), torch.UntypedStorage.resize_

    def noted_resize(storage: torch.UntypedStorage, size: int) -> None:
        resize(storage, size)
        held.note(storage)

    with fake_group(world), idle_collectives(), warnings.catch_warnings(action="ignore"):
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config).train()
        mesh = torch.distributed.init_device_mesh("cpu", (world,))
        with (
            FakeTensorMode(allow_non_fake_inputs=True),
            mock.patch.object(Kernel, "run", lambda *_: None),  # noqa: PT008
            mock.patch.object(torch.UntypedStorage, "resize_", noted_resize),
        ):
            tsharded.shard(model.to_empty(device="cpu"), mesh=mesh, kernels="triton", **OPTIONS)
            for param in model.parameters():
                held.note(param.to_local().untyped_storage())  # type: ignore[attr-defined]
            optimizer = tsharded.AdamW(model.parameters(), state="8bit", max_grad_norm=1.0)
            batch = torch.zeros((1, tokens), dtype=torch.int64)
            with held:
                for _ in range(2):
                    held.peak = held.bytes
                    model(input_ids=batch, labels=batch).loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
    return held.peak


def main() -> None:
    options = add_out(argparse.ArgumentParser(description=__doc__)).parse_args()
    config, start = llama("70B"), time.process_time()
    peak = tracked_peak(config, TOKENS)
    seconds = time.process_time() - start
    plan = tsharded.plan(config, world_size=WORLD, seq_len=TOKENS, state="8bit", **OPTIONS)
    row = {
        "parameters": plan.parameters,
        "tracked GiB": peak / GIB,
        "planned GiB": plan.peak_bytes / GIB,
        "CPU seconds": seconds,
    }
    print_table([row])
    save("dry-run", torch.device("cpu"), options.out, ranks=WORLD, tokens=TOKENS, rows=[row])


if __name__ == "__main__":
    main()
