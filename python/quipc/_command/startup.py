"""Shortens the wait before the first step, of which imports are the largest part."""

import contextlib
import importlib
import importlib.metadata
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch.nn import functional as F

from quipc._support import private
from quipc._tensors import transfer

# transformers imports these if it finds them, for assisted generation and for detecting objects.
_NEEDLESS_PACKAGES = ("sklearn", "scipy")
# PEFT imports it if it finds it, and with it all of Inductor. quipc has 4-bit layers of its own.
_REPLACED_PACKAGE = "bitsandbytes"
_CHECKED_ROWS, _USUAL_WIDTH = (7, 34), 2048


def import_transformers_alone() -> None:
    """For the rest of the process, transformers and PEFT take those packages to be missing."""
    sys.modules.setdefault(_REPLACED_PACKAGE, None)  # type: ignore[arg-type]
    hidden = [name for name in _NEEDLESS_PACKAGES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        # That reads the list of every installed file. Without it, transformers asks a package by its own name.
        with mock.patch.object(importlib.metadata, "packages_distributions", return_value={}):
            utilities = importlib.import_module("transformers.utils.import_utils")
        with private.listing_models_once(utilities):
            for module in ("models", "modeling_utils", "generation.utils"):
                importlib.import_module(f"transformers.{module}")
    finally:
        for name in hidden:
            del sys.modules[name]


def wake(device: torch.device) -> None:
    """A GPU loads cuBLAS and each of PyTorch's kernels on first use. These are the ones that most models need."""
    ids = torch.arange(16, device=device)
    for dtype in (torch.bfloat16, torch.float32):
        weight = torch.ones(16, 16, dtype=dtype, device=device)
        x = F.linear(F.embedding(ids.cumsum(0) // 16, weight), weight).float()
        x = torch.cat([x.cos(), -x.sin()]) * (x.pow(2).mean() + 1).rsqrt()
        F.cross_entropy(F.silu(x[None] @ x.T[None]).softmax(-1)[0, :16, :16].where(ids == ids, 0), ids)
        # cuBLAS has other kernels for the few rows and wide layers of the checks.
        for rows, columns in itertools.product(_CHECKED_ROWS, (16, _USUAL_WIDTH)):
            weight = torch.ones(columns, _USUAL_WIDTH, dtype=dtype, device=device)
            x = F.linear(weight.new_ones(rows, _USUAL_WIDTH), weight).float()
        (x.roll(1, 1) - x.mean(0)).abs().norm(dim=1).median().isfinite().all().equal(x.any())
    transfer.fingerprint(weight)


@contextlib.contextmanager
def meanwhile(action: Callable[[], object]) -> Iterator[None]:
    """Warms something up in another thread. A failure shows where the work is done in earnest."""

    def attempt() -> None:
        with contextlib.suppress(Exception):
            action()

    thread = threading.Thread(target=attempt)
    thread.start()
    try:
        yield
    finally:
        thread.join()
