"""Inductor's own estimate of what a compiled block moves, launches and saves.

What Inductor fuses depends on the device and on the sizes. So this runs at full size, in a dry run
of the simulator, and stops each compilation before it writes code.

The estimate counts each buffer once for each kernel, so unlike `block_counts` it charges nothing
for a second loop over a row, or for a weight that each tile reads again.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.scheduler import ExternKernelSchedulerNode, NopKernelSchedulerNode
from torch.fx import GraphModule

from perf.block_counts import Counts, figures

_LENGTHS = (4096, 8192)


class _Stop(BaseException):
    """Ends a compilation. Inductor would wrap an `Exception` in one of its own."""


def count_compiled(model: Any, width: int) -> dict[str, Any]:
    """The figures of the first block of a base model of transformers, in bf16."""
    return figures(partial(_count, model, width), width, _LENGTHS)


def _count(model: Any, width: int, tokens: int) -> Counts:
    counts = Counts()
    x = torch.ones(1, tokens, width, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    rotation = model.rotary_emb(x, torch.arange(tokens, device="cuda")[None])
    saved: set[torch.UntypedStorage] = set()

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        saved.add(tensor.untyped_storage())
        return tensor

    torch.compiler.reset()
    backend = partial(compile_fx, inner_compile=partial(_estimate, counts))
    block = torch.compile(model.layers[0], backend=backend, fullgraph=True, dynamic=False)
    with config.patch(force_disable_caches=True):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            output = block(x, position_embeddings=rotation)
        output.backward(torch.ones_like(output))
    shared = {tensor.untyped_storage() for tensor in rotation}  # By all blocks.
    counts.saved = sum(storage.nbytes() for storage in saved - shared)
    return counts


def _estimate(counts: Counts, graph: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    """Adds the graph's kernels to `counts`, and returns a stand-in for its compiled code."""

    def count(nodes: Sequence[Any]) -> None:
        for node in nodes:
            if not isinstance(node, ExternKernelSchedulerNode | NopKernelSchedulerNode):
                kind = "reduction" if node.is_reduction() else "pointwise"
                counts.traffic[kind] += node.get_read_write_buffers_sizes()
                counts.launches[kind] += 1
        raise _Stop

    stand_in = _allocating(graph)
    with config.patch(_post_fusion_custom_pass=count), suppress(_Stop):
        compile_fx_inner(graph, inputs, **options)
    return stand_in


def _allocating(graph: GraphModule) -> Callable[..., Any]:
    """A function that returns empty tensors, which share memory as the graph's results do."""
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    results: Any = graph.graph.output_node().args[0]
    outputs = [node and node.meta["val"] for node in results]

    def run(args: list[torch.Tensor]) -> list[torch.Tensor | None]:
        pairs = zip(inputs, args, strict=True)
        storages = {fake.untyped_storage(): real.untyped_storage() for fake, real in pairs}

        def like(fake: torch.Tensor) -> torch.Tensor:
            new = torch.UntypedStorage(fake.untyped_storage().nbytes(), device=fake.device)
            storage = storages.setdefault(fake.untyped_storage(), new)
            empty = torch.empty(0, dtype=fake.dtype, device=fake.device)
            return empty.set_(storage, fake.storage_offset(), fake.shape, fake.stride())

        return [None if fake is None else like(fake) for fake in outputs]

    vars(run)["_boxed_call"] = True  # It takes its arguments as one list.
    return run
