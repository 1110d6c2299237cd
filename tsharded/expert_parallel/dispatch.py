"""The `forward` of a layer of experts that is dealt out: tokens go to their experts, and back.

The tokens travel in two halves. While the experts compute with one, the other is on its way:

    tokens stream    out 1   out 2     back 1    back 2
    compute                  experts 1 experts 2 combine 1  combine 2
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tsharded.comm.mesh import MeshAxis
from tsharded.experts.routing import combine, sort_by_expert, spread
from tsharded.hooks.module import state_of
from tsharded.params.dealt import Deal
from tsharded.runtime.exchange import AllToAll, Exchange, Route
from tsharded.runtime.runtime import Runtime
from tsharded.runtime.unit import Unit
from tsharded_kernels.registry import select_kernels

_PARTS = 2


class Seating:
    """A `Deal` as a table on the device. Each neighbour has `room` places for experts."""

    def __init__(self, deal: Deal, device: torch.device) -> None:
        self.deal = deal
        places = [0] * deal.experts
        for neighbour in range(deal.neighbours):
            for place, expert in enumerate(deal.hand(neighbour), neighbour * deal.room):
                places[expert] = place
        with torch.inference_mode(False):
            self.place_of_expert = torch.tensor(places, device=device)


class DispatchingForward:
    """Stands in front of the experts' own `forward`, which then sees only this rank's experts."""

    def __init__(self, module: nn.Module, unit: Unit, seating: Seating, axis: MeshAxis) -> None:
        self._module = module
        self._unit = unit
        self._seating = seating
        self._axis = axis

    @property
    def __wrapped__(self) -> Callable[..., Tensor]:
        return partial(type(self._module).forward, self._module)

    @torch.compiler.disable(reason="expert parallelism reads how many tokens each rank gets")
    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        if self._unit.shows_whole:  # Inside `gathered`, where ranks need not keep in step.
            return self.__wrapped__(*args, **kwargs)
        return self._dispatch(*args, **kwargs)

    def _dispatch(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        state = state_of(self._module)
        assert state is not None
        kernels = select_kernels(state.runtime.options.kernels, self._axis.device)
        places = self._seating.place_of_expert[top_k_index].tensor_split(_PARTS)
        all_places = self._seating.deal.room * self._axis.size
        sortings = [sort_by_expert(part, all_places, kernels) for part in places]
        routes, experts = self._plan(state.runtime, [each.counts for each in sortings], places)

        tokens = hidden_states.reshape(-1, hidden_states.shape[-1]).tensor_split(_PARTS)
        weights = top_k_weights.tensor_split(_PARTS)
        outward = []
        for part, sorting, route in zip(range(_PARTS), sortings, routes, strict=True):
            # The weights go along, or backward would need every expert's result for their gradient.
            sorted_weights = weights[part].reshape(-1, 1).index_select(0, sorting.pairs)
            rows = spread(tokens[part], sorting, kernels)
            outward.append((Exchange(rows, route), Exchange(sorted_weights, route)))
            del rows  # The exchange frees them as it finishes.

        homeward = []
        for (arriving, their_weights), chosen, route in zip(outward, experts, routes, strict=True):
            results = self._compute(arriving.finish(), chosen, their_weights.finish())
            homeward.append(Exchange(results, route.back()))

        sums = [
            combine(exchange.finish(), sorting, torch.ones_like(part), kernels)
            for exchange, sorting, part in zip(homeward, sortings, weights, strict=True)
        ]
        return torch.cat(sums).view(hidden_states.shape)

    def _plan(
        self, runtime: Runtime, counts: list[Tensor], places: tuple[Tensor, ...]
    ) -> tuple[list[Route], list[Tensor]]:
        """Return each part's route, and for each row that it brings here, that row's expert."""
        axis = self._axis
        if axis.is_trivial:
            return self._plan_even_load(runtime, [part.numel() for part in places])
        # Each is indexed by neighbour, part and expert.
        sent = torch.stack([each.view(axis.size, -1) for each in counts], dim=1)
        ones = [1] * axis.size
        exchange = AllToAll(sent.flatten(1), Route(runtime, axis, ones, ones))
        exchange.finish()
        received = exchange.received.view_as(sent)
        totals = torch.stack([sent, received]).sum(-1)
        with runtime.tagger.waiting:  # This is the layer's one wait for the device.
            sizes = totals.cpu().permute(2, 0, 1).tolist()
        routes = [Route(runtime, axis, *each) for each in sizes]
        experts = []
        for part, route in zip(received.unbind(1), routes, strict=True):
            # The rows come sorted by their sender, and then by their expert.
            rows = torch.arange(sum(route.received), device=axis.device)
            groups = torch.searchsorted(part.flatten().cumsum(0), rows, right=True)
            experts.append(groups % self._seating.deal.room)
        return routes, experts

    def _plan_even_load(
        self, runtime: Runtime, rows: list[int]
    ) -> tuple[list[Route], list[Tensor]]:
        """`_plan` for `plan` and dry runs, whose other ranks send nothing."""
        size = self._axis.size
        routes = []
        experts = []
        for count in rows:
            sizes = [(count + neighbour) // size for neighbour in range(size)]
            routes.append(Route(runtime, self._axis, sizes, sizes))
            own = len(self._seating.deal.hand(self._axis.rank))
            experts.append(torch.arange(count, device=self._axis.device) % own)
        return routes, experts

    def _compute(self, rows: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """Run each row through its own expert."""
        if not len(rows):
            # Backward must still reach this rank's exchanges, and give its experts zero gradients.
            rows, weights = (F.pad(each, (0, 0, 0, 1)) for each in (rows, weights))
            return self._compute(rows, experts.new_zeros(1), weights)[:0]
        with self._with_own_experts():
            output = self.__wrapped__(rows, experts[:, None], weights)
        return output.to(rows.dtype)

    @contextmanager
    def _with_own_experts(self) -> Iterator[None]:
        attributes = vars(self._module)
        attributes["num_experts"] = self._unit.params[0].shape[0]
        try:
            yield
        finally:
            attributes["num_experts"] = self._seating.deal.experts
