"""The release of CUDA that PyTorch was built for, whose libraries quipc uses too. Does not import PyTorch."""

import functools
import importlib.util
import os
import runpy
from pathlib import Path
from typing import NamedTuple

from quipc._errors import Error

VARIABLE = "QUIPC_CUDA"
LEAST_VERSION = (12, 6)


class Release(NamedTuple):
    major: str
    least_driver: int
    backend: str
    # Within the `nvidia` package.
    nvrtc: str


_RELEASES = {
    "12": Release("12", 525, "lib/libquipc_cuda12.so", "cuda_nvrtc/lib/libnvrtc.so.12"),
    "13": Release("13", 580, "lib/libquipc_cuda.so", "cu13/lib/libnvrtc.so.13"),
}


def _find_in(package: str, relative: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    folders = (spec.submodule_search_locations or ()) if spec else ()
    return next((path for folder in folders if (path := Path(folder, relative)).exists()), None)


@functools.cache
def torch_cuda_version() -> str | None:
    """`torch.version.cuda`, without the seconds that importing PyTorch takes."""
    path = _find_in("torch", "version.py")
    return runpy.run_path(str(path))["cuda"] if path else None


def find_release() -> Release | None:
    """None where PyTorch was built for no CUDA that quipc supports."""
    if major := os.environ.get(VARIABLE):
        if major not in _RELEASES:
            raise Error(f"{VARIABLE} must be {' or '.join(_RELEASES)}, not {major!r}")
        return _RELEASES[major]
    version = torch_cuda_version()
    if version is None or tuple(map(int, version.split("."))) < LEAST_VERSION:
        return None
    return _RELEASES.get(version.partition(".")[0])


def nvrtc_flags() -> list[str]:
    """Points at the NVRTC wheel that PyTorch depends on. Its builds for the CPU have none."""
    release = find_release()
    library = _find_in("nvidia", release.nvrtc) if release else None
    return [f"--nvrtc={library}"] if library else []
