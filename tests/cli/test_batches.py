import pytest
import torch

from tsharded.cli.data.documents import Data, Documents, survey
from tsharded.cli.data.sampler import TokenDataset, shuffled
from tsharded.cli.data.token_file import Tokenizing, find_token_file, write_token_file
from tsharded.cli.errors import UserError
from tsharded.cli.train.lr_schedule import lr_factor


def tokenized(text, folder, tokenizer, seq_len, known=None):
    (folder / "a.txt").write_text(text)
    documents = Documents(Data([folder / "a.txt"]))
    return write_token_file(folder / "tokens", documents, Tokenizing(tokenizer, known, seq_len))


def spelled(sequences, tokenizer):
    return ["".join(tokenizer.convert_ids_to_tokens(each)) for each in sequences]


def test_sequences_predict_each_token_once(tmp_path, tokenizer):
    token_file = tokenized("abcdefghijkl", tmp_path, tokenizer, seq_len=4)
    assert spelled(token_file.read(range(len(token_file))), tokenizer) == [
        "abcde",
        "efghi",
        "ijkl</s>",
    ]


def test_tokens_are_found_again_only_if_whole(tmp_path, tokenizer):
    token_file = tokenized("abcdefgh", tmp_path, tokenizer, seq_len=4)
    digest = survey(Data([tmp_path / "a.txt"])).digest
    assert find_token_file(tmp_path / "tokens", digest, 4) == token_file
    token_file.path.write_bytes(token_file.path.read_bytes()[::-1])
    assert find_token_file(tmp_path / "tokens", digest, 4) is None


def test_a_token_that_the_model_lacks_is_refused(tmp_path, tokenizer):
    with pytest.raises(UserError, match="gives token 95, but the model has only 95"):
        tokenized("az", tmp_path, tokenizer, seq_len=1, known=95)


@pytest.mark.parametrize("size", [2, 7])
def test_each_pass_takes_every_sequence_once_but_for_those_held_out(tmp_path, tokenizer, size):
    token_file = tokenized("abcdefg", tmp_path, tokenizer, seq_len=1)
    held_out, dataset = TokenDataset.of(token_file).split(2)
    held = spelled(held_out.in_order(0, 100)[:, :1], tokenizer)
    drawn = torch.cat([dataset.batch(step, size, seed=0) for step in range(1, 11)])
    passes = spelled(drawn[:, 0].view(-1, 5), tokenizer)
    assert all(sorted([*order, *held]) == list("abcdefg") for order in passes)
    assert len(set(passes)) > 1
    assert not torch.equal(dataset.batch(1, 20, seed=0), dataset.batch(1, 20, seed=1))


def test_the_order_is_a_permutation_that_mixes_well():
    for count in [*range(1, 20), 63, 64, 65, 1000]:
        order = [shuffled(index, count, "key") for index in range(count)]
        assert sorted(order) == list(range(count))
    pairs = torch.tensor([range(999), order[:-1], order[1:]], dtype=torch.float64)
    assert (torch.corrcoef(pairs) - torch.eye(3)).abs().max() < 0.1
    assert 10**12 < shuffled(0, 10**15, "key") < 10**15


@pytest.mark.parametrize("decay", ["none", "linear", "cosine"])
def test_the_rate_rises_and_then_follows_transformers(decay):
    from transformers import get_scheduler

    name = "constant_with_warmup" if decay == "none" else decay
    theirs = get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), 4, 10).lr_lambdas[0]
    ours = [lr_factor(step, 10, 4, decay) for step in range(1, 11)]
    assert ours == pytest.approx([0.25, 0.5, 0.75, 1, *map(theirs, range(4, 10))])
