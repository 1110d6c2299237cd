"""A default for NCCL that halves the memory of its all-to-all, unless the user has chosen.

The first all-to-all connects every channel to every peer, at 12 MiB a connection. Over NVLink there
are 32 channels, so 2.6 GiB on eight GPUs. No setting of one communicator bounds them without
bounding its all-gathers too, but this variable leaves those alone.
"""

import os
from pathlib import Path

VARIABLE = "NCCL_MAX_P2P_NCHANNELS"
CHANNELS = 16


def limit_peer_channels() -> None:
    """Call it before NCCL's first communicator is made, which is when NCCL reads the variable.

    Later, it could take effect on some ranks only, and their all-to-alls would never match.
    """
    # Across nodes, gradients take a reduce-scatter, so there would be nothing to gain.
    world = os.environ.get("WORLD_SIZE")
    on_one_node = world is not None and world == os.environ.get("LOCAL_WORLD_SIZE")
    if on_one_node and not any(map(_sets_the_variable, _files_of_settings())):
        os.environ.setdefault(VARIABLE, str(CHANNELS))


def _files_of_settings() -> list[str]:
    """NCCL reads these too, but lets the environment overrule them."""
    own = os.environ.get("NCCL_CONF_FILE") or os.environ.get("HOME", "") + "/.nccl.conf"
    return [own, "/etc/nccl.conf"]


def _sets_the_variable(path: str) -> bool:
    try:
        lines = Path(path).read_bytes().splitlines()
    except OSError:
        return False
    return any(line.startswith(f"{VARIABLE}=".encode()) for line in lines)
