"""What a training run needs, checked before any weights are loaded."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tsharded.cli.data.sampler import Rows
from tsharded.cli.data.token_file import Corpus, find_corpus, survey, write_corpus
from tsharded.cli.errors import UserError, loading, say, writing
from tsharded.cli.train.model import describe_model
from tsharded.cli.train.options import Options
from tsharded.cli.train.resume import announcements, check_same, settings_of
from tsharded.cli.train.run_dir import Folder


@dataclass(frozen=True)
class Job:
    options: Options
    folder: Folder
    settings: dict[str, Any]
    tokenizer: Any
    rows: Rows
    held_out: Rows | None
    exported: int  # The step whose model is in the folder, or 0.
    rollbacks: list[dict[str, Any]]  # Those of earlier starts.


@contextmanager
def prepared(options: Options, launchers: Sequence[str] = ()) -> Iterator[Job | None]:
    """Claim the run's folder and tokenize the data into it. There is no job if the run is over.

    One process does this for all ranks. If one of the `launchers` has started the run before, this
    is its restart, and resumes.
    """
    _check_options(options)
    label = re.sub(r"[^\w.-]+", "-", Path(options.model).name)
    folder = Folder(options.out or Path("runs") / f"{label}-{time.strftime('%Y%m%d-%H%M%S')}")
    for path in [options.out] if options.out else Path("runs").glob(f"{label}-*"):
        if Folder(path).was_started_by(launchers):
            options, folder = replace(options, resume=True), Folder(path)
    with folder.claimed(options.resume):
        yield _prepare(options, folder, launchers)


def _prepare(options: Options, folder: Folder, launchers: Sequence[str]) -> Job | None:
    record = folder.read_record() if folder.has_work() else None
    with loading(options.model):
        tokenizer, known = describe_model(options.model, options.seq_len)
        settings = settings_of(options, None)
    settings["launchers"] = list(launchers)

    def check(digest: str | None) -> None:
        settings["digests"]["data"] = digest
        if record:
            check_same(record["settings"], settings, folder.path)

    def corpus_of(paths: Sequence[Path] | None, digest: str | None, flag: str) -> Corpus:
        # Tokens that a run left before its first step may be another tokenizer's.
        corpus = find_corpus(tokens, digest, options.seq_len) if record else None
        if corpus is None:
            corpus = write_corpus(tokens, paths, tokenizer, known, options.seq_len)
        if not len(corpus):
            raise UserError(
                f"{flag} has {corpus.tokens} tokens, and one row needs {options.seq_len + 1}. Add "
                "data, or lower --seq-len."
            )
        return corpus

    rollbacks = folder.read_rollbacks()
    # From the quickest check to the slowest.
    check(None)
    check(digest := survey(options.data))
    held_digest = survey(options.eval_data) if options.eval_data else None
    exported = record["exported"] if record and folder.model.exists() else 0
    if not _has_steps_left(options, folder, exported):
        return None
    tokens = folder.scratch / "tokens"
    corpus = corpus_of(options.data, digest, "--data")
    check(corpus.digest)
    rows, held_out = Rows(corpus, range(len(corpus))), None
    if options.eval_data:
        other = corpus_of(options.eval_data, held_digest, "--eval-data")
        held_out = Rows(other, range(len(other)))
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
    return Job(options, folder, settings, tokenizer, rows, held_out, exported, rollbacks)


def _check_options(options: Options) -> None:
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


def _has_steps_left(options: Options, folder: Folder, exported: int) -> bool:
    saved = folder.saved_steps()
    reached = max([exported, *saved])
    if reached > options.steps:
        raise UserError(
            f"{folder.path} has reached step {reached}, which is past --steps {options.steps}. "
            "Raise --steps, or choose another --out."
        )
    if exported == options.steps:
        print(f"The run has finished its {exported} steps. The model is in {folder.model}")
        return False
    if exported and not saved:
        raise UserError(
            f"{folder.path} has the model of step {exported}, but no checkpoint to go on from. "
            f"Choose another --out, with --model {folder.model} to train that further."
        )
    return True
