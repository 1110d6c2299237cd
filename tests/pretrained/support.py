"""Models that transformers has saved, and their twins on the meta device."""

import torch
import torch.distributed as dist
import transformers as hf

import tsharded
from tests.models import VOCABULARY, build
from tests.pool import DEVICE


def make(name):
    if name != "mixtral":
        return build(name)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.MixtralConfig(vocab_size=VOCABULARY, num_local_experts=4, **sizes, **heads)
    return hf.MixtralForCausalLM(config).to(DEVICE)


def saved(model, folder, **options):
    # `save_pretrained` writes on rank 0 only, and some versions expect all ranks to call it.
    model.save_pretrained(folder, **options)
    dist.barrier()
    return folder


def blank(kind, folder, **changes):
    with torch.device("meta"):
        return kind(hf.AutoConfig.from_pretrained(folder, **changes))


def loaded(kind, folder, **options):
    return tsharded.shard(blank(kind, folder), weights=folder, **{"precision": "fp32"} | options)


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0, check_device=False)


def ties_of(model):
    names = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(param), []).append(name)
    return sorted(map(sorted, names.values()))


def assert_same_model(model, reference):
    assert_same(tsharded.full_state_dict(model), reference.state_dict())
    assert_same(model.named_buffers(), reference.named_buffers())
    assert ties_of(model) == ties_of(reference)
