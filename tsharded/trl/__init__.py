"""TRL's trainers, for sharded models."""

from tsharded.trl._dpo import DPOTrainer
from tsharded.trl._grpo import GRPOTrainer
from tsharded.trl.reward import RewardTrainer
from tsharded.trl.sft import SFTTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "RewardTrainer", "SFTTrainer"]
