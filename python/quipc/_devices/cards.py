"""Finds the card that a step is planned for, and says why a machine's card cannot be used."""

import ctypes
import functools
import json
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

from quipc._devices.ranks import Ranks
from quipc._engine import cuda
from quipc._engine.files import native_file
from quipc._errors import CompileError

_ROOT = Path("/")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
# Sandboxes and WSL show no PCI device.
_DRIVER_FILES = ("dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1")
# What the driver keeps of a card, and a process's CUDA context.
_UNUSABLE_BYTES = 5 * 2**28


class Card(NamedTuple):
    name: str
    capability: int
    bytes: int


@functools.cache
def _known_cards() -> list[Card]:
    return [Card(**card) for card in json.loads(subprocess.check_output([native_file("bin/quipc"), "cards", "--json"]))]


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def usable_bytes(gpu: str) -> int | None:
    """What a job can take of an idle card. None where the name is a compute capability."""
    named = (card for card in _known_cards() if "".join(_words(card.name)) == "".join(_words(gpu)))
    return next((card.bytes - _UNUSABLE_BYTES for card in named), None)


def is_present(device: torch.device) -> bool:
    return device.type == "cpu" or (torch.cuda.is_available() and (device.index or 0) < torch.cuda.device_count())


def _has_nvidia_card() -> bool:
    return any((_ROOT / name).exists() for name in _DRIVER_FILES) or any(
        (device / "vendor").read_text().startswith(_NVIDIA_VENDOR)
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in _ROOT.glob("sys/bus/pci/devices/*")
    )


def find_obstacle() -> str | None:
    """Why PyTorch cannot use this machine's NVIDIA card. None if it can, if there is none, or if the user hides it."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.cuda.is_available() or is_hidden or not _has_nvidia_card():
        return None
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA. Install one of its CUDA builds"
    driver, release = _ROOT / "sys/module/nvidia/version", cuda.find_release()
    if (
        release
        and driver.exists()
        and int((version := driver.read_text().strip()).split(".")[0]) < release.least_driver
    ):
        return (
            f"its driver is {version}, and PyTorch's build for CUDA {torch.version.cuda} needs {release.least_driver} "
            f"or later. Update the driver{', or install a build for CUDA 12' * (release.major != '12')}"
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"{str(error).strip().rstrip('.')}. In a container, pass the GPUs in"
    return "CUDA sees no device"


def _has_kernels_for(capability: int) -> bool:
    built = (re.findall(r"(sm|compute)_(\d+)", name)[0] for name in torch.cuda.get_arch_list())
    return any(
        int(arch) <= capability and (kind != "sm" or int(arch) // 10 == capability // 10) for kind, arch in built
    )


def _identify(device: torch.device) -> tuple[int, str]:
    """The capability of a card that quipc and PyTorch can both use, and the compiler's name for it."""
    major, minor = torch.cuda.get_device_capability(device)
    capability, name = 10 * major + minor, torch.cuda.get_device_name(device)
    described = f"{device} ({name}) has compute capability {major}.{minor}"
    least = min(card.capability for card in _known_cards())
    if capability < least:
        raise CompileError(f"{described}, and quipc needs {least / 10} or later")
    if not _has_kernels_for(capability):
        raise CompileError(
            f"{described}, for which PyTorch's build for CUDA {torch.version.cuda} has no kernels: install a later one"
        )
    alike = (card.name for card in _known_cards() if card.capability == capability)
    names = [known for known in alike if set(_words(known)) <= set(_words(name))]
    return capability, max(names, key=len, default=f"sm_{capability}")


def _load_backend() -> None:
    """The runtime takes the one that is loaded, whichever releases of CUDA other packages have brought."""
    release = cuda.find_release()
    if release is None:
        raise CompileError(
            f"PyTorch {torch.__version__} was built for CUDA {torch.version.cuda}, and quipc needs a build for "
            "CUDA 12.6 or a later 12, or for CUDA 13"
        )
    try:
        ctypes.CDLL(str(native_file(release.backend)))
    except OSError as error:
        raise CompileError(f"cannot load the back end for CUDA {release.major}: {error}") from error


def target_flags(devices: list[torch.device], gpu: object, ranks: Ranks) -> list[str]:
    """All ranks plan for the card that is named, or else for the oldest one that any of them has."""
    flags = [f"--target={devices[0].type}", f"--devices={len(devices)}"]
    if gpu is not None and not (isinstance(gpu, str) and _words(gpu)):
        raise CompileError(f'gpu must be a card\'s name such as "A100", not {gpu!r}')
    if gpu and devices[0].type != "cuda":
        raise CompileError(f"gpu={gpu!r} names a card, but the devices are the CPU")
    present = [device for device in devices if device.type == "cuda" and is_present(device)]
    if present:
        _load_backend()
    cards = [tuple(card) for theirs in ranks.gather("compile", list(map(_identify, present))) for card in theirs]
    if named := gpu or (os.environ.get("QUIPC_GPU") if present else None):
        return [*flags, f"--gpu={named}"]
    if not cards:
        return flags
    # The artifact never leaves these cards, so it needs PTX only if they differ.
    differ = len({capability for capability, _ in cards}) > 1
    return [*flags, f"--gpu={min(cards)[1]}", f"--ptx={str(differ).lower()}"]
