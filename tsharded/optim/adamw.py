"""AdamW in one pass over the shards."""

from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from tsharded._compat import _dtensor, _tensors
from tsharded.config.options import check_choice
from tsharded.optim.grad_norm import (
    Tensors,
    alike,
    check_max_norm,
    clip_factor,
    kernels_for,
    local_grad,
    total_norm,
)
from tsharded.optim.registry import note_optimizer, runtimes_of
from tsharded.optim.skipped_steps import skips_of
from tsharded.optim.state import conformed, first_element, format_of, name_of
from tsharded.params.param import as_real
from tsharded.params.pipeline_stage import pipeline_of
from tsharded.runtime.runtime import report_error
from tsharded_kernels.optim.adamw import ADAMW
from tsharded_kernels.optim.adamw_low_bit import ADAMW_LOW_BIT
from tsharded_kernels.optim.grad_norm import Squares
from tsharded_kernels.optim.operands import Hyperparams, Operands, StateFormat

# State is new or has been edited, or its parameter is unusual.
_MISFITS = (AttributeError, KeyError, ValueError)


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` that also unscales, clips and skips a non-finite step, on the device.

    The gradients themselves are left as they are. State dicts move to and from torch's AdamW.
    A bf16 parameter gets a one-byte correction, in which updates below its last bit add up.

    Args:
        max_grad_norm: If given, the 2-norm of all gradients together is clipped to this.
        state: The format of the two moments: "fp32", or "8bit" for one byte each. Vectors, and
            matrices of fewer than 16 columns, keep fp32. Loading converts between the two.

    Attributes:
        grad_norm: The last step's gradient norm, unscaled and before clipping, as a tensor
            beside the parameters. If it is not finite, that step was skipped.
    """

    # Makes GradScaler set `grad_scale` and `found_inf` around `step`, and not wait for the device.
    _step_supports_amp_scaling = True
    _in_8_bits = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
        state: str = "fp32",
    ) -> None:
        check_choice("state", state, ("fp32", "8bit"))
        if max_grad_norm is not None:
            check_max_norm("max_grad_norm", max_grad_norm)
        self.max_grad_norm, self._in_8_bits = max_grad_norm, state == "8bit"
        self.grad_norm: torch.Tensor | None = None
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )
        note_optimizer(self)

    def __getstate__(self) -> dict[str, Any]:
        own = {
            "max_grad_norm": self.max_grad_norm,
            "grad_norm": None,
            "_in_8_bits": self._in_8_bits,
        }
        return super().__getstate__() | own

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _settings(self.defaults | param_group)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch's own would cast all state to its parameter's dtype, so it is not shown any."""
        states: dict[torch.Tensor, Any] = {}

        def take(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            rest = dict(given["state"])
            saved = [group["params"] for group in given["param_groups"]]
            own = [group["params"] for group in self.param_groups]
            if list(map(len, saved)) == list(map(len, own)):  # Otherwise torch refuses it.
                for key, param in zip(chain(*saved), chain(*own), strict=True):
                    if state := rest.pop(key, None):
                        with torch.no_grad(), _tensors.no_torch_function():
                            states[param] = conformed(param, state, self._in_8_bits)
            return given | {"state": rest}

        # Innermost, so that the user's hooks see all of the state.
        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            with _tensors.no_torch_function():
                self._update()
        except RuntimeError as error:
            report_error(error, runtimes_of(self), in_optimizer=True)
            raise
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        with _tensors.no_torch_function():
            super().zero_grad(set_to_none)

    def _update(self) -> None:
        # All checks come before the first update, so that an error changes no weight.
        work = []
        for group in self.param_groups:
            settings, used = _settings(group), [p for p in group["params"] if p.grad is not None]
            work += [(*batch, settings) for batch in self._batches(used)]
        stages = pipeline_of([p for g in self.param_groups for p in g["params"]], "tsharded.AdamW")
        if not work and stages is None:
            self.grad_norm = None
            return

        batches = [(params, operands.grads) for params, operands, _ in work]
        trail: list[Squares] = []
        norm = total_norm(batches, stages, trail)
        factor = torch.ones_like(norm)
        if (scale := getattr(self, "grad_scale", None)) is not None:
            factor = factor / scale.to(norm.device)
        self.grad_norm = (norm * factor).float()
        if self.max_grad_norm is not None:
            factor = factor * clip_factor(self.grad_norm, self.max_grad_norm)
        skip = self.grad_norm.isfinite().logical_not()
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            skip = skip.logical_or(found_inf.to(norm.device)).view(())
        skips_of(self).note(skip, batches, trail)

        factor, skip = factor.float(), skip.float()
        for params, operands, settings in work:
            kernels = kernels_for(params[0])
            update = kernels[ADAMW_LOW_BIT] if any(operands.form) else kernels[ADAMW]
            update(operands, settings, factor.to(operands.device), skip.to(operands.device))

    def _batches(self, params: Tensors) -> list[tuple[Tensors, Operands]]:
        """One for each launch.

        Nothing here is kept, so state that the user moves or drops gives up its memory.
        """
        if params and not self._in_8_bits:
            # Usually all are sharded and alike, and sorting them would be a waste.
            with suppress(*_MISFITS):
                return [(params, self._collect(params, _dtensor.shard_in))]
        batches = alike(params, lambda param: (param.dtype, param.device, self._format(param)))
        return [(members, self._operands(members)) for members in batches]

    def _format(self, param: torch.Tensor) -> StateFormat:
        return format_of(param, self._in_8_bits)

    def _operands(self, params: Tensors) -> Operands:
        with suppress(*_MISFITS):
            return self._collect(params, _dtensor.local)
        for param in params:
            shard = as_real(_dtensor.local(param))
            if shard.dtype not in (torch.float32, torch.bfloat16) or not shard.is_contiguous():
                raise ValueError(
                    f"tsharded.AdamW updates contiguous fp32 or bf16 parameters, but "
                    f"{name_of(param)} is {param.dtype} with strides {param.stride()}. Pass its "
                    "model to tsharded.shard() first."
                )
            state = self.state[param]
            new = conformed(param, state, self._in_8_bits)
            state.clear()
            state.update(new)
        return self._collect(params, lambda tensor: as_real(_dtensor.local(tensor)))

    def _collect(self, params: Tensors, local: Callable[[torch.Tensor], torch.Tensor]) -> Operands:
        form, states = self._format(params[0]), list(map(self.state.__getitem__, params))
        steps = [state["step"] for state in states]
        columns = {name: [local(state[name]) for state in states] for name in form.dtypes()}
        firsts = list(map(first_element, params)) if any(form) else ()
        shards, grads = list(map(local, params)), list(map(local_grad, params))
        return Operands(form, shards, grads, steps, columns, firsts)


def _settings(group: dict[str, Any]) -> Hyperparams:
    for option in ("amsgrad", "maximize"):
        if group.get(option):
            raise ValueError(f"tsharded.AdamW does not have {option}. Use torch.optim.AdamW.")
    if "max_grad_norm" in group:
        raise ValueError("max_grad_norm spans all parameter groups. Give it to AdamW itself.")
    beta1, beta2 = group["betas"]
    settings = Hyperparams(
        *map(float, (group["lr"], beta1, beta2, group["eps"], group["weight_decay"]))
    )
    for name, value in settings._asdict().items():
        limit = 1 if name.startswith("beta") else float("inf")
        if not 0 <= value < limit:
            raise ValueError(f"{name}={value} is out of range. It must be from 0 to below {limit}.")
    return settings
