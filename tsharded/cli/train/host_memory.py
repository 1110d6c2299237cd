"""How much more host memory this process may take before Linux kills something."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_ALL_GROUPS = Path("/sys/fs/cgroup")


def available() -> int:
    """Free bytes of the machine, or of the container or the Slurm job if that has fewer."""
    return min([psutil.virtual_memory().available, *_available_in_groups()])


def below_peak() -> int:
    """Bytes that this process has had and freed, as it does between steps, and may take again."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return max(0, peak - psutil.Process().memory_info().rss)


def _available_in_groups() -> Iterator[int]:
    """Of each control group that this process is in and that has a limit, which psutil ignores."""
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
    for line in lines:
        _, controllers, own = line.split(":", 2)
        if not controllers:  # Version 2.
            root = _ALL_GROUPS
            names = ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            root = _ALL_GROUPS / "memory"
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        for group in (Path(own), *Path(own).parents):
            # A container sees only some of the groups, and one without a limit says "max".
            with suppress(OSError, ValueError):
                yield _available_in(root / group.relative_to("/"), *names)


def _available_in(group: Path, limit: str, used: str, evictable: str) -> int:
    stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    unused = int((group / limit).read_text()) - int((group / used).read_text())
    return unused + int(stats.get(evictable, 0))
