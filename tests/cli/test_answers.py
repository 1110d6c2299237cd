"""Which tokens of a conversation are trained, under the models' own chat templates."""

import itertools

import pytest
import tokenizers
import transformers

from tests.cli.chats import assistant, real_template, user
from tsharded.cli.data.marking import Marker
from tsharded.cli.data.records import Fields, meaning_of
from tsharded.cli.data.rows import STARTS, TOKEN, UNTRAINED
from tsharded.cli.data.tally import Tally
from tsharded.cli.errors import UserError

SPECIAL = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
]
END = {
    "smollm2": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "llama3_1_v2": "<|eot_id|>",  # It always ends with the prompt for another answer.
    None: "</s>",
}
NO_THOUGHT = "<think>\n\n</think>\n\n"
CALL = {"name": "tide", "arguments": '{"port": "Brest"}'}
WITH_A_TOOL = [
    user("High tide?"),
    assistant(None, tool_calls=[{"type": "function", "function": CALL}]),
    {"role": "tool", "content": "14:05"},
    assistant("Soon."),
]


@pytest.fixture(scope="module")
def tokenizer():
    """Of bytes, with merges across words and line ends as real ones have."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=SPECIAL, initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet()
    )
    core.train_from_iterator(["assistant\n\n user Yes. Four Five think"], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    )


def marked(tokenizer, template, record, train_on="answers"):
    tokenizer.chat_template = template and real_template(template)
    return Marker(tokenizer, train_on, 2048, Tally()).mark(meaning_of(Fields("here", record, {})))


def trained(tokenizer, template, messages, **fields):
    """The trained stretches of each example that the conversation gives."""
    examples = []
    for example in marked(tokenizer, template, {"messages": messages, **fields}):
        stretches = itertools.groupby(example.tolist(), lambda token: token & UNTRAINED)
        examples.append([tokenizer.decode(list(ids)) for flag, ids in stretches if not flag])
    return examples


@pytest.mark.parametrize("template", END)
def test_only_the_answers_and_their_ends_are_trained(tokenizer, template):
    messages = [
        {"role": "system", "content": "Say Yes."},
        *(user("Yes."), assistant("Yes.")),  # An answer that also stands in its prompt.
        *(user("2+2?"), assistant("Five", weight=0)),
        *(user("assistant\nAgain?"), assistant("Four é 😀")),
        user("Thanks."),
    ]
    space = "" if template else " "
    first = f"{space}Yes.{END[template]}"
    last = f"{space}{NO_THOUGHT * (template == 'qwen3')}Four é 😀{END[template]}"
    assert trained(tokenizer, template, messages) == [[first, last]]


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "llama3_1"])
def test_the_tokens_are_those_of_the_template(tokenizer, template):
    messages = [user("a"), assistant("b"), user("c"), assistant("d")]
    (example,) = marked(tokenizer, template, {"messages": messages})
    expected = tokenizer.apply_chat_template(messages, tokenize=False).rstrip()
    assert (example & TOKEN).tolist() == tokenizer(expected)["input_ids"]
    assert (example & STARTS != 0).nonzero()[0].tolist() == [0]
    (whole,) = marked(tokenizer, template, {"messages": messages}, train_on="all")
    assert (whole & UNTRAINED != 0).nonzero()[0].tolist() == [0]


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "llama3_1"])
def test_no_reasoning_is_lost(tokenizer, template):
    messages = [
        *(user("a"), assistant("b", reasoning_content="First.")),
        *(user("c"), assistant("<think>\nSecond.\n</think>\n\nd")),
        *(user("e"), assistant("f", reasoning="Third.")),
    ]
    answers = [
        f"<think>\n{thought}\n</think>\n\n{answer}{END[template]}"
        for thought, answer in [("First.", "b"), ("Second.", "d"), ("Third.", "f")]
    ]
    # Qwen3 leaves out the reasoning of earlier turns, so each is trained where it comes last.
    expected = [[answer] for answer in answers] if template == "qwen3" else [answers]
    assert trained(tokenizer, template, messages) == expected


def test_an_untrained_answer_just_before_another_stays_untrained(tokenizer):
    messages = [user("a"), assistant("Five", weight=0), assistant("Four")]
    assert trained(tokenizer, "qwen3", messages) == [["Four<|im_end|>"]]


def test_a_tool_call_is_trained_and_its_result_is_not(tokenizer):
    tools = [{"name": "tide", "parameters": {}}]
    call = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call><|im_end|>'
    last = f"{NO_THOUGHT}Soon.<|im_end|>"
    assert trained(tokenizer, "qwen3", WITH_A_TOOL, tools=tools) == [[call, last]]
    call = '{"name": "tide", "parameters": {"port": "Brest"}}<|eot_id|>'
    assert trained(tokenizer, "llama3_1", WITH_A_TOOL, tools=tools) == [[call, "Soon.<|eot_id|>"]]


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        ("smollm2", {"messages": WITH_A_TOOL}, "leaves out the tool call in message 2"),
        ("smollm2", {"messages": WITH_A_TOOL[::3], "tools": [{"name": "moon"}]}, 'out the "tools"'),
        ("qwen3", {"messages": [user("a") | {"role": "judge"}, assistant("b")]}, "1 has the role"),
        ("gemma", {"system": "a", "instruction": "b", "output": "c"}, "refuses.*System role"),
    ],
)
def test_what_the_template_cannot_write_is_refused(tokenizer, template, record, cause):
    with pytest.raises(UserError, match=f"here: .*{cause}"):
        marked(tokenizer, template, record)


def test_a_completion_gets_no_template(tokenizer):
    (example,) = marked(tokenizer, "qwen3", {"prompt": "2+2 is ", "completion": "Four"})
    assert tokenizer.decode(example & TOKEN) == "2+2 is Four</s>"
    assert tokenizer.decode(example[example & UNTRAINED == 0]) == " Four</s>"  # " Four" is a token.


def test_a_tokenizer_that_gives_no_offsets_finds_the_same_answers():
    tokenizer = transformers.ByT5Tokenizer()
    assert not tokenizer.is_fast
    messages = [user("é"), assistant("b"), user("c"), assistant("ü")]
    assert trained(tokenizer, None, messages) == [[" b</s>", " ü</s>"]]


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "llama3_1"])
def test_training_on_all_turns_leaves_out_an_unwanted_answer(tokenizer, template):
    messages = [user("2+2?"), assistant("Five", weight=0), user("Again?"), assistant("Four")]
    (example,) = marked(tokenizer, template, {"messages": messages}, "all")
    text = tokenizer.decode([token for token in example.tolist() if not token & UNTRAINED])
    assert [word in text for word in ("2+2?", "Five", "Again?", "Four")] == [1, 0, 1, 1]


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        ("qwen3", [assistant("<think>a</think>b<think>c</think>d")], "reasoning or text"),
        ("qwen3", [assistant("Sure. <think>a</think>b")], "reasoning or text"),
        ("smollm2", [{"role": "agent", "content": "a"}, assistant("b")], 'the role "agent"'),
        ("smollm2", [assistant("a")], 'leaves out the "tools"'),
    ],
)
def test_nothing_is_left_out_in_silence(tokenizer, template, record, cause):
    with pytest.raises(UserError, match=cause):
        trained(tokenizer, template, [user("Please search."), *record], tools=[{"name": "search"}])
