"""The data and the tokenizer of the tests' runs."""

from tests.models import VOCABULARY

# Ten sequences, so that a few steps go past the end of a pass.
TEXT = "".join(f"{n} squared is {n * n}.\n" for n in range(10, 19))


def character_tokenizer():
    """One token for each printable character."""
    import tokenizers
    import transformers

    symbols = ["<pad>", "<s>", "</s>", "<unk>", "\n", *map(chr, range(32, 127))]
    assert len(symbols) <= VOCABULARY
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
