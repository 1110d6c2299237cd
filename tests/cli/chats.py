"""Conversations, a tokenizer for them, and their loss in plain transformers."""

import json
from importlib.util import find_spec
from pathlib import Path

import torch

from tests.cli.inputs import character_tokenizer

# In the character tokenizer, "<s>" and "</s>" are one token each.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


# Of unequal lengths and shares of trained tokens, with answers that a reader might take for values.
CHATS = [
    [user("Pad 7."), assistant("007")],
    [user("Hi"), assistant("Yes?"), user("Bye"), assistant('So long; "friend", bye.')],
    [user("Unknown?"), assistant("NA")],
    [user("Two\nlines, please"), assistant("One,\ntwo")],
    [user("When?"), assistant("2024-01-02")],
    [user("Say nothing at all, in JSON."), assistant("null")],
    [user("1.5?"), assistant("1.50")],
    [user("A"), assistant("B")],
]


def chat_tokenizer():
    import tokenizers

    tokenizer = character_tokenizer()
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def real_template(name):
    """One of the models' own chat templates, which TRL ships."""
    return (Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_chats(path, chats=CHATS):
    return write_records(path, [{"messages": chat} for chat in chats])


def labelled(chat, tokenizer):
    """The tokens and labels of a chat under `TEMPLATE`, worked out by hand."""
    tokens = []
    labels = []
    for message in chat:
        pieces = [f"<s>{message['role'][0]}:", f"{message['content']}</s>", "\n"]
        for index, piece in enumerate(pieces):
            ids = tokenizer(piece, add_special_tokens=False)["input_ids"]
            tokens += ids
            labels += ids if index == 1 and message["role"] == "assistant" else [-100] * len(ids)
    return torch.tensor([tokens]), torch.tensor([labels])


def mean_loss(model, chats, tokenizer):
    """transformers' loss on each chat alone, as the mean over all their trained tokens."""
    total = count = 0
    for chat in chats:
        tokens, labels = labelled(chat, tokenizer)
        trained = (labels != -100).sum()
        total += model(tokens, labels=labels).loss * trained
        count += trained
    return total / count
