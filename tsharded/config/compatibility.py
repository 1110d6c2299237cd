"""Which options go together, and which GPU can run which precision. Plain Python.

`shard`, `plan` and `tsharded train` refuse by these rules, and the planner's search and the advice
in an out-of-memory error suggest only what these rules allow.
"""

from tsharded.config.recipes import Recipe

_LEAST_FP8_CAPABILITY = 8.9
_LEAST_BF16_CAPABILITY = 8.0


def allows_bf16_masters(compute: str) -> bool:
    return compute != "fp16"


def check_master(master: str, compute: str) -> None:
    if master == "bf16" and not allows_bf16_masters(compute):
        raise ValueError(
            f"master='bf16' does not go with compute={compute!r}: it would hold fewer digits than "
            "the weights, and GradScaler needs fp32 gradients. Use compute='bf16', or keep "
            "fp32 masters and save memory with AdamW(state='8bit')."
        )


def allows_offload(*, tensor_parallel: bool) -> bool:
    return not tensor_parallel


def check_offload(offload: bool, *, tensor_parallel: bool) -> None:
    if offload and not allows_offload(tensor_parallel=tensor_parallel):
        raise ValueError(
            "offload=True does not go with tensor parallelism. Shard over all of those ranks "
            "instead, which saves more memory."
        )


def check_group_size(option: str, size: int, shard_size: int) -> None:
    """`option` is "expert_parallel" or "context_parallel". A group lies within one replica."""
    if shard_size % size:
        raise ValueError(
            f"{option}={size} does not divide the {shard_size} ranks that the model is sharded "
            f"over. Choose a divisor of {shard_size}, or shard over more ranks."
        )


def check_context_parallel(size: int, other: str) -> None:
    """Refuse context parallelism beside `other`, such as "tensor parallelism"."""
    if size > 1:
        raise ValueError(f"context_parallel={size} does not go with {other}. Use one or the other.")


def allows_quantized_base(*, tensor_parallel: bool) -> bool:
    return not tensor_parallel


def check_frozen(frozen: str | None, *, tensor_parallel: bool, weight: str = "a weight") -> None:
    if frozen is not None and not allows_quantized_base(tensor_parallel=tensor_parallel):
        raise ValueError(
            f"frozen={frozen!r} cannot quantize {weight}, which tensor parallelism has split. "
            "Shard over all of those ranks instead, or leave the option out."
        )


def native_16_bit_format(capability: float) -> str:
    """Return "bf16" if a GPU of this compute capability has tensor cores for it, else "fp16"."""
    return "bf16" if capability >= _LEAST_BF16_CAPABILITY else "fp16"


def check_fp8(recipe: Recipe, gpu: str, capability: float, cuda: str | None = None) -> None:
    """Raise ValueError unless the GPU called `gpu` can run `recipe`.

    `cuda` is the version that torch was built for. A plan for another machine does not know it.
    """
    found = f"the {gpu} has compute capability {capability}"
    if capability < _LEAST_FP8_CAPABILITY:
        raise ValueError(
            f"fp8 needs compute capability {_LEAST_FP8_CAPABILITY} or more, and {found}. Use "
            f"{native_16_bit_format(capability)}."
        )
    advice = "Use 'fp8' or 'fp8-rowwise'."
    if not recipe.least_capability <= capability < recipe.capability_limit:
        raise ValueError(
            f"{recipe.name} fp8 needs compute capability {recipe.least_capability:g}, and {found}. "
            f"{advice}"
        )
    if cuda is not None and tuple(map(int, cuda.split(".")[:2])) < recipe.least_cuda:
        major, minor = recipe.least_cuda
        raise ValueError(
            f"{recipe.name} fp8 on the {gpu} needs a torch built for CUDA {major}.{minor} or "
            f"later, and this one has CUDA {cuda}. {advice}"
        )
