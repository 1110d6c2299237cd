"""Direct preference optimization. This overrides private methods of TRL's."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import peft
import torch
import trl
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from tqdm.auto import tqdm

from tsharded._compat._dynamo import inside_wrapper
from tsharded.interop import adapters
from tsharded.trl import unsupported
from tsharded.trl.base import WithReference, by_name, overriding
from tsharded.trl.loading import Opened


class DPOTrainer(trl.DPOTrainer, WithReference):
    """`trl.DPOTrainer` for a sharded policy and reference model. It takes the same arguments.

    Args:
        shard_options: Keywords for the trainer's call of `tsharded.shard`. The reference model is
            sharded as the policy is.
    """

    _config_class = trl.DPOConfig

    def __init__(
        self, *args: Any, shard_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        given = by_name(trl.DPOTrainer, args, kwargs)
        self._open_policy(given, shard_options)
        self._reference = self._choose_reference(given)
        if self._reference is not None and given.get("ref_model") is None:
            given["ref_model"] = self._reference.model
        self._until_constructed = ExitStack()
        with self._until_constructed, overriding(given["args"], **self._hidden_arguments):
            super().__init__(**given)
        self._set_autocast(self.model, self.ref_model)

    def _choose_reference(self, given: Mapping[str, Any]) -> Opened | None:
        """Return the reference model, or None where TRL has the policy stand in for it."""
        if given.get("ref_model") is not None:
            return Opened(inside_wrapper(given["ref_model"]))
        if isinstance(given["model"], peft.PeftModel):
            unsupported.check_takes_adapters(given["model"], "its 'ref' adapter")
            return None
        if given.get("peft_config") is not None or given["args"].precompute_ref_log_probs:
            return None
        return self._open_reference()

    def _shard(self, model: nn.Module, options: dict[str, Any]) -> nn.Module:
        if self._reference is not None and adapters.has_adapters(model):
            # Adapters keep layers from being fused. The reference has none, so it would fuse more
            # than the policy, and round differently.
            options.setdefault("fuse", False)
        return super()._shard(model, options)

    def _after_sharding(self) -> None:
        super()._after_sharding()
        if self._reference is not None:
            self._shard_reference(self._reference)
        if self.args.precompute_ref_log_probs:
            unsupported.check_precomputing(self.model)
            # TRL hashes this model's state dict to name a cache file, and fails on shards.
            hashed = self.model if self._reference is None else self._reference.model
            self._until_constructed.enter_context(hashed.register_state_dict_post_hook(_empty))

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """Add the reference's log-probabilities to `dataset`, on every rank.

        TRL's own keeps them in a file. That holds for one precision only, and ranks that found it
        would skip the forwards that the others wait in.
        """
        if isinstance(dataset, IterableDataset):
            raise ValueError(
                "precompute_ref_log_probs needs a Dataset, and not an IterableDataset. Leave the "
                "option out."
            )
        model = self.model if self.ref_model is None else self.ref_model
        workers = self.args.dataloader_num_workers
        loader = DataLoader(dataset, batch_size, collate_fn=self.data_collator, num_workers=workers)
        batches = tqdm(
            self.accelerator.prepare(loader),
            f"Reference log-probabilities of {name}",
            disable=self.args.disable_tqdm or not self.accelerator.is_main_process,
        )
        pairs = []
        for batch in batches:
            own = torch.stack(self.compute_ref_log_probs(model, batch), dim=1)
            pairs.append(self.accelerator.gather_for_metrics(own).cpu())
        chosen, rejected = torch.cat(pairs).float().T.numpy()
        dataset = dataset.add_column("ref_chosen_logps", chosen)
        return dataset.add_column("ref_rejected_logps", rejected)


def _empty(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
    state.clear()
