"""The options of `shard`, checked. Plain Python."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Any

from tsharded._compat.foreign import te_class_names
from tsharded.config.recipes import as_recipe

FORMATS = ("bf16", "fp32", "fp16")
FP8_FORMATS = {"fp8": "tensorwise", "fp8-rowwise": "rowwise", "fp8-blockwise": "blockwise"}
PRECISIONS = (*FORMATS, *FP8_FORMATS)
KERNELS = ("auto", "triton", "torch")
TRANSPORTS = ("auto", "packed", "direct")


def check_choice(option: str, value: object, choices: Collection[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{option}={value!r} is not supported. Use one of: {listed}.")


@dataclass(frozen=True, kw_only=True)
class Precision:
    """Finer control than a format's name gives.

    Attributes:
        compute: The format of gathered weights: "bf16", "fp32" or "fp16".
        master: The format of trainable shards and their gradients: "fp32", or "bf16" for half the
            memory. Train bf16 masters with `tsharded.AdamW`, which loses no small update.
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

    compute: str = "bf16"
    master: str = "fp32"
    cast_inputs: bool = True
    keep_fp32: Iterable[Any] = ()
    fp8: Any = None
    fp8_exclude: Iterable[Any] = ()
    fp8_include: Iterable[Any] = ()

    def __post_init__(self) -> None:
        check_choice("compute", self.compute, FORMATS)
        check_choice("master", self.master, ("fp32", "bf16"))
        if (self.master, self.compute) == ("bf16", "fp16"):
            raise ValueError(
                "master='bf16' does not go with compute='fp16': it would hold fewer digits than "
                "the weights, and GradScaler needs fp32 gradients. Use compute='bf16', or keep "
                "fp32 masters and save memory with AdamW(state='8bit')."
            )
        check_choice("cast_inputs", self.cast_inputs, (True, False))
        if self.fp8 is not None:
            as_recipe(self.fp8)
            if self.compute != "bf16":
                raise ValueError(f"fp8 needs compute='bf16', not {self.compute!r}.")
        for name in ("keep_fp32", "fp8_exclude", "fp8_include"):
            value = getattr(self, name)
            several = isinstance(value, Iterable) and not (
                isinstance(value, str) or callable(value)
            )
            object.__setattr__(self, name, tuple(value) if several else (value,))
            if name != "keep_fp32" and getattr(self, name) and self.fp8 is None:
                raise ValueError(f"{name} needs a recipe. Also pass one, as in fp8='tensorwise'.")


@dataclass(frozen=True)
class Options:
    precision: Precision
    reshard: bool
    transport: str
    kernels: str
    has_weights: bool
    recompute: bool
    offload: bool

    def __post_init__(self) -> None:
        check_choice("reshard", self.reshard, (True, False))
        check_choice("recompute", self.recompute, (True, False))
        check_choice("offload", self.offload, (True, False))
        check_choice("transport", self.transport, TRANSPORTS)
        check_choice("kernels", self.kernels, KERNELS)


def as_precision(value: Any) -> Precision:
    if isinstance(value, Precision):
        return value
    if te_class_names(value):
        return Precision(fp8=value)
    check_choice("precision", value, PRECISIONS)
    return Precision(fp8=FP8_FORMATS[value]) if value in FP8_FORMATS else Precision(compute=value)


def as_seconds(timeout: Any) -> float | None:
    if timeout is None:
        return None
    seconds: Any = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not float(seconds) > 0:
        raise ValueError(
            f"timeout={timeout!r} is not supported. Pass a number of seconds above 0, or a "
            "timedelta."
        )
    return float(seconds)
