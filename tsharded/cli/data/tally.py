"""What was found in the data and what became of it, to be told before training starts."""

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tsharded.cli.data.rows import TOKEN, UNTRAINED

_NAMES_SHOWN = 20
_MAX_NAMES = 1000  # That are remembered. Some files have new names in every record.
_STRETCH_SHOWN = 400  # Characters at each end of a long stretch of the example.


@dataclass
class Tally:
    # From reading
    texts: int = 0
    conversations: int = 0
    completions: int = 0
    empty: int = 0  # Records with nothing to train on.
    used: set[str] = field(default_factory=set)  # The names of fields.
    unused: set[str] = field(default_factory=set)
    # From tokenizing
    packed: int = 0  # Examples.
    cut: int = 0
    too_long: int = 0  # Dropped, since their first trained token lies beyond a row.
    added: int = 0  # Examples beyond one for each conversation. See Note [Finding the answers].
    has_inlined_reasoning: bool = False
    first_example: np.ndarray | None = None  # Its marked tokens.

    @property
    def has_examples(self) -> bool:
        return bool(self.conversations or self.completions)

    def note_fields(self, used: Iterable[str], unused: Iterable[str]) -> None:
        self.used.update(used)
        if len(self.unused) < _MAX_NAMES:
            self.unused.update(unused)

    def report(self, flag: str, seq_len: int) -> Iterator[str]:
        """Yield sentences about the data of `flag`."""
        counts = {
            "conversation": self.conversations,
            "prompt and completion": self.completions,
            "text": self.texts,
        }
        found = ", ".join(_count(count, noun) for noun, count in counts.items() if count)
        yield f"{flag} has {found}."
        if self.used:
            yield f"Fields used: {_names(self.used)}. Not used: {_names(self.unused - self.used)}."
        if self.empty:
            yield f"Dropped {_count(self.empty, 'record')} with nothing to train on."
        if self.has_examples:
            yield (
                f"Cut to --seq-len {seq_len}: {self.cut:,}. Dropped, since no answer begins within "
                f"it: {self.too_long:,}."
            )
        if self.added:
            yield (
                "The chat template rewrites earlier turns, so some answers are trained apart, in "
                f"{_count(self.added, 'more example')}."
            )
        if self.has_inlined_reasoning:
            yield "The chat template has no place for reasoning, so it goes in <think> tags."

    def preview(self, tokenizer: Any, seq_len: int) -> str | None:
        """The first example as the model will see it, with what is trained in double brackets."""
        if self.first_example is None:
            return None
        text = ""
        marked = self.first_example[:seq_len].tolist()
        for untrained, tokens in itertools.groupby(marked, lambda token: token & UNTRAINED):
            ids = [token & TOKEN for token in tokens]
            stretch = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            if len(stretch) > 3 * _STRETCH_SHOWN:
                stretch = f"{stretch[:_STRETCH_SHOWN]} (...) {stretch[-_STRETCH_SHOWN:]}"
            text += stretch if untrained else f"[[{stretch}]]"
        lines = [f"  | {_printable(line)}" for line in text.split("\n")]
        return "\n".join(["The first example, with the [[trained parts]] marked:", *lines])


def _count(count: int, noun: str) -> str:
    plural = noun.replace(" and ", "s and ") + "s"
    return f"{count:,} {noun if count == 1 else plural}"


def _names(names: set[str]) -> str:
    shown = [_printable(json.dumps(name[:60], ensure_ascii=False)) for name in sorted(names)]
    more = f" and {len(shown) - _NAMES_SHOWN} more" if len(shown) > _NAMES_SHOWN else ""
    return ", ".join(shown[:_NAMES_SHOWN]) + more or "none"


def _printable(text: str) -> str:
    """Escape control characters, which a terminal would obey."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
