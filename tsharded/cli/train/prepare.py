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
from tsharded.cli.train.resume import announcements, check_same, settings_of
from tsharded.cli.train.run_dir import RunDir


@dataclass(frozen=True)
class PreparedRun:
    options: TrainOptions
    dir: RunDir
    settings: dict[str, Any]
    tokenizer: Any
    dataset: TokenDataset
    held_out: TokenDataset | None
    exported: int  # The step whose model is in the folder, or 0.
    rollbacks: list[dict[str, Any]]  # Those of earlier starts.


@contextmanager
def prepare_run(
    options: TrainOptions, launchers: Sequence[str] = ()
) -> Iterator[PreparedRun | None]:
    """Claim the run's folder and tokenize the data into it. There is no job if the run is over.

    One process does this for all ranks. If one of the `launchers` has started the run before, this
    is its restart, and resumes.
    """
    _check_options(options)
    label = re.sub(r"[^\w.-]+", "-", Path(options.model).name)
    run_dir = RunDir(options.out or Path("runs") / f"{label}-{time.strftime('%Y%m%d-%H%M%S')}")
    for path in [options.out] if options.out else Path("runs").glob(f"{label}-*"):
        if RunDir(path).was_started_by(launchers):
            options, run_dir = replace(options, resume=True), RunDir(path)
    with run_dir.claimed(options.resume):
        yield _prepare(options, run_dir, launchers)


def _prepare(
    options: TrainOptions, run_dir: RunDir, launchers: Sequence[str]
) -> PreparedRun | None:
    record = run_dir.read_record() if run_dir.has_work() else None
    with loading(options.model):
        tokenizer, known = describe_model(options.model, options.seq_len)
        settings = settings_of(options, None)
    settings["launchers"] = list(launchers)

    def check(digest: str | None) -> None:
        settings["digests"]["data"] = digest
        if record:
            check_same(record["settings"], settings, run_dir.path)

    def corpus_of(paths: Sequence[Path] | None, digest: str | None, flag: str) -> TokenFile:
        # Tokens that a run left before its first step may be another tokenizer's.
        corpus = find_token_file(tokens, digest, options.seq_len) if record else None
        if corpus is None:
            corpus = write_token_file(tokens, paths, tokenizer, known, options.seq_len)
        if not len(corpus):
            raise UserError(
                f"{flag} has {corpus.tokens} tokens, and one row needs {options.seq_len + 1}. Add "
                "data, or lower --seq-len."
            )
        return corpus

    rollbacks = run_dir.read_rollbacks()
    # From the quickest check to the slowest.
    check(None)
    check(digest := survey(options.data))
    held_digest = survey(options.eval_data) if options.eval_data else None
    exported = record["exported"] if record and run_dir.model.exists() else 0
    if not _has_steps_left(options, run_dir, exported):
        return None
    tokens = run_dir.scratch / "tokens"
    corpus = corpus_of(options.data, digest, "--data")
    check(corpus.digest)
    rows, held_out = TokenDataset(corpus, range(len(corpus))), None
    if options.eval_data:
        other = corpus_of(options.eval_data, held_digest, "--eval-data")
        held_out = TokenDataset(other, range(len(other)))
    elif options.eval_share:
        held_out, rows = rows.split(max(1, round(len(rows) * options.eval_share)))
        if not len(rows):
            raise UserError(
                f"--eval-share {options.eval_share} leaves none of the {len(corpus)} rows to train "
                "on. Add data, or lower it or --seq-len."
            )
    with writing(tokens):
        for stale in set(tokens.iterdir()) - {
            each.corpus.path for each in (rows, held_out) if each
        }:
            stale.unlink()

    if not options.data:
        say("No --data given: training on Python's language reference.")
    for change in announcements(record["settings"], settings) if record else ():
        say(change)
    return PreparedRun(options, run_dir, settings, tokenizer, rows, held_out, exported, rollbacks)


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
