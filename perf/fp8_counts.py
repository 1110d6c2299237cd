"""Counts, on a CPU, what unfused fp8 gathers, saves for backward, and moves to quantize."""

import argparse
import warnings
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch import nn

import tsharded
from perf.fake_ranks import fake_group
from perf.report import Row, add_out, print_table, save
from perf.shapes import Block
from perf.traffic import counting
from tsharded._compat import _collectives, _tensors
from tsharded.config.options import FP8_FORMATS, PrecisionName
from tsharded.fp8 import gemm_cpu

WORLD, TOKENS, WIDTH = 8, 512, 512


def one_block(name: str) -> tuple[nn.Module, nn.Module]:
    """A model of one block, and that block. Proportions are Llama 3 8B's, or Qwen3-30B-A3B's."""
    if name == "gpt2":
        tokens = {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 0}
        gpt2 = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, **tokens))
        return gpt2, gpt2.h[0]
    if name == "experts":
        config = transformers.Qwen3MoeConfig(
            hidden_size=WIDTH,
            moe_intermediate_size=WIDTH * 3 // 8,
            num_experts=16,
            num_attention_heads=8,
            num_key_value_heads=1,
            head_dim=WIDTH // 4,
            num_hidden_layers=1,
            vocab_size=8,
        )
        qwen = transformers.Qwen3MoeModel(config)
        return qwen, qwen.layers[0]
    llama = Block(WIDTH, WIDTH * 7 // 2, WIDTH // 4).llama(layers=1, vocabulary=8).model
    return llama, llama.layers[0]


def _forward(model: nn.Module, tokens: int) -> torch.Tensor:
    return model(torch.zeros(1, tokens, dtype=torch.long), use_cache=False).last_hidden_state


def gathered_bytes(name: str, precision: PrecisionName) -> int:
    """A block's two gathers in a step, with its norms and biases, and the all-reduce of amax."""
    model, block = one_block(name)
    with (
        fake_group(WORLD),
        mock.patch.object(
            _collectives, "all_gather_each", wraps=_collectives.all_gather_each
        ) as gather,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
    ):
        fuse = name == "experts"  # Only fused experts are in fp8.
        tsharded.shard(model, precision=precision, units=[block], transport="packed", fuse=fuse)
        _forward(model, 16).sum().backward()
    _root, forward, backward = (call.args[0][0].nbytes for call in gather.call_args_list)
    return forward + backward + sum(2 * call.args[0].nbytes for call in reduce.call_args_list)


def saved_bytes(precision: PrecisionName) -> int:
    """What a Llama block holds for backward after its forward. Its weights are freed by then."""
    model, block = one_block("llama")
    saved: list[torch.Tensor] = []

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor)
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    block.register_forward_pre_hook(lambda *_: hooks.__enter__())
    block.register_forward_hook(lambda *_: hooks.__exit__())
    with fake_group(WORLD):
        _forward(tsharded.shard(model, precision=precision, units=[block], fuse=False), TOKENS)
    return sum({_tensors.storage_id(t): t.untyped_storage().nbytes() for t in saved}.values())


def _step(layer: nn.Module, device: str) -> Any:
    x, grad = (torch.ones(TOKENS, WIDTH, dtype=torch.bfloat16, device=device) for _ in range(2))
    return lambda: layer(x.requires_grad_()).backward(grad)


def our_quantization_bytes(precision: PrecisionName) -> int:
    """One layer's step on one rank, which has all of the weight to pack and to unflatten twice."""
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False))
    with fake_group(1):
        tsharded.shard(
            model, precision=precision, units=[model[0]], kernels="triton", transport="packed"
        )
        step = _step(model, "cpu")
        with counting() as traffic:
            names = ("scaled_mm", "block_scaled_mm")
            matmuls: dict[str, Any] = {
                name: traffic.opaque(getattr(gemm_cpu, name), lambda *_: "") for name in names
            }
            with mock.patch.multiple(gemm_cpu, **matmuls):
                step()
    return traffic.bytes.total() - traffic.bytes["_grad_pack"]


def torchao_quantization_bytes(recipe: str) -> int:
    """The same step from a bf16 weight, unsharded, less the matmuls and their rescaling."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    layer = nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.bfloat16, device="meta")
    config = Float8LinearConfig.from_recipe_name(recipe)
    step = _step(convert_to_float8_training(layer, config=config), "meta")
    with counting() as traffic:
        step()
    # Rowwise multiplies each of backward's two products by an fp32 outer product of scales.
    rescaling = traffic.bytes["mul_"] and traffic.bytes["mul_"] + 4 * (TOKENS + WIDTH) * WIDTH
    return traffic.bytes.total() - traffic.bytes["_scaled_mm"] - rescaling


def count() -> list[Row]:
    rows: list[Row] = []
    in_bf16 = {name: gathered_bytes(name, "bf16") for name in ("llama", "gpt2", "experts")}
    for precision, recipe in FP8_FORMATS.items():
        ours = our_quantization_bytes(precision)
        # torchao.float8 has no blockwise recipe, so that one stands beside its cheapest.
        theirs = torchao_quantization_bytes("rowwise" if recipe == "rowwise" else "tensorwise")
        gathers = {f"{n} gathers": gathered_bytes(n, precision) / in_bf16[n] for n in in_bf16}
        rows.append(
            {
                "precision": precision,
                **gathers,
                "saved": saved_bytes(precision) / saved_bytes("bf16"),
                "quantization": ours / theirs,
                "our bytes": ours,
                "torchao's bytes": theirs,
            }
        )
    return rows


def main() -> None:
    parser = add_out(argparse.ArgumentParser(description=__doc__))
    out = parser.parse_args().out
    with warnings.catch_warnings(action="ignore"):
        rows = count()
    print("Gathers and saved activations are shares of bf16's; quantization is one of torchao's.")
    print_table(rows)
    save("fp8-counts", torch.device("cpu"), out, ranks=WORLD, rows=rows)


if __name__ == "__main__":
    main()
