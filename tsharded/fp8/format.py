"""The parameter format of fp8 layers: one byte for each weight, and the weight's scales.

Note [Stacked fp8 weights]
Weights with one input, such as q, k and v, can be gathered as the rows of one matrix, a *stack*.
They send what they would send alone. Tensorwise they share one scale, and otherwise the stack's
scales are theirs, one below the other.

The model's own code may still call each layer. In the plain layout that costs nothing, since a
weight is some rows of the stack. In the transposed one it is some columns, which a matmul cannot
take. So backward's all-gather goes by how the last forward used them, and fills either the stack's
transpose or one for each weight. A wrong guess costs only a copy.
"""

import math
from collections.abc import Sequence

import torch

from tsharded._compat import _autograd, _dtensor
from tsharded.fp8.weight import Fp8Stack, Fp8Storage, Fp8WeightData
from tsharded.fp8.weight_scales import WeightScales, WeightScaleSpec
from tsharded.params.param import ShardedParam
from tsharded.runtime.formats import ParamFormat, Payload, Slot
from tsharded_kernels.fp8.quantize_pack import QUANTIZE_PACK
from tsharded_kernels.fp8.scaled_tensor import SIDE, ScaleGranularity
from tsharded_kernels.fp8.unflatten_transposed import UNFLATTEN_TRANSPOSED
from tsharded_kernels.fp8.weight_shard import WeightShard
from tsharded_kernels.registry import KernelSet

_E4M3 = torch.float8_e4m3fn


class Fp8Format(ParamFormat[Fp8Storage]):
    """Each weight has two payloads: its e4m3 codes, and the fp32 scales that dequantize them."""

    def __init__(self, specs: dict[ShardedParam, WeightScaleSpec], scales: WeightScales) -> None:
        self._specs = specs
        self._scales = scales
        self._stacks: dict[ShardedParam, list[WeightScaleSpec]] = {}  # By their first weights.

    def stack(self, params: Sequence[ShardedParam]) -> None:
        """Gather these [outputs, inputs] weights of one unit as one matrix, if their scales allow.

        They do not if a block of the stack would cover rows of two weights.
        """
        specs = [self._specs[param] for param in params]
        granularity = specs[0].granularity
        splits_a_block = any(spec.out_features % SIDE for spec in specs[:-1])
        if granularity is ScaleGranularity.BLOCK and splits_a_block:
            return
        if granularity is ScaleGranularity.TENSOR:
            for spec in specs:
                spec.scale_owner = specs[0]
        self._stacks[params[0]] = specs

    def payloads(self, param: ShardedParam) -> list[Payload]:
        codes = Payload(param.shape, _E4M3, param.direct)
        return [codes, Payload(self._specs[param].sent_shape, torch.float32)]

    def allocate(self, param: ShardedParam, device: torch.device) -> Fp8Storage:
        return Fp8Storage(self._specs[param], device)

    def allocate_all(
        self, params: Sequence[ShardedParam], device: torch.device
    ) -> list[Fp8Storage]:
        stacks: dict[ShardedParam, Fp8Stack] = {}
        for specs in self._stacks_among(params):
            stacks.update(dict.fromkeys([spec.param for spec in specs], Fp8Stack(specs)))
        return [Fp8Storage(self._specs[param], device, stacks.get(param)) for param in params]

    def direct_buffers(
        self, params: Sequence[ShardedParam], device: torch.device
    ) -> dict[ShardedParam, torch.Tensor]:
        """Have the direct weights of a stack all-gathered into their rows of its plain layout."""
        buffers = {}
        for specs in self._stacks_among(params):
            members = [spec.param for spec in specs]
            if any(param.direct for param in members):
                sizes = [math.prod(param.shape) for param in members]
                flat = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
                parts = zip(members, flat.split(sizes), strict=True)
                buffers.update({param: part for param, part in parts if param.direct})
        return buffers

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
        weights = [storage.fp8_data for storage in storages]
        code_slots = dict(zip(weights, slots[::2], strict=True))
        by_spec = {weight.spec: weight for weight in weights}
        for weight in weights:
            if weight.stack is None:
                _allocate_alone(weight, code_slots[weight], in_backward, device)
            elif weight.spec is weight.stack.spec:
                members = [by_spec[spec] for spec in weight.stack.specs]
                own_slots = [code_slots[member] for member in members]
                _allocate_stacked(weight.stack, members, own_slots, in_backward, device)

        targets: list[torch.Tensor | None] = []
        transposes = []
        for weight, slot in code_slots.items():
            codes = None if slot.payload.direct else weight.layouts.get(False)
            targets += [codes, weight.scales]
            if True in weight.layouts:
                transposes.append((slot.buffer.by_rank, slot.span, weight.layouts[True]))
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

    def _stacks_among(self, params: Sequence[ShardedParam]) -> list[list[WeightScaleSpec]]:
        """Return the stacks that are wholly in `params`. A weight may have got another format."""
        stacks = [self._stacks[param] for param in params if param in self._stacks]
        return [specs for specs in stacks if all(spec.param in params for spec in specs)]


