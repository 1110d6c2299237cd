"""Training a reward model."""

from collections.abc import Mapping
from typing import Any

import peft
import transformers
import trl

from tsharded.trl.base import ShardedBase, by_name, overriding
from tsharded.trl.loading import Opened, open_by_name


class RewardTrainer(trl.RewardTrainer, ShardedBase):
    """`trl.RewardTrainer` for a sharded model. It takes the same arguments.

    Args:
        shard_options: Keywords for the trainer's call of `tsharded.shard`.
    """

    _config_class = trl.RewardConfig

    def __init__(
        self, *args: Any, shard_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        given = by_name(trl.RewardTrainer, args, kwargs)
        self._open_policy(given, shard_options)
        if self._policy.placeholders and given.get("peft_config") is not None:
            # TRL draws the adapter right after the new head. Given a model, it would seed again.
            given["model"] = peft.get_peft_model(given["model"], given.pop("peft_config"))
        with overriding(given["args"], **self._hidden_arguments):
            super().__init__(**given)

    def _open_by_name(self, name: str, needs_values: str | None) -> Opened:
        return open_by_name(
            name,
            self._load_options | {"num_labels": 1},
            auto_class=transformers.AutoModelForSequenceClassification,
            may_lack_head=True,
            needs_values=needs_values,
        )
