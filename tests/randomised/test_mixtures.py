"""Random mixtures of experts under expert and context parallelism, against unsharded training.

`SEEDS` chooses cases as in test_cases.py, but only every tenth seed has one here.
"""

import os
import random
from contextlib import nullcontext

import peft
import pytest
import torch

import tsharded
from tests.context_parallel.support import text
from tests.expert_parallel.support import FAMILIES, mixture, pair_of, train_with_clipping
from tests.scale.layouts import mesh_for
from tsharded.params.dealt import Deal

WORLD = 4


def seeds():
    if not (chosen := os.environ.get("SEEDS")):
        return range(0, 60, 10)
    first, _, end = chosen.partition(":")
    return [
        seed for seed in range(int(first), int(end) if end else int(first) + 1) if seed % 10 == 0
    ]


def draw_model(source, experts):
    family = source.choice(FAMILIES)
    model = mixture(
        family,
        experts,
        num_hidden_layers=source.randint(1, 3),
        num_experts_per_tok=source.randint(1, 2),
        experts_implementation=source.choice(["eager", "grouped_mm", "batched_mm"]),
        output_router_logits=source.random() < 0.5,
    )
    adapted = source.choice([None, None, [], ["experts.down_proj", "experts.gate_up_proj"]])
    if adapted is not None:
        lora = {"r": 2, "target_modules": ["o_proj"], "init_lora_weights": False}
        return peft.get_peft_model(
            model, peft.LoraConfig(**lora, target_parameters=adapted or None)
        )
    frozen = source.choice(["nothing", "nothing", "experts", "down_proj", "self_attn"])
    for name, param in model.named_parameters():
        param.requires_grad_(frozen not in name)
    return model


def draw_options(source, experts):
    shards = source.choice([2, 4, 4])
    sizes = [size for size in (1, 2, 2, 4) if size <= shards]
    dealable = [size for size in sizes if Deal(experts, shards, size).hand(size - 1)]
    return {
        "mesh": None if shards == WORLD else mesh_for(1, 2, 2, 1)["replica", "shard"],
        "expert_parallel": source.choice(dealable),
        "context_parallel": source.choice([1, *sizes]),
        "transport": source.choice(["packed", "direct"]),
        **{name: source.random() < 0.4 for name in ("recompute", "offload", "fuse_loss")},
        "reshard": source.random() < 0.7,
    }


@pytest.mark.ranks(WORLD)
@pytest.mark.parametrize("seed", seeds())
def test_training_agrees_with_unsharded(seed):
    source = random.Random(seed)
    experts = source.choice([2, 3, 4, 6, 8, 12])
    model = draw_model(source, experts)
    options = draw_options(source, experts)
    if source.random() < 0.7:  # "auto" would leave blocks this small to the root.
        options["units"] = [module for module in model.modules() if hasattr(module, "self_attn")]
    pair = pair_of(model, **options)
    # Each microbatch's length, whether it is padded, and whether its gradients wait for the next.
    lengths = [source.randint(9, 14) for _ in range(source.randint(1, 2))]
    microbatches = [(length, source.random() < 0.5, source.random() < 0.5) for length in lengths]
    evaluates = source.random() < 0.3

    def learn(model, batch):
        for number, (length, padded, waits) in enumerate(microbatches, 1):
            inputs = text(batch, options["context_parallel"], length, padded)
            if evaluates:
                with torch.no_grad():
                    model(**inputs)
            waits = waits and number < len(microbatches) and model is pair.model
            with tsharded.no_sync(model, replicas_only=padded) if waits else nullcontext():
                loss = model(**inputs).loss
                loss.backward()
        return loss.detach()

    try:
        train_with_clipping(pair, learn)
    except Exception as error:
        error.add_note(f"SEEDS={seed}: {type(model).__name__} with {experts} experts, {options}")
        raise
