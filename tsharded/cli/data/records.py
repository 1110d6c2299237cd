"""Tells from a record's fields what it is: a conversation, a completion or a text."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tsharded.cli.data.examples import Completion, Conversation, Example, Message
from tsharded.cli.data.messages import (
    MEDIA,
    REASONING,
    answer,
    as_messages,
    check_weight,
    refuse_media,
)
from tsharded.cli.data.tool_calls import as_tools
from tsharded.cli.data.values import as_structure, as_text, has_items, is_empty, is_false, spellings
from tsharded.cli.errors import UserError

# Each field that has a meaning, with its other spellings.
_FIELDS = {
    "messages": ("conversations", "conversation"),
    "instruction": ("question", "query"),
    "context": (),
    "input": (),
    "output": ("response",),
    "history": (),
    "reasoning": REASONING,
    "prompt": (),
    "completion": (),
    "text": (),
    "system": ("system_prompt",),
    "tools": ("functions",),
    "weight": (),
}
_RANKINGS = ("chosen", "rejected", "rejected_response", "preferred_output", "non_preferred_output")
_VERDICTS = ("label", "kto_tag")  # False marks an answer as a bad one.
# These say how the answer was generated, and are no reasoning themselves.
_REASONING_SETTINGS = ("on", "off", "true", "false", "low", "medium", "high")

# What `--fields` may have on the left of an equals sign.
MEANINGS = (*_FIELDS, *_RANKINGS, *_VERDICTS, *MEDIA)


class Fields:
    """A record's values by their meaning. It notes which of them are read."""

    def __init__(self, where: str, values: dict[str, Any], named: Mapping[str, str]) -> None:
        """`named` gives the user's own field for a meaning, or "" if no field has that meaning."""
        self.where = where
        self.used: set[str] = set()  # As they are written in the file.
        self._values = values
        self._named = named
        self._written = spellings(values)

    def name(self, meaning: str) -> str | None:
        """The field that has this meaning, as it is written. A filled one is preferred."""
        if meaning in self._named:
            return self._written.get(self._named[meaning]) if self._named[meaning] else None
        spelled = (meaning, *_FIELDS.get(meaning, ()))
        free = [name for name in spelled if name not in self._named.values()]
        names = [self._written[name] for name in free if name in self._written]
        return min(names, key=lambda name: is_empty(self._values[name]), default=None)

    def peek(self, meaning: str) -> Any:
        name = self.name(meaning)
        return None if name is None else self._values[name]

    def has(self, meaning: str) -> bool:
        return not is_empty(self.peek(meaning))

    def is_named(self, meaning: str) -> bool:
        return bool(self._named.get(meaning))

    def take(self, meaning: str) -> Any:
        name = self.name(meaning)
        if name is not None:
            self.used.add(name)
        return self.peek(meaning)

    def text(self, meaning: str) -> str:
        return as_text(self.take(meaning), self.what(meaning))

    def what(self, meaning: str) -> str:
        """The start of an error about a field."""
        return f'{self.where}: "{self.name(meaning)}"'

    def unused(self) -> set[str]:
        return self._values.keys() - self.used

    def listed(self) -> str:
        return json.dumps(list(self._values)[:8], ensure_ascii=False)[:200]


def meaning_of(fields: Fields) -> Example | str | None:
    """Return the record's example or its text, or None if it is empty."""
    _refuse_other_data(fields)
    shapes = [shape for shape in _SHAPES if all(map(fields.name, shape))]
    if not shapes:
        raise UserError(
            f"{fields.where}: this record has no fields that say what to train on, only "
            f'{fields.listed()}. It needs "messages", "conversations", "instruction" and "output", '
            '"prompt" and "completion", or "text". Name other fields as in '
            "--fields instruction=question output=answer"
        )
    shapes.sort(key=lambda shape: not any(map(fields.is_named, shape)))
    is_unanswered = any(fields.has(shape[0]) for shape in shapes if len(shape) > 1)
    for shape in shapes:
        # A text beside a question without an answer is only that question again.
        if shape == ("text",) and not fields.is_named("text") and is_unanswered:
            break
        if fields.has(shape[-1]):
            return _SHAPES[shape](fields)
    for meaning in shapes[0]:
        fields.take(meaning)
    return None


