"""One rank's part in a step, and in a held-out loss."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F

import tsharded
from tsharded.cli.errors import UserError
from tsharded.cli.job import Job
from tsharded.cli.model import build
from tsharded.cli.rate import rate_factor
from tsharded.cli.spikes import Spikes
from tsharded.cli.team import Team
from tsharded.hooks import runtimes_in
from tsharded.monitor.out_of_memory import explain

MAX_SKIPS = 25  # In a row. fp16's loss scale can halve 16 times before it reaches 1.


class Learner:
    def __init__(self, job: Job, team: Team) -> None:
        self._job, self._options, self._team = job, job.options, team
        self.precision = job.options.precision or _default_precision(team.device)
        torch.manual_seed(job.options.seed)
        self.model, self.optimizer = build(job.options, self.precision, team)
        torch.manual_seed(job.options.seed + team.rank)  # Each rank draws its own dropout.
        self._scaler = torch.amp.GradScaler(team.device.type, enabled=self.precision == "fp16")
        self.step = self._skips = 0
        self.spikes, self.rollbacks = Spikes(), list(job.rollbacks)

    def state(self) -> dict[str, Any]:
        """All but the model, the optimizer and the random state. The step fixes data and rate."""
        counts = {"step": self.step, "skips": self._skips}
        return counts | {"scaler": self._scaler.state_dict(), "spikes": asdict(self.spikes)}

    def restore(self, state: dict[str, Any]) -> None:
        self.step, self._skips = state["step"], state["skips"]
        self.spikes = Spikes(**state.get("spikes", {}))
        if state["scaler"]:  # It is empty unless the run was in fp16.
            self._scaler.load_state_dict(state["scaler"])

    def batch_number(self) -> int:
        """Of the present step. It is ahead of the step by the batches that rollbacks skipped."""
        for rollback in reversed(self.rollbacks):
            if rollback["to"] < self.step:
                return rollback["skipped"][1] + self.step - rollback["to"]
        return self.step

    def is_finding_its_scale(self) -> bool:
        """In fp16, gradients overflow as a matter of course until the loss scale is low enough."""
        return self._scaler.get_scale() > 1

    def take_step(self) -> dict[str, float]:
        options, team, optimizer = self._options, self._team, self.optimizer
        self.step += 1
        lr = options.lr * rate_factor(self.step, options.steps, options.warmup, options.decay)
        for group in optimizer.param_groups:
            group["lr"] = lr
        number = self.batch_number()
        batch = team.first(self._job.rows.batch, number, options.batch_size, options.seed)
        tokens = batch[:, 1:].numel()
        total = torch.zeros((), dtype=torch.float64, device=team.device)
        losses = self._summed_losses(batch)
        try:
            for later, loss in zip(reversed(range(self._parts(batch))), losses, strict=True):
                with tsharded.no_sync(self.model, replicas_only=True) if later else nullcontext():
                    # The ranks' gradients are averaged, however unevenly the batch splits.
                    self._scaler.scale(loss * (team.world / tokens)).backward()
                total += loss.detach()
        except RuntimeError as error:  # The loss, which is the largest tensor, is not the model's.
            explain(error, runtimes_in(self.model, "train"))
            raise
        self._scaler.step(optimizer)
        self._scaler.update()
        optimizer.zero_grad()

        assert optimizer.grad_norm is not None
        grad_norm = optimizer.grad_norm.item()
        self._skips = 0 if math.isfinite(grad_norm) else self._skips + 1
        mean = team.sum(total.item(), "the loss") / tokens
        self.spikes.see(mean, finite=not self._skips or self.is_finding_its_scale())
        return {"loss": mean, "grad_norm": grad_norm, "lr": lr}

    def check_progress(self) -> None:
        if self._skips >= min(MAX_SKIPS, self._options.steps):
            raise UserError(
                f"the gradients were not finite for {self._skips} steps in a row, so none was "
                "applied. Lower --lr, or use --precision bf16 or fp32."
            )

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        """The held-out loss, if one is due at this step. A SIGTERM does not wait for it."""
        options, team, held_out = self._options, self._team, self._job.held_out
        due = self.step == options.steps or self.step % (options.eval_every or options.steps) == 0
        if held_out is None or not due:
            return {}
        total = 0.0
        self.model.eval()
        try:
            for start in range(0, len(held_out), options.batch_size):
                if team.told_to_stop():
                    return {}
                batch = team.first(held_out.part, start, options.batch_size)
                total += sum(loss.item() for loss in self._summed_losses(batch))
        finally:
            self.model.train()
        return {
            "eval_loss": team.sum(total, "the held-out loss") / (len(held_out) * options.seq_len)
        }

    def _parts(self, batch: torch.Tensor) -> int:
        return min(self._options.accumulate, math.ceil(len(batch) / self._team.world))

    def _summed_losses(self, batch: torch.Tensor) -> Iterator[torch.Tensor]:
        """Of this rank's rows, in as many microbatches as every other rank has."""
        team, parts = self._team, self._parts(batch)
        for rows in batch[team.rank :: team.world].tensor_split(parts):
            # A rank with no row must still take part in the collectives.
            yield self._summed_loss(rows) if len(rows) else self._summed_loss(batch[:1]) * 0

    def _summed_loss(self, rows: torch.Tensor) -> torch.Tensor:
        rows = rows.to(self._team.device, torch.int64)
        logits = self.model(input_ids=rows[:, :-1], use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten(), reduction="sum")


def _default_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
