"""A gather that carries one byte for each weight of the fp8 layers, and their scales."""

from collections.abc import Sequence
from typing import Any

import torch

from tsharded._compat import _autograd, _dtensor
from tsharded.fp8.weight import Fp8Storage
from tsharded.fp8.weight_scales import Scales, WeightScaleSpec
from tsharded.params.param import ShardedParam, as_real
from tsharded.runtime.formats import GatheredStorage, GatherLayout, Landings, packed_dtype
from tsharded.runtime.layout import place
from tsharded_kernels.fp8.weight_shard import WeightShard
from tsharded_kernels.registry import KernelSet

_E4M3 = torch.float8_e4m3fn


class Fp8Cargo(GatherLayout):
    """The scales follow the parameters, and are always in the unit's buffer."""

    def __init__(
        self,
        params: Sequence[ShardedParam],
        weights: dict[ShardedParam, WeightScaleSpec],
        scales: Scales,
        world: int,
    ) -> None:
        super().__init__(params, world)
        self._scales = scales
        self._weights = {i: weights[param] for i, param in enumerate(params) if param in weights}
        self._others = {i: param for i, param in enumerate(params) if param not in weights}
        tensors = [(p.shape, 1 if p in weights else p.dtype.itemsize, p.direct) for p in params]
        tensors += [(weight.sent_shape, 4, False) for weight in self._weights.values()]
        self.layout = place(tensors, world)

    def allocate(self, device: torch.device) -> list[GatheredStorage]:
        return [
            Fp8Storage(self._weights[i], device)
            if i in self._weights
            else GatheredStorage(param, device)
            for i, param in enumerate(self.params)
        ]

    def masters_changed(self) -> None:
        self._scales.expire(self._weights.values())

    def pieces(
        self, device: torch.device, kernels: KernelSet
    ) -> dict[WeightScaleSpec, WeightShard]:
        """Its fp8 weights with their scales, outside a gather. Every rank must call this."""
        shards = {w: _dtensor.shard_in(w.param.master).to(device) for w in self._weights.values()}
        return dict(zip(shards, self._scales.of(shards, kernels)[0], strict=True))

    def pack(self, shards: list[torch.Tensor], landings: Landings, kernels: KernelSet) -> None:
        def places(indices: Any) -> tuple[list[Any], list[torch.Tensor]]:
            return [self.layout.spans[i] for i in indices], [landings[i].slot for i in indices]

        pieces, inverses = self._scales.of(
            {w: shards[i] for i, w in self._weights.items()}, kernels
        )
        others = self._others.values()
        sources = [*(as_real(shards[i]) for i in self._others), *inverses]
        dtypes = [*map(packed_dtype, others), *[torch.float32] * len(inverses)]
        wide = [*self._others, *range(len(self.params), len(landings))]
        spans, slots = places(wide)
        kernels.cast_pack(dtypes, spans)(sources, slots)
        kernels.quantize_pack(pieces, *places(self._weights))

    def unflatten(self, landings: Landings, memories: Sequence[Any], kernels: KernelSet) -> None:
        device, in_backward = landings[0].flat.device, _autograd.running_backward() is not None
        # What to fill, from which span, by whether it is transposed on the way.
        copies: dict[bool, list[tuple[int, torch.Tensor]]] = {False: [], True: []}
        for i in self._others:
            if landings[i] is not memories[i].own_landing:
                copies[False].append((i, memories[i].data))
        for of_scales, (i, weight) in enumerate(self._weights.items(), len(self.params)):
            layouts, shape = memories[i].layouts, weight.param.shape
            layouts.data.clear()
            layouts.scales = torch.empty(weight.grid, dtype=torch.float32, device=device)
            copies[False].append((of_scales, layouts.scales))
            for transposed in weight.take_layouts(in_backward):
                if weight.param.direct and not transposed:
                    layouts.data[False] = landings[i].flat.view(_E4M3).view(shape)
                else:
                    data = torch.empty(
                        shape[::-1] if transposed else shape, dtype=_E4M3, device=device
                    )
                    layouts.data[transposed] = data
                    copies[transposed].append((i, data))
        for transposed, kernel in [
            (False, kernels.unflatten),
            (True, kernels.unflatten_transposed),
        ]:
            if copies[transposed]:
                jobs = [
                    (landings[i].buffer, self.layout.spans[i], t) for i, t in copies[transposed]
                ]
                kernel(*zip(*jobs, strict=True))
