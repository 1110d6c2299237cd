"""Tiny language models, and batches that neighbouring ranks share."""

import torch
import torch.distributed as dist

from tests.expert_parallel.support import FAMILIES as MIXTURES
from tests.expert_parallel.support import mixture, pair_of
from tests.fused import families
from tests.models import generator
from tests.pool import DEVICE

VOCABULARY = 64


def build(family="Llama", **changes):
    if family in MIXTURES:
        return mixture(family, **changes)
    return families.build(family, **{"hidden_size": 32, "intermediate_size": 48} | changes)


def text(batch, neighbours, length=13, padded=False):
    """Each group of neighbours has its own tokens, and its own length."""
    group = batch.rank // neighbours
    shape = (2, length + group)
    tokens = torch.randint(3, VOCABULARY, shape, generator=generator(batch.step, group)).to(DEVICE)
    if not padded:
        return {"input_ids": tokens, "labels": tokens}
    mask = torch.ones_like(tokens)
    mask[0, -5:] = 0  # All that the last of four ranks has.
    mask[1, :2] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    labels[1, 2] = -100  # Padding would predict it.
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def learning(neighbours=None, length=13, padded=False, **arguments):
    """A function for `Pair.backward`. By default all ranks are neighbours."""

    def learn(model, batch):
        inputs = text(batch, neighbours or dist.get_world_size(), length, padded)
        loss = model(**inputs, **arguments).loss
        loss.backward()
        return loss.detach()

    return learn


def split_pair(model, neighbours=None, **options):
    return pair_of(model, context_parallel=neighbours or dist.get_world_size(), **options)


def tokens_seen_by(layer):
    """Returns a list that gets the length of each sequence that `layer` is called with."""
    lengths = []
    layer.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    return lengths
