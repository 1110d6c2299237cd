"""Writes a conversation in the model's chat template, and finds its answers in the text.

Note [Finding the answers]
Few templates mark their answers. But each can write the *prompt* that precedes an answer when the
model is used, and the conversation up to that answer's end. The answer is what the second has
beyond the first, through its end-of-turn token.

A template may write a turn differently once later ones follow: Qwen3's leaves out its reasoning. If
the whole conversation still has an answer's prompt and all that the answer says, the answer is
trained there. If not, it is trained in a text of its own, which ends with it. Either way, every
answer is trained once, after the prompt that it follows when the model is used.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from tsharded.cli.data.examples import Completion, Conversation, Message
from tsharded.cli.data.messages import REASONING
from tsharded.cli.data.tool_calls import name_of
from tsharded.cli.errors import UserError, first_line

_MARK = "zq7marker"  # Text that no template changes, and no data has.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_THINK_TAG = re.compile("(</?think>)")
_OPEN_TAG = re.compile(r"<[^<>\s]*\Z")

# For a tokenizer that has none. The end-of-text token teaches the model where an answer stops.
_PLAIN_TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{% if message.role == 'assistant' %}{{ eos_token or '' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


class Span(NamedTuple):
    """Some characters of a text."""

    start: int
    end: int


@dataclass
class MarkedText:
    text: str = ""
    trained: list[Span] = field(default_factory=list)


def template_of(tokenizer: Any) -> Any:
    """The tokenizer's chat template, or else one that writes lines such as "user: Hello"."""
    if tokenizer.chat_template:
        return tokenizer.chat_template
    return "{{ bos_token }}" * _adds_start(tokenizer) + _PLAIN_TEMPLATE


