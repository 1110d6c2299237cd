"""Gives each layer of experts a second unit, which gathers only this rank's hand of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import nn

from tsharded.comm import subgroups
from tsharded.comm.mesh import ShardMesh
from tsharded.config.options import Transport
from tsharded.expert_parallel.adapters import deal_updates
from tsharded.expert_parallel.dispatch import DispatchingForward, Seating
from tsharded.expert_parallel.select import DealtLayer
from tsharded.params.dealt import Deal, DealtParam
from tsharded.runtime.layout import go_direct
from tsharded.runtime.transfer import GatherTransfer, GradTransfer
from tsharded.runtime.unit import Unit


def mesh_of_experts(mesh: ShardMesh, size: int) -> ShardMesh:
    """The ranks that gather the same experts. Every rank must call this."""
    neighbours = subgroups.neighbours(mesh.shard, size)
    return replace(mesh, shard=subgroups.counterparts(mesh.shard, size), expert=neighbours)


def dealt_unit(
    whole: Unit,
    layer: DealtLayer,
    mesh: ShardMesh,
    transport: Transport,
    one_node: bool,
    chains: tuple[Sequence[GatherTransfer], Sequence[GradTransfer]],
) -> Unit:
    """`mesh` is from `mesh_of_experts`, and `chains` are the transfers for it."""
    assert mesh.expert is not None
    deal = layer.deal
    ranks = mesh.shard.size
    shapes = [(deal.room, *param.shape[1:]) for param in whole.params]
    direct = go_direct(shapes, ranks, transport if deal.is_even else "packed", one_node)
    pairs = zip(whole.params, direct, strict=True)
    params = [DealtParam(param, deal, mesh.expert.rank, is_direct) for param, is_direct in pairs]
    return Unit(whole.index, whole.path, params, mesh, *chains, whole=whole)


def apply(layers: Mapping[nn.Module, DealtLayer], units: Mapping[nn.Module, Unit]) -> None:
    """Put the exchange of tokens in front of each layer's `forward`."""
    seatings: dict[Deal, Seating] = {}
    for module, layer in layers.items():
        unit = units[module]
        assert unit.mesh.expert is not None
        if layer.deal not in seatings:
            seatings[layer.deal] = Seating(layer.deal, unit.mesh.device)
        seating = seatings[layer.deal]
        vars(module)["forward"] = DispatchingForward(module, unit, seating, unit.mesh.expert)
        for wrapper in layer.stacks.readers:
            deal_updates(wrapper, unit)
