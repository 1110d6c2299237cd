"""Checkpoints without the frozen parameters, as `tsharded train --lora` saves them.

Such a checkpoint is right only for a model that holds the very same frozen weights. The command
checks that. `tsharded.load` cannot, so it refuses.
"""

from typing import Any

from torch import nn

from tsharded.checkpoint.reader import Reader
from tsharded.checkpoint.state_dict import ShardedStateDict, stored_name

_MARK = "without_frozen"  # A key of the checkpoint's state.


def left_out_of(tree: dict[str, Any], sharded: ShardedStateDict) -> dict[str, Any]:
    """Return what `tree_of` gave, without the frozen parameters and with a mark that says so."""
    names = set(map(stored_name, _frozen_keys(sharded)))
    model = {name: value for name, value in tree["model"].items() if name not in names}
    return tree | {"model": model, _MARK: True}


def keys_to_keep(reader: Reader, sharded: ShardedStateDict, has_frozen: bool) -> set[str]:
    """The keys that keep their values in a load. `has_frozen` vouches for the model's."""
    if not reader.state.get(_MARK):
        return set()
    if not has_frozen:
        raise ValueError(
            f"{reader.folder} is from `tsharded train --lora`, and leaves out the frozen base "
            "model. Nothing was loaded. Continue it with --resume, or open the run's `adapter` "
            "folder with PEFT. For a run that was stopped, --resume with its last step as --steps "
            "writes that folder."
        )
    return _frozen_keys(sharded)


def _frozen_keys(sharded: ShardedStateDict) -> set[str]:
    return {
        key
        for key, value in sharded.state.items()
        if isinstance(value, nn.Parameter) and not value.requires_grad
    }
