"""Lets a checkpoint hold the buffers and frozen parameters that the user's loop has changed since compiling."""

import base64
import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from quipc._engine.artifact import Artifact, Role
from quipc._errors import Error
from quipc._support import private
from quipc._tensors import transfer
from quipc._tensors.model import ModelTensors

# A buffer of up to this many elements is saved even if it is unchanged, so that a load can undo later edits.
_SMALL_BUFFER = 1024
# In units of the last place of an f32: how far another device may round a table that the model computes for itself.
_ROUNDING_SLACK = 16


def _type_of(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} of shape {list(tensor.shape)}"


def _differs_only_by_rounding(saved: torch.Tensor, ours: torch.Tensor) -> bool:
    if not saved.is_floating_point():
        return False
    tolerance = max(torch.finfo(saved.dtype).eps, _ROUNDING_SLACK * torch.finfo(torch.float32).eps)
    return torch.allclose(saved.double(), ours.cpu().double(), rtol=tolerance, atol=0)


@dataclasses.dataclass
class Restoration:
    """The values, on the host, that a load will give to the model's tensors."""

    # For the runtime to read from the checkpoint's weights.
    edited: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    small: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)

    def for_runtime(self) -> dict[str, torch.Tensor | None]:
        return {**dict.fromkeys(self.small), **self.edited}


class Edits:
    """Use it inside `editing_state`. Tensors outside the model are the user's to save, so it leaves them out."""

    def __init__(self, tensors: ModelTensors) -> None:
        self._tensors = tensors
        # Each tensor's fingerprint when it was first compiled, or None if it was trained.
        self.originals: dict[str, str | None] = {}

    def _own(self) -> dict[str, torch.Tensor]:
        tensors = self._tensors
        return {name: t for name, t in tensors.by_name.items() if name not in tensors.captured and t.numel()}

    def remember_originals(self, trained: Collection[str]) -> None:
        for name, tensor in self._own().items():
            if name in trained:
                self.originals[name] = None
            elif name not in self.originals:
                self.originals[name] = transfer.fingerprint(tensor)

    def save(self, artifact: Artifact) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Returns what the runtime is to add to the weights, and JSON for `prepare`."""
        held, types, small = {}, {}, {}
        parameters = set(self._tensors.parameters)
        for name, tensor in self._own().items():
            if name in artifact.tensors(Role.PARAMETER):
                continue
            if name in artifact.tensors(Role.BUFFER):
                types[name] = _type_of(tensor)
            elif transfer.fingerprint(tensor) != self.originals.get(name):
                held[name], types[name] = tensor.detach().cpu().contiguous(), _type_of(tensor)
            elif name not in parameters and tensor.numel() <= _SMALL_BUFFER:
                small[name] = [_type_of(tensor), base64.b64encode(transfer.bytes_of(tensor)).decode()]
        return held, {"held": types, "small": small}

    def prepare(self, record: dict[str, Any] | None, artifact: Artifact) -> Restoration:
        """Refuses the record of another model, and changes nothing."""
        own, restoration = self._own(), Restoration()
        if record is None:
            return restoration
        for name, kind in record["held"].items():
            if name not in own or _type_of(own[name]) != kind:
                raise Error(f"it is of another model: it holds {name}, a {kind}, which this one lacks")
            if name not in artifact.tensors(Role.PARAMETER) and name not in artifact.tensors(Role.BUFFER):
                restoration.edited[name] = torch.empty(own[name].shape, dtype=own[name].dtype, device="cpu")
        computed = {
            id(private.buffers_of(module).get(key))
            for module in self._tensors.model.modules()
            for key in private.unsaved_buffers_of(module)
        }
        for name, (kind, text) in record["small"].items():
            if name not in own or _type_of(ours := own[name]) != kind:
                continue  # the runtime refuses this if it matters
            data = bytearray(base64.b64decode(text))
            if len(data) != ours.nbytes:
                raise ValueError(f"{name} has {len(data)} bytes")
            saved = restoration.small[name] = torch.frombuffer(data, dtype=ours.dtype).view(ours.shape)
            is_known = transfer.fingerprint(saved) in (self.originals.get(name), transfer.fingerprint(ours))
            is_rounded = id(ours) in computed and _differs_only_by_rounding(saved, ours)
            if name in artifact.tensors(Role.FROZEN) and not is_known and not is_rounded:
                raise Error(f"it is of another model: its frozen '{name}' has other values than the trainer's")
        return restoration

    def restore(self, restoration: Restoration) -> list[str]:
        """Returns the tensors that it has changed."""
        changed = []
        for name, value in (restoration.small | restoration.edited).items():
            tensor = self._tensors.by_name[name]
            if transfer.fingerprint(tensor) != transfer.fingerprint(value):
                tensor.data.copy_(value)
                changed.append(name)
        return changed
