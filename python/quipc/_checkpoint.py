"""Adds what only Python knows, `param_groups` and the caller's own data, to the runtime's checkpoints."""

import json
import os
from typing import Any

from quipc._binding import Binding, editing_state
from quipc._errors import Error
from quipc._optimizer import OptimizerLink
from quipc._ranks import Ranks, digest
from quipc._runtime import checkpoint_text

Folder = str | os.PathLike[str]

# Programs in other languages save their own JSON, without this key.
_KEY = "quipc.python"
_VERSION = 1


def _encode(folder: Folder) -> bytes:
    if not isinstance(folder, str | os.PathLike) or b"\0" in os.fsencode(folder):
        raise Error(f"a checkpoint's folder must be a path, not {folder!r}")
    return os.fsencode(folder)


def save(folder: Folder, extra: dict[str, Any], binding: Binding, optimizer: OptimizerLink, ranks: Ranks) -> None:
    text = json.dumps({_KEY: {"version": _VERSION, "param_groups": optimizer.save_groups(), "extra": extra}})
    binding.wait()
    if ranks.rank == 0:
        binding.runtime.save_checkpoint(_encode(folder), text.encode())
    ranks.gather("save_checkpoint")


def _read(folder: Folder, optimizer: OptimizerLink) -> dict[str, Any]:
    text = checkpoint_text(_encode(folder))
    try:
        stored = json.loads(text)
        saved: dict[str, Any] = stored.get(_KEY, {}) if isinstance(stored, dict) else {}
        if saved:
            if saved["version"] > _VERSION:
                raise Error("a newer version of quipc saved it")
            optimizer.check_groups(saved["param_groups"])
    except (Error, ValueError, TypeError, KeyError, AttributeError) as error:
        cause = error if isinstance(error, Error) else f"its extra data is damaged ({error!r})"
        raise Error(f"cannot load the checkpoint {folder}: {cause}") from error
    return saved


def load(folder: Folder, binding: Binding, optimizer: OptimizerLink, ranks: Ranks) -> dict[str, Any]:
    """Returns the `extra` that was saved."""
    saved = _read(folder, optimizer)
    binding.wait()
    ranks.gather("load_checkpoint")
    binding.runtime.load_checkpoint(_encode(folder))
    with editing_state():
        optimizer.load_groups(saved.get("param_groups"))
    binding.note_loaded()
    # On another machine the same path may hold another checkpoint.
    if len(set(ranks.gather("load_checkpoint", digest([saved, optimizer.step_counts()])))) > 1:
        raise Error(f"the ranks found different checkpoints in {folder}: load one that all of them can read")
    return dict(saved.get("extra", {}))
