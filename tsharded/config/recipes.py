"""The fp8 recipes, by name or from Transformer Engine's objects. Plain Python."""

from dataclasses import dataclass
from typing import Any, Literal

from tsharded._compat.foreign import te_class_names

# TE sets no floor under an amax. This one only keeps the scale of an all-zero tensor finite.
_LEAST_FLOOR = 1e-30


@dataclass(frozen=True)
class Recipe:
    """Weights and activations are always e4m3."""

    scaling: Literal["tensorwise", "rowwise", "blockwise"]
    e5m2_gradients: bool = False
    power_of_two: bool = True  # Whether scales are rounded down to one.
    floor: float = 1e-12  # A smaller amax counts as this.
    fast_forward: bool = True  # Whether forward adds up at the tensor cores' own precision.


RECIPES = {
    "tensorwise": Recipe("tensorwise", e5m2_gradients=True, power_of_two=False),
    "rowwise": Recipe("rowwise"),
    "blockwise": Recipe("blockwise", floor=_LEAST_FLOOR, fast_forward=False),
}


def as_recipe(value: object) -> Recipe:
    if isinstance(value, str) and value in RECIPES:
        return RECIPES[value]
    if names := te_class_names(value) & {"Float8CurrentScaling", "Float8BlockScaling"}:
        return _from_te(value, blockwise="Float8BlockScaling" in names)
    shown = f"a {type(value).__name__}" if te_class_names(value) else repr(value)
    others = " TE's other recipes need TE's modules, under its own autocast."
    raise ValueError(
        f"{shown} is not a supported fp8 recipe. Use one of {', '.join(map(repr, RECIPES))}, or "
        "Transformer Engine's Float8CurrentScaling() or Float8BlockScaling()."
        + (others if "Recipe" in te_class_names(value) else "")
    )


def _from_te(recipe: Any, blockwise: bool) -> Recipe:
    fixed: dict[str, object] = {"fp8_dpa": False, "fp8_mha": False, "backward_override": None}
    if blockwise:
        fixed |= {"x_block_scaling_dim": 1, "w_block_scaling_dim": 2, "grad_block_scaling_dim": 1}
    problems = [
        f"{name}={value!r}"
        for name, default in fixed.items()
        if (value := getattr(recipe, name, default)) != default
    ]
    # torch's blockwise matmul takes e4m3 only.
    if (format_ := recipe.fp8_format.name) not in (("E4M3",) if blockwise else ("E4M3", "HYBRID")):
        problems.append(f"fp8_format=Format.{format_}")
    tensors = (recipe.fp8_quant_fwd_inp, recipe.fp8_quant_fwd_weight, recipe.fp8_quant_bwd_grad)
    (power_of_two, epsilon), *others = {(q.power_2_scale, q.amax_epsilon) for q in tensors}
    if others:
        problems.append("different QParams for inputs, weights and gradients")
    if not all(mm.use_split_accumulator for mm in (recipe.fp8_gemm_dgrad, recipe.fp8_gemm_wgrad)):
        problems.append("use_split_accumulator=False in backward")
    if problems:
        raise ValueError(
            f"this {type(recipe).__name__} has {' and '.join(problems)}, which tsharded's fp8 "
            "layers lack. Use TE's default there, or TE's modules under its own autocast."
        )
    return Recipe(
        "blockwise" if blockwise else "tensorwise",
        e5m2_gradients=format_ == "HYBRID",
        power_of_two=power_of_two,
        floor=max(epsilon, _LEAST_FLOOR),
        fast_forward=not (blockwise or recipe.fp8_gemm_fprop.use_split_accumulator),
    )