def _refuse_other_data(fields: Fields) -> None:
    for meaning in filter(fields.is_named, (*MEDIA, *_RANKINGS, *_VERDICTS)):
        fields.take(meaning)
    for meaning in MEDIA:
        if has_items(fields.peek(meaning)):
            remedy = f"Remove such records, or ignore the field with --fields {meaning}="
            raise refuse_media(meaning, f"{fields.where}: this record", remedy)
    for meaning in _RANKINGS:
        if fields.has(meaning):
            raise UserError(
                f"{fields.what(meaning)} makes this preference data, which this command cannot "
                "learn from. Use tsharded.trl.DPOTrainer, or keep only the good answers."
            )


def _is_wanted(fields: Fields) -> bool:
    """Whether the record's answers are to be trained."""
    for meaning in _VERDICTS:
        if is_false(fields.peek(meaning)):
            raise UserError(
                f"{fields.what(meaning)} marks this answer as a bad one, so this is preference "
                "data, which this command cannot learn from. Keep only the good answers, or if the "
                f"field means something else, ignore it with --fields {meaning}="
            )
    weight = fields.take("weight")
    check_weight(weight, f"{fields.where}: this record")
    return not is_false(weight)


def _conversation(fields: Fields, messages: list[Message]) -> Conversation | None:
    """Add what a record of any shape may have beside its messages."""
    if not _is_wanted(fields):
        return None
    if not any(message.role == "system" for message in messages):
        system = fields.text("system")
        if not is_empty(system):
            messages = [Message("system", system), *messages]
    return Conversation(
        fields.where, messages, as_tools(fields.take("tools"), fields.what("tools"))
    )


def _from_messages(fields: Fields) -> Conversation | None:
    return _conversation(fields, as_messages(fields.take("messages"), fields.what("messages")))


def _from_alpaca(fields: Fields) -> Conversation | None:
    asked = "instruction" if fields.has("instruction") or not fields.has("prompt") else "prompt"
    parts = dict.fromkeys(map(fields.text, (asked, "context", "input")))
    question = Message("user", "\n\n".join(part for part in parts if not is_empty(part)))
    reply = answer(fields.text("output"))
    if str(fields.peek("reasoning")).strip().lower() not in _REASONING_SETTINGS:
        reply = replace(reply, reasoning=fields.text("reasoning"))
    return _conversation(fields, [*_history(fields), question, reply])


def _history(fields: Fields) -> list[Message]:
    """Read the earlier exchanges, which are pairs of a question and an answer, or messages."""
    what = fields.what("history")
    history = fields.take("history")
    history = [] if is_empty(history) else as_structure(history, what)
    if not (isinstance(history, list) and all(isinstance(pair, list) for pair in history)):
        return as_messages(history, what)
    messages = []
    for pair in history:
        if len(pair) != 2:
            raise UserError(f'{what} must hold pairs, like [["A question", "Its answer"], ...].')
        messages += [Message("user", as_text(pair[0], what)), answer(as_text(pair[1], what))]
    return messages


def _from_completion(fields: Fields) -> Example | None:
    prompt = fields.take("prompt")
    completion = fields.take("completion")
    if _holds_messages(prompt):
        asked = as_messages(prompt, fields.what("prompt"))
        asked = [replace(message, is_trained=False) for message in asked]
    elif _holds_messages(completion) or any(map(fields.has, ("system", "history", "tools"))):
        asked = [*_history(fields), Message("user", fields.text("prompt"))]
    elif _is_wanted(fields):
        return Completion(fields.where, fields.text("prompt"), fields.text("completion"))
    else:
        return None
    if _holds_messages(completion):
        return _conversation(fields, asked + as_messages(completion, fields.what("completion")))
    return _conversation(fields, [*asked, answer(fields.text("completion"))])


def _holds_messages(value: object) -> bool:
    """Whether `value` is a list, or a table's cell with a list of messages."""
    if not isinstance(value, str):
        return isinstance(value, list)
    if not value.lstrip().startswith("["):
        return False
    try:
        return any(message.role in ("user", "assistant") for message in as_messages(value, ""))
    except UserError:
        return False


def _from_text(fields: Fields) -> str | None:
    if is_false(fields.peek("weight")):
        fields.take("weight")
        return None
    return fields.text("text")


# The fields that make each shape, the trained one last. A record takes the first that it fills, so
# a text that repeats the conversation beside it is not trained.
_SHAPES: dict[tuple[str, ...], Callable[[Fields], Example | str | None]] = {
    ("messages",): _from_messages,
    ("instruction", "output"): _from_alpaca,
    ("prompt", "completion"): _from_completion,
    ("prompt", "output"): _from_alpaca,
    ("input", "output"): _from_alpaca,
    ("context", "output"): _from_alpaca,
    ("text",): _from_text,
}
