"""Plans in which neighbouring GPUs share each sequence."""

from dataclasses import asdict
from unittest import mock

import pytest

import tsharded
from perf.llamas import llama
from tsharded.planning.sim import simulator
from tsharded.planning.sim.timeline import Timeline

pytestmark = pytest.mark.cpu


def test_llama_3_8b_fits_131072_tokens_on_8_gpus_and_its_exchanges_are_counted():
    options = {"world_size": 8, "recompute": True, "fuse_loss": True}
    split = tsharded.plan(llama("8B"), seq_len=131_072, context_parallel=8, **options)
    assert (split.fits, split.host_bytes, split.batch_size) == (True, 0, 1)
    assert f"{131_072 / 8 / split.step_seconds:,.0f}" in repr(split)

    plain = tsharded.plan(llama("8B"), seq_len=16_384, **options)
    one_width = 16_384 * 4096 * 2
    # q, k, v and the output are 2.5 widths, and go in forward, recomputation and backward. The
    # last block's output goes to all seven neighbours, and its gradient comes back. So do the
    # gradients of the loss's input and of the first block's.
    exchanged = 32 * 3 * 2.5 * one_width * 7 / 8 + 4 * 7 * one_width
    assert split.sent_bytes - plain.sent_bytes == pytest.approx(exchanged, rel=1e-4)


@pytest.mark.slow
def test_skipping_blocks_changes_no_figure():
    config = llama("8B")
    config.num_hidden_layers = 9
    options = {"world_size": 8, "seq_len": 9001, "context_parallel": 4, "fuse_loss": True}
    with mock.patch.object(
        Timeline, "repeat", autospec=True, side_effect=Timeline.repeat
    ) as repeat:
        short = asdict(tsharded.plan(config, **options))
    assert repeat.called
    with mock.patch.object(simulator, "find_repeated_blocks", return_value=[]):
        whole = asdict(tsharded.plan(config, **options))
    for name in ("step_seconds", "exposed_share", "sent_bytes"):
        assert short.pop(name) == pytest.approx(whole.pop(name), rel=1e-3)
    assert short == whole


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"replicas": 4}, "does not divide the 2 ranks"), ({"tensor": 2}, "does not go with tensor")],
)
def test_layouts_that_cannot_be_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        tsharded.plan(llama("8B"), world_size=8, seq_len=64, context_parallel=4, **options)
