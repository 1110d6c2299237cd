"""Runs one case on every rank, beside its references.

Each step starts from the sharded model's own weights, and the reference optimizer is given its
gradients once they are checked. So rounding does not compound, and the bounds can stay tight.
"""

from contextlib import ExitStack, nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import tsharded
from tests.pool import DEVICE
from tests.randomised import programs, references, sharding, trees
from tests.randomised.references import Gradients, local, wholes
from tsharded.precision.casts import DTYPES

LR, MAX_NORM = 0.03, 0.5
# Relative errors that sums in another order may cause.
ROUNDING = {"fp32": 2e-5, "fp16": 4e-3, "bf16": 3e-2}
FP8_ROUNDING = 0.3


class Reference(NamedTuple):
    player: programs.Player
    outputs: float  # The bounds on relative errors.
    gradients: float


def check(name, actual, expected, bound):
    error = (actual.detach().cpu().double() - expected.detach().cpu().double()).norm().item()
    assert actual.shape == expected.shape, name
    assert error <= bound, f"{name} is off by {error:.3g}, and may be by {bound:.3g}"


def size(tensor):
    return tensor.detach().double().norm().item()


class Comparison:
    def __init__(self, case, folder):
        self.case, self.folder = case, folder / str(case.seed)
        torch.default_generator.manual_seed(case.seed)
        self.arrival = case.random("dtype").choice([torch.float32] * 4 + [torch.bfloat16])
        exact_in = torch.bfloat16 if case.master == "bf16" else self.arrival
        plain = trees.fill(trees.build(case), self.arrival, exact_in)
        self.program = programs.write(case, plain)
        self.masters = {n: p.detach().float().clone() for n, p in plain.named_parameters()}
        self.expected = self._optimizer(torch.optim.AdamW, self.masters.values())
        self.references = self._references(plain)
        if case.weights:
            self._start(trees.build(case, "meta"), self._store(plain))
        elif dist.get_rank() and not case.has_tensor_parallelism:  # Rank 0's values must win.
            self._start(trees.fill(trees.build(case), self.arrival, exact_in))
        else:
            self._start(plain)

    def run(self):
        self._check_state("at the start")
        for number, step in enumerate(self.program.steps):
            try:
                self._step(step)
            except Exception as error:
                error.add_note(f"In step {number}: {step}")
                raise

    # Setting up

    def _player(self, model, dtype, casts_itself=True):
        batch = sharding.place_of(self.case).batch
        return programs.Player(model, dtype, batch, self.program.input_grad, casts_itself)

    def _references(self, plain):
        case, dtype = self.case, DTYPES[self.case.compute]
        rounding = ROUNDING[case.compute]
        # Without tensor parallelism, a forward has the same terms in the same order.
        outputs = rounding if case.has_tensor_parallelism or case.compute == "fp32" else 0
        tables = references.frozen_tables(plain, self.program.frozen if case.cast_inputs else ())
        if not case.in_fp8:
            player = self._player(references.unsharded(plain, dtype, tables), dtype)
            return [Reference(player, outputs, rounding)]
        exact = self._player(references.unsharded(plain, torch.float32), torch.float32)
        loose = Reference(exact, FP8_ROUNDING, FP8_ROUNDING)
        if case.has_tensor_parallelism:  # Each rank scales its own part of an activation.
            return [loose]
        alone = self._player(references.on_one_rank(plain, case, tables), dtype)
        return [Reference(alone, outputs, rounding), loose]

    def _optimizer(self, adamw, params, **options):
        if self.case.optimizer == "SGD":
            return torch.optim.SGD(params, LR, momentum=0.5)
        return adamw(params, LR, weight_decay=0.1, **options)

    def _store(self, plain):
        if dist.get_rank() == 0:
            self.folder.mkdir()
            state = {key: value.contiguous().clone() for key, value in plain.state_dict().items()}
            save_file(state, self.folder / "model.safetensors")
        dist.barrier()
        return self.folder

    def _start(self, model, weights=None):
        case = self.case
        for name, param in model.named_parameters():
            param.requires_grad_(name not in self.program.frozen)
        self.model = sharding.shard(case, model if weights else model.to(DEVICE), weights)
        self.params = dict(model.named_parameters())
        assert list(self.params) == list(self.masters)
        state = "8bit" if case.optimizer == "AdamW-8bit" else "fp32"
        self.optimizer = self._optimizer(tsharded.AdamW, self.params.values(), state=state)
        self.player = self._player(model, DTYPES[case.compute], casts_itself=not case.cast_inputs)

    # One step

    def _step(self, step):
        if step.weight_write:
            self._write_to_weight(step.weight_write)
        players = [self.player, *(reference.player for reference in self.references)]
        for player in players:
            for name, param in player.model.named_parameters():
                param.requires_grad_(name not in step.frozen)
        self._reset_references()
        if step.evaluation:
            for player in players[1:]:  # Every rank evaluates with the first rank's statistics.
                for buffer in player.model.buffers():
                    dist.broadcast(buffer, 0)
            for player in players:
                player.model.eval()
            ours = self.player.forward(step.evaluation)[1]
            for player, bound, _ in self.references:
                theirs = player.forward(step.evaluation)[1]
                check("an evaluation", ours, theirs, bound * size(theirs))
            for player in players:
                player.model.train()
        self._update(step, self._backward(step))
        if step.reloads:
            self._reload()

    @torch.no_grad()
    def _write_to_weight(self, write):
        """It must do to the master just what it does to a whole tensor of the master's dtype."""
        dtype = self.params[write.name].dtype
        if self.case.master == "bf16" and dtype is torch.float32 and "shrink" in write.kind:
            # If it is frozen now, it is rounded once it is trained. This write's result is not.
            write = write._replace(kind="assign_data")
        with tsharded.gathered(self.model) if write.place == "gathered" else nullcontext():
            write.apply(self.model.get_parameter(write.name))
        master = self.masters[write.name]
        write.apply(expected := master.to(dtype))
        master.copy_(expected)
        self._check_state(f"after {write}", buffers=False)

    @torch.no_grad()
    def _reset_references(self):
        for player, *_ in self.references:
            for name, param in player.model.named_parameters():
                local(param).copy_(self.masters[name])
            for name, buffer in player.model.named_buffers():
                buffer.copy_(self.model.get_buffer(name))

    def _backward(self, step):
        """Returns the whole gradients, checked."""
        zeroed = {name for name, param in self.params.items() if param.grad is not None}
        write = step.gradient_write
        hooked = write and write.place == "hook" and write.name not in step.frozen
        with ExitStack() as hooks:
            if hooked:
                hooks.enter_context(self.params[write.name].register_hook(write.as_hook))
            ours = [self.player.microbatch(microbatch) for microbatch in step.microbatches]
        grads = self._whole_gradients()
        for player, for_outputs, bound in self.references:
            sums = Gradients(player.model)
            for microbatch, (outputs, slopes) in zip(step.microbatches, ours, strict=True):
                theirs = player.microbatch(microbatch._replace(sync="always"))
                sums.take()
                for actual, expected in zip(outputs, theirs[0], strict=True):
                    check("an output", actual, expected, for_outputs * size(expected))
                for actual, expected in zip(slopes, theirs[1], strict=True):
                    check("an input's gradient", actual, expected, bound * size(expected))
            means = sums.means()
            if hooked and write.name in means:  # Each such write is linear.
                write.apply(means[write.name][0])
            self._check_gradients(grads, means, zeroed, bound)
        if write and write.place == "grad" and write.name in grads:
            self._write_to_gradient(write, grads)
        # The user's checkpoints update running statistics again, unless they stop early.
        # And `gathered` gives the other ranks the first rank's, partway through the step.
        forwards = [forward for each in step.microbatches for forward in each.forwards]
        if not any(f.way.checkpoint or (f.lent and dist.get_rank()) for f in forwards):
            self._check_buffers(self.references[0].outputs)
        return grads

    def _whole_gradients(self):
        return wholes({n: grad for n, p in self.params.items() if (grad := p.grad) is not None})

    def _write_to_gradient(self, write, grads):
        grad = self.params[write.name].grad
        write.apply(grad)
        write.apply(expected := grads[write.name].to(grad.dtype))
        grads[write.name] = expected.float()
        for name, actual in self._whole_gradients().items():
            check(f"the gradient of {name} after {write}", actual, grads[name], 0)

    def _check_gradients(self, grads, means, zeroed, bound):
        assert set(grads) == set(means) | zeroed, f"gradients of {set(grads) ^ set(means)}"
        bound += ROUNDING[self.case.master] / 3
        # A small gradient may be a sum of large terms that cancel.
        largest = max((norm / max(1, g.numel()) ** 0.5 for g, norm in means.values()), default=0)
        for name, grad in grads.items():
            expected, norm = means.get(name, (torch.zeros_like(grad), 0))
            check(f"the gradient of {name}", grad, expected, bound * (norm + largest))

    def _update(self, step, grads):
        for name, master in self.masters.items():
            master.grad = grads.get(name)
        rounding = ROUNDING[self.case.master]
        if self.case.optimizer != "SGD":
            self.optimizer.max_grad_norm = MAX_NORM if step.clip == "optimizer" else None
        norm = None
        if step.clip == "tsharded":
            norm = tsharded.clip_grad_norm_(self.model, MAX_NORM)
        elif step.clip == "torch":
            norm = local(torch.nn.utils.clip_grad_norm_(self.params.values(), MAX_NORM))
        self.optimizer.step()
        self.optimizer.zero_grad(step.set_to_none)
        if step.clip and grads:
            expected = torch.nn.utils.clip_grad_norm_(self.masters.values(), MAX_NORM)
            norm = self.optimizer.grad_norm if norm is None else norm
            check("the norm", norm, expected, rounding * expected.item())
        self.expected.step()
        rounding += 0.1 * (self.case.optimizer == "AdamW-8bit")
        last_bit = torch.finfo(DTYPES[self.case.master]).eps
        for name, actual in wholes(self.params).items():
            master = self.masters[name]
            bound = rounding * LR * master.numel() ** 0.5 + last_bit * size(master)
            check(f"{name} after the step", actual, master, bound * (name in grads))
            master.copy_(actual)

    def _reload(self):
        tsharded.save(self.folder / "checkpoint", self.model, self.optimizer)
        for name, buffer in self.references[0].player.model.named_buffers():
            dist.broadcast(buffer.copy_(self.model.get_buffer(name)), 0)
        flags = {name: param.requires_grad for name, param in self.params.items()}
        self._start(trees.fill(trees.build(self.case), self.arrival, self.arrival))
        for name, param in self.params.items():
            param.requires_grad_(flags[name])
        tsharded.load(self.folder / "checkpoint", self.model, self.optimizer)
        self._check_state("after a reload")

    def _check_state(self, when, buffers=True):
        for name, actual in wholes(self.params).items():
            check(f"{name} {when}", actual, self.masters[name], 0)
        if buffers:
            self._check_buffers(0)

    def _check_buffers(self, bound):
        for name, expected in self.references[0].player.model.named_buffers():
            check(name, self.model.get_buffer(name), expected, bound * size(expected))
