"""The memory that this process can still take on the host."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# The system cannot page out what is pinned.
_PINNED_OF_TOTAL, _PINNED_OF_AVAILABLE = 2 / 3, 0.85
_SIGNIFICANT_BITS = 4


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


class _Limit(NamedTuple):
    total: int
    available: int


def _limits_of(root: Path, hierarchy: _Hierarchy, group: Path) -> Iterator[_Limit]:
    """A container may see its own group as the root, under a path that names it from outside."""
    for ancestor in (group, *group.parents):
        folder = root / hierarchy.folder / ancestor
        if (folder / hierarchy.limit).exists() and (limit := (folder / hierarchy.limit).read_text().strip()) != "max":
            counts = _read_counts(folder / "memory.stat") if (folder / "memory.stat").exists() else {}
            cached = sum(counts.get(name, 0) for name in hierarchy.reclaimable)
            yield _Limit(int(limit), int(limit) - int((folder / hierarchy.usage).read_text()) + cached)


def _limits(root: Path) -> Iterator[_Limit]:
    """Of the machine, and of each control group around this process that has one."""
    machine = _read_counts(root / "proc/meminfo")
    yield _Limit(machine["MemTotal"] * 1024, machine["MemAvailable"] * 1024)
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in _HIERARCHIES.keys() & controllers.split(","):
            yield from _limits_of(root, _HIERARCHIES[controller], Path(group.lstrip("/")))


def available_bytes(root: Path = Path("/")) -> int:
    return max(0, min(limit.available for limit in _limits(root)))


def pinnable_bytes(root: Path = Path("/")) -> int:
    """What may be pinned without harm to the rest. It is the same from run to run, unless the machine is crowded."""
    limits = (min(limit.total * _PINNED_OF_TOTAL, limit.available * _PINNED_OF_AVAILABLE) for limit in _limits(root))
    size = max(0, int(min(limits)))
    dropped = max(0, size.bit_length() - _SIGNIFICANT_BITS)
    return size >> dropped << dropped
