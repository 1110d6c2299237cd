"""Chooses the blocks that run on a share of the tokens, and refuses a model that has none."""

from torch import nn

from tsharded.context_parallel.arguments import parameters_of
from tsharded.context_parallel.probe import BlockForm, Refusal, probe
from tsharded.interop import _transformers, adapters
from tsharded.params.auto_units import all_blocks
from tsharded.params.skipped import chance_of_drop

# By the path of each backbone, the paths of its blocks. A backbone is a model of transformers that
# takes token ids and calls blocks itself. Other towers, such as a vision encoder, run whole.
Backbones = dict[str, dict[str, BlockForm]]


def choose(model: nn.Module, neighbours: int) -> Backbones:
    """Probe the model. It changes nothing in it."""
    if neighbours == 1:
        return {}
    name = type(adapters.base_of(model)).__name__
    backbones = {}
    try:
        _check_no_activated_lora(model)
        for path in _backbone_paths(model):
            _check_no_layerdrop(model.get_submodule(path), path)
            backbones[path] = probe(model.get_submodule(path), path)
        if not any(form.attentions for blocks in backbones.values() for form in blocks.values()):
            raise Refusal(
                "it has no blocks for text whose attention goes through transformers' "
                "AttentionInterface"
            )
    except Refusal as refusal:
        raise ValueError(
            f"context_parallel={neighbours} cannot split the sequences of this {name}: {refusal}. "
            "Leave the option out. recompute=True and fuse_loss=True also make room for long ones."
        ) from refusal.__cause__
    return backbones


def _check_no_activated_lora(model: nn.Module) -> None:
    """The probe calls the backbone alone, and so never sees such an adapter start to apply."""
    for module in model.modules():
        for name, config in (getattr(module, "peft_config", None) or {}).items():
            if getattr(config, "alora_invocation_tokens", None):
                raise Refusal(f"its adapter '{name}' counts tokens from the end of each sequence")


def _check_no_layerdrop(backbone: nn.Module, prefix: str) -> None:
    """Neighbours would drop different blocks, and so exchange the heads of different layers."""
    for path, module in backbone.named_modules(prefix=prefix):
        if chance_of_drop(module) > 0:
            raise Refusal(f"'{path}' skips layers at random, unless its `layerdrop` is 0")


def _backbone_paths(model: nn.Module) -> list[str]:
    blocks = set(all_blocks(model))
    paths = []
    for path, module in model.named_modules():
        takes_text = _transformers.is_model(module) and "input_ids" in parameters_of(module)
        if takes_text and _holds_blocks_itself(module, blocks):
            paths.append(path)
    # A stack that is a model too is part of the backbone around it.
    return [
        path
        for path in paths
        if not any(path != outer and path.startswith(f"{outer}.".lstrip(".")) for outer in paths)
    ]


def _holds_blocks_itself(module: nn.Module, blocks: set[nn.Module]) -> bool:
    return any(
        child in blocks or _holds_blocks_itself(child, blocks)
        for child in module.children()
        if not (_transformers.is_model(child) and "input_ids" in parameters_of(child))
    )
