"""What a training run needs, checked before any weights are loaded."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tsharded.cli.data.sampler import TokenDataset
from tsharded.cli.data.token_file import TokenFile, find_token_file, survey, write_token_file
from tsharded.cli.errors import UserError, loading, say, writing
from tsharded.cli.train.model import describe_model
from tsharded.cli.train.options import TrainOptions
from tsharded.cli.train.resume import announced_changes, check_same, settings_of
from tsharded.cli.train.run_dir import RunDir


@dataclass(frozen=True)
class PreparedRun:
    options: TrainOptions
    dir: RunDir
    settings: dict[str, Any]  # What a resumed run must share with this one.
    tokenizer: Any
    dataset: TokenDataset
    held_out: TokenDataset | None
    exported: int  # The step whose model is in the folder, or 0.
    rollbacks: list[dict[str, Any]]  # Those of earlier starts.

    @property
    def token_files(self) -> list[TokenFile]:
        datasets = (self.dataset, self.held_out)
        return [dataset.file for dataset in datasets if dataset is not None]


@contextmanager
def prepare_run(
    options: TrainOptions, launchers: Sequence[str] = ()
) -> Iterator[PreparedRun | None]:
    """Claim the run's folder, and tokenize the data into it. Yields None if the run is over.

    One process does this for all ranks. If one of the `launchers` has started the run before, this
    is its restart, and resumes.
    """
    _check_options(options)
    name = re.sub(r"[^\w.-]+", "-", Path(options.model).name)
    if options.out:
        run_dir = RunDir(options.out)
        earlier = [run_dir]
    else:
        run_dir = RunDir(Path("runs") / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        earlier = [RunDir(path) for path in Path("runs").glob(f"{name}-*")]
    for candidate in earlier:
        if candidate.was_started_by(launchers):
            run_dir = candidate
            options = replace(options, resume=True)
    with run_dir.claimed(options.resume):
        yield _prepare(options, run_dir, launchers)


def _prepare(
    options: TrainOptions, run_dir: RunDir, launchers: Sequence[str]
) -> PreparedRun | None:
    """Check everything from the quickest to the slowest, so that a mistake is found early."""
    record = run_dir.read_record() if run_dir.has_work() else None  # Of the run to resume.
    with loading(options.model):
        tokenizer, vocab_size = describe_model(options.model, options.seq_len)
        settings = settings_of(options)
    settings["launchers"] = list(launchers)

    def check_settings(data_digest: str | None) -> None:
        settings["digests"]["data"] = data_digest
        if record:
            check_same(record["settings"], settings, run_dir.path)

    rollbacks = run_dir.read_rollbacks()
    check_settings(data_digest=None)
    digest = survey(options.data)
    check_settings(digest)
    held_out_digest = survey(options.eval_data) if options.eval_data else None
    exported = record["exported"] if record and run_dir.model.exists() else 0
    if not _has_steps_left(options, run_dir, exported):
        return None

    folder = run_dir.scratch / "tokens"

    def tokenized(paths: Sequence[Path] | None, digest: str | None, flag: str) -> TokenDataset:
        # Tokens that a run left before its first step may be another tokenizer's.
        file = find_token_file(folder, digest, options.seq_len) if record else None
        if file is None:
            file = write_token_file(folder, paths, tokenizer, vocab_size, options.seq_len)
        if not len(file):
            raise UserError(
                f"{flag} has {file.tokens} tokens, and one row needs {options.seq_len + 1}. Add "
                "data, or lower --seq-len."
            )
        return TokenDataset.of(file)

    dataset = tokenized(options.data, digest, "--data")
    check_settings(dataset.file.digest)  # Data from a pipe has a digest only now.
    held_out = None
    if options.eval_data:
        held_out = tokenized(options.eval_data, held_out_digest, "--eval-data")
    elif options.eval_share:
        held_out, dataset = _hold_out(dataset, options.eval_share)

    run = PreparedRun(options, run_dir, settings, tokenizer, dataset, held_out, exported, rollbacks)
    with writing(folder):
        for stale in set(folder.iterdir()) - {file.path for file in run.token_files}:
            stale.unlink()
    if not options.data:
        say("No --data given: training on Python's language reference.")
    if record:
        for change in announced_changes(record["settings"], settings):
            say(change)
    return run


def _hold_out(dataset: TokenDataset, share: float) -> tuple[TokenDataset, TokenDataset]:
    """Split the data into the held-out sequences, at least one, and those to train on."""
    held_out, rest = dataset.split(max(1, round(len(dataset) * share)))
    if not len(rest):
        raise UserError(
            f"--eval-share {share} leaves none of the {len(dataset)} rows to train on. Add data, "
            "or lower it or --seq-len."
        )
    return held_out, rest


def _check_options(options: TrainOptions) -> None:
    if options.resume and not options.out:
        raise UserError("--resume needs --out, the folder of the run to continue.")
    if options.eval_data and options.eval_share:
        raise UserError("--eval-data and --eval-share both choose the held-out data. Give one.")
    if options.eval_every and not (options.eval_data or options.eval_share):
        raise UserError("--eval-every needs held-out data. Add --eval-data or --eval-share 0.05.")
    if options.lora and find_spec("peft") is None:
        raise UserError("--lora needs peft. Install it with `pip install peft`.")
    if options.tensorboard and find_spec("tensorboard") is None:
        raise UserError("--tensorboard needs tensorboard. Run `pip install tensorboard`.")
    if options.rollback and not options.save_every:
        raise UserError("--rollback needs checkpoints to go back to. Add --save-every.")


def _has_steps_left(options: TrainOptions, run_dir: RunDir, exported: int) -> bool:
    saved = run_dir.saved_steps()
    reached = max([exported, *saved])
    if reached > options.steps:
        raise UserError(
            f"{run_dir.path} has reached step {reached}, which is past --steps {options.steps}. "
            "Raise --steps, or choose another --out."
        )
    if exported == options.steps:
        print(f"The run has finished its {exported} steps. The model is in {run_dir.model}")
        return False
    if exported and not saved:
        raise UserError(
            f"{run_dir.path} has the model of step {exported}, but no checkpoint to go on from. "
            f"Choose another --out, with --model {run_dir.model} to train that further."
        )
    return True
