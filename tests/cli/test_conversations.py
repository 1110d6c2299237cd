"""`tsharded train` on conversations, against transformers on each conversation alone."""

import csv
import gzip
import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.cli.chats import (
    CHATS,
    assistant,
    chat_tokenizer,
    mean_loss,
    user,
    write_chats,
    write_records,
)
from tests.cli.reference import load
from tests.cli.runs import LR, after_step, assert_same_run, attempt, metric
from tests.models import VOCABULARY, build
from tests.ranks import on_first
from tsharded.cli.data.documents import Data, Documents, survey
from tsharded.cli.data.packing import best_fit
from tsharded.cli.data.rows import IGNORED, Rows
from tsharded.cli.data.sampler import TokenDataset
from tsharded.cli.data.token_file import Tokenizing, write_token_file

ROW = 60  # Tokens. The chats fill 4 rows.
QLORA = ["--epochs", 3, "--lora", 2, "--frozen", "nf4"]


def with_tokenizer(model, folder):
    model.save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def chat_llama(tmp_path_factory):
    return with_tokenizer(build("llama"), tmp_path_factory.mktemp("chat-llama"))


@pytest.fixture(scope="session")
def convolutional(tmp_path_factory):
    """It has attention too, and takes packed attention without complaint."""
    torch.manual_seed(0)
    config = transformers.Lfm2Config(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        layer_types=["conv", "full_attention"],
        initializer_range=0.2,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    return with_tokenizer(model, tmp_path_factory.mktemp("convolutional"))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl")


def train(model, data, out, *more, code=0):
    actual, output = attempt(model, data, out, "--seq-len", ROW, *more, steps=None)
    assert actual == code, f"{actual}\n{output}"
    return output


def assert_trains_as_transformers_does(folder, out, weight_decay=0.0, max_norm=1.0):
    """For a run of two steps, each of which takes all chats."""
    model = load(folder)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR)
    losses = []
    norms = []
    for _ in range(2):
        loss = mean_loss(model, CHATS, chat_tokenizer())
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm).item())
        optimizer.step()
        optimizer.zero_grad()
    assert metric(out, "loss") == pytest.approx(losses, abs=1e-5)
    assert metric(out, "grad_norm") == pytest.approx(norms, rel=1e-4)
    held_out = mean_loss(model, CHATS, chat_tokenizer()).item()
    assert metric(out, "eval_loss")[-1] == pytest.approx(held_out, abs=1e-4)
    torch.testing.assert_close(
        load(out / "model").state_dict(), model.state_dict(), atol=3e-4, rtol=0
    )


@pytest.mark.ranks(1, 2, 3)
def test_the_loss_is_the_mean_over_the_answers_of_each_chat_alone(chat_llama, chats, tmp_path):
    options = ["--epochs", 2, "--accumulate", 2, "--eval-data", chats]
    output = train(chat_llama, chats, tmp_path, *options, "--weight-decay", 2, "--max-grad-norm", 0)
    assert_trains_as_transformers_does(chat_llama, tmp_path, weight_decay=2, max_norm=1e9)
    assert 'Fields used: "messages". Not used: none.' in output
    assert "  | <s>u:Pad 7.</s>\n  | <s>a:[[007</s>]]" in output
    assert "gets a row" not in output
    assert "--eval-data is the same as --data" in output


@pytest.mark.ranks(2, 3, slow=[3])
def test_a_model_that_mixes_tokens_itself_gets_one_chat_a_row(convolutional, chats, tmp_path):
    output = train(convolutional, chats, tmp_path, "--epochs", 2, "--eval-data", chats)
    assert "each gets a row" in output
    assert_trains_as_transformers_does(convolutional, tmp_path)


@pytest.mark.ranks(2)
def test_a_run_resumes_within_an_epoch_and_takes_more_epochs(chat_llama, chats, tmp_path):
    options = ["--weight-decay", 0.1, "--eval-share", 0.01, "--batch-size", 2]
    train(chat_llama, chats, tmp_path / "whole", "--epochs", 2, *options)
    assert metric(tmp_path / "whole", "step") == [1, 2, 3, 4]  # 3 rows are left to train on.
    with after_step(1):
        train(chat_llama, chats, tmp_path / "parts", "--epochs", 1, *options, code=143)
    train(chat_llama, chats, tmp_path / "parts", "--epochs", 2, *options, "--resume")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    other = ["--resume", "--train-on", "all", "--epochs", 3]
    code, _ = attempt(
        chat_llama, chats, tmp_path / "parts", *options, *other, steps=None, seq_len=None
    )
    assert "was trained with --train-on answers, not --train-on all" in code


