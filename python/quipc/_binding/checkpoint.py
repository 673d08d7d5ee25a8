"""Adds what only Python knows, such as `param_groups` and edited tensors, to the runtime's checkpoints."""

import json
import os
from typing import Any

from quipc._binding.binding import Binding
from quipc._binding.edits import Restoration
from quipc._binding.optimizer import OptimizerLink
from quipc._devices.ranks import Ranks, digest
from quipc._engine.artifact import Role
from quipc._engine.runtime import checkpoint_text
from quipc._errors import Error
from quipc._tensors.tripwire import editing_state

Folder = str | os.PathLike[str]

# Programs in other languages save their own JSON, without this key.
_KEY = "quipc.python"
_VERSION = 1


def _encode(folder: Folder) -> bytes:
    if not isinstance(folder, str | os.PathLike) or b"\0" in os.fsencode(folder):
        raise Error(f"a checkpoint's folder must be a path, not {folder!r}")
    return os.fsencode(folder)


def save(folder: Folder, extra: dict[str, Any], binding: Binding, optimizer: OptimizerLink, ranks: Ranks) -> None:
    with binding.visit():
        binding.wait()
        if ranks.rank == 0:
            held, record = binding.edits.save(binding.runtime.artifact)
            saved = {"version": _VERSION, "param_groups": optimizer.save_groups(), "extra": extra, "edits": record}
            binding.runtime.save_checkpoint(_encode(folder), json.dumps({_KEY: saved}).encode(), held)
    ranks.gather("save_checkpoint")


def _read(folder: Folder, binding: Binding, optimizer: OptimizerLink) -> tuple[dict[str, Any], Restoration]:
    text = checkpoint_text(_encode(folder))
    try:
        stored = json.loads(text)
        saved: dict[str, Any] = stored.get(_KEY, {}) if isinstance(stored, dict) else {}
        if saved:
            if saved["version"] > _VERSION:
                raise Error("a newer version of quipc saved it")
            optimizer.check_groups(saved["param_groups"])
        with editing_state():
            return saved, binding.edits.prepare(saved.get("edits"), binding.runtime.artifact)
    except (Error, ValueError, TypeError, KeyError, AttributeError) as error:
        cause = error if isinstance(error, Error) else f"its extra data is damaged ({error!r})"
        raise Error(f"cannot load the checkpoint {folder}: {cause}") from error


def load(folder: Folder, binding: Binding, optimizer: OptimizerLink, ranks: Ranks) -> dict[str, Any]:
    """Returns the `extra` that was saved."""
    binding.wait()
    saved, restoration = _read(folder, binding, optimizer)
    ranks.gather("load_checkpoint")
    artifact = binding.runtime.artifact
    written = [*artifact.tensors(Role.PARAMETER), *artifact.tensors(Role.BUFFER)]
    with binding.visit(written):
        binding.wait()
        # The runtime has a row of numbers for each step count of a group, and those may have parted since.
        try:
            binding.runtime.load_checkpoint(_encode(folder), restoration.for_runtime(), hyperparameters=not saved)
        finally:
            binding.note_written_shards()
    with editing_state():
        written += binding.edits.restore(restoration)
        optimizer.load_groups(saved.get("param_groups"))
    binding.note_loaded(written)
    # On another machine the same path may hold another checkpoint.
    if len(set(ranks.gather("load_checkpoint", digest([saved, optimizer.state.step_counts()])))) > 1:
        raise Error(f"the ranks found different checkpoints in {folder}: load one that all of them can read")
    return dict(saved.get("extra", {}))
