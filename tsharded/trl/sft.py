"""Supervised fine-tuning."""

from collections.abc import Mapping
from typing import Any

import trl

from tsharded.trl import unsupported
from tsharded.trl.base import ShardedBase, by_name, overriding


class SFTTrainer(trl.SFTTrainer, ShardedBase):
    """`trl.SFTTrainer` for a sharded model. It takes the same arguments.

    Args:
        shard_options: Keywords for the trainer's call of `tsharded.shard`.
    """

    _config_class = trl.SFTConfig

    def __init__(
        self, *args: Any, shard_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        given = by_name(trl.SFTTrainer, args, kwargs)
        self._open_policy(given, shard_options)
        with overriding(given["args"], **self._hidden_arguments):
            super().__init__(**given)
        unsupported.check_head(self.model)
        self._set_autocast(self.model)
