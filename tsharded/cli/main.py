"""Parses the command line."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from tsharded.cli.errors import UserError
from tsharded.cli.plan import add_plan_flags, run_plan
from tsharded.cli.train.config_file import flags_from_config
from tsharded.cli.train.options import TrainOptions, add_train_flags

_TRAIN_NEEDS = ("transformers", "chardet", "ijson", "psutil", "pyarrow", "xopen")


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    command = arguments.pop("command")
    try:
        _require(["transformers"] if command == "plan" else _TRAIN_NEEDS)
        if command == "plan":
            run_plan(**arguments)
        else:
            if arguments["wandb"] is not None and find_spec("wandb") is None:
                raise UserError("--wandb needs wandb. Install it with `pip install wandb`.")
            from tsharded.cli.train.launch import launch  # It imports transformers.

            launch(TrainOptions(**arguments))
    except UserError as error:
        sys.exit(f"tsharded {command}: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _require(packages: Sequence[str]) -> None:
    missing = [name for name in packages if find_spec(name) is None]
    if missing:
        raise UserError(
            f"this command needs {missing[0]}. Install it with `pip install {' '.join(missing)}`, "
            'or install tsharded with its hf extra: `pip install ".[hf]"` in a checkout.'
        )


def _parse(words: Sequence[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(prog="tsharded", description="Fully sharded training.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "fine-tune a Hugging Face causal language model"
    train = commands.add_parser("train", help=summary, description=summary)
    add_train_flags(train)
    summary = "predict a training step's memory and time, with no weights and no GPU"
    add_plan_flags(commands.add_parser("plan", help=summary, description=summary))
    if words and words[0] == "train":
        try:
            words = ["train", *flags_from_config(train, words[1:]), *words[1:]]
        except UserError as error:
            sys.exit(f"tsharded train: {error}")
        except ModuleNotFoundError as error:
            sys.exit(f"tsharded train: --config needs {error.name}. Install tsharded's hf extra.")
    return vars(parser.parse_args(words))
