from tests.cli.conftest import tokenizer  # noqa: F401
