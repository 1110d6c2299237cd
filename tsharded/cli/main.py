"""Parses the command line."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from tsharded.cli.errors import UserError
from tsharded.cli.plan import add_plan_flags, run_plan
from tsharded.cli.train.options import TrainOptions, add_train_flags


def main(argv: Sequence[str] | None = None) -> None:
    arguments = vars(_parser().parse_args(argv))
    command = arguments.pop("command")
    try:
        if find_spec("transformers") is None:
            raise UserError(
                "this command needs transformers. Install it with `pip install transformers`, or "
                'install tsharded with its hf extra: `pip install ".[hf]"` in a checkout.'
            )
        if command == "plan":
            run_plan(**arguments)
        else:
            from tsharded.cli.train.launch import launch  # It imports transformers.

            launch(TrainOptions(**arguments))
    except UserError as error:
        sys.exit(f"tsharded {command}: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tsharded", description="Fully sharded training.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "fine-tune a Hugging Face causal language model"
    add_train_flags(commands.add_parser("train", help=summary, description=summary))
    summary = "predict a training step's memory and time, with no weights and no GPU"
    add_plan_flags(commands.add_parser("plan", help=summary, description=summary))
    return parser
