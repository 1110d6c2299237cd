"""The options of `shard`, checked. Plain Python."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Any, Literal, get_args

from tsharded._compat.foreign import te_class_names
from tsharded.config.compatibility import check_master
from tsharded.config.recipes import RecipeName, TeRecipe, as_recipe

ComputeFormat = Literal["bf16", "fp32", "fp16"]
MasterFormat = Literal["fp32", "bf16"]
FrozenFormat = Literal["nf4"]
PrecisionName = Literal[ComputeFormat, "fp8", "fp8-rowwise", "fp8-blockwise"]
Kernels = Literal["auto", "triton", "torch"]
Transport = Literal["auto", "packed", "direct"]

FORMATS: tuple[ComputeFormat, ...] = get_args(ComputeFormat)
PRECISIONS: tuple[PrecisionName, ...] = get_args(PrecisionName)
KERNELS: tuple[Kernels, ...] = get_args(Kernels)
TRANSPORTS: tuple[Transport, ...] = get_args(Transport)
FP8_FORMATS: dict[PrecisionName, RecipeName] = {
    "fp8": "tensorwise",
    "fp8-rowwise": "rowwise",
    "fp8-blockwise": "blockwise",
}


def check_choice(option: str, value: object, choices: Collection[object]) -> None:
    """Raise ValueError unless `value` is one of `choices`. Types count, so 1 is not True."""
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{option}={value!r} is not supported. Use one of: {listed}.")


def check_count(option: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{option}={value!r} is not supported. Pass a number of ranks, from 1.")


@dataclass(frozen=True, kw_only=True)
class Precision:
    """Finer control than a format's name gives.

    Attributes:
        compute: The format of gathered weights: "bf16", "fp32" or "fp16".
        master: The format of trainable shards and their gradients: "fp32", or "bf16" for half the
            memory. Train bf16 masters with `tsharded.AdamW`, which loses no small update.
        frozen: "nf4" holds and gathers the frozen weights of linear layers in 4 bits, as in QLoRA.
            The output head, routers and those in `keep_fp32` stay as they are.
        cast_inputs: Whether inputs are moved to the GPU, and an operator that gets floats of
            several dtypes, such as a matmul of fp32 data and a bf16 weight, has them converted.
        keep_fp32: Modules, module classes or patterns of paths, such as "*.gate". Their parameters
            are gathered in fp32, as are those that the model itself declares.
        fp8: The recipe of linear layers: "tensorwise", "rowwise", "blockwise", or Transformer
            Engine's `Float8CurrentScaling()` or `Float8BlockScaling()`. All else is in bf16.
        fp8_exclude: Modules, module classes or patterns of paths, such as "*.down_proj". The
            layers in them stay in bf16.
        fp8_include: The same, for layers that stay in bf16 only by default, such as the output
            head. `fp8_exclude` comes first.
    """

    compute: ComputeFormat = "bf16"
    master: MasterFormat = "fp32"
    frozen: FrozenFormat | None = None
    cast_inputs: bool = True
    keep_fp32: Iterable[Any] = ()
    fp8: RecipeName | TeRecipe | None = None
    fp8_exclude: Iterable[Any] = ()
    fp8_include: Iterable[Any] = ()

    def __post_init__(self) -> None:
        check_choice("compute", self.compute, FORMATS)
        check_choice("master", self.master, get_args(MasterFormat))
        check_master(self.master, self.compute)
        check_choice("frozen", self.frozen, (None, *get_args(FrozenFormat)))
        check_choice("cast_inputs", self.cast_inputs, (True, False))
        if self.fp8 is not None:
            as_recipe(self.fp8)  # It raises for a recipe that is not supported.
            if self.compute != "bf16":
                raise ValueError(f"fp8 needs compute='bf16', not {self.compute!r}.")
        for name in ("keep_fp32", "fp8_exclude", "fp8_include"):
            object.__setattr__(self, name, _as_selectors(getattr(self, name)))
        for name in ("fp8_exclude", "fp8_include"):
            if getattr(self, name) and self.fp8 is None:
                raise ValueError(f"{name} needs a recipe. Also pass one, as in fp8='tensorwise'.")


def _as_selectors(value: object) -> tuple[object, ...]:
    """Make a tuple of one selector or several. A string or an `nn.Sequential` is only one."""
    if isinstance(value, Iterable) and not isinstance(value, str) and not callable(value):
        return tuple(value)
    return (value,)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of one call of `shard` that are plain values."""

    precision: Precision
    reshard: bool
    transport: Transport
    kernels: Kernels
    has_weights: bool  # Whether `weights` was given.
    recompute: bool
    offload: bool
    fuse: bool
    fuse_loss: bool
    expert_parallel: int
    context_parallel: int

    def __post_init__(self) -> None:
        check_choice("reshard", self.reshard, (True, False))
        check_choice("recompute", self.recompute, (True, False))
        check_choice("offload", self.offload, (True, False))
        check_choice("fuse", self.fuse, (True, False))
        check_choice("fuse_loss", self.fuse_loss, (True, False))
        check_count("expert_parallel", self.expert_parallel)
        check_count("context_parallel", self.context_parallel)
        check_choice("transport", self.transport, TRANSPORTS)
        check_choice("kernels", self.kernels, KERNELS)


def as_precision(value: Any) -> Precision:
    """Return the `Precision` for anything that `shard` takes as its `precision`."""
    if isinstance(value, Precision):
        return value
    if te_class_names(value):
        return Precision(fp8=value)
    check_choice("precision", value, PRECISIONS)
    if value in FP8_FORMATS:
        return Precision(fp8=FP8_FORMATS[value])
    return Precision(compute=value)


def as_seconds(timeout: object) -> float | None:
    """Check the `timeout` of `shard`, and return it in seconds."""
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, Real) and not isinstance(seconds, bool) and float(seconds) > 0:
        return float(seconds)
    raise ValueError(
        f"timeout={timeout!r} is not supported. Pass a number of seconds above 0, or a timedelta."
    )
