"""Turns examples into marked tokens, which rows.py describes."""

from typing import Any

import numpy as np

from tsharded.cli.data.examples import Completion, Example
from tsharded.cli.data.rows import STARTS, TOKEN, UNTRAINED
from tsharded.cli.data.tally import Tally
from tsharded.cli.data.templating import MarkedText, Span, Templater

TRAIN_ON = ("answers", "all")

# An example is cut to a row, and a tokenizer needs some hundred bytes for each character. So no
# more of its text is tokenized than could fill a row with tokens of this many characters.
_LONGEST_MEAN_TOKEN = 64


class Marker:
    def __init__(self, tokenizer: Any, train_on: str, max_tokens: int, tally: Tally) -> None:
        self._tokenizer = tokenizer
        self._templater = Templater(tokenizer)
        self._trains_all = train_on == "all"
        self._max_tokens = max_tokens
        self._tally = tally

    def mark(self, example: Example) -> list[np.ndarray]:
        """Return the marked tokens of each text that the example is trained in."""
        tally = self._tally
        texts = self._texts(example)
        tally.empty += not texts
        tally.added += len(texts[1:])
        tally.has_inlined_reasoning = self._templater.has_inlined_reasoning
        marked = [self._marked(text) for text in texts]
        if tally.first_example is None and marked and not (marked[-1] & UNTRAINED).all():
            tally.first_example = marked[-1]
        return marked

    def _texts(self, example: Example) -> list[MarkedText]:
        if isinstance(example, Completion):
            marked = self._templater.completion(example)
            if self._trains_all:
                marked.trained = [Span(0, len(marked.text))]
            return [marked]
        if not example.messages:
            return []
        if self._trains_all:
            return [self._templater.whole(example)]
        return self._templater.answers(example)

    def _marked(self, marked: MarkedText) -> np.ndarray:
        """One token more than fits a row is kept, which shows that the example was cut."""
        text = marked.text[: _LONGEST_MEAN_TOKEN * (self._max_tokens + 1)]
        tokens = self._encode(text)
        flags = np.full(len(tokens["input_ids"]), UNTRAINED, np.int32)
        for span in marked.trained:
            flags[self._tokens_in(span, text, tokens)] = 0
        flags[:1] = STARTS | UNTRAINED
        assert max(tokens["input_ids"], default=0) <= TOKEN
        return (flags | np.array(tokens["input_ids"], np.int32))[: self._max_tokens + 1]

    def _tokens_in(self, span: Span, text: str, tokens: Any) -> slice:
        """The tokens that have a character in `span`."""
        if "offset_mapping" in tokens:
            starts, ends = np.array(tokens["offset_mapping"]).reshape(-1, 2).T
            return slice((ends <= span.start).sum(), (starts < span.end).sum())
        # Only the tokenizers of the `tokenizers` library say where a token lies.
        before = self._encode(text[: span.start])["input_ids"]
        if before != tokens["input_ids"][: len(before)]:  # A token lies across the start.
            before = before[:-1]
        return slice(len(before), len(self._encode(text[: span.end])["input_ids"]))

    def _encode(self, text: str) -> Any:
        return self._tokenizer(
            text,
            add_special_tokens=False,
            return_offsets_mapping=self._tokenizer.is_fast,
            verbose=False,
        )
