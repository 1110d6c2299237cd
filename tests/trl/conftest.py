import pytest

from tests.trl.support import save_models


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder that holds the pretrained models, by their names."""
    return save_models(tmp_path_factory.mktemp("models"))
