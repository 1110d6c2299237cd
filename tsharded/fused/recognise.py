"""Finds out whether a module computes a norm, an MLP, attention or a block, and in which form.

Each function takes a blueprint and a description of a call, and returns a form or raises `Refusal`.
A form names a module's children by what the probe saw them do, so their names do not matter. It
says nothing about what those children compute: each has a probe of its own. See Note [Probing] in
probe.py.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import permutations, product
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tsharded.fused.blueprint import Blueprint, Refusal, Role
from tsharded.fused.calls import Call, Key, Kind, Rotation, Slot, Value, kind_of
from tsharded.fused.norm import Norm, NormSpec, plain_norm
from tsharded.fused.probe import (
    ARITHMETIC,
    ATTEND,
    UPDATE_CACHE,
    Event,
    Run,
    agree,
    check_other_lengths,
    in_new_thread,
)
from tsharded_kernels.fused.gated import Activation
from tsharded_kernels.fused.heads import Heads

Form = TypeVar("Form")

_IN_NORMS = ARITHMETIC | {"pow", "square", "mean", "var", "sqrt", "rsqrt", "layer_norm", "rms_norm"}
IN_MLPS = ARITHMETIC | {"pow", "square", "silu", "gelu", "relu", "sigmoid", "tanh", "erf"}
CLAMPS = {"clamp", "clamp_", "clip", "clip_"}
_IN_ATTENTION = ARITHMETIC | CLAMPS
LARGEST_CLIP = 1e3  # Well within a probe's noise, which so shows where the clamp is applied.
_NORM_ROLES = (Role.NORM, Role.FUNCTION)


def recognise(probe: Callable[[Blueprint, Call], Form], blueprint: Blueprint, call: Call) -> Form:
    """Return what `probe`, one of the functions below, finds. Equal layers are probed once."""
    form = _probe_once(probe, blueprint.without_layer_index(), call)
    if isinstance(form, str):  # Perhaps it needs to know which layer it is.
        form = _probe_once(probe, blueprint, call)
    if isinstance(form, str):
        raise Refusal(form)
    return form


@lru_cache(maxsize=2048)
def _probe_once(probe: Callable[[Blueprint, Call], Any], blueprint: Blueprint, call: Call) -> Any:
    try:
        return in_new_thread(partial(probe, blueprint, call))
    except Refusal as refusal:
        return str(refusal)
    except Exception as error:  # Unknown code may do anything with its stand-ins.
        summary = str(error).partition("\n")[0]
        cause = f"{type(error).__name__}: {summary}"
        return f"needs arguments or parts that no fused form has (a probe of it raised {cause})"


@dataclass(frozen=True)
class NormForm:
    spec: NormSpec
    widens: bool  # Whether its result is in fp32 if its weight is.


def as_norm(blueprint: Blueprint, call: Call) -> NormForm:
    shapes = {shape for _, shape in blueprint.parameters if shape is not None}
    if not shapes <= {(call.width,)}:
        raise Refusal("is not a norm over its input's last dimension")
    run = Run(blueprint, call, _IN_NORMS)
    held = {name: vars(run.module)[name] for name, _ in blueprint.parameters}
    offsets = (0.0, 1.0) if shapes else (0.0,)
    for centered, eps, offset in product((False, True), run.numbers, offsets):
        spec = NormSpec(centered, eps, offset)
        norm = Norm(spec, held.get("weight"), held.get("bias"))
        if 0 < eps < 1 and agree(run.output, plain_norm(run.x, norm)):
            break
    else:
        raise Refusal("computes neither RMSNorm nor LayerNorm")
    check_other_lengths(run, blueprint, call, _IN_NORMS)
    try:
        with_fp32_weight = Run(
            blueprint, call, _IN_NORMS, meta_tokens=1, weight_dtype=torch.float32
        )
    except RuntimeError:  # Then `MixedDtypeMode` converts its operands, and the result back.
        return NormForm(spec, widens=False)
    return NormForm(spec, widens=with_fp32_weight.output.dtype != call.dtype)


@dataclass(frozen=True)
class MlpForm:
    """second(activation(gate) * up), or without a gate second(activation(first))."""

    first: tuple[str, ...]  # The gate and up, or one layer. If that is gated, its halves are those.
    call_order: tuple[str, ...]  # Of `first`. It decides which random numbers an adapter gets.
    activation: Activation
    is_gated: bool
    second: str


def as_mlp(blueprint: Blueprint, call: Call) -> MlpForm:
    run = Run(blueprint, call, IN_MLPS)
    refusal = Refusal("is not an MLP with an activation that tsharded has a kernel for")
    if len(run.events) not in (2, 3) or len(call.arguments) > 1 or not _calls_each_once(run):
        raise refusal
    *first, second = run.events
    takes_input = all(agree(event.only_input, run.x) for event in first)
    if not takes_input or not agree(run.output, second.output):
        raise refusal
    call_order = tuple(event.name for event in first)
    for events, activation, is_gated in product(permutations(first), Activation, (True, False)):
        hidden = torch.cat([event.output for event in events], dim=-1)
        has_halves = hidden.shape[-1] % 2 == 0 and events[0].output.shape == events[-1].output.shape
        if is_gated and not has_halves:
            continue
        if is_gated:
            gate, up = hidden.chunk(2, dim=-1)
            expected = activation(gate) * up
        else:
            expected = activation(hidden)
        if agree(second.only_input, expected):
            check_other_lengths(run, blueprint, call, IN_MLPS)
            names = tuple(event.name for event in events)
            return MlpForm(names, call_order, activation, is_gated, second.name)
    raise refusal


def _calls_each_once(run: Run) -> bool:
    return len({event.name for event in run.events}) == len(run.events)


class HeadNorm(NamedTuple):
    name: str
    call: Call  # What the norm is given: one head or all heads in its last dimension.


class Templates(NamedTuple):
    """The rest of attention's calls and its result, in the form that `calls.fill` takes."""

    cache: tuple[Key, Hashable, Hashable] | None  # The cache; the args and kwargs after k and v.
    args: Hashable  # Of the attention function, after the module, q, k and v.
    kwargs: Hashable
    weights: Hashable  # What is returned beside the output.


