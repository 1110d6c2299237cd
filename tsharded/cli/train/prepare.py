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
from tsharded.cli.data.token_file import TokenFile
from tsharded.cli.errors import UserError, loading, say
from tsharded.cli.train.datasets import DatasetLoader
from tsharded.cli.train.model import describe_model
from tsharded.cli.train.options import DEFAULT_STEPS, TrainOptions
from tsharded.cli.train.resume import announced_changes, check_same, settings_of, stored_settings
from tsharded.cli.train.run_dir import FORMAT, RunDir


@dataclass(frozen=True)
class PreparedRun:
    options: TrainOptions
    dir: RunDir
    settings: dict[str, Any]  # What a resumed run must share with this one.
    tokenizer: Any
    dataset: TokenDataset
    held_out: TokenDataset | None
    has_examples: bool  # Whether a row of either may hold several examples.
    closing_token: int | None  # What ends each answer, if there are conversations.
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
    stored = stored_settings(record["settings"]) if record else None
    options = _with_defaults(options, stored, run_dir)
    with loading(options.model):
        model = describe_model(options.model, options.seq_len)
        settings = settings_of(options)
    settings["launchers"] = list(launchers)
    settings["started_in_format"] = stored["started_in_format"] if stored else FORMAT

    def check_settings(data_digest: str | None) -> None:
        settings["digests"]["data"] = data_digest
        if stored:
            check_same(stored, settings, run_dir.path)

    rollbacks = run_dir.read_rollbacks()
    check_settings(data_digest=None)
    loader = DatasetLoader(options, model, run_dir.scratch / "tokens", stored)
    check_settings(loader.digest)
    exported = record["exported"] if record and run_dir.model.exists() else 0
    if options.steps and not _has_steps_left(options, run_dir, exported):
        return None

    dataset, held_out = loader.load()
    check_settings(dataset.file.digest)  # Data from a pipe has a digest only now.
    epoch = dataset.steps_in_an_epoch(options.batch_size)
    steps = options.epochs * epoch if options.epochs else options.steps
    options = replace(options, steps=steps, seq_len=dataset.file.seq_len)
    settings["seq_len"] = options.seq_len
    settings["whole_epochs"] = dataset.whole_epochs
    settings["steps_in_an_epoch"] = epoch

    if not options.data:
        say("No --data given: training on Python's language reference.")
    if stored:
        for change in announced_changes(stored, settings):
            say(change)
    return PreparedRun(
        options=options,
        dir=run_dir,
        settings=settings,
        tokenizer=model.tokenizer,
        dataset=dataset,
        held_out=held_out,
        has_examples=loader.has_examples,
        closing_token=loader.closing_token,
        exported=exported,
        rollbacks=rollbacks,
    )


def _with_defaults(
    options: TrainOptions, stored: dict[str, Any] | None, run_dir: RunDir
) -> TrainOptions:
    """Fill in the defaults that depend on other options, or on the run that is resumed."""
    if options.lora and options.lora_alpha is None:
        options = replace(options, lora_alpha=2.0 * options.lora)
    if not options.steps and not options.epochs:
        options = replace(options, steps=DEFAULT_STEPS)
    if stored is None:
        return options
    if stored["started_in_format"] == 1:
        options = replace(options, train_on=stored["train_on"])
    if options.epochs and not stored["whole_epochs"]:
        raise UserError(
            f"{run_dir.path} was started with --steps, and its steps do not end where its epochs "
            "do. Resume it with --steps."
        )
    if options.epochs:
        options = replace(options, steps=options.epochs * stored["steps_in_an_epoch"])
    return replace(options, seq_len=options.seq_len or stored["seq_len"])


def _check_options(options: TrainOptions) -> None:
    if options.resume and not options.out:
        raise UserError("--resume needs --out, the folder of the run to continue.")
    if options.eval_data and options.eval_share:
        raise UserError("--eval-data and --eval-share both choose the held-out data. Give one.")
    if options.eval_every and not (options.eval_data or options.eval_share):
        raise UserError("--eval-every needs held-out data. Add --eval-data or --eval-share 0.05.")
    for name in ("lora_alpha", "lora_dropout", "lora_targets", "frozen"):
        if getattr(options, name) and not options.lora:
            raise UserError(f"--{name.replace('_', '-')} needs adapters. Add --lora 16.")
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
        flag, count = ("--epochs", options.epochs) if options.epochs else ("--steps", options.steps)
        raise UserError(
            f"{run_dir.path} has reached step {reached}, which is past {flag} {count}. "
            f"Raise {flag}, or choose another --out."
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
