"""Reads `memory_budget` and `host_budget`, and works out their defaults."""

import math
import numbers
import os
import re
import socket
from collections import Counter
from fractions import Fraction
from itertools import chain
from typing import NamedTuple

import torch

from quipc._binding.memory import can_lend
from quipc._binding.views import lies_on_host
from quipc._devices import host_link
from quipc._devices.host_memory import available_bytes, pinnable_bytes
from quipc._devices.ranks import Ranks
from quipc._errors import CompileError
from quipc._plan import Plan
from quipc._tensors.model import ModelTensors

# The default budget leaves this share for the gaps in PyTorch's allocator, which holds the frozen tensors.
PLAN_MARGIN = 0.02
# And on the host this much for the kernels' code and the threads' memory, which only a GPU's plan counts.
HOST_OVERHEAD = 128 * 2**20

_UNITS = {
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}
_SIZE = re.compile(rf"\s*(\d+(?:\.\d+)?)\s*({'|'.join(_UNITS)})\s*", re.ASCII | re.IGNORECASE)

Budget = int | float | str | None


class Sparing(NamedTuple):
    """A `host_budget` for a caller that has better ways to save memory than a step that waits for the host."""

    budget: Budget


def parse_budgets(budget: object, devices: int) -> list[int | None]:
    """The bytes for each device, or None for its default."""
    if not isinstance(budget, list | tuple):
        return [_parse_budget(budget)] * devices
    if len(budget) != devices:
        raise CompileError(f"memory_budget lists {len(budget)} budgets for {devices} device{'s' * (devices > 1)}")
    return list(map(_parse_budget, budget))


def parse_host_budget(budget: object) -> int | None:
    return _parse_budget(budget.budget if isinstance(budget, Sparing) else budget, "host_budget", least=0)


def _parse_budget(budget: object, name: str = "memory_budget", least: int = 1) -> int | None:
    if budget is None:
        return None
    size = -1
    if isinstance(budget, str) and (match := _SIZE.fullmatch(budget)):
        size = int(Fraction(match[1]) * _UNITS[match[2].lower()])
    elif isinstance(budget, numbers.Real) and not isinstance(budget, bool) and abs(float(budget)) < 2**63:
        size = math.floor(float(budget))
    if not least <= size < 2**63:
        number = f"a {'positive ' * least}number of bytes"
        raise CompileError(f'{name} must be {number}, or a size such as "20GiB" or "512 MB", not {budget!r}')
    return size


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return available_bytes()


def _released_bytes(tensors: list[torch.Tensor], device: torch.device) -> int:
    """What the device gets back once these tensors have moved into the runtime."""
    if device.type == "cpu":
        return sum(tensor.nbytes for tensor in tensors)
    # PyTorch can return a segment to the driver only when nothing else lives in it.
    leaving = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    return sum(
        segment["total_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == device.index
        and {block["address"] in leaving for block in segment["blocks"] if block["state"] != "inactive"} == {True}
    )


def _identify(card: torch.device) -> str:
    """Each process may have another number for it."""
    return f"{socket.gethostname()} {torch.cuda.get_device_properties(card).uuid if card.type == 'cuda' else 'cpu'}"


def host_flags(given: int | None, devices: list[torch.device], ranks: Ranks, *, may_measure: bool) -> list[str]:
    """The host's budget and its link's speed, alike on all ranks. On the CPU the host's memory is the device's own."""
    cards = [device for device in devices if device.type == "cuda"]
    if not cards or given == 0:
        return [f"--host-budget={given or 0}"]
    machines = ranks.gather("compile", socket.gethostname())
    # Under a trainer's own DDP, each rank compiles alone.
    sharers = max(machines.count(socket.gethostname()), int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    speed = min(map(host_link.gigabytes_per_second, cards)) if may_measure else 0
    budgets, speeds = zip(*ranks.gather("compile", [given or pinnable_bytes() // sharers, speed]), strict=True)
    return [f"--host-budget={min(budgets)}", *[f"--host-link={min(speeds)}"] * may_measure]


class Room:
    """What the cards have free, before anything moves. All the devices on a card, of any rank, get equal shares."""

    def __init__(self, tensors: ModelTensors, read: set[str], devices: list[torch.device], ranks: Ranks) -> None:
        """`read` names the tensors that the plan counts."""
        self._tensors, self._read, self._devices, self._ranks = tensors, read, devices, ranks
        self._sharers = Counter(devices)
        everywhere = Counter(chain.from_iterable(ranks.gather("compile", list(map(_identify, devices)))))
        unread = [tensor for name, tensor in tensors.by_name.items() if name not in read]
        arriving = sum(tensor.nbytes for tensor in unread if tensor.device not in self._sharers)
        self._free = {
            card: (free_bytes(card) // everywhere[_identify(card)] - HOST_OVERHEAD * (card.type == "cpu")) * count
            - arriving
            for card, count in self._sharers.items()
        }

    def _leaves(self, name: str, card: torch.device, destination: torch.device | None) -> bool:
        """Whether the tensor's present memory on the card is given up. None is the host's pinned memory."""
        tensor = self._tensors.by_name[name]
        is_copied = name in self._tensors.trainable or destination is None or not can_lend(tensor, destination)
        return tensor.device == card and not lies_on_host(tensor) and is_copied and name not in self._tensors.captured

    def _lent_bytes(self, card: torch.device, names: set[str]) -> int:
        frozen = [self._tensors.by_name[name] for name in names - self._tensors.trainable]
        return sum(tensor.nbytes for tensor in frozen if can_lend(tensor, card))

    def default_budgets(self) -> list[int]:
        """The largest plans that fit on all ranks once the model's own copy of the weights is gone."""
        # A tensor that is not the model's stays on its card, even if another one reads it.
        counted = self._read - self._tensors.captured if len(self._sharers) > 1 else self._read
        shares = {}
        for card, count in self._sharers.items():
            leaving = [self._tensors.by_name[name] for name in self._read if self._leaves(name, card, card)]
            room = self._free[card] + self._lent_bytes(card, counted) + _released_bytes(leaving, card)
            shares[card] = max(1, int(room / count / (1 + PLAN_MARGIN)))
        budgets = self._ranks.gather("compile", [shares[device] for device in self._devices])
        return list(map(min, zip(*budgets, strict=True)))

    def in_the_way(self, plan: Plan, destinations: dict[str, torch.device | None]) -> list[torch.Tensor]:
        """The tensors that must leave their GPUs before the plan can be allocated.

        On the host, pages that were allocated but not yet written take no room.
        """
        names = []
        for card in (card for card in self._sharers if card.type == "cuda"):
            parts = zip(self._devices, plan.devices, strict=True)
            planned = sum(part.total_bytes for device, part in parts if device == card)
            staying = {name for name, destination in destinations.items() if destination == card}
            if planned * (1 + PLAN_MARGIN) > self._free[card] + self._lent_bytes(card, staying):
                names += [name for name, destination in destinations.items() if self._leaves(name, card, destination)]
        return [self._tensors.by_name[name] for name in names]
