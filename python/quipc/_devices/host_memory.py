"""The memory that this process can still take on the host."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class _Hierarchy(NamedTuple):
    folder: str
    limit: str
    usage: str
    # The counts of cached files, which the kernel gives back before it kills.
    reclaimable: tuple[str, ...]


# By the controller that /proc/self/cgroup names: none in version 2.
_HIERARCHIES = {
    "": _Hierarchy("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _Hierarchy(
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def _read_counts(path: Path) -> dict[str, int]:
    return {name.rstrip(":"): int(count) for name, count, *_ in map(str.split, path.read_text().splitlines())}


def _room_under_limits(root: Path, hierarchy: _Hierarchy, group: Path) -> Iterator[int]:
    """A container may see its own group as the root, under a path that names it from outside."""
    for ancestor in (group, *group.parents):
        folder = root / hierarchy.folder / ancestor
        if (folder / hierarchy.limit).exists() and (limit := (folder / hierarchy.limit).read_text().strip()) != "max":
            counts = _read_counts(folder / "memory.stat") if (folder / "memory.stat").exists() else {}
            cached = sum(counts.get(name, 0) for name in hierarchy.reclaimable)
            yield int(limit) - int((folder / hierarchy.usage).read_text()) + cached


def available_bytes(root: Path = Path("/")) -> int:
    """What the machine has available, or less if a control group around this process has a limit."""
    rooms = [_read_counts(root / "proc/meminfo")["MemAvailable"] * 1024]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in _HIERARCHIES.keys() & controllers.split(","):
            rooms += _room_under_limits(root, _HIERARCHIES[controller], Path(group.lstrip("/")))
    return max(0, min(rooms))
