"""The rules by which a sharded run agrees with the unsharded ones."""

import statistics

import torch
from safetensors.torch import load_file

from tests.architectures.runs import RANKS

FP32_TOLERANCE = 1e-4
ERROR_FACTOR = 2
# A gradient that is zero on paper, as that of a key's bias is, holds nothing but rounding errors.
# So a tensor's elements count as at least this large, relative to those of the whole model.
_SMALLEST_SCALE = 1e-3


def fp32_errors(folder):
    """For each parameter, its gradient's distance from the unsharded one, relative to that."""
    return _errors(_sharded(folder, "fp32"), load_file(folder / "unsharded-fp32"))


def bf16_errors(folder):
    """Each gradient's distance from fp32: by default, and in the model's own bf16 mode."""
    exact = load_file(folder / "unsharded-fp32")
    theirs = load_file(folder / "unsharded-bf16")
    return _errors(_sharded(folder, "default"), exact), _errors(theirs, exact)


def fp8_errors(folder):
    """Each gradient's distance from fp32 in fp8: with fused blocks and loss, and without."""
    exact = load_file(folder / "unsharded-fp32")
    return [_errors(_sharded(folder, run), exact) for run in ("fp8", "unfused fp8")]


def ratios(batches):
    """For each parameter, our error over the yardstick's, each the median over some batches.

    Where the yardstick is nearer for a tensor than for the median one, which is luck in a small
    tensor, the median counts.
    """
    ours, theirs = (
        {name: statistics.median(errors[name] for errors in side) for name in side[0]}
        for side in zip(*batches, strict=True)
    )
    median = torch.tensor([error for error in theirs.values() if error]).median().item()
    return {name: error / max(theirs[name], median) for name, error in ours.items()}


def _sharded(folder, run):
    ranks = [load_file(folder / f"sharded-{run}-{rank}") for rank in range(RANKS)]
    return {
        name: torch.cat([shards[name] for shards in ranks]) if first.ndim else first
        for name, first in ranks[0].items()
    }


def _errors(actual, expected):
    assert actual.keys() == expected.keys(), f"only one has {actual.keys() ^ expected.keys()}"
    floor = _SMALLEST_SCALE * _size(torch.cat([each.flatten() for each in expected.values()]))
    errors = {}
    for name, exact in expected.items():
        assert actual[name].shape == exact.shape, name
        assert actual[name].isfinite().all(), f"the gradient of {name} is not finite"
        errors[name] = _size(actual[name] - exact) / max(_size(exact), floor)
    return errors


def _size(tensor):
    """The root mean square."""
    return tensor.double().square().mean().sqrt().item() if tensor.numel() else 0.0


def check_export(subject, folder):
    """The files hold what `save_pretrained` wrote, and `from_pretrained` opens the same model."""
    saved, exported = folder / "saved", folder / "exported"
    _assert_identical(_stored(exported), _stored(saved))
    _assert_identical(
        *(subject.open(each, torch.float32).state_dict() for each in (exported, saved))
    )


def _stored(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def _assert_identical(actual, expected):
    assert actual.keys() == expected.keys(), f"only one has {actual.keys() ^ expected.keys()}"
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