class Templater:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._template = None if tokenizer.chat_template else template_of(tokenizer)
        self._template_source = str(template_of(tokenizer))
        self._bos = tokenizer.bos_token if _adds_start(tokenizer) else ""
        self._eos = tokenizer.eos_token or ""
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}
        self._special = tuple(sorted(special, key=len, reverse=True))
        self._any_special = re.compile("|".join(map(re.escape, self._special)) or "(?!)")
        self.has_inlined_reasoning = False

    def completion(self, example: Completion) -> MarkedText:
        prompt = self._bos + example.prompt.removeprefix(self._bos)
        text = prompt + example.completion.removesuffix(self._eos) + self._eos
        return MarkedText(text, [Span(len(prompt), len(text))])

    def whole(self, conversation: Conversation) -> MarkedText:
        """Return the conversation with all of it trained, but for answers that are unwanted."""
        conversation, text = self._checked(conversation)
        if not text.rstrip().endswith(self._special):
            text += self._eos
        bounds = [0]
        for index, message in enumerate(conversation.messages):
            if message.is_unwanted:
                alone = self._write(_up_to(conversation, index + 1))
                span = Span(self._start(_up_to(conversation, index), alone), self._end(alone))
                moved = self._in_whole(message, alone, span, text)
                if moved is None:
                    raise UserError(
                        f"{conversation.where}: message {index + 1} is not to be trained, and the "
                        "model's chat template hides where it ends. Leave out --train-on all."
                    )
                bounds += moved
        bounds.append(len(text))
        return MarkedText(text, list(map(Span, bounds[::2], bounds[1::2])))

    def closing_token(self) -> int | None:
        """The token that ends an answer, at which generation must stop."""
        messages = [Message("user", "Yes?"), Message("assistant", "Yes.", is_trained=True)]
        text = self.answers(Conversation("a short conversation", messages, []))[-1].text
        closing = next(filter(text.endswith, self._special), None)
        return closing and self._tokenizer.convert_tokens_to_ids(closing)

    def answers(self, conversation: Conversation) -> list[MarkedText]:
        """Return texts in which each answer is trained once. See Note [Finding the answers]."""
        self._check_roles(conversation)
        answers = [at for at, message in enumerate(conversation.messages) if message.is_trained]
        if not answers:
            return []
        conversation, text = self._checked(_up_to(conversation, answers[-1] + 1))
        whole = MarkedText(text)
        apart: list[MarkedText] = []
        for index in answers:
            alone = text if index == answers[-1] else self._write(_up_to(conversation, index + 1))
            span = Span(self._start(_up_to(conversation, index), alone), self._end(alone))
            moved = self._in_whole(conversation.messages[index], alone, span, text)
            if moved is not None:
                whole.trained.append(moved)
            elif apart and alone.startswith(apart[-1].text.rstrip()):  # A chain of tool calls.
                apart[-1] = MarkedText(alone, [*apart[-1].trained, span])
            else:
                apart.append(MarkedText(alone, [span]))
        return [self._closed(each) for each in (*apart, whole)]

    def _check_roles(self, conversation: Conversation) -> None:
        """Answers under a role that nobody knows would be left untrained in silence."""
        for number, message in enumerate(conversation.messages, 1):
            role = message.role
            if role in _ROLES or re.search(f"['\"]{re.escape(role)}['\"]", self._template_source):
                continue
            raise UserError(
                f'{conversation.where}: message {number} has the role "{role}", which the '
                'model\'s chat template does not know. Make it "system", "user", "assistant" or '
                '"tool", or train on all turns with --train-on all.'
            )

    def _start(self, before: Conversation, alone: str) -> int:
        """Find where an answer begins in `alone`, the text of `before` and that answer."""
        if before.messages:
            prompt = self._write(before, as_prompt=True)
            start = _common_length(prompt, alone)
            if start == len(prompt):
                return start
            if start >= _common_length(prompt, self._write(before)):
                # The prompt may end in "<think>" where the answer begins with "</think>".
                return len(_OPEN_TAG.sub("", alone[:start]))
        # There is no prompt, or the answer has changed how the turn before it is written.
        marked = replace(before, messages=[*before.messages, Message("assistant", _MARK)])
        return _common_length(self._write(marked).rpartition(_MARK)[0], alone)

    def _end(self, alone: str) -> int:
        """Find where the last answer ends. A few templates always go on to prompt for another."""
        closing = self._any_special.match(self._after_a_question)
        if closing and alone.endswith(self._after_a_question):
            return len(alone) - len(self._after_a_question) + closing.end()
        return len(alone.rstrip())

    @cached_property
    def _after_a_question(self) -> str:
        """What closes a user's turn and opens the answer's."""
        question = Conversation("a single question", [Message("user", _MARK)], [])
        return self._write(question, as_prompt=True).rpartition(_MARK)[2]

    def _in_whole(self, answer: Message, alone: str, span: Span, whole: str) -> Span | None:
        """Find in the `whole` conversation the answer that lies at `span` when it comes last."""
        if whole.startswith(alone[: span.end]):
            return span
        if not whole.startswith(alone[: span.start]):
            return None
        next_special = self._any_special.search(whole, span.start)  # It should end the turn.
        if next_special is None:
            return None
        turn = whole[span.start : next_special.end()]
        said = [answer.reasoning.strip(), answer.content.strip(), *map(name_of, answer.tool_calls)]
        is_whole = all(part in turn for part in said) and turn.strip() in alone[span.start :]
        return Span(span.start, next_special.end()) if is_whole else None

    def _closed(self, marked: MarkedText) -> MarkedText:
        """End each answer with a special token, at which generation can stop."""
        text = marked.text[: marked.trained[-1].end]
        if not text.endswith(self._special):
            text += self._eos
        trained = []
        for start, end in marked.trained:
            # In some templates the only such token is the one that opens the next turn.
            following = self._any_special.match(text, end)
            if following and not text.endswith(self._special, start, end):
                end = following.end()
            trained.append(Span(start, end))
        return MarkedText(text, trained)

    def _checked(self, conversation: Conversation) -> tuple[Conversation, str]:
        """Write the conversation, and raise if the template leaves some of it out in silence.

        Reasoning that the template has no place for goes into the answer, so the conversation is
        returned too.
        """
        messages = list(conversation.messages)
        for index, message in enumerate(messages):
            if message.is_trained and not self._writes(conversation, index, "reasoning"):
                content = f"<think>\n{message.reasoning.strip()}\n</think>\n\n{message.content}"
                messages[index] = replace(message, content=content, reasoning="")
                self.has_inlined_reasoning = True
        conversation = replace(conversation, messages=messages)
        text = self._write(conversation)
        for index, message in enumerate(messages):
            if message.tool_calls and not self._writes_calls(conversation, index):
                raise _left_out(conversation, f"the tool call in message {index + 1}")
            is_usual = message.role in ("user", "assistant") and not message.tool_calls
            if is_usual and message.content.strip() in text:  # Far quicker than `_writes`.
                continue
            if not self._writes(conversation, index, "content"):
                what = "reasoning or text" if _THINK_TAG.search(message.content) else "text"
                raise _left_out(conversation, f"the {what} of message {index + 1} ({message.role})")
        if conversation.tools and not self._writes_tools(conversation):
            raise _left_out(conversation, 'the "tools"')
        return conversation, text

    def _writes(self, conversation: Conversation, index: int, part: str) -> bool:
        """Whether the template writes this part of a message, however it may quote or trim it."""
        message = conversation.messages[index]
        value = getattr(message, part)
        if not value.strip():
            return True
        if not message.is_trained:
            return _MARK in self._write(_changed(conversation, index, **{part: value + _MARK}))
        # An answer must have all of it, and some templates keep only what follows its reasoning.
        pieces = _THINK_TAG.split(value)
        marks = {at: f"{_MARK}{at}_" for at in range(0, len(pieces), 2) if pieces[at].strip()}
        marked = "".join(piece + marks.get(at, "") for at, piece in enumerate(pieces))
        text = self._write(_up_to(_changed(conversation, index, **{part: marked}), index + 1))
        return all(mark in text for mark in marks.values())

    def _writes_tools(self, conversation: Conversation) -> bool:
        marked = _renamed(conversation.tools)
        text = self._write(replace(conversation, tools=marked))
        return all(name_of(tool) in text for tool in marked)

    def _writes_calls(self, conversation: Conversation, index: int) -> bool:
        marked = _renamed(conversation.messages[index].tool_calls)
        text = self._write(_changed(_up_to(conversation, index + 1), index, tool_calls=marked))
        return all(name_of(call) in text for call in marked)

    def _write(self, conversation: Conversation, as_prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                [_for_template(message) for message in conversation.messages],
                tools=conversation.tools or None,
                chat_template=self._template,
                add_generation_prompt=as_prompt,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(
                f"{conversation.where}: the model's chat template refuses these messages: "
                f"{first_line(error)}. Change them, or choose another model."
            ) from error


def _for_template(message: Message) -> dict[str, Any]:
    """Templates ask only whether a field is there, so an empty one is left out."""
    fields = {"role": message.role, "content": message.content, **dict(message.others)}
    if message.tool_calls:
        fields["tool_calls"] = list(message.tool_calls)
    if message.reasoning:
        fields |= dict.fromkeys(REASONING, message.reasoning)  # Each has its own name for it.
    return fields


def _renamed(tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give calls or schemas names that stand nowhere else in the conversation."""
    renamed = []
    for number, tool in enumerate(tools):
        name = {"name": f"{_MARK}{number}_"}
        is_nested = isinstance(tool.get("function"), dict)
        renamed.append(tool | ({"function": tool["function"] | name} if is_nested else name))
    return renamed


def _up_to(conversation: Conversation, count: int) -> Conversation:
    return replace(conversation, messages=conversation.messages[:count])


def _changed(conversation: Conversation, index: int, **changes: Any) -> Conversation:
    messages = list(conversation.messages)
    messages[index] = replace(messages[index], **changes)
    return replace(conversation, messages=messages)


def _left_out(conversation: Conversation, what: str) -> UserError:
    return UserError(
        f"{conversation.where}: the model's chat template leaves out {what}, so the model would "
        "never see it. Choose a model whose template writes it, or remove such records."
    )


def _common_length(first: str, second: str) -> int:
    """How many characters both texts begin with."""
    if second.startswith(first):
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), len(second))


def _adds_start(tokenizer: Any) -> bool:
    """Whether the tokenizer begins every text with its start token."""
    return tokenizer("Some text.")["input_ids"][0] == tokenizer.bos_token_id
