"""Finds code that takes part in `load_state_dict`. This uses private API of `nn.Module`."""

from torch import nn

# Batch norm's only adds a buffer that old checkpoints lack.
_STOCK_LOADERS = (nn.Module._load_from_state_dict, nn.BatchNorm1d._load_from_state_dict)


def has_custom_loading(model: nn.Module) -> bool:
    """Whether `model.load_state_dict` runs a hook or an override other than torch's and ours."""
    if getattr(model.load_state_dict, "__func__", None) is not nn.Module.load_state_dict:
        return True
    return any(_is_custom(module) for module in model.modules())


def _is_custom(module: nn.Module) -> bool:
    loader = getattr(module._load_from_state_dict, "__func__", None)
    if loader not in _STOCK_LOADERS or module._load_state_dict_post_hooks:
        return True
    pre_hooks = module._load_state_dict_pre_hooks.values()
    return not all(str(hook.__module__).startswith("tsharded.") for hook in pre_hooks)
