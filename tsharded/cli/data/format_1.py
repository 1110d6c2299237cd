"""Reads records as the runs of format 1 did, which must resume with their own data and loss.

To those, a conversation is a text like any other: all of it is trained, and rows cut through it.
Its digest and its tokens are stored with such runs, so nothing here may change.
"""

import json
from dataclasses import dataclass
from typing import Any

from tsharded.cli.errors import UserError

_USUAL_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: Any
    where: str

    def as_json(self) -> str:
        return json.dumps([self.messages, self.tools], ensure_ascii=False, sort_keys=True)

    def plain(self) -> str:
        """The format for a tokenizer that has no chat template."""
        lines = []
        for message in self.messages:
            calls = message.get("tool_calls")
            said = [message["content"], json.dumps(calls, ensure_ascii=False) if calls else ""]
            lines.append(f"{message['role']}: {' '.join(filter(None, said))}\n")
        return "".join(lines)

    def templated(self, tokenizer: Any) -> str:
        """The text with the special tokens that the tokenizer's chat template puts in."""
        try:
            text = tokenizer.apply_chat_template(self.messages, tools=self.tools, tokenize=False)
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(
                f"{self.where}: the model's chat template refuses these messages: "
                f'{str(error).rstrip(".")}. Change them, or give the record a "text".'
            ) from error
        for message in self.messages:
            if message["role"] not in _USUAL_ROLES and message["content"].strip() not in text:
                raise UserError(
                    f"{self.where}: the model's chat template leaves out the role "
                    f'{message["role"]!r}. Use "system", "user" or "assistant".'
                )
        return text


def meaning_in_format_1(record: dict[str, Any], where: str) -> Chat | str | None:
    """Return the record's conversation or its text, or None if it is empty."""
    text = record.get("text")
    if isinstance(text, str) and text.strip():
        return text
    if record.get("messages") is not None:
        chat = _chat(record, where)
        return chat if chat.messages else None
    if isinstance(text, str):
        return None
    raise UserError(
        f'{where}: this record has no "text" or "messages", so it is not of the data that the run '
        "was started with. Resume with what it had, or choose another --out."
    )


def _chat(record: dict[str, Any], where: str) -> Chat:
    if not isinstance(messages := record["messages"], list):
        raise UserError(
            f'{where}: this record has "messages" that are not a list. They must be like '
            '[{"role": "user", "content": "..."}, ...].'
        )
    checked = [_message(each, f"{where}: message {n}") for n, each in enumerate(messages, 1)]
    return Chat(checked, record.get("tools") or None, where)


def _message(message: Any, which: str) -> dict[str, Any]:
    if not isinstance(message, dict):
        problem = "is not an object"
    elif not (isinstance(message.get("role"), str) and message["role"].strip()):
        problem = 'has no "role"'
    elif (content := _content(message)) is None:
        problem = 'has no "content" that is all text'
    else:
        # Tables are saved with a null for every field that another row has, and templates ask
        # only whether a field is there.
        fields = {name: value for name, value in message.items() if value is not None}
        return fields | {"content": content}
    raise UserError(f'{which} {problem}. Each must be like {{"role": "user", "content": "..."}}.')


def _content(message: dict[str, Any]) -> str | None:
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        return ""
    if isinstance(content, list):
        parts: list[Any] = [
            part.get("text") if isinstance(part, dict) else None for part in content
        ]
        return "".join(parts) if all(isinstance(part, str) for part in parts) else None
    return content if isinstance(content, str) else None