@dataclass(frozen=True)
class AttentionForm:
    inputs: tuple[str, ...]  # The layers of q, k and v, or one layer for all three.
    heads: Heads
    q_norm: HeadNorm | None
    k_norm: HeadNorm | None
    angles: Key | None  # The argument with cos and sin.
    rotates: bool  # Some models give those to every layer, and use them only in some.
    find_attention: Callable[[], Callable[..., Any]]
    templates: Templates
    output: str


def as_attention(blueprint: Blueprint, call: Call) -> AttentionForm:
    _check_is_sequences(call)
    run = _run_attention(blueprint, call)
    events = {event.name: event for event in run.events}
    layers = [event for event in run.events if run.roles.get(event.name) is Role.LINEAR]
    norms = [event for event in run.events if run.roles.get(event.name) is Role.NORM]
    others = events.keys() - {event.name for event in (*layers, *norms)} - {UPDATE_CACHE}
    refusal = Refusal("has more than projections, q and k norms and a rotation around attention")
    if others != {ATTEND} or len(layers) not in (2, 4) or not _calls_each_once(run):
        raise refusal
    *inputs, output = layers
    attended = events[ATTEND]
    module, q, k, v, *_ = attended.args
    if UPDATE_CACHE in events:
        if not all(map(agree, (k, v), events[UPDATE_CACHE].output)):
            raise refusal
        _, k, v, *_ = events[UPDATE_CACHE].args
    if (
        module is not run.module
        or not all(agree(event.only_input, run.x) for event in inputs)
        or not agree(output.only_input, attended.output.flatten(2))
        or type(run.output) is not tuple
        or len(run.output) != 2
        or not agree(run.output[0], output.output)
    ):
        raise refusal

    heads = Heads(q.shape[1], k.shape[1], q.shape[-1], interleaved=False, clip=_clip_in(run))
    angles = [key for key, kind in call.arguments if isinstance(kind, Rotation)]
    if len(angles) > 1 or len(norms) not in (0, 2) or heads.size % 2:
        raise refusal
    rotations = [(False, heads)]
    if angles and run.angles[0].shape[-1] in range(2, heads.size + 1, 2):
        rotations += [(True, heads), (True, replace(heads, interleaved=True))]
    orders = permutations(norms) if len(norms) == 2 else [(None, None)]
    candidates = product(permutations(inputs), orders, rotations)
    for sources, (q_norm, k_norm), (rotates, heads) in candidates:
        if _explains(run, sources, q_norm, k_norm, rotates, heads, (q, k, v)):
            check_other_lengths(run, blueprint, call, _IN_ATTENTION, _attention_templates)
            assert run.find_attention is not None
            return AttentionForm(
                inputs=tuple(event.name for event in sources),
                heads=heads,
                q_norm=_head_norm(q_norm, call),
                k_norm=_head_norm(k_norm, call),
                angles=angles[0] if angles else None,
                rotates=rotates,
                find_attention=run.find_attention,
                templates=_attention_templates(run),
                output=output.name,
            )
    raise Refusal("rotates, scales or normalizes q, k and v in a way that the fused kernels do not")


