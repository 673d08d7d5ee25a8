"""Every workload by name, and the form in which the command line asks for one."""

import dataclasses
import inspect
from collections.abc import Callable

import classifiers
import quip_workloads
import workloads
from workloads import Workload

WORKLOADS: dict[str, Callable[..., Workload]] = workloads.WORKLOADS | quip_workloads.WORKLOADS | classifiers.WORKLOADS
# The workloads whose peer has another name, or that have none.
PEERS: dict[str, str | None] = {"lora-1b-5gib": "lora-1b", "quip-7b-8gib": "quip-7b", "quip-70b": None}
# Eager PyTorch cannot hold these on one card.
UNVERIFIABLE = {"quip-70b"}


@dataclasses.dataclass(frozen=True)
class Case:
    """A workload, as in `gpt2-124m:batch=8,devices=4`."""

    workload: str
    sizes: tuple[tuple[str, int], ...] = ()
    devices: int = 1
    micro_batches: int = 1

    @staticmethod
    def parse(text: str, defaults: dict[str, int]) -> "Case":
        name, _, given = text.partition(":")
        if name not in WORKLOADS:
            raise ValueError(f"unknown workload {name!r}: choose from {', '.join(WORKLOADS)}")
        pairs = (item.partition("=") for item in given.split(",") if item)
        sizes = defaults | {key: int(number) for key, _, number in pairs}
        devices, micro_batches = sizes.pop("devices", 1), sizes.pop("micro_batches", 1)
        known = inspect.signature(WORKLOADS[name]).parameters
        if unknown := sizes.keys() - known.keys():
            raise ValueError(f"{name} has no {min(unknown)}: it takes {', '.join(known)}, devices and micro_batches")
        return Case(name, tuple(sorted(sizes.items())), devices, micro_batches)

    @property
    def peer(self) -> "Case | None":
        name = PEERS.get(self.workload, self.workload)
        sizes = tuple(size for size in self.sizes if size[0] != "gib")  # a peer has no budget
        return Case(name, sizes) if name else None

    def __str__(self) -> str:
        splits = [(key, count) for key in ("devices", "micro_batches") if (count := getattr(self, key)) > 1]
        return f"{self.workload}:{','.join(f'{key}={count}' for key, count in (*self.sizes, *splits))}".rstrip(":")
