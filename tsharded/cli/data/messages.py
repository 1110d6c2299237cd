"""Reads a list of messages as OpenAI, ShareGPT, Anthropic and the common trainers spell it."""

import json
from dataclasses import replace
from typing import Any

from tsharded.cli.data.examples import Message
from tsharded.cli.data.tool_calls import as_calls
from tsharded.cli.data.values import as_structure, as_text, filled, has_items, is_empty, is_false
from tsharded.cli.errors import UserError

# Finding an answer means writing out all that precedes it, so the work grows as the square.
MAX_MESSAGES = 2000

MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")
REASONING = ("reasoning_content", "reasoning", "thinking")

_CALLING_ROLES = ("function_call", "tool_call")  # Their content is the call.
_ROLES = {
    "user": ("human",),
    "assistant": (
        "gpt",
        "chatgpt",
        "bing",
        "bard",
        "bot",
        "chatbot",
        "ai",
        "model",
        *_CALLING_ROLES,
    ),
    "tool": ("observation", "function", "function_response", "tool_response", "ipython"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
_ROLE = ("role", "from")
_CONTENT = ("content", "value", "text")
_TEXT_PARTS = ("text", "input_text", "output_text")
_CALLS = ("tool_calls", "function_call")
# Zero or false leaves an answer untrained.
_SWITCHES = ("weight", "train", "training", "loss", "loss_mask", "label")
_READ = {*_ROLE, *_CONTENT, *_CALLS, *REASONING, *_SWITCHES, "masked"}

_LIKE = 'Each must be like {"role": "user", "content": "..."}.'


def as_messages(value: Any, what: str) -> list[Message]:
    """`what` names the file, the place and the field, for errors."""
    items = as_structure(value, what)
    if not isinstance(items, list):
        raise UserError(f"{what} is not a list of messages. {_LIKE}")
    if len(items) > MAX_MESSAGES:
        raise UserError(f"{what} has more than {MAX_MESSAGES:,} messages. Split it into several.")
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        which = f"{what}, message {number}"
        if not isinstance(item, dict):
            raise UserError(f"{which} is not an object. {_LIKE}")
        fields = filled(item)
        role = _first(fields, _ROLE)
        if not isinstance(role, str) or is_empty(role):
            raise UserError(f'{which} has no "role". {_LIKE}')
        role = role.strip().lower()
        new = _read(role, fields, which)
        if role in _CALLING_ROLES and messages and _is_same_turn(messages[-1], new[0]):
            calls = messages[-1].tool_calls + new[0].tool_calls
            messages[-1] = replace(messages[-1], tool_calls=calls)
        else:
            messages += new
    return messages


def answer(content: str) -> Message:
    return Message("assistant", content, is_trained=not is_empty(content))


def refuse_media(name: str, what: str, remedy: str) -> UserError:
    return UserError(
        f'{what} has media, in "{name}". This command trains on text alone, and would leave it '
        f"out. {remedy}"
    )


def _is_same_turn(before: Message, call: Message) -> bool:
    return before.role == "assistant" and before.is_trained == call.is_trained


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    """The value of the first of `names` that is filled, or else of one that is there."""
    values = [fields[name] for name in names if name in fields]
    return min(values, key=is_empty, default=None)


def _read(role: str, fields: dict[str, Any], which: str) -> list[Message]:
    """Read one message. It becomes several if it holds the results of tools."""
    for name in MEDIA:
        if has_items(fields.get(name)):
            raise refuse_media(name, which, "Remove such records.")
    content = _first(fields, _CONTENT)
    parts = _Parts(which, is_answer=_ROLE_OF.get(role, role) == "assistant")
    parts.reasoning = as_text(_first(fields, REASONING), f"{which}: the reasoning")
    parts.calls = as_calls(_first(fields, _CALLS), f"{which}: a tool call")
    if role in _CALLING_ROLES:
        parts.calls += as_calls(content, f"{which}: a tool call")
    elif _ROLE_OF.get(role, role) == "tool" and _is_data(content):
        parts.text = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        parts.add(content)
    elif content is None and not (parts.calls or parts.reasoning):
        raise UserError(f'{which} has no "content". {_LIKE}')
    else:
        parts.text = as_text(content, f"{which}: the content")

    role = _ROLE_OF.get(role, role)
    says_something = bool(parts.text.strip() or parts.reasoning.strip() or parts.calls)
    if parts.results and not says_something:
        return parts.results
    is_wanted = role != "assistant" or _is_wanted(fields, which)
    message = Message(
        role,
        parts.text,
        is_trained=role == "assistant" and says_something and is_wanted,
        is_unwanted=not is_wanted,
        reasoning=parts.reasoning,
        tool_calls=tuple(parts.calls),
        others=tuple(sorted((name, fields[name]) for name in fields.keys() - _READ)),
    )
    return [*parts.results, message]


def _is_data(result: object) -> bool:
    """Whether a tool's result is its own JSON, and neither a string nor a list of typed parts."""
    if not isinstance(result, list):
        return isinstance(result, dict)
    return not any(isinstance(each, dict) and _is_part(filled(each)) for each in result)


def _is_part(fields: dict[str, Any]) -> bool:
    return fields.get("type") in ("tool_result", *_TEXT_PARTS, *MEDIA) or fields.keys() == {"text"}


def _is_wanted(fields: dict[str, Any], which: str) -> bool:
    check_weight(fields.get("weight"), which)
    if "masked" in fields and not is_false(fields["masked"]):
        return False
    return not any(is_false(fields[name]) for name in _SWITCHES if name in fields)


def check_weight(weight: object, what: str) -> None:
    is_one = str(weight).strip().lower() in ("1", "1.0", "true")
    if not (is_empty(weight) or is_one or is_false(weight)):
        raise UserError(
            f"{what} has a weight of {weight}. Every trained token counts alike, so make it 0 or 1."
        )


class _Parts:
    """Sorts the parts of a content that is a list."""

    def __init__(self, which: str, is_answer: bool) -> None:
        self._which = which
        self._is_answer = is_answer
        self.text = ""
        self.reasoning = ""
        self.calls: list[dict[str, Any]] = []
        self.results: list[Message] = []

    def add(self, parts: list[Any]) -> None:
        for part in parts:
            if isinstance(part, dict):
                self._add_object(filled(part))
            else:
                self.text += as_text(part, f"{self._which}: a part")

    def _add_object(self, part: dict[str, Any]) -> None:
        which = self._which
        kind = str(part.get("type") or next(iter(part), "text")).lower()
        if self._is_answer and not _is_wanted(part, which):
            raise UserError(
                f"{which} has a part that is marked as not to be trained, but an answer is trained "
                "whole or not at all. Put the mark on the message, or remove the part."
            )
        if kind in _TEXT_PARTS:
            self.text += as_text(_first(part, _CONTENT), f"{which}: a part")
        elif kind in REASONING:
            self.reasoning += as_text(_first(part, REASONING + _CONTENT), f"{which}: a part")
        elif kind in ("tool_use", *_CALLING_ROLES):
            self.calls += as_calls(part, f"{which}: a tool call")
        elif kind == "tool_result":
            result = {"content": part.get("content", ""), "tool_call_id": part.get("tool_use_id")}
            self.results += _read("tool", filled(result), which)
        else:
            raise refuse_media(kind, which, 'Only parts of the type "text" can be trained on.')
