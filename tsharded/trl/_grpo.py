"""Group relative policy optimization. This overrides private methods of TRL's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import peft
import torch
import transformers
import trl
from torch import nn
from trl.trainer.utils import add_fused_lm_head, disable_dropout_in_model

from tsharded._compat._dynamo import inside_wrapper
from tsharded.config.options import as_precision
from tsharded.hooks.module import state_of
from tsharded.hosts.group import HostGroup
from tsharded.trl import frozen, unsupported
from tsharded.trl._vllm import send_whole_weights
from tsharded.trl.base import WithReference, by_name, overriding
from tsharded.trl.loading import Opened, open_by_name


class GRPOTrainer(trl.GRPOTrainer, WithReference):
    """`trl.GRPOTrainer` with all of its models sharded. It takes the same arguments.

    Args:
        shard_options: Keywords for the trainer's call of `tsharded.shard`. The reference model and
            the reward models are sharded as the policy is.
    """

    _config_class = trl.GRPOConfig
    _tokenizer_options: ClassVar = {"truncation_side": "left", "padding_side": "left"}

    def __init__(
        self, *args: Any, shard_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        given = by_name(trl.GRPOTrainer, args, kwargs)
        unsupported.check_own_batches(given["model"], shard_options)
        self._open_policy(given, shard_options)
        self._open_reward_models(given)
        self._is_in_tool_loop = False
        reference = self._choose_reference(given)
        hidden = dict(self._hidden_arguments)
        if reference is not None:
            # TRL takes no reference model, and would load all of one on every rank.
            hidden |= {"beta": 0.0, "sync_ref_model": False}
        with overriding(given["args"], **hidden):
            super().__init__(**given)
        if reference is not None:
            self._use_reference(reference)
        if self.use_vllm:
            send_whole_weights(self.vllm_generation, self.model)
        self._set_autocast(self.model, self.ref_model)

    def _open_reward_models(self, given: dict[str, Any]) -> None:
        """Put models in the places of their names, and note all that are to be sharded."""
        self._reward_models: list[Opened] = []
        rewards = given.get("reward_funcs")
        if rewards is None:
            return
        rewards = given["reward_funcs"] = list(rewards) if isinstance(rewards, list) else [rewards]
        options = {"dtype": "auto"} | self._load_options | {"num_labels": 1}
        options.pop("revision", None)  # It is of the policy's repository.
        classifier = transformers.AutoModelForSequenceClassification
        for index, reward in enumerate(rewards):
            if isinstance(reward, str):
                self._reward_models.append(open_by_name(reward, options, auto_class=classifier))
                rewards[index] = self._reward_models[-1].model
            elif isinstance(reward, nn.Module):
                self._reward_models.append(Opened(inside_wrapper(reward)))

    def _choose_reference(self, given: Mapping[str, Any]) -> Opened | None:
        """Return the reference model, or None if there is none or the policy stands in for it."""
        if given["args"].beta == 0 or given.get("peft_config") is not None:
            return None
        if isinstance(given["model"], peft.PeftModel):
            unsupported.check_takes_adapters(given["model"], "its 'ref' adapter")
            return None
        return self._open_reference()

    def _shard(self, model: Any, options: dict[str, Any]) -> nn.Module:
        if self.args.cast_lm_head_to_fp32:
            precision = as_precision(options["precision"])
            kept = (*precision.keep_fp32, model.get_output_embeddings())
            options["precision"] = replace(precision, keep_fp32=kept)
        return super()._shard(model, options)

    def _after_sharding(self) -> None:
        super()._after_sharding()
        for reward in self._reward_models:
            if state_of(reward.model) is None:
                frozen.shard_reward_model(reward, self.model)
            self._set_autocast(reward.model)

    def _use_reference(self, reference: Opened) -> None:
        """Do for the reference model what TRL's constructor does for one that it has loaded."""
        args = self.args
        self._shard_reference(reference)
        self.ref_model = reference.model
        self.beta = args.beta
        if args.disable_dropout:
            disable_dropout_in_model(self.ref_model)
        add_fused_lm_head(self.ref_model, self.temperature, args.cast_lm_head_to_fp32)
        self.accelerator.prepare_model(self.ref_model, evaluation_mode=True)  # It may compile.
        if args.sync_ref_model:
            self.add_callback(trl.SyncRefModelCallback(self.ref_model, self.accelerator))

    # A rank generates again for as long as one of its completions calls a tool, and each forward
    # needs all ranks. So before each such turn they ask one another, and those that are done join.

    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.use_vllm:
            return super()._tool_call_loop(*args, **kwargs)
        self._is_in_tool_loop = True
        try:
            result = super()._tool_call_loop(*args, **kwargs)
        finally:
            self._is_in_tool_loop = False
        while self._any_rank_has_a_turn(False):
            # After its one token, `generate` goes on running forwards until all ranks are done.
            token = torch.tensor([[self._tokenizer.eos_token_id]], device=self.args.device)
            self.model_wrapped.generate(
                input_ids=token,
                attention_mask=torch.ones_like(token),
                max_new_tokens=1,
                do_sample=False,
            )
        return result

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_tool_loop:
            self._any_rank_has_a_turn(True)
        return super()._generate_single_turn(*args, **kwargs)

    def _any_rank_has_a_turn(self, has_own: bool) -> bool:
        return any(HostGroup(self._mesh, "between turns of tool calls").all_gather_object(has_own))
