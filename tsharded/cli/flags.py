"""The flags, and the types of flags, that both commands have."""

import argparse
from collections.abc import Callable


def whole_number(least: int = 1) -> Callable[[str], int]:
    """An argparse `type` for an integer of `least` or more."""

    def parse(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return parse


def add_count(
    parser: argparse.ArgumentParser,
    flag: str,
    default: int | None,
    meaning: str,
    least: int = 1,
    dest: str | None = None,
) -> None:
    """Add a flag that takes a whole number. Its help shows the `default`, if it has one."""
    if default is not None:
        meaning += f" (default: {default})"
    parser.add_argument(
        flag, type=whole_number(least), default=default, metavar="N", help=meaning, dest=dest
    )


def add_memory_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that decide memory. `plan` suggests them, so `train` must spell them alike."""
    add = parser.add_argument
    add_count(parser, "--accumulate", 1, "take each step's rows in N parts, to save memory")
    add("--master", choices=("fp32", "bf16"), default="fp32", help="of shards and gradients")
    add("--state", choices=("fp32", "8bit"), default="fp32", help="of AdamW's moments")
    add("--recompute", action="store_true", help="run each block again in backward")
    add("--offload", action="store_true", help="keep shards and the optimizer in host memory")
    add("--no-fuse", action="store_false", dest="fuse", help="run the model's own code for blocks")
    add("--no-fuse-loss", action="store_false", dest="fuse_loss", help="hold all logits at once")
    add("--frozen", choices=("nf4",), help="hold frozen weights in 4 bits, with --lora")
    add_count(parser, "--expert-parallel", 1, "neighbouring GPUs that share out the experts")
    add_count(
        parser, "--context-parallel", 1, "neighbouring GPUs that share the tokens of each row"
    )
