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
_MOST_BATCHES = 24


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
    is_language_model = name in LANGUAGE_MODELS
    measures = [comparison.bf16_errors, comparison.fp8_errors][: 1 + is_language_model]
    errors = {measure: [] for measure in measures}
    # Two ways of rounding have independent errors. In one batch, a scalar's can differ twofold by
    # luck, and so can those of a router that sends a token elsewhere. Luck does not last for
    # most of several batches, and a wrong formula does.
    for batch in range(_MOST_BATCHES):
        folder = tmp_path / str(batch)
        _run_unsharded_or_skip(name, folder, batch)
        run_on(
            RANKS,
            run_sharded,
            subject=subject,
            folder=folder,
            batch=batch,
            is_language_model=is_language_model,
        )
        assert not _above(comparison.FP32_TOLERANCE, comparison.fp32_errors(folder))
        comparison.check_export(subject, folder)
        too_far = {}
        for measure, batches in errors.items():
            batches.append(measure(folder))
            if above := _above(comparison.ERROR_FACTOR, comparison.ratios(batches)):
                too_far[measure.__name__] = above
        shutil.rmtree(folder)
        if not too_far:
            break
    record_property("batches", batch + 1)
    assert not too_far


def _run_unsharded_or_skip(name, folder, batch):
    folder.mkdir()
    try:
        run_unsharded(MODELS[name], folder, batch)
    except Exception as error:
        if name in LEFT_OUT:
            pytest.skip(f"{name} is left out: {LEFT_OUT[name]} ({type(error).__name__})")
        raise AssertionError(
            f"{name} fails without tsharded. Give it the settings or inputs that it needs in "
            "language_models.py, or else a reason in LEFT_OUT."
        ) from error


def _above(limit, values):
    return {name: value for name, value in values.items() if value > limit}
