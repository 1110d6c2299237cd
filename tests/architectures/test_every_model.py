"""Every causal language model of transformers, and a sample of other models, at a tiny size.

Each is saved, loaded by rows on two ranks, compared with the unsharded model and exported.
Language models run with the fused loss, and in fp8 too.
`pytest -rs` lists those that are left out, with the reasons.
"""

import shutil

import pytest
import torch

from tests.architectures import comparison
from tests.architectures.language_models import LANGUAGE_MODELS, LEFT_OUT
from tests.architectures.other_models import OTHER_MODELS
from tests.architectures.runs import RANKS, run_sharded, run_unsharded

pytestmark = [pytest.mark.slow, pytest.mark.cpu]

MODELS = LANGUAGE_MODELS | OTHER_MODELS


@pytest.fixture(autouse=True)
def _one_thread():
    """As on the ranks. In bf16, a CPU's norm sums its weight's gradient in one part a thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_at_least_150_language_models_take_part():
    assert len(LANGUAGE_MODELS.keys() - LEFT_OUT.keys()) >= 150


@pytest.mark.parametrize("name", MODELS)
def test_a_model_loads_trains_and_exports_as_it_does_unsharded(
    name, tmp_path, run_on, record_property
):
    subject = MODELS[name]
    try:
        run_unsharded(subject, tmp_path)
    except Exception as error:
        if name in LEFT_OUT:
            pytest.skip(f"{name} is left out: {LEFT_OUT[name]} ({type(error).__name__})")
        raise AssertionError(
            f"{name} fails without tsharded. Give it the settings or inputs that it needs in "
            "language_models.py, or else a reason in LEFT_OUT."
        ) from error

    is_language_model = name in LANGUAGE_MODELS
    run_on(
        RANKS, run_sharded, subject=subject, folder=tmp_path, is_language_model=is_language_model
    )
    errors = comparison.fp32_errors(tmp_path)
    ratios = comparison.bf16_ratios(tmp_path)
    record_property("fp32 error", max(errors.values()))
    record_property("bf16 ratio", max(ratios.values()))
    assert not _above(comparison.FP32_TOLERANCE, errors)
    comparison.check_export(subject, tmp_path)
    assert not _above(comparison.BF16_FACTOR, ratios)
    if is_language_model:
        assert not _above(comparison.BF16_FACTOR, comparison.fp8_ratios(tmp_path))
    shutil.rmtree(tmp_path)


def _above(limit, values):
    return {name: value for name, value in values.items() if value > limit}
