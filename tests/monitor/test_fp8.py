"""The fp8 figures beside a plain quantization of the whole tensors."""

import json

import pytest
import torch
import torch.distributed as dist

import tsharded
from tests.fp8.support import RECIPES, in_fp8, linear, needs_fp8
from tests.pool import DEVICE

INPUTS, OUTPUTS, TOKENS = 32, 144, 10


def spread_out(rows, columns, seed):
    """Values over so many powers of ten that some underflow, and a column of zeros."""
    source = torch.Generator().manual_seed(seed)
    values = torch.randn(rows, columns, generator=source)
    values *= 10 ** -(12 * torch.rand(rows, columns, generator=source))
    values[:, 3] = 0
    return values.bfloat16().float()


def expected(parts, recipe, dtype=torch.float8_e4m3fn):
    """Each of `parts` has a scale of its own."""
    top = torch.finfo(dtype).max
    scales = [top / part.abs().max() for part in parts]
    if recipe != "fp8":
        scales = [scale.log2().floor().exp2() for scale in scales]
    scaled = torch.cat([(p * s)[p != 0] for p, s in zip(parts, scales, strict=True)])
    codes = scaled.clamp(-top, top).to(dtype).float().abs()
    assert (codes == 0).any()
    shares = {"underflow": (codes == 0).float().mean(), "saturated": (codes == top).float().mean()}
    figures = {"scale_min": min(scales), "scale_max": max(scales)} | shares
    return pytest.approx({name: float(value) for name, value in figures.items()}, rel=1e-5)


@needs_fp8
@pytest.mark.ranks(2)
@pytest.mark.parametrize("recipe", RECIPES)
def test_figures_cover_all_ranks_and_are_sampled_once_after_a_call(recipe):
    model = torch.nn.Sequential(linear(INPUTS, OUTPUTS))
    model[0].weight.data = (weight := spread_out(OUTPUTS, INPUTS, 0)).clone()
    precision = tsharded.Precision(fp8=recipe[4:] or "tensorwise", fp8_include="0")
    in_fp8(model, precision, offload=recipe == "fp8-rowwise")
    xs = [spread_out(TOKENS, INPUTS, 1 + rank) for rank in range(2)]
    grads = [spread_out(TOKENS, OUTPUTS, 3 + rank) for rank in range(2)]

    def step(gain=1):
        x = (gain * xs[dist.get_rank()]).to(DEVICE).requires_grad_()
        model(x).backward(grads[dist.get_rank()].to(DEVICE, torch.bfloat16))

    step()
    first = tsharded.stats(model)["fp8"]["0"]
    assert (first["input"], first["gradient"]) == (None, None)
    step()
    step(gain=100)
    layer = tsharded.stats(model)["fp8"]["0"]
    parts = {"fp8": [weight], "fp8-rowwise": list(weight), "fp8-blockwise": weight.split(128)}
    assert layer["weight"] == first["weight"] == expected(parts[recipe], recipe)
    assert layer["input"] == expected(xs if recipe == "fp8" else list(torch.cat(xs)), recipe)
    if recipe == "fp8":
        assert layer["gradient"] == expected(grads, recipe, torch.float8_e5m2)
    else:
        assert 0 < layer["gradient"]["underflow"] < 1

    step(gain=torch.nan)
    stats = tsharded.stats(model)
    json.dumps(stats, allow_nan=False)
    assert tsharded.stats(model)["fp8"]["0"]["input"] is None
