"""The kinds of example that are trained whole, and apart from each other."""

import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Message:
    role: str  # As chat templates name them: "system", "user", "assistant" or "tool".
    content: str
    is_trained: bool = False  # Only an answer can be.
    is_unwanted: bool = False  # An answer that the data marks as one not to learn.
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()
    others: tuple[tuple[str, Any], ...] = ()  # Such as "name". A template may use them.


@dataclass(frozen=True)
class Conversation:
    where: str
    messages: list[Message]
    tools: list[Any]

    def as_json(self) -> str:
        messages = [vars(message) for message in self.messages]
        # A table's unused column may hold a date, which JSON has no type for.
        return json.dumps([messages, self.tools], ensure_ascii=False, default=str)


@dataclass(frozen=True)
class Completion:
    """A prompt and the text that continues it. No chat template is applied."""

    where: str
    prompt: str
    completion: str

    def as_json(self) -> str:
        return json.dumps([self.prompt, self.completion], ensure_ascii=False)


Example = Conversation | Completion
