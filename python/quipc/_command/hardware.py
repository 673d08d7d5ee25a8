"""The ranks that torchrun started, and the devices of this one."""

import dataclasses
import os

import torch

from quipc._command.settings import Settings
from quipc._devices.choice import choose_devices, default_device_type
from quipc._devices.ranks import Ranks, count_ranks
from quipc._errors import Error
from quipc._training.options import choose_precision


@dataclasses.dataclass(frozen=True)
class Hardware:
    devices: list[torch.device]
    precision: str
    ranks: Ranks

    @property
    def is_leader(self) -> bool:
        """Only one rank prints and writes."""
        return self.ranks.rank == 0

    @property
    def home(self) -> torch.device:
        """Where a whole model is loaded. No one of several devices may have room for it."""
        return self.devices[0] if len(set(self.devices)) == 1 else torch.device("cpu")


def _name_devices(option: str | None, gpu: str | None) -> list[str] | None:
    if option is None:
        return None
    if not option.isdecimal():
        return [f"cuda:{name}" if name.isdecimal() else name for name in map(str.strip, option.split(","))]
    count = int(option)
    if count < 1:
        raise Error("--devices takes a count above 0, or a list such as cuda:0,cuda:1")
    first = int(os.environ.get("LOCAL_RANK", 0)) * count
    is_cpu = gpu is None and default_device_type() == "cpu"
    return ["cpu" if is_cpu else f"cuda:{first + index}" for index in range(count)]


def find_hardware(settings: Settings) -> Hardware:
    names, ranks = _name_devices(settings.devices, settings.gpu), count_ranks()
    devices = choose_devices(names, may_be_absent=settings.dry_run, gpu=settings.gpu)
    if settings.batch_size % ranks:
        raise Error(f"--batch-size counts the rows of all ranks, and {settings.batch_size} is no multiple of {ranks}")
    # Setting a device creates its context, which another thread can do during the imports.
    if devices[0].type == "cuda" and not settings.dry_run and devices[0].index != torch.cuda.current_device():
        torch.cuda.set_device(devices[0])
    return Hardware(devices, choose_precision(settings.precision, devices[0]), Ranks(ranks))
