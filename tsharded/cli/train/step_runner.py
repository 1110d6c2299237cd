"""One rank's part in a step, and in a held-out loss."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import tsharded
from tsharded.cli.train.async_scalars import AsyncScalars, Timestamp, is_asynchronous
from tsharded.cli.train.health import PATIENCE, Diverged, Health, Replay, Spikes, mean_loss
from tsharded.cli.train.lr_schedule import lr_factor
from tsharded.cli.train.microbatches import Batch, Microbatch, MicrobatchLoader
from tsharded.cli.train.model import build
from tsharded.cli.train.packed_attention import call_with_rows
from tsharded.cli.train.packing_probe import enable_packing
from tsharded.cli.train.prepare import PreparedRun
from tsharded.cli.train.ranks import Ranks
from tsharded.config.compatibility import native_16_bit_format
from tsharded.fused.loss.models import call_for_loss
from tsharded.hooks.module import runtimes_in
from tsharded.runtime.runtime import report_error

MAX_SKIPS = 25  # In a row. fp16's loss scale can halve 16 times before it reaches 1.
_MAX_LAST_SKIPS = 3  # In a row at the end of a run. Fewer may be the fault of their batches.
_CLOCK_RESOLUTION = 1e-6  # Seconds, of CUDA's events.


@dataclass(frozen=True)
class StepResult:
    """A step's numbers, once the host has read them. All ranks have the same, but for the speed."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens_per_second: float
    # In fp16, gradients overflow as a matter of course until the loss scale is low enough.
    is_finding_its_scale: bool

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


@dataclass(frozen=True)
class _QueuedStep:
    step: int
    lr: float
    start: Timestamp
    tokens: int
    trained_tokens: int
    scalars: AsyncScalars  # This rank's summed loss, the gradient norm and the next loss scale.


