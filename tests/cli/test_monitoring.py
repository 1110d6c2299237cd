"""What `tsharded train` logs and draws, and its replicas."""

import io
from importlib.util import find_spec
from unittest import mock

import pytest
import torch.distributed as dist

from tests.cli.reference import plain_run
from tests.cli.runs import after_step, metric, refusal, run, saved, with_stats_as_on_a_cpu
from tests.hsdp.support import counting_averages
from tsharded.cli.train.step_runner import StepRunner


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"{package} is not installed")


@needs("matplotlib")
@pytest.mark.ranks(2)
def test_stats_are_logged_and_the_run_is_drawn(llama, data, tmp_path):
    with mock.patch("tsharded.cli.train.loop._STATS_IN_A_RUN", 2), with_stats_as_on_a_cpu():
        run(llama, data, tmp_path, "--steps", 5, draw=True)
    stats = metric(tmp_path, "stats")
    assert [each is not None for each in stats] == [False, False, True, False, True]
    assert stats[2]["bytes_sent"] / 3 == stats[4]["bytes_sent"] / 2 > 0
    memory = stats[4]["memory_bytes"]
    assert memory["optimizer"] == pytest.approx(2 * memory["shards"], rel=0.01)
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@needs("matplotlib")
def test_the_picture_has_the_records_and_takes_its_title_as_text():
    from tsharded.cli.train.plot import figure_of

    records = [
        {"step": n, "loss": loss, "grad_norm": loss} for n, loss in [(1, 3), (2, None), (3, 2)]
    ]
    figure = figure_of("$\\nonsense_$ \udcff\n", records, [1])
    figure.savefig(io.BytesIO(), dpi=20)
    assert figure.get_suptitle() == "$\\nonsense_$ ??"
    loss = figure.axes[0]
    assert loss.lines[0].get_xydata().tolist() == [[1, 3], [3, 2]]
    assert loss.get_legend_handles_labels()[1] == ["training", "skipped", "rolled back to"]


@needs("tensorboard")
@pytest.mark.ranks(1)
def test_tensorboard_has_each_step_once_after_going_back(llama, data, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with with_stats_as_on_a_cpu():
        run(llama, data, tmp_path, "--tensorboard", "--save-every", 2, "--steps", 3)
        (tmp_path / "checkpoints/step-3").rename(tmp_path / "gone")
        run(llama, data, tmp_path, "--tensorboard", "--resume")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(
        metric(tmp_path, "loss")
    )
    assert [event.step for event in events.Scalars("stats/memory_bytes/shards")] == [1, 2, 3, 4]


@pytest.mark.ranks(4)
def test_replicas_average_once_a_step_and_stop_when_they_drift(llama, data, tmp_path):
    options = ["--shard-size", 2, "--batch-size", 8, "--accumulate", 2, "--save-every", 1]
    take_step = StepRunner.take_step

    def faulty(runner):
        values = take_step(runner)
        if runner.step == 3 and dist.get_rank() == 2:
            runner.model.model.norm.weight.detach().to_local()[0] += 1e-6
        return values

    with mock.patch.object(StepRunner, "take_step", faulty), counting_averages() as averages:
        message = refusal(llama, data, tmp_path, *options)
    assert "at step 3 the replicas hold different values of 'model.norm.weight'" in message
    assert averages.call_count == 3 * 2  # Steps, and units.
    assert saved(tmp_path) == ["step-1", "step-2"]
    expected = plain_run(llama, data, [1] * 3, batch=8)[1]["loss"]
    assert metric(tmp_path, "loss") == pytest.approx(expected, abs=1e-5)


@pytest.mark.ranks(1)
def test_only_the_torchrun_that_began_a_run_resumes_it_unasked(llama, data, tmp_path):
    def started_by(name, number):
        (logs := tmp_path / name / f"attempt_{number}").mkdir(parents=True)
        return mock.patch.dict("os.environ", TORCHELASTIC_ERROR_FILE=str(logs / "error.json"))

    out = tmp_path / "out"
    with started_by("ours", 0), after_step(1):
        run(llama, data, out, code=143)
    with started_by("another", 1):
        assert "holds another run" in refusal(llama, data, out)
    with started_by("ours", 1):
        assert "Resuming from step 1" in run(llama, data, out)
