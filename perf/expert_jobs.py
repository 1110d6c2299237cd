"""Each of the experts' kernels' jobs, with the operators that transformers' `grouped_mm` uses."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from perf.fused_jobs import activation, job_of, sizes
from perf.jobs import Benchmark, Job, Shapes
from perf.shapes import Mixture
from tsharded_kernels.experts import clear, gate, permute, sort
from tsharded_kernels.fused.gated import Activation
from tsharded_kernels.launch import Tiling

_SWIGLU = gate.Gate(Activation.SILU)


class Routed(NamedTuple):
    mixture: Mixture
    chosen: torch.Tensor  # The experts of each token.
    weights: torch.Tensor
    sorting: sort.Sorting

    def tokens(self) -> torch.Tensor:
        return activation(len(self.chosen), self.mixture.width)

    def rows(self, width: int | None = None) -> torch.Tensor:
        return activation(self.chosen.numel(), width or self.mixture.width)


def routed(shapes: Shapes) -> Routed:
    """Random routing. For the shapes of Llama 3 8B, it is that of Qwen3-30B-A3B."""
    tokens, width, _, _ = sizes(shapes)
    mixture = Mixture(width // 2, experts=max(width // 32, 16))
    weights, index = torch.rand(tokens, mixture.experts).topk(mixture.top_k)
    return Routed(mixture, index, weights.bfloat16(), sort.sort_pairs_twin(index, mixture.experts))


def sort_job(shapes: Shapes, world: int) -> Job:
    mixture, index, _, _ = routed(shapes)

    def eager() -> object:
        chosen, order = index.flatten().sort()
        counts = torch.histc(chosen.float(), mixture.experts, 0, mixture.experts - 1)
        return order, counts.cumsum(0, dtype=torch.int32)

    return job_of(sort.SORT_PAIRS, (index, mixture.experts), eager)


def spread_job(shapes: Shapes, world: int) -> Job:
    routing = routed(shapes)
    tokens = routing.tokens()
    sources = routing.sorting.pairs.long() // routing.mixture.top_k
    return job_of(permute.SPREAD_TOKENS, (tokens, routing.sorting, None), lambda: tokens[sources])


def combine_job(shapes: Shapes, world: int) -> Job:
    routing = routed(shapes)
    rows = routing.rows()
    args = (rows, routing.sorting, routing.weights)
    return job_of(
        permute.COMBINE_ROWS,
        args,
        lambda: (rows[routing.sorting.rows] * routing.weights[..., None]).sum(1),
    )


def dots_job(shapes: Shapes, world: int) -> Job:
    routing = routed(shapes)
    tokens, rows = routing.tokens(), routing.rows()
    by_token = rows[routing.sorting.rows]
    args = (tokens, rows, routing.sorting)
    return job_of(permute.PAIR_DOTS, args, lambda: (by_token * tokens[:, None]).sum(-1))


def gate_job(shapes: Shapes, world: int) -> Job:
    routing = routed(shapes)
    hidden = routing.rows(2 * routing.mixture.hidden)
    gates, ups = hidden.chunk(2, dim=1)
    args = (hidden, None, routing.sorting, routing.weights, _SWIGLU)
    return job_of(gate.GATE_ROWS, args, lambda: F.silu(gates) * ups)


def gate_backward_job(shapes: Shapes, world: int) -> Job:
    """It also rebuilds the product, and finds the routing weights' gradient."""
    routing = routed(shapes)
    hidden = routing.rows(2 * routing.mixture.hidden)
    grad = routing.rows(routing.mixture.hidden)
    gates, ups = hidden.chunk(2, dim=1)
    value = F.silu(gates)
    return job_of(
        gate.GATE_ROWS_BACKWARD,
        (grad, hidden, None, routing.sorting, routing.weights, _SWIGLU, True),
        lambda: torch.cat([Activation.SILU.backward(grad * ups, gates), grad * value], dim=1),
    )


def clear_job(shapes: Shapes, world: int) -> Job:
    """The usual case, in which every expert has rows: it is the time of a launch."""
    mixture, _, _, sorting = routed(shapes)
    grad = activation(mixture.experts, mixture.width, mixture.hidden)
    return job_of(clear.CLEAR_UNUSED, (grad, sorting), lambda: sorting.counts == 0)


# A thread takes 8, 16 or 32 elements of a tile.
_TILINGS = [Tiling(32 * warps * each, 1, warps) for warps in (2, 4, 8) for each in (8, 16, 32)]

EXPERT_JOBS = {
    "experts: spread": Benchmark(spread_job, [permute.SPREAD_KERNEL], tilings=_TILINGS),
    "experts: combine": Benchmark(combine_job, [permute.COMBINE_KERNEL], tilings=_TILINGS),
    "experts: gate": Benchmark(gate_job, [gate.KERNEL], tilings=_TILINGS),
    "experts: gate backward": Benchmark(
        gate_backward_job, [gate.BACKWARD_KERNEL], tilings=_TILINGS
    ),
    "experts: routing weights' gradient": Benchmark(
        dots_job, [permute.DOTS_KERNEL], tilings=_TILINGS
    ),
    "experts: sort": Benchmark(sort_job, [sort.COUNT_KERNEL, sort.PLACE_KERNEL]),
    "experts: clear unused": Benchmark(clear_job, [clear.KERNEL]),
}