@pytest.mark.ranks(1)
def test_lora_takes_its_options(chat_llama, chats, tmp_path):
    options = ["--epochs", 1, "--lora", 2, "--lora-alpha", 16, "--lora-dropout", 0.1]
    output = train(chat_llama, chats, tmp_path / "a", *options, "--lora-targets", "q_proj,v_proj")
    assert "gets a row" not in output
    config = json.loads((tmp_path / "a/adapter/adapter_config.json").read_text())
    assert (config["lora_alpha"], config["lora_dropout"]) == (16, 0.1)
    names = load_file(tmp_path / "a/adapter/adapter_model.safetensors")
    assert {name.split(".")[-3] for name in names} == {"q_proj", "v_proj"}
    code, _ = attempt(
        chat_llama, chats, tmp_path / "b", "--lora", 2, "--lora-targets", "q_proj", "v"
    )
    assert "names v, but the model's layers are embed_tokens, q_proj" in code


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("records", "options", "cause"),
    [
        ([{"messages": [user("a")]}], [], "no conversation in --data has an answer"),
        ([{"messages": CHATS[5]}], [], "no answer in --data begins within --seq-len 16"),
        ([{"messages": CHATS[7], "sys": "a"}], ["--fields", "system=sis"], 'uses a field "sis"'),
        ([{"messages": CHATS[7]}], ["--lora-alpha", 1], "--lora-alpha needs adapters"),
    ],
)
def test_a_run_that_could_not_do_what_was_meant_is_refused(
    chat_llama, tmp_path, records, options, cause
):
    data = on_first(lambda: write_records(tmp_path / "a.jsonl", records))
    code, _ = attempt(chat_llama, data, tmp_path / "run", *options)
    assert cause in code
    assert not (tmp_path / "run").exists()


def tokenized(path, seq_len, **options):
    documents = Documents(Data([path]))
    how = Tokenizing(chat_tokenizer(), VOCABULARY, seq_len, **options)
    return write_token_file(path.parent / "tokens", documents, how), documents.tally


def trained_text(marked):
    targets = Rows.of(marked).targets
    return "".join(chat_tokenizer().convert_ids_to_tokens(targets[targets != IGNORED]))


def test_an_epoch_trains_each_answer_and_all_text_once(tmp_path):
    records = [{"messages": [user("?" * (n % 9)), assistant(f"{n}")]} for n in range(100)]
    records.insert(50, {"text": "The quick brown fox jumps over it, twice or more."})
    file, _ = tokenized(write_records(tmp_path / "a.jsonl", records), seq_len=40)
    dataset = TokenDataset.of(file, whole_epochs=True)
    steps = dataset.steps_in_an_epoch(7)
    assert len(dataset) % 7
    epochs = []
    for first in (1, steps + 1):
        batches = [dataset.batch(step, 7, seed=0) for step in range(first, first + steps)]
        assert len(batches[-1]) == len(dataset) % 7
        epochs.append([trained_text(row[None]) for row in torch.cat(batches)])
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1])
    text = ["he quick brown fox jumps over it, twice ", "or more.</s>"]
    answers = "".join(row for row in epochs[0] if row not in text).split("</s>")[:-1]
    assert sorted(map(int, answers)) == list(range(100))
    assert set(text) <= set(epochs[0])


def test_long_chats_are_cut_or_dropped_and_counted(tmp_path):
    chats = [[user("a"), assistant("b" * 30)], [user("a" * 30), assistant("b")], CHATS[7]]
    path = write_chats(tmp_path / "a.jsonl", [*chats, [user("a"), assistant("c" * 10)]])
    file, tally = tokenized(path, seq_len=20)
    assert trained_text(file.read(range(len(file)))) == "b" * 11 + "c" * 10 + "</s>B</s>"
    assert (tally.packed, tally.cut, tally.too_long) == (3, 1, 1)


def test_rows_are_as_long_as_the_longest_chat_needs(tmp_path):
    path = write_chats(tmp_path / "a.jsonl", [[user("a"), assistant("b" * 130)]])
    assert tokenized(path, seq_len=None)[0].seq_len == 256
    assert tokenized(path, seq_len=None, max_seq_len=100)[0].seq_len == 100


