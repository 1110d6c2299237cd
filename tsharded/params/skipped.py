"""Finds the modules that a forward may skip, depending on its batch or on chance.

Note [Skipped modules]: a unit's all-gather needs every rank. If one rank's batch has no image, or
LayerDrop drops a layer there, that rank never asks for the module's weights. So such a module
cannot be a unit, and its parameters belong to the unit above it, which is usually the root.

All of this is read from the model's structure and from the signatures of its `forward` methods.
Nothing runs, so it works on the meta device and gives one answer on every rank.
"""

import inspect
import re
from collections.abc import Iterator, Mapping

from torch import nn

# 8 GiB in bf16, and as much again in gradients, for a whole step on every rank.
MAX_ELEMENTS = 1 << 32

# The arguments of a forward that carry pictures or sound.
_MEDIA = re.compile(
    r"(\w+_)?(pixel_values|input_features|input_values|image_patches|flattened_patches)(_\w+)?"
    r"|images?|videos?|audios?"
)
# The names of the submodules that read those arguments, or carry the result to the text.
_TOWER = re.compile(
    r"vision|visual|image|img|video|audio|speech|vq|projector|connector|resampler|qformer|tower"
)
_LAYERDROP = re.compile(r"layer_?drop")
# These usually zero a block's result for some samples, and the block still runs.
_STOCHASTIC_DEPTH = re.compile(r"stochastic_depth|survival|drop_?path|skip_prob")
_RANDOM_DRAWS = {"rand", "random", "uniform", "uniform_", "bernoulli", "bernoulli_"}
_NEVER = 1e-9  # A chance that 1,000 ranks are unlikely to meet in 100,000 steps.


def too_large_for_root(skipped: set[nn.Module]) -> bool:
    """Whether the `skipped` modules are too large to keep gathered for a whole step.

    Then they stay units, and ranks that take different paths get an error.
    """
    params = {param for module in skipped for param in module.parameters(recurse=False)}
    return sum(param.numel() for param in params) > MAX_ELEMENTS


def find_skipped(model: nn.Module) -> set[nn.Module]:
    """Find the modules that only some ranks may call in a step, and all modules inside them."""
    skipped: set[nn.Module] = set()
    for parent in model.modules():
        if not _is_leaf(parent):
            for rule in (_dropped, _cut_off, _cross_attention, _for_media):
                skipped.update(inner for module in rule(parent) for inner in module.modules())
    return skipped


def _dropped(parent: nn.Module) -> list[nn.Module]:
    """List the layers that `parent` leaves out at random in training."""
    if not chance_of_drop(parent):
        return []
    lists = [parent] if isinstance(parent, nn.ModuleList | nn.Sequential) else _lists_in(parent)
    return [layer for layers in lists for layer in layers.children()]


def _cut_off(parent: nn.Module) -> list[nn.Module]:
    """List the encoder, if its decoder may drop all its layers. Backward then never reaches it."""
    children = dict(parent.named_children())
    if "encoder" not in children or "decoder" not in children:
        return []
    stacks = [(module, _dropped(module)) for module in children["decoder"].modules()]
    chances = [chance_of_drop(module) ** len(layers) for module, layers in stacks if layers]
    return [children["encoder"]] if any(chance > _NEVER for chance in chances) else []


def chance_of_drop(parent: nn.Module) -> float:
    """Return the highest probability with which `parent` leaves out one of its layers."""
    own = vars(parent)
    settings = [value for name, value in own.items() if _LAYERDROP.search(name)]
    # All parts of a model share its config, so a setting there counts only where forward reads it.
    read = _names_read_by_forward(parent)
    draws = not _RANDOM_DRAWS.isdisjoint(read)
    settings += [
        own.get(name, getattr(own.get("config"), name, None))
        for name in read
        if _LAYERDROP.search(name) or (draws and _STOCHASTIC_DEPTH.search(name))
    ]
    values: list[object] = []
    for setting in settings:
        values += setting if isinstance(setting, list | tuple) else [setting]
    return max((value for value in values if isinstance(value, int | float)), default=0)


def _cross_attention(parent: nn.Module) -> list[nn.Module]:
    """List the layers that attend to an image, as in Mllama. A batch of plain text skips them."""
    indices = vars(parent).get("cross_attention_layers")
    if not isinstance(indices, list | tuple):
        return []
    return [
        layer
        for layers in _lists_in(parent)
        for index, layer in enumerate(layers.children())
        if index in indices
    ]


def _for_media(parent: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules that `parent` calls only for a batch with pictures or sound."""
    if not _media_is_optional(parent):
        return
    children = {name: child for name, child in parent.named_children() if not _is_leaf(child)}
    has_language_model = any(map(_is_language_model, children.values()))
    for name, child in children.items():
        arguments = list(_arguments(child))
        if _TOWER.search(name) or (arguments and _MEDIA.fullmatch(arguments[0])):
            yield child
        elif has_language_model and "input_ids" not in arguments:
            yield child  # Text needs only the language model, whatever the rest is called.
    # Given `inputs_embeds`, transformers finds an image's place by embedding the image token.
    yield from (module for module in parent.modules() if isinstance(module, nn.Embedding))


def _media_is_optional(parent: nn.Module) -> bool:
    arguments = _arguments(parent)
    if not any(_MEDIA.fullmatch(name) and each.default is None for name, each in arguments.items()):
        return False
    first = next(iter(arguments.values()))
    if first.default is inspect.Parameter.empty:
        return not _MEDIA.fullmatch(first.name)
    # transformers gives every argument a default, also those that a model cannot do without.
    # Whisper takes no `input_ids`, and CLIP's two towers meet only in the loss that it can return.
    return {"input_ids", "inputs_embeds"} <= arguments.keys() and "return_loss" not in arguments


def _is_language_model(module: nn.Module) -> bool:
    arguments = _arguments(module)
    reads_only_text = "input_ids" in arguments and not any(map(_MEDIA.fullmatch, arguments))
    return reads_only_text and any(map(_lists_in, module.modules()))


def _arguments(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of the module's `forward`, without `self`."""
    forward = inspect.getattr_static(type(module), "forward")
    if not inspect.isfunction(forward):  # Such as TorchScript's.
        return {}
    return dict(list(inspect.signature(forward).parameters.items())[1:])


def _names_read_by_forward(module: nn.Module) -> tuple[str, ...]:
    """Name the attributes and globals that the code of the module's `forward` uses."""
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    return forward.__code__.co_names if inspect.isfunction(forward) else ()


def _lists_in(parent: nn.Module) -> list[nn.Module]:
    kinds = nn.ModuleList | nn.ModuleDict | nn.Sequential
    return [child for child in parent.children() if isinstance(child, kinds)]


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None
