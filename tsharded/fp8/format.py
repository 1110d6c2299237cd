"""The parameter format of fp8 layers: one byte for each weight, and the weight's scales."""

from collections.abc import Sequence

import torch

from tsharded._compat import _autograd, _dtensor
from tsharded.fp8.weight import Fp8Storage
from tsharded.fp8.weight_scales import WeightScales, WeightScaleSpec
from tsharded.params.param import ShardedParam
from tsharded.runtime.formats import ParamFormat, Payload, Slot
from tsharded_kernels.fp8.quantize_pack import QUANTIZE_PACK
from tsharded_kernels.fp8.unflatten_transposed import UNFLATTEN_TRANSPOSED
from tsharded_kernels.fp8.weight_shard import WeightShard
from tsharded_kernels.registry import KernelSet

_E4M3 = torch.float8_e4m3fn


class Fp8Format(ParamFormat[Fp8Storage]):
    """Each weight has two payloads: its e4m3 codes, and the fp32 scales that dequantize them."""

    def __init__(self, specs: dict[ShardedParam, WeightScaleSpec], scales: WeightScales) -> None:
        self._specs = specs
        self._scales = scales

    def payloads(self, param: ShardedParam) -> list[Payload]:
        codes = Payload(param.shape, _E4M3, param.direct)
        return [codes, Payload(self._specs[param].sent_shape, torch.float32)]

    def allocate(self, param: ShardedParam, device: torch.device) -> Fp8Storage:
        return Fp8Storage(self._specs[param], device)

    def masters_changed(self, params: Sequence[ShardedParam]) -> None:
        self._scales.invalidate(self._specs[param] for param in params)

    def pack(
        self,
        params: Sequence[ShardedParam],
        shards: Sequence[torch.Tensor],
        slots: Sequence[Slot],
        kernels: KernelSet,
    ) -> list[torch.Tensor | None]:
        """Quantize the shards straight into their slots, and leave the scales to the runtime."""
        by_spec = {self._specs[param]: shard for param, shard in zip(params, shards, strict=True)}
        weight_shards, inverses = self._scales.for_shards(by_spec, kernels)
        code_slots = slots[::2]
        spans = [slot.span for slot in code_slots]
        inputs = [slot.buffer.local_input for slot in code_slots]
        kernels[QUANTIZE_PACK](weight_shards, spans, inputs)
        return [source for inverse in inverses for source in (None, inverse)]

    def unflatten(
        self, storages: Sequence[Fp8Storage], slots: Sequence[Slot], kernels: KernelSet
    ) -> list[torch.Tensor | None]:
        """Give each weight the layouts that the coming pass multiplies by."""
        device = slots[0].buffer.flat.device
        in_backward = _autograd.running_backward() is not None
        targets: list[torch.Tensor | None] = []
        transposes = []
        for storage, slot in zip(storages, slots[::2], strict=True):
            spec = self._specs[storage.param]
            shape = storage.param.shape
            weight = storage.fp8_data
            weight.layouts.clear()
            weight.scales = torch.empty(spec.scales_shape, dtype=torch.float32, device=device)
            codes = None
            for transposed in spec.layouts_to_gather(in_backward):
                if transposed:
                    weight.layouts[True] = torch.empty(shape[::-1], dtype=_E4M3, device=device)
                    transposes.append((slot.buffer.by_rank, slot.span, weight.layouts[True]))
                elif slot.payload.direct:  # Its own buffer has all rows in order, so keep that.
                    weight.layouts[False] = slot.buffer.flat.view(_E4M3).view(shape)
                else:
                    weight.layouts[False] = codes = torch.empty(shape, dtype=_E4M3, device=device)
            targets += [codes, weight.scales]
        if transposes:
            buffers, spans, tensors = zip(*transposes, strict=True)
            kernels[UNFLATTEN_TRANSPOSED](buffers, spans, tensors)
        return targets

    def scaled_shards(
        self, params: Sequence[ShardedParam], device: torch.device, kernels: KernelSet
    ) -> dict[WeightScaleSpec, WeightShard]:
        """Return the shards with their scales, outside an all-gather. Every rank must call this."""
        shards = {self._specs[p]: _dtensor.shard_in(p.master).to(device) for p in params}
        weight_shards, _ = self._scales.for_shards(shards, kernels)
        return dict(zip(shards, weight_shards, strict=True))
