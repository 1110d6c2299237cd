"""The check for calls that work on all of a model's masters, such as `save` and `initialize`."""

from torch import nn

from tsharded import desync
from tsharded.comm.mesh import ShardMesh
from tsharded.hooks.module import runtimes_in
from tsharded.runtime.unit import Unit


def idle_units(model: nn.Module, caller: str) -> tuple[ShardMesh, list[Unit]]:
    """Return the mesh and the units of `model`, once all its ranks are in `tsharded.<caller>`.

    It raises if a unit is gathered, since its modules then hold gathered weights, not masters.
    """
    runtimes = runtimes_in(model, caller)
    mesh = runtimes[0].mesh
    desync.barrier(mesh.device_mesh, f"in tsharded.{caller}")
    units = [unit for runtime in runtimes for unit in runtime.units]
    if any(unit.user is not None for unit in units):
        raise RuntimeError(
            f"tsharded.{caller} cannot run while weights are gathered. Call it outside "
            "forward, backward and `tsharded.gathered`."
        )
    if any(runtime.mesh != mesh for runtime in runtimes):
        raise ValueError(f"this model spans several meshes. Call tsharded.{caller} on each part.")
    return mesh, units
