"""What torch.compile traces for fp8 experts: torch's own operators around the fp8 matmuls.

transformers' code would do for other experts, but would multiply these by dequantized weights.
"""

from typing import Any

from torch import Tensor

from tsharded.experts.routing import Sorting, sort_by_expert
from tsharded.fp8.experts_ops import grouped_linear
from tsharded.fp8.weight import Fp8Weight
from tsharded.interop import _experts
from tsharded_kernels.experts.permute import combine_rows_twin, spread_tokens_twin
from tsharded_kernels.registry import KERNEL_SETS


def is_in_fp8(module: Any) -> bool:
    """Whether the weights that a module of experts holds now are fp8 ones."""
    return all(
        isinstance(getattr(module, names.weight), Fp8Weight)
        for names in _experts.projections_of(module)
    )


def traced_experts(
    module: Any, tokens: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor | None:
    """Return the experts' output, or None if transformers must compute it."""
    if not is_in_fp8(module) or top_k_index.numel() == 0:
        return None
    first, second = _experts.projections_of(module)
    experts = getattr(module, first.weight).shape[0]
    sorting = sort_by_expert(top_k_index, experts, KERNEL_SETS["torch"])
    hidden = _project(spread_tokens_twin(tokens, sorting, None), module, first, sorting)
    rows = _project(_experts.apply_gate(module, hidden), module, second, sorting)
    rows = _experts.apply_post_norm(module, rows, sorting.experts)
    return combine_rows_twin(rows, sorting, top_k_weights).to(tokens.dtype)


def _project(rows: Tensor, module: Any, names: _experts.Names, sorting: Sorting) -> Tensor:
    output = grouped_linear(rows, getattr(module, names.weight), sorting.ends)
    if names.bias is None:
        return output
    return output + getattr(module, names.bias)[sorting.experts].to(output.dtype)
