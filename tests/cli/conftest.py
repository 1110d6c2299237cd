import pytest
import torch

from tests.cli.inputs import TEXT, character_tokenizer
from tests.cli.launcher import warm_process
from tests.models import build


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`ranks(1, 2, slow=[2])` leaves the case with two ranks to `make test-all`."""
    for item in items:
        mark = item.get_closest_marker("ranks")
        if mark and item.callspec.params["world"] in mark.kwargs.get("slow", ()):
            item.add_marker("slow")


@pytest.fixture(scope="package")
def warm():
    with warm_process() as executor:
        yield lambda function, *arguments: executor.submit(function, *arguments).result()


@pytest.fixture(scope="session")
def tokenizer():
    return character_tokenizer()


def one_block(name):
    """A run's cost is mostly for each tensor, and the command line does the same for any number."""
    import transformers

    config = build(name).config
    config.num_hidden_layers = 1
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.fixture(scope="session")
def llama(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("llama")
    one_block("llama").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory, tokenizer):
    """With dropout, so that a run depends on its random state."""
    folder = tmp_path_factory.mktemp("gpt2")
    model = one_block("gpt2")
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
