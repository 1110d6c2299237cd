"""Takes a model's gradients, unsharded and sharded, and leaves them in files under one folder."""

import json
import warnings
from contextlib import nullcontext
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import tsharded
from tests.architectures.mixtures import check_fusion
from tests.architectures.rounded_experts import has_fp8_experts, rounding_experts_to_fp8
from tests.architectures.shrinking import WIDTH
from tests.architectures.subjects import backward
from tests.pool import DEVICE
from tsharded.hooks.module import runtimes_in

RANKS = 2
_MOST_PARAMETERS = 3_000_000
# Merely scaling the loss moves some of their fp32 gradients by 2e-4, also without tsharded. So in
# fp32 they keep their own loss, whose roundings are the reference's.
_ILL_CONDITIONED = ("Qwen4ExpForCausalLM", "Qwen4MoeForCausalLM")


def run_unsharded(subject, folder, batch):
    """Saves the model, and its gradients in fp32 and in its own bf16 mode."""
    built = _with_random_weights(subject)
    built.save_pretrained(folder / "saved")
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        model = subject.open(folder / "saved", dtype).to(DEVICE)
        # `from_pretrained` thaws what the constructor froze, such as a table of sines.
        for path, param in built.named_parameters():
            model.get_parameter(path).requires_grad_(param.requires_grad)
        (folder / f"wide-in-{name}").write_text(json.dumps(_in_fp32(model)))
        if subject.needs_cast:
            model.to(dtype)
        means = {}
        for rank in range(RANKS):
            model.zero_grad()
            backward(subject, model, batch * RANKS + rank, dtype)
            for path, grad in _gradients(model).items():
                means[path] = means.get(path, 0) + grad.float() / RANKS
        assert means, "no parameter has a gradient"
        assert all(mean.isfinite().all() for mean in means.values()), f"not finite in {name}"
        _save(means, folder / f"unsharded-{name}")


def _with_random_weights(subject):
    with torch.device("meta"):
        size = sum(param.numel() for param in subject.build().parameters())
    assert size <= _MOST_PARAMETERS, f"it still has {size:,} parameters"
    torch.manual_seed(0)
    model = subject.build()
    # Norms start at one and biases at zero, where a wrong row or a rounded value would not show.
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.05 * torch.randn(tensor.shape)
    return model


def run_sharded(subject, folder, batch, is_language_model):
    """On every rank. Saves its shards of the gradients of each run, and exports."""
    exact_fused_loss = is_language_model and subject.class_name not in _ILL_CONDITIONED
    runs = {
        # Large models go direct, and tiny ones by default do not.
        "fp32": {"precision": "fp32", "transport": "direct", "fuse_loss": exact_fused_loss},
        "default": {"fuse_loss": is_language_model},
    }
    if is_language_model:
        runs["fp8"] = {"precision": "fp8", "fuse_loss": True}
        runs["unfused fp8"] = {"precision": "fp8", "fuse": False}
    contexts = {}
    for name, options in runs.items():
        model = subject.blank(folder / "saved")
        # The model gets the units that it has at its real size.
        limits = {"MIN_ELEMENTS": WIDTH**2, "VOCABULARY_ELEMENTS": WIDTH**2}
        with (
            mock.patch.multiple("tsharded.params.auto_units", **limits),
            warnings.catch_warnings(action="ignore"),  # That fp8 is slow on a CPU.
        ):
            tsharded.shard(model, weights=folder / "saved", **options)
        (runtime,) = runtimes_in(model, "the test")
        blocks = [unit for unit in runtime.units if unit.path and len(unit.params) > 2]
        assert blocks, "no block is a unit"

        if name == "default":  # Before the forward, which moves running statistics.
            tsharded.export(folder / "exported", model)
        # The second pass prefetches, and skips the conversions that the first found no need for.
        passes = 1 if name == "unfused fp8" else 2
        if name == "fp8" and has_fp8_experts(model):
            contexts["unfused fp8"] = rounding_experts_to_fp8()
        with contexts.get(name, nullcontext()):
            for _ in range(passes):
                backward(subject, model, batch * RANKS + dist.get_rank())
        shards = {path: grad.to_local() / passes for path, grad in _gradients(model).items()}
        _save(shards, folder / f"sharded-{name}-{dist.get_rank()}")
        if name == "default":
            _check_weights_in_fp32(model, set(json.loads((folder / "wide-in-bf16").read_text())))
            if is_language_model:
                check_fusion(subject.class_name, model)


def _check_weights_in_fp32(model, expected):
    """They are those of the model's own bf16 mode. Frozen tables and batch norms may be too."""
    optional = {path for path, param in model.named_parameters() if not param.requires_grad}
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            optional.update(name for name, _ in module.named_parameters(path))
    with tsharded.gathered(model):
        actual = set(_in_fp32(model))
    assert expected <= actual, f"{expected - actual} should be in fp32"
    assert actual <= expected | optional, f"{actual - expected - optional} should be in bf16"


def _in_fp32(model):
    return [path for path, param in model.named_parameters() if param.dtype == torch.float32]


def _gradients(model):
    """A tied parameter is there under each of its names."""
    params = model.named_parameters(remove_duplicate=False)
    return {path: param.grad for path, param in params if param.grad is not None}


def _save(tensors, path):
    save_file({name: each.cpu().contiguous().clone() for name, each in tensors.items()}, path)
