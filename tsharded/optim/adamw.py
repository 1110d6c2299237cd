"""AdamW in one pass over the shards."""

from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from tsharded._compat import _dtensor, _tensors
from tsharded.config.options import check_choice
from tsharded.optim.grad_norm import (
    Tensors,
    check_max_norm,
    clip_factor,
    group_by,
    kernels_for,
    local_grad,
    total_norm,
)
from tsharded.optim.registry import note_optimizer, params_of, runtimes_of
from tsharded.optim.skipped_steps import SkippedSteps
from tsharded.optim.state import (
    LocalParts,
    conformed,
    first_element,
    format_of,
    name_of,
    parts_that_fit,
)
from tsharded.params.param import as_real
from tsharded.params.pipeline_stage import pipeline_of
from tsharded.runtime.runtime import report_error
from tsharded_kernels.optim.adamw import ADAMW
from tsharded_kernels.optim.adamw_low_bit import ADAMW_LOW_BIT
from tsharded_kernels.optim.grad_norm import Squares
from tsharded_kernels.optim.operands import Hyperparams, Operands

# The launch key for fp32 moments, whose format follows from the dtype.
_DTYPE_AND_DEVICE = attrgetter("dtype", "device")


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
        self.max_grad_norm = max_grad_norm
        self._in_8_bits = state == "8bit"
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

    @cached_property
    def _skipped_steps(self) -> SkippedSteps:
        """Not made in `__init__`, which a copied or unpickled optimizer never runs."""
        return SkippedSteps()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _hyperparams(self.defaults | param_group)  # It refuses bad values.
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of this class or of torch's AdamW, in either format.

        torch's own method would cast all state to its parameter's dtype, 8-bit codes included. So
        the state is taken out before that method sees it, and put in afterwards.
        """
        states: dict[torch.Tensor, Any] = {}

        def take(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            rest = dict(given["state"])
            saved = [group["params"] for group in given["param_groups"]]
            own = [group["params"] for group in self.param_groups]
            if list(map(len, saved)) == list(map(len, own)):  # Otherwise torch refuses it.
                for key, param in zip(chain(*saved), chain(*own), strict=True):
                    state = rest.pop(key, None)
                    if state:
                        with torch.no_grad(), _tensors.no_torch_function():
                            states[param] = conformed(param, state, self._in_8_bits)
            return given | {"state": rest}

        # These run after the user's pre-hooks and before their post-hooks, so those see all state.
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
        launch_key = self._launch_key if self._in_8_bits else _DTYPE_AND_DEVICE
        for group in self.param_groups:
            hyperparams = _hyperparams(group)
            used = [param for param in group["params"] if param.grad is not None]
            for params in group_by(used, launch_key):
                work.append((params, self._operands(params), hyperparams))
        stages = pipeline_of(params_of(self), "tsharded.AdamW")
        if not work and stages is None:
            self.grad_norm = None
            return

        batches = [(params, operands.grads) for params, operands, _ in work]
        squares: list[Squares] = []
        norm = total_norm(batches, stages, squares)
        factor = torch.ones_like(norm)  # What the kernels multiply the gradients by.
        scale = getattr(self, "grad_scale", None)
        if scale is not None:
            factor = factor / scale.to(norm.device)
        self.grad_norm = (norm * factor).float()
        if self.max_grad_norm is not None:
            factor = factor * clip_factor(self.grad_norm, self.max_grad_norm)
        skip = self.grad_norm.isfinite().logical_not()
        found_inf = getattr(self, "found_inf", None)
        if found_inf is not None:
            skip = skip.logical_or(found_inf.to(norm.device)).view(())
        self._skipped_steps.note(skip, batches, squares)

        factor = factor.float()
        skip = skip.float()
        for params, operands, hyperparams in work:
            kernels = kernels_for(params[0])
            update = kernels[ADAMW_LOW_BIT] if any(operands.form) else kernels[ADAMW]
            update(operands, hyperparams, factor.to(operands.device), skip.to(operands.device))

    def _launch_key(self, param: torch.Tensor) -> Hashable:
        """Return what the parameters of one launch must have in common."""
        return param.dtype, param.device, format_of(param, self._in_8_bits)

    def _operands(self, params: Tensors) -> Operands:
        """Collect the tensors for one launch, and first create or convert their state if needed.

        Nothing is cached between steps, so state that the user moves or drops frees its memory.
        """
        form = format_of(params[0], self._in_8_bits)
        states = [self.state[param] for param in params]
        parts = parts_that_fit(params, states, form)
        if parts is None:  # Complex parameters never fit, and so always come this way.
            for param in params:
                self._conform_state(param)
            parts = LocalParts(
                [_local_as_real(param) for param in params],
                [state["step"] for state in states],
                {name: [_local_as_real(state[name]) for state in states] for name in form.dtypes()},
            )
        shards, steps, columns = parts
        grads = [local_grad(param) for param in params]
        firsts = [first_element(param) for param in params] if any(form) else []
        return Operands(form, shards, grads, steps, columns, firsts)

    def _conform_state(self, param: torch.Tensor) -> None:
        shard = _local_as_real(param)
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


def read_skipped_steps(optimizer: torch.optim.Optimizer) -> tuple[int, list[str]]:
    """Return `SkippedSteps.read()` for `optimizer`. Only `AdamW` skips steps itself."""
    return optimizer._skipped_steps.read() if isinstance(optimizer, AdamW) else (0, [])


def _local_as_real(tensor: torch.Tensor) -> torch.Tensor:
    return as_real(_dtensor.local(tensor))


def _hyperparams(group: dict[str, Any]) -> Hyperparams:
    """Read and check the hyperparameters of a parameter group."""
    for option in ("amsgrad", "maximize"):
        if group.get(option):
            raise ValueError(f"tsharded.AdamW does not have {option}. Use torch.optim.AdamW.")
    if "max_grad_norm" in group:
        raise ValueError("max_grad_norm spans all parameter groups. Give it to AdamW itself.")
    beta1, beta2 = group["betas"]
    hyperparams = Hyperparams(
        *map(float, (group["lr"], beta1, beta2, group["eps"], group["weight_decay"]))
    )
    for name, value in hyperparams._asdict().items():
        limit = 1 if name.startswith("beta") else float("inf")
        if not 0 <= value < limit:
            raise ValueError(f"{name}={value} is out of range. It must be from 0 to below {limit}.")
    return hyperparams
