"""Sets what transformers, accelerate and peft look for on a module, without importing them."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from tsharded.comm.mesh import ShardMesh
from tsharded.hosts.group import HostGroup
from tsharded.interop.accelerate_prepare import expect_prepare, note_compute_format
from tsharded.shards.lone_shards import guard_module


def set_hf_flags(module: nn.Module, is_root: bool, mesh: ShardMesh, compute: str) -> None:
    """Make those libraries treat `module` as sharded. `compute` is its format, such as "bf16"."""
    own = vars(module)
    note_compute_format(module, compute)
    if is_root:
        expect_prepare(module)
    if "generate" in own:
        # With these, transformers goes on generating until every rank has finished. No other
        # module may have them: a speech encoder would run the layers that LayerDrop drops.
        own.update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=True)
    guard_module(module, is_root)
    if hasattr(type(module), "save_pretrained"):
        own.setdefault("save_pretrained", _SavePretrained(module, mesh))


class _SavePretrained:
    """Wraps `save_pretrained`, which on shards would hang or leave half a folder."""

    def __init__(self, module: nn.Module, mesh: ShardMesh) -> None:
        self._module = module
        self._mesh = mesh

    @property
    def __wrapped__(self) -> Any:
        kind: Any = type(self._module)
        return kind.save_pretrained.__get__(self._module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = [value for value in (*args, kwargs.get("state_dict")) if isinstance(value, Mapping)]
        state = given[0] if given else self._module.state_dict()
        if any(isinstance(value, DTensor) for value in state.values()):
            if not type(self._module).__module__.startswith("peft."):
                raise RuntimeError(
                    "save_pretrained cannot write a sharded model. Call tsharded.export(folder, "
                    "model) on every rank. In a Trainer script, import Trainer from tsharded.hf."
                )
            # peft all-gathers the adapters itself, which would hang if only rank 0 had called this.
            HostGroup(self._mesh).barrier(
                "save_pretrained (in a Trainer script, use tsharded.hf.Trainer)"
            )
        return self.__wrapped__(*args, **kwargs)
