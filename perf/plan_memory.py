"""Compares `tsharded.plan` with the tracked peak of real training steps on two ranks over gloo."""

import argparse
import tempfile
import warnings
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import tsharded
from perf.memory import Live
from perf.report import add_out, print_table, save
from tsharded import Precision
from tsharded._compat._dtensor import local
from tsharded.params.param import ShardedParam
from tsharded.pytree import find_tensors
from tsharded_kernels.launch import Kernel

WORLD, ROWS, TOKENS = 2, 2, 64
LAYERS = 6
ARCHITECTURES = ("llama", "gpt2", "mixtral", "t5", "vit")
SMALL: dict[str, Any] = {"precision": Precision(master="bf16"), "state": "8bit"}
OPTIONS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "fp32": {"precision": "fp32"},
    "fp8": {"precision": "fp8"},
    "fp8, recompute": {"precision": "fp8", "recompute": True, "transport": "direct"},
    "direct": {"transport": "direct"},
    "no reshard": {"reshard": False},
    "recompute": {"recompute": True},
    "small optimizer": SMALL,
    "offload": {"offload": True},
    "accumulate": {"accumulate": 2},
    "all savers": {**SMALL, "recompute": True, "offload": True, "accumulate": 2},
}


def build(name: str, layers: int = LAYERS) -> Any:
    """Deep enough for a plan to skip blocks. Attention has no dropout, which a CPU cannot fuse."""
    import transformers as hf

    sizes = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": layers}
    sizes["num_attention_heads"] = 4
    text = {"vocab_size": 512, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    if name == "llama":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **text))
    if name == "mixtral":
        sizes |= {"intermediate_size": 128, "num_local_experts": 4, "num_key_value_heads": 4}
        return hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, **text))
    if name == "gpt2":
        dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        shape = {"n_embd": 64, "n_inner": 512, "n_layer": layers, "n_head": 4}
        return hf.GPT2LMHeadModel(hf.GPT2Config(**shape, **text, **dropout))
    if name == "t5":  # Nor can a CPU fuse attention with a bias that is trained.
        shape = {"d_model": 64, "d_kv": 16, "d_ff": 512, "num_layers": layers, "num_heads": 4}
        more = {"dropout_rate": 0.0, "decoder_start_token_id": 0, "attn_implementation": "eager"}
        return hf.T5ForConditionalGeneration(hf.T5Config(**shape, **text, **more))
    return hf.ViTForImageClassification(hf.ViTConfig(**sizes, image_size=32, patch_size=4))


def planned(model: Any, world: int, options: dict[str, Any]) -> Any:
    rows = ROWS * world * options.get("accumulate", 1)
    return tsharded.plan(model, world_size=world, seq_len=TOKENS, batch_size=rows, **options)


class _OnDevice(Live):
    """Leaves out what a GPU's run would offload. Adding up is slow, so it waits to be told."""

    def __init__(self) -> None:
        super().__init__()
        self.counting = False
        self._on_host: weakref.WeakSet[Any] = weakref.WeakSet()

    def leave_out(self, tensor: torch.Tensor) -> torch.Tensor:
        self._on_host.add(local(tensor).untyped_storage())
        return tensor

    def on_host(self, allocate: Any) -> Any:
        def uncounted(*args: Any) -> torch.Tensor:
            counting, self.counting = self.counting, False
            tensor = self.leave_out(allocate(*args))
            self.counting = counting
            return tensor

        return uncounted

    def bytes(self) -> int:
        if not self.counting:
            return 0
        return super().bytes() - sum(storage.nbytes() for storage in self._on_host)


def tracked(
    name: str, layers: int = LAYERS, state: str = "fp32", accumulate: int = 1, **options: Any
) -> int:
    """The peak of all live tensors in this rank's second step."""
    with ExitStack() as stack:
        if options.get("precision") != "fp32":
            # The twins of fused and fp8 kernels have temporaries in fp32 that no GPU has, and the
            # interpreter is too slow.
            options["kernels"] = "triton"
            stack.enter_context(mock.patch.object(Kernel, "run", lambda *_: None))  # noqa: PT008
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        model = build(name, layers).train()
        live, offload = stack.enter_context(_OnDevice()), options.get("offload")
        if offload:
            stack.enter_context(
                mock.patch.object(ShardedParam, "allocate", live.on_host(ShardedParam.allocate))
            )
        tsharded.shard(model, **options)
        optimizer = tsharded.AdamW(model.parameters(), state=state, max_grad_norm=1.0)
        if name == "vit":
            batch = {"pixel_values": torch.randn(ROWS, 3, 32, 32), "labels": torch.arange(ROWS)}
        else:
            tokens = torch.randint(3, 512, (ROWS, TOKENS))
            batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}  # type: ignore[dict-item]
        for step in range(2):
            live.counting = step == 1
            for _ in range(accumulate):
                model(**batch).loss.backward()
            live.counting &= not offload
            optimizer.step()
            for tensor in find_tensors(list(optimizer.state.values())) if offload else ():
                live.leave_out(tensor)
            optimizer.zero_grad()
    return live.peak


def _run(rank: int, store: str, out: Path, names: list[str]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=WORLD)
    rows = []
    for label, options in OPTIONS.items():
        row: dict[str, Any] = {"options": label}
        for name in names:
            peak = tracked(name, **options)
            if rank == 0:
                plan = planned(build(name), WORLD, options)
                row[f"{name} % error"] = round(100 * (plan.peak_bytes / peak - 1), 1)
        rows.append(row)
    if rank == 0:
        print_table(rows)
        save("plan-memory", torch.device("cpu"), out, ranks=WORLD, rows=rows)
    dist.destroy_process_group()


def main() -> None:
    parser = add_out(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_run, (f"{folder}/store", options.out, options.models), WORLD)


if __name__ == "__main__":
    main()
