"""What Transformer Engine's modules need from a runtime that frees and refills their weights.

TE is never imported: its objects are known by the names of their classes.
"""

from typing import Any

from torch import nn

from tsharded._compat.foreign import te_class_names
from tsharded.shards.master import MasterTensor


def check_modules(model: nn.Module) -> None:
    """Refuse what would train wrongly once weights are swapped, freed and refilled."""
    for path, module in model.named_modules():
        problem = _problem(module)
        if problem:
            raise ValueError(f"{repr(path) if path else 'this model'} {problem}")


def adopt(model: nn.Module) -> None:
    """Tell the TE modules in `model` that their weights are sharded."""
    for path, module in model.named_modules():
        classes = te_class_names(module)
        if classes:
            # TE then quantizes a weight again in backward. Otherwise each layer holds its whole
            # fp8 weight from forward to backward, and for good under `is_first_microbatch`.
            vars(module)["_is_fsdp2"] = True
            # What an earlier forward cached came from this rank's weights, not from rank 0's.
            vars(module).get("_fp8_workspaces", {}).clear()
            if "LayerNorm" in classes or "RMSNorm" in classes:
                vars(module)["op_backward"] = _NormBackward(module, path)


class _NormBackward:
    """Wraps the backward of a TE norm, which reads the weight from its module again.

    If the forward ran inside `gathered` and that block has ended, the module holds the master. TE's
    kernel would then read through a DTensor's null pointer.
    """

    def __init__(self, norm: nn.Module, path: str) -> None:
        self._norm = norm
        self._path = path

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._norm.weight, MasterTensor):
            raise RuntimeError(
                f"'{self._path}' reads its weight again in backward, and it is no longer gathered. "
                "After a forward inside tsharded.gathered, run its backward there too."
            )
        kind: Any = type(self._norm)
        return kind.op_backward(self._norm, *args, **kwargs)


def _problem(module: nn.Module) -> str | None:
    """Say why `module` cannot be sharded, as the rest of a sentence about it, or return None."""
    state = vars(module)
    classes = te_class_names(module)
    if getattr(state.get("forward"), "__module__", None) == "transformer_engine.pytorch.graph":
        return (
            "went through make_graphed_callables, and its CUDA graph would go on reading the "
            "weights from before sharding. Shard the model without CUDA graphs."
        )
    if not classes:
        return None
    if "TransformerEngineBaseModule" in classes and not hasattr(type(module), "is_fsdp2"):
        return (
            "is from a Transformer Engine older than 2.16, which holds every layer's whole fp8 "
            "weight until backward. Install transformer-engine 2.16 or later."
        )
    if "Sequential" in classes and any(map(_is_operation_with_weights, module.children())):
        return (
            "is a te.ops.Sequential, which keeps the weights of its first forward, so later "
            "gradients would be lost or held whole until backward ends. Put its operations in a "
            "torch.nn.Sequential, or use te.LayerNormLinear or te.LayerNormMLP."
        )
    params = dict(module.named_parameters(recurse=False))
    return _problem_with_weights(module, params) if params else None


def _is_operation_with_weights(module: nn.Module) -> bool:
    fusible = "FusibleOperation" in te_class_names(module)
    return fusible and next(module.parameters(), None) is not None


def _problem_with_weights(module: nn.Module, params: dict[str, nn.Parameter]) -> str | None:
    # TE's modules and those of `te.ops` have different names for the same options.
    state = vars(module)
    if state.get("primary_weights_in_fp8") or state.get("_with_quantized_weight"):
        return (
            "was built under quantized_model_init, so it has no wide weights to make masters of. "
            "Build it outside that context: te.autocast alone runs its matmuls in fp8."
        )
    for name, param in params.items():
        if "GroupedTensor" in te_class_names(param):
            option = "single_grouped_bias" if name == "bias" else "single_grouped_weight"
            return f"has {option}=True, and a GroupedTensor cannot be split by rows. Turn it off."
    for option in ("fuse_wgrad_accumulation", "_accumulate_into_main_grad"):
        if state.get(option):
            return (
                f"has {option.lstrip('_')}=True, so its weight gradient goes to `main_grad`, where "
                "nothing would reduce it. Turn it off: tsharded adds up gradients in fp32 itself."
            )
    store = state.get("wgrad_store")
    if store is not None and store.delay_wgrad_compute():
        return (
            "has delay_wgrad_compute=True, so its weight gradient comes after its unit has been "
            "reduced. Turn it off."
        )
    size = state.get("tp_size") or state.get("tensor_parallel_size") or 1
    if size > 1:
        return (
            f"is tensor-parallel over {size} ranks, but tsharded takes each weight to be whole and "
            "gives every rank the values of rank 0. Build it without tensor parallelism."
        )
    return None
