"""What transformers' registry calls for a module of stacked experts.

Tokens are sorted, multiplied and combined on our kernels whatever the experts compute between their
matmuls. If a probe shows that to be a `Gate`, all of it is one autograd function. If not, the
module's own code runs there.
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor

from tsharded._compat import _autograd, _dynamo, _modules
from tsharded.experts.fp8_compiled import is_in_fp8, traced_experts
from tsharded.experts.fp8_matmuls import matmuls_for
from tsharded.experts.matmuls import why_not_grouped
from tsharded.experts.routing import combine, sort_by_expert, spread
from tsharded.fused.blueprint import Blueprint, Refusal, Watch, watch_module
from tsharded.fused.calls import Call
from tsharded.fused.experts import Stacked, experts
from tsharded.fused.forward import COMPILED, FORWARD_MODE, Decisions
from tsharded.fused.plans import unconverted
from tsharded.fused.probe import Run, agree, check_other_lengths
from tsharded.fused.recognise import CLAMPS, IN_MLPS, LARGEST_CLIP, recognise
from tsharded.interop import _experts
from tsharded_kernels.experts.gate import Gate
from tsharded_kernels.experts.tiles import DTYPES
from tsharded_kernels.fused.gated import Activation
from tsharded_kernels.registry import KernelSet

_IN_GATES = IN_MLPS | CLAMPS


class FusedExperts:
    """Runs one module of experts. It reads their weights, and so their number, at each call."""

    def __init__(
        self, module: Any, dtype: torch.dtype, device: torch.device, kernels: KernelSet
    ) -> None:
        """The weights are expected to be gathered in `dtype`, on `device`."""
        self._module = module
        self._kernels = kernels
        shapes = [getattr(module, each.weight).shape for each in _experts.projections_of(module)]
        self._width = shapes[0][2 if module.is_transposed else 1]  # Of the first matmul's result.
        reasons = (why_not_grouped(shape, dtype, device) for shape in shapes)
        self._last_obstacle = next(filter(None, reasons), None)
        self._probed: tuple[Watch, Gate | str] | None = None
        self._decisions: Decisions[Gate | None] = Decisions()

    def __getstate__(self) -> dict[str, object]:
        """Leave out the probe's result, which watches this module and not a copy of it."""
        return vars(self) | {"_probed": None, "_decisions": Decisions()}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        _experts.register()  # This may be another process.

    @_dynamo.skip
    def __call__(self, tokens: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor | None:
        """Return the experts' output, or None if transformers must compute it."""
        if torch.compiler.is_dynamo_compiling():
            return traced_experts(self._module, tokens, top_k_index, top_k_weights)
        return self._run(tokens, top_k_index, top_k_weights, _dynamo.watcher() is not None)

    @_dynamo.skip_all
    def _run(
        self, tokens: Tensor, top_k_index: Tensor, top_k_weights: Tensor, is_compiled: bool
    ) -> Tensor | None:
        module = self._module
        kernels = self._kernels
        first, second = map(self._read, _experts.projections_of(module))
        obstacle = _obstacle([tokens, top_k_index, top_k_weights], [first.weight, second.weight])
        self._last_obstacle = COMPILED if is_compiled and not is_in_fp8(module) else obstacle
        if self._last_obstacle is not None or _experts.why_not_ours(module) is not None:
            return None
        if not top_k_index.numel():
            params = first.weight, first.bias, second.weight, second.bias
            return _Zeros.apply(tokens, top_k_weights, *params)

        found = self._gate()
        gate = found if isinstance(found, Gate) else None
        if _autograd.has_saved_tensor_hooks():
            gate = self._decisions.as_in_first_run(gate)
        with unconverted():
            sorting = sort_by_expert(top_k_index, first.weight.shape[0], kernels)
            x = tokens.to(first.weight.dtype)
            if gate is not None:
                output = experts(x, sorting, top_k_weights, first, gate, second, kernels)
                return output.to(tokens.dtype)
        hidden = first(spread(x, sorting, kernels), sorting)
        rows = second(_experts.apply_gate(module, hidden), sorting)
        rows = _experts.apply_post_norm(module, rows, sorting.experts)
        return combine(rows, sorting, top_k_weights, kernels).to(tokens.dtype)

    def _read(self, names: _experts.Names) -> Stacked:
        module: Any = self._module
        weight = getattr(module, names.weight)
        bias = None if names.bias is None else getattr(module, names.bias)
        return Stacked(weight, bias, matmuls_for(weight, module.is_transposed, self._kernels))

    def _gate(self) -> Gate | str:
        """Return what the module computes between its matmuls, or why its own code must run."""
        if _experts.has_post_norm(self._module):
            return "has a norm after each expert"
        for name, child in self._module.named_children():
            if _modules.has_hooks(child) or "forward" in vars(child):
                return f"has a hook or a replaced forward on its {name}"
        if self._probed is None or self._probed[0].has_changed():
            watch = Watch()
            self._probed = watch, _probe(self._module, self._width, watch)
            watch.start()
        return self._probed[1]

    def why_not_fused(self) -> str | None:
        """Say why a call like the last one would not be one autograd function now."""
        reason = _experts.why_not_ours(self._module) or self._last_obstacle
        if reason is not None:
            return reason.removeprefix("it ")
        gate = self._gate()
        return None if isinstance(gate, Gate) else f"{gate}, so its activation is not fused"


def _obstacle(arguments: list[Tensor], weights: list[Tensor]) -> str | None:
    tokens, top_k_index, top_k_weights = arguments
    are_matrices = all(type(each) is Tensor and each.ndim == 2 for each in arguments)
    if not are_matrices or top_k_weights.dtype not in DTYPES:
        return "is given something other than plain matrices"
    if top_k_index.shape != top_k_weights.shape or len(top_k_index) != len(tokens):
        return "is not given one row of experts and of weights for each token"
    if _autograd.in_forward_mode():
        return FORWARD_MODE
    reasons = (why_not_grouped(each.shape, each.dtype, each.device) for each in weights)
    return next(filter(None, reasons), None)


class _Zeros(torch.autograd.Function):
    """The output for no tokens, which the grouped matmul refuses. Every gradient is zero."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor | None) -> Tensor:
        ctx.kinds = [None if each is None else (each.shape, each.dtype) for each in tensors]
        assert tensors[0] is not None
        return torch.zeros_like(tensors[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.kinds, ctx.needs_input_grad, strict=True)
        return tuple(
            grad.new_zeros(kind[0], dtype=kind[1]) if need else None for kind, need in pairs
        )


def _probe(module: Any, width: int, watch: Watch) -> Gate | str:
    call = Call.with_only_input(2, width, torch.bfloat16)
    try:
        if module.has_gate:
            blueprint = Blueprint.of_method(module, _experts.GATE_METHOD, watch)
        else:
            watch_module(module, watch)
            blueprint = Blueprint.of(module.act_fn, watch)
        return recognise(_as_gate, blueprint, call)
    except Refusal as refusal:
        return str(refusal)


def _as_gate(blueprint: Blueprint, call: Call) -> Gate:
    """Find the `Gate` that a method computes. See Note [Probing] in probe.py."""
    run = Run(blueprint, call, _IN_GATES)
    clamps = [each for each in run.operators if each.name in CLAMPS]
    bounds = {abs(number) for each in clamps for number in each.numbers}
    if len(bounds) > 1 or not all(0 < bound <= LARGEST_CLIP for bound in bounds):
        raise Refusal("has a clamp that the fused kernels do not")
    limit = max(bounds, default=None)
    has_up = run.output.shape != run.x.shape
    sharpnesses = dict.fromkeys([1.0, *filter(None, run.numbers)])
    # Of several forms that agree, the simplest comes first.
    forms = product(sharpnesses, (0.0, 1.0), (False, True), (False, True), Activation)
    for sharpness, offset, limits_value, interleaved, activation in forms:
        gate = Gate(activation, has_up, interleaved, limit, limits_value, sharpness, offset)
        if not run.events and agree(run.output, gate(run.x)):
            check_other_lengths(run, blueprint, call, _IN_GATES)
            return gate
    raise Refusal("has a gate that tsharded has no kernel for")
