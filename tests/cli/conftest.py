import pytest

from tests.cli.inputs import TEXT, character_tokenizer
from tests.cli.launcher import warm_process
from tests.models import build


@pytest.fixture(scope="package")
def warm():
    with warm_process() as executor:
        yield lambda function, *arguments: executor.submit(function, *arguments).result()


@pytest.fixture(scope="session")
def tokenizer():
    return character_tokenizer()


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
    path = tmp_path_factory.mktemp("data") / "data.txt"
    path.write_text(TEXT)
    return path