def _allocate_alone(
    weight: Fp8WeightData, slot: Slot, in_backward: bool, device: torch.device
) -> None:
    """Give `weight` the tensors that `unflatten` is about to fill."""
    shape = weight.spec.param.shape
    weight.layouts.clear()
    weight.scales = torch.empty(weight.spec.scales_shape, dtype=torch.float32, device=device)
    for transposed in weight.spec.layouts_to_gather(in_backward):
        if transposed:
            flipped = (*shape[:-2], shape[-1], shape[-2])
            weight.layouts[True] = torch.empty(flipped, dtype=_E4M3, device=device)
        elif slot.payload.direct:  # Its own buffer has all rows in order, so keep that.
            weight.layouts[False] = slot.buffer.flat.view(_E4M3).view(shape)
        else:
            weight.layouts[False] = torch.empty(shape, dtype=_E4M3, device=device)


def _allocate_stacked(
    stack: Fp8Stack,
    members: Sequence[Fp8WeightData],
    slots: Sequence[Slot],
    in_backward: bool,
    device: torch.device,
) -> None:
    """Do `_allocate_alone` for the `members` of `stack`. See Note [Stacked fp8 weights]."""
    heights = [spec.out_features for spec in stack.specs]
    shape = (sum(heights), stack.spec.param.shape[1])
    for weight in (stack, *members):
        weight.layouts.clear()
    _allocate_stacked_scales(stack, members, device)

    wanted = {layout for spec in stack.specs for layout in spec.layouts_to_gather(in_backward)}
    if False in wanted:
        direct = [slot.buffer.flat for slot in slots if slot.payload.direct]
        if direct:  # These are parts of the matrix that `direct_buffers` has made.
            plain = direct[0].as_strided(shape, (shape[1], 1), 0).view(_E4M3)
        else:
            plain = torch.empty(shape, dtype=_E4M3, device=device)
        stack.layouts[False] = plain
        for member, rows in zip(members, plain.split(heights), strict=True):
            member.layouts[False] = rows
    if True in wanted and all(spec.used_in_stack for spec in stack.specs):
        stack.layouts[True] = torch.empty(shape[::-1], dtype=_E4M3, device=device)
        for member, columns in zip(members, stack.layouts[True].split(heights, 1), strict=True):
            member.layouts[True] = columns
    elif True in wanted:
        for member, height in zip(members, heights, strict=True):
            member.layouts[True] = torch.empty((shape[1], height), dtype=_E4M3, device=device)


def _allocate_stacked_scales(
    stack: Fp8Stack, members: Sequence[Fp8WeightData], device: torch.device
) -> None:
    if stack.spec.granularity is ScaleGranularity.TENSOR:
        for member in members:
            member.scales = torch.empty((1, 1), dtype=torch.float32, device=device)
        stack.scales = members[0].scales  # They are all equal.
        return
    heights = [spec.scales_shape[0] for spec in stack.specs]
    shape = (sum(heights), stack.spec.scales_shape[1])
    stack.scales = torch.empty(shape, dtype=torch.float32, device=device)
    for member, rows in zip(members, stack.scales.split(heights), strict=True):
        member.scales = rows
