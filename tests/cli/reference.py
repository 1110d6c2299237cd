"""What `tsharded train` should do, in plain PyTorch."""

import tempfile
from itertools import count
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

from tests.cli.runs import BATCH, LR, SEQ_LEN
from tsharded.cli.data.documents import Data, Documents
from tsharded.cli.data.sampler import TokenDataset
from tsharded.cli.data.token_file import Tokenizing, write_token_file


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def loss_of(model, tokens):
    tokens = tokens.long()
    return F.cross_entropy(model(tokens[:, :-1]).logits.transpose(1, 2), tokens[:, 1:])


def plain_run(folder, data, factors=(1, 1, 1, 1), *, model=None, batch=BATCH, held=0, numbers=None):
    """The model and its metrics. `factors` scale each step's rate, and `numbers` pick its batch."""
    model = model or load(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=0)
    metrics = {"loss": [], "grad_norm": [], "eval_loss": []}
    with tempfile.TemporaryDirectory() as scratch:
        token_file = write_token_file(
            Path(scratch), Documents(Data(data and [data])), Tokenizing(tokenizer, None, SEQ_LEN)
        )
        held_out, dataset = TokenDataset.of(token_file).split(held)
        for step, factor in zip(numbers or count(1), factors, strict=False):
            loss = loss_of(model, dataset.batch(step, batch, seed=0))
            loss.backward()
            metrics["loss"].append(loss.item())
            metrics["grad_norm"].append(
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
            )
            optimizer.param_groups[0]["lr"] = LR * factor
            optimizer.step()
            optimizer.zero_grad()
            if held:
                metrics["eval_loss"].append(loss_of(model, held_out.in_order(0, held)).item())
    return model, metrics


def assert_same_outputs(model, expected):
    tokens = torch.arange(5, 25).view(1, -1)
    ours, theirs = (each.eval()(tokens).logits for each in (model, expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