class StepRunner:
    """A step has three parts: `read_next_batch`, `take_step` and, maybe a step later, `read_step`.

    Attributes:
        step: The latest step that has been queued.
        skips, spikes, health: As of the latest step that has been read.
    """

    def __init__(self, run: PreparedRun, ranks: Ranks) -> None:
        self._run = run
        self._options = run.options
        self._ranks = ranks
        self.precision = run.options.precision or _default_precision(ranks.device)
        self.runs_ahead = is_asynchronous(ranks.device)
        torch.manual_seed(run.options.seed)
        self.model, self.optimizer = build(run.options, self.precision, ranks)
        self.can_pack = run.has_examples and enable_packing(self.model, run.options.seq_len, ranks)
        torch.manual_seed(run.options.seed + ranks.rank)  # Each rank draws its own dropout.
        self._scaler = torch.amp.GradScaler(ranks.device.type, enabled=self.precision == "fp16")
        self._loader = MicrobatchLoader(run, ranks, self.can_pack)
        self._next_batch = Batch([], tokens=0, trained_tokens=0)
        self._queued: deque[_QueuedStep] = deque()
        self.step = 0
        self.skips = 0  # In a row.
        self.spikes = Spikes()
        self.health = Health()
        self._is_finding_its_scale = False
        self._replayed: Replay | None = None  # Of the present weights.
        self.rollbacks = list(run.rollbacks)

    @property
    def unread(self) -> int:
        """How many steps have been queued, and not read yet."""
        return len(self._queued)

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds beside the model, the optimizer and the random state.

        The order of the data and the learning rate follow from the step, so they have no state.
        """
        assert not self.unread, "see Note [Running ahead]"
        return {
            "step": self.step,
            "skips": self.skips,
            "scaler": self._scaler.state_dict(),
            "spikes": asdict(self.spikes),
            "health": asdict(self.health),
        }

    def restore(self, state: dict[str, Any]) -> None:
        assert not self.unread, "see Note [Running ahead]"
        self.step = state["step"]
        self.skips = state["skips"]
        self.spikes = Spikes(**state["spikes"])
        # The first release saved no "health", and took every checkpoint for good.
        self.health = Health(**state.get("health", {"last_good": self.step}))
        self._replayed = None
        if state["scaler"]:  # It is empty unless the run was in fp16.
            self._scaler.load_state_dict(state["scaler"])

    def batch_number(self, step: int | None = None) -> int:
        """The number of the batch that a step takes, by default the present step.

        It is the step's own number, plus the batches that rollbacks have skipped.
        """
        step = self.step if step is None else step
        for rollback in reversed(self.rollbacks):
            if rollback["to"] < step:
                return rollback["skipped"][1] + step - rollback["to"]
        return step

    def read_next_batch(self) -> None:
        """Read the next step's batch, if any. `Ranks.told_to_stop` must follow, to raise errors."""
        if self.step < self._options.steps:
            self._next_batch = self._loader.training(self.batch_number(self.step + 1))

    def take_step(self) -> None:
        """Queue the next step. Nothing here may wait for the device."""
        options = self._options
        device = self._ranks.device
        # A step that is queued behind another is timed from that one's end, so no gap is lost.
        start = self._queued[-1].scalars.arrival if self._queued else Timestamp(device)
        self.step += 1
        self._replayed = None
        lr = options.lr * lr_factor(self.step, options.steps, options.warmup, options.decay)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        batch = self._next_batch
        try:
            loss = self._forward_and_backward(batch)
        except RuntimeError as error:
            # An unfused loss is outside the model, whose hooks explain running out of memory.
            # Its fp32 logits are the largest tensor of a step, so it is the likeliest place.
            report_error(error, runtimes_in(self.model, "train"))
            raise
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()

        assert self.optimizer.grad_norm is not None
        loss_scale = self._scaler.scale(torch.ones((), device=device))  # `get_scale` would wait.
        scalars = AsyncScalars([loss, self.optimizer.grad_norm, loss_scale], device)
        queued = _QueuedStep(self.step, lr, start, batch.tokens, batch.trained_tokens, scalars)
        self._queued.append(queued)

    def read_step(self) -> StepResult:
        """Wait for the oldest step that is unread, and for no later one."""
        queued = self._queued.popleft()
        own_loss, grad_norm, loss_scale = queued.scalars.read()
        seconds = max(queued.scalars.arrival.seconds_since(queued.start), _CLOCK_RESOLUTION)
        result = StepResult(
            step=queued.step,
            loss=self._sum_losses(own_loss, "the loss") / queued.trained_tokens,
            grad_norm=grad_norm,
            lr=queued.lr,
            tokens_per_second=queued.tokens / seconds,
            is_finding_its_scale=loss_scale > 1,
        )
        self.skips = self.skips + 1 if result.skipped else 0
        # An overflow while fp16 finds its loss scale is no sign of a spike.
        finite_gradients = not result.skipped or result.is_finding_its_scale
        self.spikes.add_step(result.loss, finite_gradients)
        self.health.add_step(self.batch_number(result.step), result.loss)
        self._is_finding_its_scale = result.is_finding_its_scale
        return result

    def check_progress(self) -> None:
        """Raise `Diverged` if more steps would be wasted, or the last has left no model to keep."""
        is_last = self.step == self._options.steps
        ends_stuck = is_last and self.skips >= _MAX_LAST_SKIPS and not self._is_finding_its_scale
        if ends_stuck or self.skips >= min(MAX_SKIPS, self._options.steps):
            raise Diverged(
                f"the gradients were not finite for {self.skips} steps in a row, so none was "
                "applied."
            )
        if not is_last and self.health.high < PATIENCE:
            return
        replay = self._replay()
        if replay is None:
            return
        has_failed = replay.has_diverged if is_last else self.health.is_hopeless(replay)
        if has_failed:
            raise replay.error(self.step)

    def is_good(self) -> bool:
        """Whether a checkpoint of this step may take the place of an earlier one."""
        if self.step == self._options.steps:
            return True  # It has passed `check_progress`, and more --steps go on from it.
        if self.skips:
            return False
        replay = self._replay()
        return replay is None or replay.is_good

    def _replay(self) -> Replay | None:
        """Compute the loss of the best batches again. See Note [Replay].

        Returns None until a step has had a finite loss.
        """
        assert not self.unread, "see Note [Running ahead]"
        best = self.health.best
        if self._replayed is not None or not best:
            return self._replayed
        total = torch.zeros((), dtype=torch.float64, device=self._ranks.device)
        tokens = 0
        with self._evaluating():
            for number, _ in best:
                batch = self._loader.training(number)
                # This call only raises a failed read's error. A SIGTERM must not end the replay,
                # since the checkpoint that follows a SIGTERM needs it.
                self._ranks.told_to_stop()
                tokens += batch.trained_tokens
                for microbatch in batch.microbatches:
                    total += self._summed_loss(microbatch).double() / batch.trained_tokens
        loss = self._sum_losses(total.item(), "the replayed loss") / len(best)
        self._replayed = Replay(before=mean_loss(best), now=loss, tokens=tokens)
        self.health.add_replay(self._replayed)
        return self._replayed

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Turn off gradients and dropout. Without dropout, the random state stays as it is."""
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train()

    def evaluation_is_due(self) -> bool:
        options = self._options
        due = self.step == options.steps or self.step % (options.eval_every or options.steps) == 0
        return due and self._run.held_out is not None

    def evaluate(self) -> dict[str, float]:
        """The held-out loss, if one is due at this step. A SIGTERM does not wait for it."""
        held_out = self._run.held_out
        if held_out is None or not self.evaluation_is_due():
            return {}
        total = torch.zeros((), dtype=torch.float64, device=self._ranks.device)
        tokens = 0
        with self._evaluating():
            for start in range(0, len(held_out), self._options.batch_size):
                batch = self._loader.held_out(start)
                if self._ranks.told_to_stop():
                    return {}
                tokens += batch.trained_tokens
                for microbatch in batch.microbatches:
                    total += self._summed_loss(microbatch)
        return {"eval_loss": self._sum_losses(total.item(), "the held-out loss") / tokens}

    def _sum_losses(self, own: float, name: str) -> float:
        """Add up the ranks' losses. The neighbours of context parallelism have the same one."""
        return self._ranks.sum(own, name) / self._options.context_parallel

    def _forward_and_backward(self, batch: Batch) -> torch.Tensor:
        """Accumulate the microbatches' gradients, and return the summed loss of their tokens."""
        total = torch.zeros((), dtype=torch.float64, device=self._ranks.device)
        # The runtime averages the ranks' gradients. With this weight on each token's loss, that
        # gives the mean over all trained tokens, however unevenly they fall among the ranks.
        weight = self._ranks.size / self._options.context_parallel / batch.trained_tokens
        for microbatch in batch.microbatches:
            loss = self._summed_loss(microbatch)
            is_last = microbatch is batch.microbatches[-1]
            with nullcontext() if is_last else tsharded.no_sync(self.model, replicas_only=True):
                self._scaler.scale(loss * weight).backward()
            total += loss.detach()
        return total

    def _summed_loss(self, microbatch: Microbatch) -> torch.Tensor:
        # The model is given no labels: its own loss may shift them, or add a router's loss.
        def loss_of(output: Any) -> torch.Tensor:
            logits = output.logits.flatten(0, 1).float()
            return F.cross_entropy(logits, microbatch.targets.flatten(), reduction="sum")

        if self._options.fuse_loss:
            call = partial(call_for_loss, self.model, loss_of)
            return call_with_rows(call, microbatch.inputs, microbatch.packing)
        return loss_of(call_with_rows(self.model, microbatch.inputs, microbatch.packing))


def _default_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    return native_16_bit_format(torch.cuda.get_device_capability(device)[0])
