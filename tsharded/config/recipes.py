"""The fp8 recipes: how matrices are quantized and multiplied, and on which GPUs. Plain Python."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal, Protocol

from tsharded._compat.foreign import te_class_names

RecipeName = Literal["tensorwise", "rowwise", "blockwise"]

# The rows and columns of a matrix that share one scale, where 0 stands for all of them. These are
# the values of the kernels' `ScaleGranularity`, which cannot be imported without torch.
Granularity = tuple[int, int]

# Transformer Engine (TE) sets no floor under an amax. This one only keeps the scale of an all-zero
# tensor finite.
_LEAST_AMAX_FLOOR = 1e-30


class Gemm(Enum):
    """The kinds of fp8 matmul that cuBLAS has, by the scales that they apply."""

    TENSOR_SCALES = auto()
    ROW_SCALES = auto()
    BLOCK_SCALES = auto()


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that differs between kinds of fp8. Weights and inputs are always e4m3.

    The fields that are left out of `repr` follow from the name. The others may come from TE.
    """

    name: str
    # Of a weight as [outputs, inputs], and of inputs and gradients as [tokens, features].
    weight_granularity: Granularity = field(repr=False)
    activation_granularity: Granularity = field(repr=False)
    gemm: Gemm = field(repr=False)
    # The GEMM runs from the least compute capability up to, but not on, the limit.
    least_capability: float = field(default=8.9, repr=False)
    capability_limit: float = field(default=float("inf"), repr=False)
    least_cuda: tuple[int, int] = field(default=(0, 0), repr=False)

    e5m2_gradients: bool = False
    power_of_two: bool = True  # Whether scales are rounded down to a power of two.
    amax_floor: float = 1e-12  # A smaller amax, or largest magnitude, counts as this.
    fast_accumulation: bool = True  # Whether forward adds up at the tensor cores' own precision.


TENSORWISE = Recipe(
    name="tensorwise",
    weight_granularity=(0, 0),
    activation_granularity=(0, 0),
    gemm=Gemm.TENSOR_SCALES,
    e5m2_gradients=True,
    power_of_two=False,
)
ROWWISE = Recipe(
    name="rowwise",
    weight_granularity=(1, 0),
    activation_granularity=(1, 0),
    gemm=Gemm.ROW_SCALES,
)
BLOCKWISE = Recipe(
    name="blockwise",
    weight_granularity=(128, 128),
    activation_granularity=(1, 128),
    gemm=Gemm.BLOCK_SCALES,
    least_capability=9.0,
    capability_limit=10.0,
    least_cuda=(12, 9),
    amax_floor=_LEAST_AMAX_FLOOR,
    fast_accumulation=False,
)
RECIPES = {recipe.name: recipe for recipe in (TENSORWISE, ROWWISE, BLOCKWISE)}


class TeRecipe(Protocol):
    """One of TE's recipe objects, such as `Float8CurrentScaling()`."""

    @property
    def fp8_format(self) -> Enum: ...


def as_recipe(value: object) -> Recipe:
    """Return the recipe for a name or for one of TE's recipe objects, or raise ValueError."""
    if isinstance(value, str) and value in RECIPES:
        return RECIPES[value]
    te_classes = te_class_names(value)
    if "Float8BlockScaling" in te_classes:
        return _from_te(value, BLOCKWISE)
    if "Float8CurrentScaling" in te_classes:
        return _from_te(value, TENSORWISE)

    shown = f"a {type(value).__name__}" if te_classes else repr(value)
    message = (
        f"{shown} is not a supported fp8 recipe. Use one of {', '.join(map(repr, RECIPES))}, or "
        "Transformer Engine's Float8CurrentScaling() or Float8BlockScaling()."
    )
    if "Recipe" in te_classes:
        message += " TE's other recipes need TE's modules, under its own autocast."
    raise ValueError(message)


def _from_te(te_recipe: Any, base: Recipe) -> Recipe:
    """Return `base` with the settings of TE's recipe of the same kind."""
    unsupported = _unsupported_settings(te_recipe, base)
    if unsupported:
        raise ValueError(
            f"this {type(te_recipe).__name__} has {' and '.join(unsupported)}, which tsharded's "
            "fp8 layers lack. Use TE's default there, or TE's modules under its own autocast."
        )
    quantization = te_recipe.fp8_quant_fwd_inp
    precise_forward = te_recipe.fp8_gemm_fprop.use_split_accumulator
    return replace(
        base,
        e5m2_gradients=te_recipe.fp8_format.name == "HYBRID",
        power_of_two=quantization.power_2_scale,
        amax_floor=max(quantization.amax_epsilon, _LEAST_AMAX_FLOOR),
        fast_accumulation=base.fast_accumulation and not precise_forward,
    )


def _unsupported_settings(te_recipe: Any, base: Recipe) -> list[str]:
    """Describe each setting of TE's recipe that a `Recipe` cannot express."""
    required: dict[str, object] = {"fp8_dpa": False, "fp8_mha": False, "backward_override": None}
    formats = ["E4M3", "HYBRID"]
    if base is BLOCKWISE:
        required.update(x_block_scaling_dim=1, w_block_scaling_dim=2, grad_block_scaling_dim=1)
        formats = ["E4M3"]  # torch's blockwise matmul takes nothing else.

    unsupported = []
    for name, expected in required.items():
        value = getattr(te_recipe, name, expected)
        if value != expected:
            unsupported.append(f"{name}={value!r}")
    if te_recipe.fp8_format.name not in formats:
        unsupported.append(f"fp8_format=Format.{te_recipe.fp8_format.name}")
    quantizations = (
        te_recipe.fp8_quant_fwd_inp,
        te_recipe.fp8_quant_fwd_weight,
        te_recipe.fp8_quant_bwd_grad,
    )
    if len({(each.power_2_scale, each.amax_epsilon) for each in quantizations}) > 1:
        unsupported.append("different QParams for inputs, weights and gradients")
    backward_gemms = (te_recipe.fp8_gemm_dgrad, te_recipe.fp8_gemm_wgrad)
    if not all(gemm.use_split_accumulator for gemm in backward_gemms):
        unsupported.append("use_split_accumulator=False in backward")
    return unsupported
