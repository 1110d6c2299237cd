"""What a sharded model is compared with, and sharded tensors made whole without its help."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import tsharded
from tests.pool import DEVICE
from tests.randomised.sharding import precision_of, this_rank_alone


def local(tensor):
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def own_part(whole, like):
    """The view of `whole` that this rank holds of the DTensor `like`."""
    mesh = like.device_mesh
    for index, placement, size in zip(
        mesh.get_coordinate(), like.placements, mesh.shape, strict=True
    ):
        if placement.is_shard():
            length = whole.shape[placement.dim]
            each = -(-length // size)
            start = min(index * each, length)
            whole = whole.narrow(placement.dim, start, min(each, length - start))
    return whole


def mean_over_ranks(tensors):
    """Of each tensor in a dict, with one collective. In fp64, a mean of equal terms is exact."""
    flat = torch.cat([torch.zeros(0), *(t.flatten().cpu() for t in tensors.values())])
    dist.all_reduce(flat := flat.to(DEVICE, torch.float64))
    parts = (flat.cpu() / dist.get_world_size()).split([t.numel() for t in tensors.values()])
    return {
        name: part.view(tensors[name].shape) for name, part in zip(tensors, parts, strict=False)
    }


def wholes(tensors):
    """Each DTensor in a dict, in fp32. Ranks that hold the same part must hold the same values."""
    padded = {}
    for name, tensor in tensors.items():
        padded[name, "values"], padded[name, "holders"] = torch.zeros(2, *tensor.shape)
        own_part(padded[name, "values"], tensor).copy_(local(tensor).detach())
        own_part(padded[name, "holders"], tensor).fill_(1)
    means = mean_over_ranks(padded)
    result = {name: (means[name, "values"] / means[name, "holders"]).float() for name in tensors}
    for name, tensor in tensors.items():
        own, mean = own_part(padded[name, "values"], tensor), own_part(result[name], tensor)
        assert torch.equal(own, mean), (
            f"the ranks' copies of {name} differ by {(own - mean).norm()}"
        )
    return result


def frozen_tables(model, frozen):
    """Of the `frozen` parameters, those in fp32 that no matmul, embedding or norm holds."""
    layers = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.BatchNorm1d)
    of_layers = {id(p) for m in model.modules() if isinstance(m, layers) for p in m.parameters()}
    # A matrix that is called `weight` counts as a matmul's, whichever module holds it.
    matrices = (getattr(module, "weight", None) for module in model.modules())
    of_layers |= {id(param) for param in matrices if param is not None and param.ndim > 1}
    return {
        name
        for name, param in model.named_parameters()
        if name in frozen and param.dtype is torch.float32 and id(param) not in of_layers
    }


def unsharded(model, dtype, in_fp32=()):
    model = copy.deepcopy(model).to(DEVICE)
    kept = {id(model.get_parameter(name)) for name in in_fp32}
    for module in model.modules():
        for param in module.parameters(recurse=False):
            is_wide = type(module) is nn.BatchNorm1d or id(param) in kept
            param.data = param.data.to(torch.float32 if is_wide else dtype)
    return model


def on_one_rank(model, case, in_fp32):
    """In the same recipe, with the other options at their defaults."""
    precision = precision_of(case._replace(master="fp32", cast_inputs=True))
    model = unsharded(model, torch.float32)
    for name in in_fp32:
        model.get_parameter(name).requires_grad_(False)
    return tsharded.shard(model, precision=precision, mesh=this_rank_alone())


class Gradients:
    """Adds up a reference's gradients in fp32, and their norms, which rounding errors go by."""

    def __init__(self, model):
        self._params = dict(model.named_parameters())
        self._sums = {name: torch.zeros(param.shape) for name, param in self._params.items()}
        self._tallies = {name: torch.zeros(2) for name in self._params}

    def take(self):
        for name, param in self._params.items():
            if (grad := param.grad) is not None:
                grad, param.grad = local(grad).float().cpu(), None
                self._sums[name] += grad
                self._tallies[name] += torch.tensor([1, grad.norm()])

    def means(self):
        """For each parameter that any rank used: its gradient, and the norm of its terms."""
        packed = {n: torch.cat([self._tallies[n], s.flatten()]) for n, s in self._sums.items()}
        return {
            name: (mean[2:].view_as(self._sums[name]), mean[1].item())
            for name, mean in mean_over_ranks(packed).items()
            if mean[0]
        }