def test_packing_leaves_little_padding():
    generator = random.Random(0)
    lengths = [min(2048, int(generator.lognormvariate(5.5, 0.8))) for _ in range(2000)]
    rows = best_fit(lengths, 2048)
    assert sorted(index for row in rows for index in row) == list(range(2000))
    assert max(sum(lengths[index] for index in row) for row in rows) <= 2048
    assert sum(lengths) > 0.99 * 2048 * len(rows)


def alpaca(chat):
    history = [[chat[0]["content"], chat[1]["content"]]] if len(chat) > 2 else []
    return {"Instruction": chat[-2]["content"], "Output": chat[-1]["content"], "History": history}


def sharegpt(chat):
    names = {"user": "human", "assistant": "gpt"}
    return {"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in chat]}


def save_table(path, records, encoding, separator):
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(records[0])
        for record in records:
            writer.writerow(v if isinstance(v, str) else json.dumps(v) for v in record.values())


def save_parquet(path, records):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)


def save_to_disk(path, records):
    import datasets

    datasets.Dataset.from_list(records).save_to_disk(path)


def save_folder(path, records):
    path.mkdir()
    write_records(path / "part-1.jsonl", records[:3])
    save_table(path / "part-2.csv", records[3:], "utf-8", ",")


SAVERS = {
    "a.json": lambda path, records: path.write_text(json.dumps(records, indent=1), "utf-16"),
    "a.jsonl.gz": lambda path, records: path.write_bytes(
        gzip.compress(write_records(path, records).read_bytes())
    ),
    "a.CSV": lambda path, records: save_table(path, records, "utf-8-sig", ";"),
    "a.tsv": lambda path, records: save_table(path, records, "utf-16", "\t"),
    "a.parquet": save_parquet,
    "saved": save_to_disk,
    "folder": save_folder,
}


@pytest.mark.parametrize("shape", [alpaca, sharegpt])
@pytest.mark.parametrize("name", SAVERS)
def test_chats_are_the_same_however_they_were_saved(chats, tmp_path, name, shape):
    """The digest covers all that tokenizing is given."""
    SAVERS[name](tmp_path / name, list(map(shape, CHATS)))
    assert survey(Data([tmp_path / name])).digest == survey(Data([chats])).digest


def test_parquet_does_not_give_one_call_the_arguments_of_another(tmp_path):
    calls = [
        {"name": "tide", "arguments": {"port": "Brest"}},
        {"name": "add", "arguments": {"n": 1}},
    ]
    records = [{"messages": [user("?"), assistant("", tool_calls=[call])]} for call in calls]
    save_parquet(tmp_path / "a.parquet", records)
    clean = write_records(tmp_path / "a.jsonl", records)
    assert survey(Data([tmp_path / "a.parquet"])).digest == survey(Data([clean])).digest


def first_step_of_qlora(model, data, out):
    with after_step(1):
        train(model, data, out, *QLORA, code=143)


def rest_of_qlora(model, data, out):
    train(model, data, out, *QLORA, "--resume", "--eval-data", data)


def test_qlora_resumes_on_other_ranks_and_exports_what_it_trained(
    chat_llama, chats, tmp_path, run_on
):
    files = {"model": chat_llama, "data": chats}
    run_on(2, rest_of_qlora, **files, out=tmp_path / "whole")
    run_on(2, first_step_of_qlora, **files, out=tmp_path / "parts")
    run_on(3, rest_of_qlora, **files, out=tmp_path / "parts")
    losses = metric(tmp_path / "parts", "loss")
    assert losses == pytest.approx(metric(tmp_path / "whole", "loss"), abs=1e-5)
    # The adapters start at zero, so only the base's rounding sets the first loss apart.
    assert 1e-4 < abs(losses[0] - mean_loss(load(chat_llama), CHATS, chat_tokenizer())) < 0.1
    merged = mean_loss(load(tmp_path / "parts/model"), CHATS, chat_tokenizer()).item()
    assert merged == pytest.approx(metric(tmp_path / "parts", "eval_loss")[-1], abs=1e-5)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("more", [[], ["--lora", 2]])
def test_the_model_stops_where_its_answers_end(chats, tmp_path, more):
    base = build("llama")
    closing = chat_tokenizer().eos_token_id
    base.config.eos_token_id = base.generation_config.eos_token_id = closing + 1
    train(with_tokenizer(base, tmp_path / "base"), chats, tmp_path / "out", "--steps", 1, *more)
    assert load(tmp_path / "out/model").generation_config.eos_token_id == [closing + 1, closing]
