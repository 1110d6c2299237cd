"""Makes a run's datasets from `--data` and `--eval-data`, and tells the user what is in them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tsharded.cli.data.documents import Data, Documents, survey
from tsharded.cli.data.sampler import TokenDataset
from tsharded.cli.data.tally import Tally
from tsharded.cli.data.templating import Templater, template_of
from tsharded.cli.data.token_file import (
    MAX_FITTED_SEQ_LEN,
    TokenFile,
    Tokenizing,
    find_token_file,
    write_token_file,
)
from tsharded.cli.errors import UserError, say, writing
from tsharded.cli.train.model import ModelFacts
from tsharded.cli.train.options import TrainOptions
from tsharded.cli.train.run_dir import FORMAT


class DatasetLoader:
    """Checks the data when it is made, and tokenizes it only in `load`."""

    def __init__(
        self, options: TrainOptions, model: ModelFacts, folder: Path, stored: dict[str, Any] | None
    ) -> None:
        """`folder` is for the token files, and `stored` has the settings of a resumed run."""
        self._options = options
        self._folder = folder
        self._is_resumed = stored is not None
        self._how = Tokenizing(
            model.tokenizer,
            model.vocab_size,
            seq_len=options.seq_len or None,
            max_seq_len=min(MAX_FITTED_SEQ_LEN, model.max_positions or MAX_FITTED_SEQ_LEN),
            train_on=options.train_on,
            keeps_the_tail=stored["whole_epochs"] if stored else bool(options.epochs),
        )
        run_format = stored["started_in_format"] if stored else FORMAT
        self._data = Data(options.data, dict(options.fields or ()), run_format)
        self._held_out_data = replace(self._data, sources=options.eval_data, is_held_out=True)
        self._surveyed = survey(self._data)
        self._held_out_surveyed = survey(self._held_out_data) if options.eval_data else None
        if self._held_out_surveyed is not None and self._held_out_surveyed.digest == self.digest:
            say("--eval-data is the same as --data, so eval_loss is not of held-out data.")
        self.has_examples = False
        self.closing_token: int | None = None

    @property
    def digest(self) -> str | None:
        """Of `--data`, unless that comes from a pipe."""
        return None if self._surveyed is None else self._surveyed.digest

    def load(self) -> tuple[TokenDataset, TokenDataset | None]:
        """Return the dataset to train on, and the held-out one."""
        options = self._options
        tokenizer = self._how.tokenizer
        file, tally = self._tokenized(self._data, self._surveyed, "--data")
        _check_named_fields(self._data, tally)
        preview = tally.preview(tokenizer, file.seq_len)
        if preview is not None:
            print(preview, flush=True)
        whole_epochs = self._how.keeps_the_tail or tally.has_examples
        dataset = TokenDataset.of(file, whole_epochs)

        held_out = None
        kept = {file.path}
        if options.eval_data:
            self._how = replace(self._how, seq_len=file.seq_len, keeps_the_tail=whole_epochs)
            other, _ = self._tokenized(self._held_out_data, self._held_out_surveyed, "--eval-data")
            held_out = TokenDataset.of(other)
            kept.add(other.path)
        elif options.eval_share:
            held_out, dataset = _hold_out(dataset, options.eval_share)
        with writing(self._folder):
            for stale in set(self._folder.iterdir()) - kept:
                stale.unlink()
        if tally.conversations:  # The exported tokenizer then prompts the model as it was trained.
            tokenizer.chat_template = template_of(tokenizer)
            self.closing_token = Templater(tokenizer).closing_token()
        return dataset, held_out

    def _tokenized(
        self, data: Data, surveyed: Documents | None, flag: str
    ) -> tuple[TokenFile, Tally]:
        # Tokens that a run left before its first step may be another tokenizer's.
        if self._is_resumed and surveyed is not None:
            file = find_token_file(self._folder, surveyed.digest, self._options.seq_len)
            if file is not None:
                self.has_examples |= surveyed.tally.has_examples
                return file, surveyed.tally
        documents = Documents(data)
        file = write_token_file(self._folder, documents, self._how)
        tally = documents.tally
        self.has_examples |= tally.has_examples
        if data.sources:
            print(*tally.report(flag, file.seq_len), sep="\n", flush=True)
        if not len(file):
            raise UserError(_why_no_rows(file, tally, flag))
        return file, tally


def _why_no_rows(file: TokenFile, tally: Tally, flag: str) -> str:
    if tally.too_long:
        return f"no answer in {flag} begins within --seq-len {file.seq_len} tokens. Raise it."
    if tally.has_examples:
        return (
            f"no conversation in {flag} has an answer to train on. Give answers the role "
            '"assistant", or train on all turns with --train-on all.'
        )
    return (
        f"{flag} has {file.tokens} tokens, and one row needs {file.seq_len + 1}. Add data, or "
        "lower --seq-len."
    )


def _check_named_fields(data: Data, tally: Tally) -> None:
    """A mistyped name in `--fields` would leave a field out in silence."""
    used = {name.strip().lower() for name in tally.used}
    for meaning, name in data.fields.items():
        if name and name not in used:
            raise UserError(
                f'no record in --data uses a field "{name}" as its {meaning}. Correct --fields '
                f"{meaning}={name}, or leave it out."
            )


def _hold_out(dataset: TokenDataset, share: float) -> tuple[TokenDataset, TokenDataset]:
    """Split the data into the held-out sequences, at least one, and those to train on."""
    held_out, rest = dataset.split(max(1, round(len(dataset) * share)))
    if not len(rest):
        raise UserError(
            f"--eval-share {share} leaves none of the {len(dataset)} rows to train on. Add data, "
            "or lower it or --seq-len."
        )
    return held_out, rest
