import copy
import itertools

import pytest
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers, processors

from tsharded.cli.data import tokenize as tokenizing
from tsharded.cli.data.documents import Data, Documents
from tsharded.cli.data.format_1 import Chat
from tsharded.cli.errors import UserError

PROSE = "\n".join("".join(each) for each in itertools.islice(Documents(Data(None)), 6))[:12_000]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
TEMPLATE = (
    "<s>{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system') }}"
    "{% elif m.role != 'human' %}[{{ m.role }}]{{ m.content }}</s>{{ '\\n' }}{% endif %}"
    "{% endfor %}"
)


def tokenize(documents, tokenizer):
    return list(itertools.chain(*tokenizing.tokenize(documents, tokenizer)))


def spelled(documents, tokenizer):
    return "".join(tokenizer.convert_ids_to_tokens(tokenize(documents, tokenizer)))


def framed(core, frame):
    """A tokenizer that adds special tokens, as Llama's does."""
    specials = [(token, core.token_to_id(token)) for token in ("<s>", "</s>")]
    core.post_processor = processors.TemplateProcessing(frame, special_tokens=specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    )


@pytest.fixture
def with_start(tokenizer):
    return framed(copy.deepcopy(tokenizer.backend_tokenizer), "<s> $A")


def test_each_document_has_one_start_and_one_end(tokenizer, with_start):
    assert spelled([["ab", "cd"], ["ef</s>"]], tokenizer) == "abcd</s>ef</s>"
    assert spelled([["ab"], ["<s>cd</s>"]], with_start) == "<s>ab</s><s>cd</s>"


@pytest.mark.parametrize("kind", ["gpt2", "llama", "no spaces"])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(monkeypatch, kind):
    text = "".join(PROSE.split()) if kind == "no spaces" else PROSE
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "gpt2":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        core.normalizer = normalizers.Sequence(steps)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "</s>"])
    core.train_from_iterator(text.splitlines(keepends=True), trainer)
    tokenizer = framed(core, "<s> $A </s>")
    monkeypatch.setattr(tokenizing, "PIECE", 200)
    monkeypatch.setattr(tokenizing, "CONTEXT", 64)
    chunks = [text[start : start + 333] for start in range(0, len(text), 333)]
    assert tokenize([chunks, [text]], tokenizer) == tokenizer(text)["input_ids"] * 2


def test_a_chat_of_format_1_has_only_the_special_tokens_of_its_template(with_start):
    chat = Chat(CHAT, None, "here")
    assert spelled([chat], with_start) == "<s>user: Hi\nassistant: Yes?\n</s>"
    with_start.chat_template = TEMPLATE
    assert spelled([chat], with_start) == "<s>[user]Hi</s>\n[assistant]Yes?</s>\n"
    with_start.chat_template = TEMPLATE.replace("</s>", "")
    assert spelled([chat], with_start) == "<s>[user]Hi\n[assistant]Yes?\n</s>"


@pytest.mark.parametrize(("role", "cause"), [("system", "No system"), ("human", "leaves out")])
def test_a_chat_of_format_1_that_the_template_cannot_write_is_refused(with_start, role, cause):
    with_start.chat_template = TEMPLATE
    with pytest.raises(UserError, match=f"line 7: .*{cause}"):
        tokenize([Chat([{"role": role, "content": "Hm"}, *CHAT], None, "line 7")], with_start)
