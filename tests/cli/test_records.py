"""What a record's fields mean, in each of their common spellings."""

import json

import pytest

from tests.cli.chats import assistant, user, write_records
from tsharded.cli.data.documents import Data, Documents, survey
from tsharded.cli.data.examples import Completion, Message
from tsharded.cli.data.messages import MAX_MESSAGES
from tsharded.cli.data.records import Fields, meaning_of
from tsharded.cli.errors import UserError


def read(record, **named):
    return meaning_of(Fields("here", record, named))


def turns(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


def part(text):
    return {"type": "text", "text": text}


CHAT = [{"role": "system", "content": "Be brief."}, user("Colour?\n\nGrass"), assistant("007")]
EXPECTED = [
    Message("system", "Be brief."),
    Message("user", "Colour?\n\nGrass"),
    Message("assistant", "007", is_trained=True),
]
ALPACA = {"system": "Be brief.", "instruction": "Colour?", "input": "Grass", "output": "007"}
SPELLINGS = {
    "messages": {"messages": CHAT},
    "beside a text": {"text": "Other.", "prompt": "Other.", "messages": CHAT},
    "in a cell": {"Messages": json.dumps(CHAT), "Instruction": "", "Output": ""},
    "from pandas": {"messages": repr(CHAT)},
    "with nulls": {"text": None, "messages": [each | {"name": None} for each in CHAT]},
    "in parts": {"messages": [CHAT[0], user([part("Colour?"), part("\n\nGrass")]), CHAT[2]]},
    "upper case": {
        "MESSAGES": [{"Role": m["role"].title(), "Content": m["content"]} for m in CHAT]
    },
    "sharegpt": {
        "system": "Be brief.",
        "conversations": turns(("human", "Colour?\n\nGrass"), ("gpt", "007")),
    },
    "alpaca": ALPACA,
    "alpaca beside empty columns": {" Messages ": "", "text": "Other.", **ALPACA, "images": None},
    "dolly": {
        "system": "Be brief.",
        "instruction": "Colour?",
        "context": "Grass",
        "response": "007",
    },
    "a question in its context": {
        "system": "Be brief.",
        "question": "Colour?",
        "context": "Grass",
        "response": "007",
        "reasoning": "off",
    },
    "a prompt and its input": ALPACA | {"instruction": "", "prompt": "Colour?", "images": "[]"},
    "with NaN": ALPACA | dict.fromkeys(("context", "image", "tools"), float("nan")),
    "prompt and completion": {"prompt": CHAT[:2], "completion": CHAT[2:]},
    "marked as good": {"messages": CHAT, "label": True},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_same_conversation(name):
    assert read(SPELLINGS[name]).messages == EXPECTED


def test_other_fields_are_named_or_ignored():
    record = {"Rules": "Be brief.", "Q": "Colour?\n\nGrass", "A": "007", "text": "?", "label": 0}
    assert read(record, system="rules", instruction="q", output="a", label="").messages == EXPECTED
    assert read(SPELLINGS["beside a text"], messages="") == "Other."
    assert read({"body": "Mine.", "messages": CHAT}, text="body") == "Mine."


def test_history_comes_before_the_question_and_is_trained():
    messages = read(ALPACA | {"history": [["Hello.", "Hello!"]]}).messages
    earlier = [Message("user", "Hello."), Message("assistant", "Hello!", is_trained=True)]
    assert messages == [EXPECTED[0], *earlier, *EXPECTED[1:]]


def test_strings_are_a_prompt_and_its_completion():
    assert read({"Prompt": "[1] + ", "Completion": 2}) == Completion("here", "[1] + ", "2")


@pytest.mark.parametrize(
    "switch",
    [{"weight": 0}, {"train": False}, {"masked": True}, {"label": False}, {"loss_mask": 0}],
)
def test_an_answer_can_be_left_untrained(switch):
    chat = [user("2+2?"), assistant("5", **switch), user("No."), assistant("4", weight=1)]
    assert [each.is_trained for each in read({"messages": chat}).messages] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    "record", [{"text": "a", "weight": 0}, {"instruction": "a", "output": "", "text": "### a"}]
)
def test_an_unwanted_text_and_a_question_without_an_answer_are_dropped(record):
    assert read(record) is None


@pytest.mark.parametrize("result", [[{"text": "hit", "url": "é"}], [{"temp": 3}], {"temp": 3}, []])
def test_a_tools_own_json_is_kept_whole(result):
    (message,) = read({"messages": [{"role": "tool", "content": result}]}).messages
    assert json.loads(message.content) == result


def test_answers_within_a_prompt_are_not_trained():
    record = {"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]}
    assert [each.is_trained for each in read(record).messages] == [0, 0, 0, 1]


FUNCTION = {"name": "tide", "arguments": {"port": "Brest"}}
ENCODED = FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}
RESULT = {"role": "tool", "content": "14:05"}
CALLS = {
    "openai": [assistant(None, tool_calls=[{"type": "function", "function": ENCODED}]), RESULT],
    "older": [assistant(None, function_call=ENCODED), RESULT | {"role": "function"}],
    "flat": [assistant("", tool_calls=json.dumps([FUNCTION])), RESULT],
    "sharegpt": turns(("function_call", json.dumps(FUNCTION)), ("observation", "14:05")),
    "anthropic": [
        assistant([{"type": "tool_use", "name": "tide", "input": {"port": "Brest"}}]),
        user([{"type": "tool_result", "content": [part("14:05")]}]),
    ],
}


@pytest.mark.parametrize("name", CALLS)
def test_each_spelling_gives_the_same_tool_call(name):
    conversation = read({"messages": CALLS[name], "tools": json.dumps([{"name": "tide"}])})
    call = {"type": "function", "function": FUNCTION}
    assert conversation.messages == [
        Message("assistant", "", is_trained=True, tool_calls=(call,)),
        Message("tool", "14:05"),
    ]
    assert conversation.tools == [{"type": "function", "function": {"name": "tide"}}]


@pytest.mark.parametrize(
    "answer",
    [
        assistant("4", reasoning_content="Add."),
        assistant("4", thinking="Add."),
        assistant([{"type": "thinking", "thinking": "Add."}, part("4")]),
    ],
)
def test_reasoning_is_kept_apart_from_the_answer(answer):
    (message,) = read({"messages": [answer]}).messages
    assert message == Message("assistant", "4", is_trained=True, reasoning="Add.")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": CHAT, "label": False}, '"label" marks this answer as a bad one.*preference'),
        ({**ALPACA, "KTO_tag": "FALSE"}, '"KTO_tag" marks'),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, '"chosen" makes this preference data'),
        ({"messages": CHAT, "images": ["cat.png"]}, 'media, in "images"'),
        ({"messages": [user([{"type": "image_url"}])]}, 'message 1 has media, in "image_url"'),
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, "message 2 has a weight of 0.5"),
        ({"messages": [assistant([part("a") | {"train": False}])]}, "whole or not at all"),
        ({"question": "a", "answer": "b"}, r'only \["question", "answer"\].*--fields'),
        ({"instruction": "a", "output": ["b"]}, '"output" is a list, not text'),
        ({"messages": "Hi"}, "not valid JSON"),
        ({"messages": [{"content": "Hi"}]}, 'message 1 has no "role"'),
        ({"messages": [assistant(None, tool_calls=[{"arguments": {}}])]}, 'has no "name"'),
        ({"messages": [user("a")] * (MAX_MESSAGES + 1)}, "more than 2,000 messages"),
        ({"text": "\ud83d"}, "surrogate"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_its_place(tmp_path, record, cause):
    path = write_records(tmp_path / "a.jsonl", [{"text": "Fine."}, record])
    with pytest.raises(UserError, match=f"a.jsonl, line 2.*{cause}"):
        survey(Data([path]))


def test_records_of_each_shape_share_a_file_and_are_counted(tmp_path):
    records = [
        {"messages": CHAT, "id": 1},
        ALPACA | {"output": " "},
        ALPACA | {"weight": 0},
        {"prompt": "a", "completion": "b"},
        {"text": "c", "label": 0},
    ]
    tally = survey(Data([write_records(tmp_path / "a.jsonl", records)])).tally
    assert list(tally.report("--data", 8))[:3] == [
        "--data has 1 conversation, 1 prompt and completion, 1 text.",
        'Fields used: "completion", "input", "instruction", "messages", "output", "prompt", '
        '"text", "weight". Not used: "id", "label", "system".',
        "Dropped 2 records with nothing to train on.",
    ]


def test_a_file_with_nothing_in_it_is_refused(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": " "}, {"messages": []}])
    with pytest.raises(UserError, match="holds no text"):
        list(Documents(Data([path])))
