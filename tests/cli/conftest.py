import pytest

from tests.cli.launcher import warm_process
from tests.models import VOCABULARY, build


@pytest.fixture(scope="package")
def warm():
    with warm_process() as executor:
        yield lambda function, *arguments: executor.submit(function, *arguments).result()


@pytest.fixture(scope="session")
def tokenizer():
    """One token for each printable character."""
    import tokenizers
    import transformers

    symbols = ["<pad>", "<s>", "</s>", "<unk>", "\n", *map(chr, range(32, 127))]
    assert len(symbols) <= VOCABULARY
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.fixture(scope="session")
def llama(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("llama")
    build("llama").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory, tokenizer):
    """With dropout, so that a run depends on its random state."""
    folder, model = tmp_path_factory.mktemp("gpt2"), build("gpt2")
    model.config.resid_pdrop = 0.2
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Ten rows, so that a few steps go past the end of a pass."""
    path = tmp_path_factory.mktemp("data") / "data.txt"
    path.write_text("".join(f"{n} squared is {n * n}.\n" for n in range(10, 19)))
    return path
