"""GPUs by their figures. docs/plan.md gives the sources."""

import math
import re
from dataclasses import dataclass, fields, replace

from tsharded.config.compatibility import check_fp8, native_16_bit_format
from tsharded.config.options import Precision
from tsharded.config.recipes import as_recipe

MIB = 1 << 20
GIB = 1 << 30


@dataclass(frozen=True)
class GpuSpec:
    """Rates are the maker's peaks, without sparsity. Those of links are for one direction."""

    name: str
    memory: float  # GiB, as the driver reports it.
    tflops: float  # Of 16-bit matmuls.
    bandwidth: float  # Of memory, in GB/s.
    capability: float = 8.0
    link: float = 32  # To the GPUs of its node, in GB/s.
    network: float = 12.5  # To other nodes, in GB/s for each GPU.
    host: float = 32  # To host memory, in GB/s.
    fp32: float = 0  # TFLOPS without tensor cores. Zero stands for a sixteenth of `tflops`.

    @property
    def precision(self) -> str:
        """The precision that a run on this GPU uses by default."""
        return native_16_bit_format(self.capability)

    def holds(self, size: float) -> bool:
        return size <= self.memory * GIB

    def flops(self, itemsize: int) -> float:
        """The peak FLOPs a second, in a matmul whose elements have `itemsize` bytes."""
        if itemsize > 2:
            return 1e12 * (self.fp32 or self.tflops / 16)
        return 1e12 * self.tflops * 2 / itemsize

    def check(self, precision: Precision) -> None:
        """Raises ValueError if this GPU has no tensor cores for `precision`."""
        if precision.fp8 is not None:
            check_fp8(as_recipe(precision.fp8), self.name, self.capability)
        if precision.compute == "bf16" and native_16_bit_format(self.capability) != "bf16":
            raise ValueError(
                f"bf16 needs compute capability 8.0, and the {self.name} has compute capability "
                f"{self.capability}. Use fp16."
            )


# A name without a size means the first GPU that it matches.
GPUS = (
    GpuSpec("T4", 15, 65, 300, 7.5, link=16, host=16, fp32=8.1),
    GpuSpec("V100-16GB", 16, 125, 900, 7.0, link=150, host=16, fp32=15.7),
    GpuSpec("V100-32GB", 32, 125, 900, 7.0, link=150, host=16, fp32=15.7),
    GpuSpec("A100-80GB", 80, 312, 2000, 8.0, link=300, network=25, fp32=19.5),
    GpuSpec("A100-40GB", 40, 312, 1600, 8.0, link=300, network=25, fp32=19.5),
    GpuSpec("L40S-48GB", 44.99, 362, 864, 8.9, fp32=91.6),
    GpuSpec("RTX-4090", 23.99, 165, 1000, 8.9, fp32=82.6),
    GpuSpec("H100-80GB", 79.65, 989, 3350, 9.0, link=450, network=50, host=64, fp32=67),
    GpuSpec("H200-141GB", 140.4, 989, 4800, 9.0, link=450, network=50, host=64, fp32=67),
    GpuSpec("B200-180GB", 179.06, 2250, 8000, 10.0, link=900, network=50, host=64, fp32=80),
)

_FIGURES = [field.name for field in fields(GpuSpec)][1:]
_NEEDED = _FIGURES[:3]
# What does not tell one GPU from another in a name such as "NVIDIA H100 80GB HBM3".
_NOISE = re.compile(r"nvidia|tesla|geforce|rtx|sxm\d?(?!\d)|sxm|hbm\de?|gi?b?\b|[\W_]")
_BY_FIGURES = "give its figures, as in 'memory=24,tflops=121,bandwidth=300,capability=8.9'"


def find_gpu(text: str) -> GpuSpec:
    """Parse a GPU's name, its figures, or a name followed by the figures that differ."""
    if not isinstance(text, str):
        raise TypeError(f"gpu takes a string, not {text!r}. Name a card, or {_BY_FIGURES}.")
    parts = [part.strip() for part in text.split(",")]
    name = "" if "=" in parts[0] else parts.pop(0)
    figures = dict(map(_parse_figure, parts))
    if name:
        spec = _named(name)
        return replace(spec, name=f"modified {spec.name}", **figures) if figures else spec
    missing = [figure for figure in _NEEDED if figure not in figures]
    if missing:
        raise ValueError(f"the GPU {text!r} lacks {', '.join(missing)}. Name it, or {_BY_FIGURES}.")
    return GpuSpec("custom GPU", **figures)


def _named(name: str) -> GpuSpec:
    wanted = _NOISE.sub("", name.lower())
    for spec in GPUS:
        with_size = spec.name.lower()
        without_size = re.sub(r"-\d+gb", "", with_size)
        if wanted in (_NOISE.sub("", with_size), _NOISE.sub("", without_size)):
            return spec
    known = ", ".join(spec.name for spec in GPUS)
    raise ValueError(f"the GPU {name!r} is not known. Use one of {known}, or {_BY_FIGURES}.")


def _parse_figure(part: str) -> tuple[str, float]:
    key, _, text = (side.strip().lower() for side in part.partition("="))
    if key not in _FIGURES:
        raise ValueError(f"a GPU has no figure {key!r}. Use some of: {', '.join(_FIGURES)}.")
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError(f"the GPU's {key} must be a number above 0, not {text!r}.")
    return key, value