def _run_attention(blueprint: Blueprint, call: Call) -> Run:
    """Name two common kinds of attention that cannot even run on the usual cos and sin."""
    try:
        return Run(blueprint, call, _IN_ATTENTION)
    except (TypeError, AttributeError, RuntimeError):
        if "kv_a_layernorm" in dict(blueprint.children):
            raise Refusal("is latent attention, which the fused kernels do not compute") from None
        halved = [
            (key, Rotation(kind.size // 2) if isinstance(kind, Rotation) else kind)
            for key, kind in call.arguments
        ]
        Run(blueprint, call._replace(arguments=tuple(halved)), _IN_ATTENTION)  # Or it raises again.
        raise Refusal("takes cos and sin of half the size that the fused rotation does") from None


def _check_is_sequences(call: Call) -> None:
    if call.ndim != 3:
        raise Refusal("is given activations that are not [batch, tokens, width]")


def _clip_in(run: Run) -> float | None:
    bounds = {operator.numbers for operator in run.operators if operator.name in CLAMPS}
    if not bounds:
        return None
    clip = max(next(iter(bounds)), default=0)
    if bounds != {(-clip, clip)} or not 0 < clip <= LARGEST_CLIP:
        raise Refusal("has a clamp that the fused kernels do not")
    return clip


def _explains(
    run: Run,
    sources: tuple[Event, ...],
    q_norm: Event | None,
    k_norm: Event | None,
    rotates: bool,
    heads: Heads,
    actual: tuple[Tensor, Tensor, Tensor],
) -> bool:
    """Whether the forward made its q, k and v from the layers' outputs as these arguments say."""
    widths = [count * heads.size for count in (heads.queries, heads.keys, heads.keys)]
    if [event.output.shape[-1] for event in sources] not in (widths, [sum(widths)]):
        return False
    parts = torch.cat([event.output for event in sources], dim=-1).split(widths, dim=-1)
    steps = [(q_norm, rotates), (k_norm, rotates), (None, False)]
    for part, (norm, is_rotated), result in zip(parts, steps, actual, strict=True):
        expected: Tensor | None = part.unflatten(-1, (-1, heads.size)).transpose(1, 2)
        if norm is not None:
            expected = _through_norm(part, heads.size, norm)
        if expected is None:
            return False
        if heads.clip is not None:
            expected = expected.clamp(-heads.clip, heads.clip)
        if is_rotated:
            expected = _rotate(expected, run.angles, heads.interleaved)
        if not agree(result, expected):
            return False
    return True


def _through_norm(part: Tensor, size: int, norm: Event) -> Tensor | None:
    """If `norm` was given `part`, return its output as [batch, heads, tokens, size]."""
    by_token = part.unflatten(-1, (-1, size))
    if agree(norm.only_input, by_token.transpose(1, 2)):
        return norm.output
    if agree(norm.only_input, by_token) or agree(norm.only_input, part):
        return norm.output.view(by_token.shape).transpose(1, 2)
    return None


def _rotate(x: Tensor, angles: Sequence[Tensor], interleaved: bool) -> Tensor:
    cos, sin = angles
    size = cos.shape[-1]
    head, rest = x[..., :size], x[..., size:]
    if interleaved:
        turned = torch.stack([-head[..., 1::2], head[..., ::2]], dim=-1).flatten(-2)
    else:
        turned = torch.cat([-head[..., size // 2 :], head[..., : size // 2]], dim=-1)
    return torch.cat([head * cos[:, None] + turned * sin[:, None], rest], dim=-1)


def _head_norm(event: Event | None, call: Call) -> HeadNorm | None:
    if event is None:
        return None
    (x,) = event.args
    return HeadNorm(event.name, Call.with_only_input(x.ndim, x.shape[-1], call.dtype))


def _attention_templates(run: Run) -> Templates:
    events = {event.name: event for event in run.events}
    cache = None
    if update := events.get(UPDATE_CACHE):
        cache = update.args[0], run.template(update.args[3:]), run.template(update.kwargs)
    attended = events[ATTEND]
    return Templates(
        cache,
        run.template(attended.args[4:]),
        run.template(attended.kwargs),
        run.template(run.output[1]),
    )


@dataclass(frozen=True)
class Branch:
    """What a block adds to its residual stream: scale * post_norm(part(pre_norm(x))).

    Dropout may take the place of `post_norm`.
    """

    pre_norm: str | None
    part: str
    post_norm: str | None
    dropout: str | None
    scale: float = 1.0


@dataclass(frozen=True)
class BlockForm:
    attention: Branch
    mlp: Branch
    is_parallel: bool  # Whether the MLP reads the attention's input, and not the sum after it.
    attention_arguments: tuple[tuple[Key, Hashable], ...]  # Each is a template.
    result: Hashable

    def attention_call(self, call: Call) -> Call:
        """Describe the call that a block makes to its attention when it gets `call`."""
        kinds = dict(call.arguments) | {Value.INPUT: Kind.INPUT}
        arguments = [
            (key, kinds.get(value.key, Kind.OTHER) if isinstance(value, Slot) else kind_of(value))
            for key, value in self.attention_arguments
        ]
        return call._replace(arguments=tuple(arguments))


def as_block(blueprint: Blueprint, call: Call) -> BlockForm:
    _check_is_sequences(call)
    # A mixture of experts is not probed, so only the block's forward shows what it returns.
    children = tuple(
        (name, child._replace(returns_pair=child.role is Role.MIXTURE))
        for name, child in blueprint.children
    )
    try:
        return _as_block(replace(blueprint, children=children), call)
    except (TypeError, AttributeError):  # It has taken the pair for a tensor.
        return _as_block(blueprint, call)


def _as_block(blueprint: Blueprint, call: Call) -> BlockForm:
    run = Run(blueprint, call, ARITHMETIC)
    refusal = Refusal("is not attention and an MLP or experts, each with norms and a residual sum")
    scales = dict.fromkeys([1.0, *run.numbers, *(1 / number for number in run.numbers if number)])
    for is_parallel, first_scale, second_scale in product((False, True), scales, scales):
        pending = list(run.events)
        first = _take_branch(run, pending, [Role.ATTENTION], run.x)
        if first is None:
            break
        summed = run.x + first_scale * first.output
        x = first.input if is_parallel else summed
        second = _take_branch(run, pending, [Role.MLP, Role.MIXTURE], x)
        if second is None or pending or (is_parallel and second.branch.pre_norm):
            continue
        if agree(_main_output(run), summed + second_scale * second.output):
            check_other_lengths(run, blueprint, call, ARITHMETIC, _block_templates)
            attention = replace(first.branch, scale=first_scale)
            mlp = replace(second.branch, scale=second_scale)
            if is_parallel:
                mlp = replace(mlp, pre_norm=attention.pre_norm)
            return BlockForm(attention, mlp, is_parallel, *_block_templates(run))
    raise refusal


class _Taken(NamedTuple):
    branch: Branch
    input: Tensor  # Of its part.
    output: Tensor


def _take_branch(run: Run, pending: list[Event], parts: list[Role], x: Tensor) -> _Taken | None:
    """Remove the calls of one branch on `x` from the front of `pending`, if they are there."""

    def take(*roles: Role) -> str | None:
        nonlocal x
        if not pending or run.roles.get(pending[0].name) not in roles:
            return None
        event = pending[0]
        given = _attention_input(event)[1] if Role.ATTENTION in roles else event.only_input
        if not agree(given, x):
            return None
        x = pending.pop(0).output
        return event.name

    pre_norm = take(*_NORM_ROLES)
    part_input = x
    part = take(*parts)
    if part is None:
        return None
    post_norm = take(*_NORM_ROLES)
    dropout = None if post_norm else take(Role.DROPOUT)
    return _Taken(Branch(pre_norm, part, post_norm, dropout), part_input, x)


def _attention_input(event: Event) -> tuple[Key, Tensor]:
    return (0, event.args[0]) if event.args else ("hidden_states", event.kwargs["hidden_states"])


def _main_output(run: Run) -> object:
    return run.output[0] if type(run.output) is tuple and run.output else run.output


def _block_templates(run: Run) -> tuple[tuple[tuple[Key, Hashable], ...], Hashable]:
    event = next(event for event in run.events if run.roles.get(event.name) is Role.ATTENTION)
    input_key, _ = _attention_input(event)
    given: list[tuple[Key, object]] = [*enumerate(event.args), *event.kwargs.items()]
    arguments = [
        (key, Slot(Value.INPUT) if key == input_key else run.template(value))
        for key, value in given
    ]
    run.name(Value.OUTPUT, _main_output(run))
    return tuple(arguments), run.template(run.output)
