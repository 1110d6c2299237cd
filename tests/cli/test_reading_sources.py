"""Folders, `save_to_disk` and the hub, which is a server that the test starts."""

import json
import socket
from pathlib import Path

import pytest

from tests.cli.fake_hub import fake_hub
from tests.cli.reading import contents
from tsharded.cli.data.reading import hub, read
from tsharded.cli.errors import UserError

CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: en/train-*}
  - {split: test_sft, path: [en/held.jsonl]}
- config_name: fr
  data_files: fr/*.csv
---
About the data.
"""
REPOSITORY = {
    "README.md": CARD,
    "en/train-1.jsonl": '{"text": "007"}',
    "en/train-0.jsonl": '{"text": "NA"}',
    "en/held.jsonl": '{"text": "held"}',
    "fr/a.csv": "text\n007",
    "fr/old/b.csv": "text\nold",
}


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def texts(source):
    return [each if isinstance(each, str) else each["text"] for each in contents(Path(source))]


def test_a_folder_gives_its_data_files_in_order_and_names_the_others(tmp_path, capsys):
    files = {
        "b.txt": "b",
        "a/z.JSONL": '{"text": "a"}',
        "c.csv": "text\nc",
        "notice-1.csv": "text\nd",
    }
    left_out = ["README.md", "LICENSE", ".hidden.txt", ".git/a.txt", "__MACOSX/b.txt", "make.py"]
    fill(tmp_path, files | dict.fromkeys(left_out, "no"))
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert texts(tmp_path) == ["a", "b", "c", "d"]
    assert "left out: make.py." in capsys.readouterr().err


def test_a_folders_test_files_are_not_trained_on(tmp_path, capsys):
    fill(tmp_path, {"train.txt": "a", "latest.txt": "b", "test/0.txt": "c", "my_dev.txt": "d"})
    assert texts(tmp_path) == ["b", "a"]
    assert "and not my_dev.txt, test/0.txt" in capsys.readouterr().err
    assert texts(f"{tmp_path}:test") == texts(tmp_path / "test") == ["c"]
    assert texts(f"{tmp_path}:validation") == texts(f"{tmp_path}:dev") == ["d"]


def test_evaluation_does_not_read_the_train_split_of_several(dataset, tmp_path_factory):
    def held_out(source):
        return [record.fields["text"] for record in read(Path(source), is_held_out=True)]

    assert held_out(dataset) == ["held"]
    assert held_out(f"{dataset}:train") == ["NA", "007"]
    files = {f"{name}.csv": f"text\n{name}" for name in ("train", "test", "valid")}
    assert held_out(fill(tmp_path_factory.mktemp("splits"), files)) == ["valid"]


def test_what_save_to_disk_wrote_is_read_without_its_caches(tmp_path):
    datasets = pytest.importorskip("datasets")
    chat = [{"role": "user", "content": [{"text": "a"}]}, {"role": "assistant", "content": "007"}]
    rows = [{"text": str(n), "messages": chat} for n in range(3)]
    train = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    held = datasets.Dataset.from_list([{"text": "held"}])
    datasets.DatasetDict(train=train, held=held).save_to_disk(tmp_path, num_shards={"train": 2})
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: {"text": "mapped"})
    assert list(tmp_path.glob("train/cache-*"))
    assert contents(tmp_path) == contents(tmp_path / "train") == rows
    assert texts(f"{tmp_path}:held") == ["held"]


@pytest.fixture(params=["hub", "downloaded"])
def dataset(request, tmp_path):
    if request.param == "downloaded":
        yield fill(tmp_path, REPOSITORY)
    else:
        with fake_hub(tmp_path, {"datasets/someone/chats": REPOSITORY}):
            yield "someone/chats"


def test_a_dataset_card_names_the_splits_and_configurations(dataset):
    assert texts(dataset) == ["NA", "007"]
    assert texts(f"{dataset}:test_sft") == ["held"]
    assert texts(f"{dataset}:fr:train") == ["007"]
    with pytest.raises(UserError, match="no split 'test', only train, test_sft"):
        texts(f"{dataset}:test")
    with pytest.raises(UserError, match="no configuration 'de', only en, fr"):
        texts(f"{dataset}:de:train")


def test_only_the_split_is_downloaded_and_only_once(tmp_path):
    files = {"train.json": json.dumps([{"text": "a"}]), "test.json": "[]", "make.py": ""}
    with fake_hub(tmp_path, {"datasets/someone/chats": files}) as requests:
        assert texts("someone/chats") == texts("someone/chats") == ["a"]
        with pytest.raises(UserError, match="no such file or folder, and no such dataset"):
            texts("someone/typo")
    downloads = [path for method, path in requests if method == "GET" and "/resolve/" in path]
    assert [Path(path).name for path in downloads] == ["train.json"]


@pytest.mark.parametrize("name", ["chats", "dta/a.jsonl", "data/chats", "/no/chats", "a" * 300])
def test_a_mistyped_file_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(fill(tmp_path, {"data/a.txt": "a"}))
    with fake_hub(tmp_path, {}) as requests, pytest.raises(UserError, match=r"No such|too long"):
        texts(name)
    assert not requests


def test_a_hub_that_never_answers_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "_TIMEOUT", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        with pytest.raises(UserError, match="no such file or folder, and the hub could not be"):
            texts("dta/chats")


def test_a_folder_without_data_is_refused(tmp_path):
    with pytest.raises(UserError, match="has no data files"):
        texts(fill(tmp_path, {"README.md": "a", "a.xlsx": ""}))
