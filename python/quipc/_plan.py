"""The compiler's summary of a step."""

import collections
import dataclasses
import json
import math
import re
from typing import Any

_MODULES_SHOWN = 4
_SHARDED = {
    "optimizer": "the optimizer's state",
    "gradients": "the optimizer's state and the gradients",
    "weights": "the optimizer's state, the gradients and the weights",
}


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.2f} MiB"


@dataclasses.dataclass(frozen=True)
class StagePlan:
    """A run of modules on one device, with its predicted time and what it sends in a step."""

    device: int
    modules: tuple[str, ...]
    predicted_ms: float
    sent_bytes: int

    def __str__(self) -> str:
        shown = self.modules if len(self.modules) <= _MODULES_SHOWN else (*self.modules[:2], "...", self.modules[-1])
        return (
            f"device {self.device}, {self.predicted_ms:,.3f} ms, sends {_mebibytes(self.sent_bytes)}: "
            f"{', '.join(shown) or 'no module'}"
        )


@dataclasses.dataclass(frozen=True)
class DevicePlan:
    """The memory and the work of one device."""

    target: str
    modules: tuple[str, ...]
    predicted_ms: float
    sent_bytes: int
    memory_budget: int | None
    total_bytes: int
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    frozen_bytes: int
    derived_bytes: int
    decoded_bytes: int
    input_bytes: int
    link_bytes: int
    overhead_bytes: int
    arena_bytes: int
    peak_live_bytes: int
    recomputed_ops: int
    head_chunks: int
    kernels: int
    generated_kernels: int
    matmuls: int
    fused_attentions: int
    general_attentions: tuple[str, ...]
    # In the host's pinned memory, which the total does not count, and its three parts.
    host_bytes: int = 0
    host_frozen_bytes: int = 0
    host_optimizer_bytes: int = 0
    host_arena_bytes: int = 0
    host_budget: int = 0
    # To the host and back, in a step.
    copied_bytes: int = 0
    row_chunks: int = 1
    state_layout: str = dataclasses.field(default="", repr=False)

    def __str__(self) -> str:
        parts = {
            "parameters": self.parameter_bytes,
            "gradients": self.gradient_bytes,
            "optimizer state": self.optimizer_bytes,
            "frozen tensors": self.frozen_bytes,
            "derived tensors": self.derived_bytes,
            **({"  decoded weights": self.decoded_bytes} if self.decoded_bytes else {}),
            "inputs": self.input_bytes,
            **({"links": self.link_bytes} if self.link_bytes else {}),
            **({"code and graphs": self.overhead_bytes} if self.overhead_bytes else {}),
            "arena": self.arena_bytes,
            "total": self.total_bytes,
        }
        if self.memory_budget is not None:
            parts["budget"] = self.memory_budget
        on_host = {
            "on the host": self.host_bytes,
            "  optimizer state": self.host_optimizer_bytes,
            "  frozen tensors": self.host_frozen_bytes,
            "  activations": self.host_arena_bytes,
            "host's budget": self.host_budget * bool(self.host_bytes),
        }
        parts |= {name: size for name, size in on_host.items() if size}
        lines = [
            f"{self.target}: {self.kernels} kernels a step ({self.generated_kernels} generated, "
            f"{self.matmuls} matrix products, {self.fused_attentions} fused attentions)",
            *(f"  {name:<18}{_mebibytes(size):>16}" for name, size in parts.items()),
        ]
        if self.recomputed_ops:
            lines.append(f"  to fit, {self.recomputed_ops} operations are recomputed")
        if self.head_chunks > 1:
            lines.append(f"  to fit, the output head runs in {self.head_chunks} chunks")
        if self.row_chunks > 1:
            lines.append(f"  to fit, the MLPs run in {self.row_chunks} chunks")
        if self.copied_bytes:
            lines.append(f"  to fit, {_mebibytes(self.copied_bytes)} are copied to the host or back")
        if self.general_attentions:
            lines.append(
                f"  {len(self.general_attentions)} attentions take the general path; the first is "
                f"{self.general_attentions[0]}"
            )
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a step trains and what it needs. Printing it gives a table."""

    gpu: str | None
    precision: str
    micro_batches: int
    ranks: int
    dropout: bool
    trainable: dict[str, tuple[int, ...]]
    predicted_ms: float
    # The share of that time in which a device waits, on average.
    bubble: float
    stages: tuple[StagePlan, ...]
    devices: tuple[DevicePlan, ...]
    # "none", or the last of "optimizer", "gradients" and "weights" that the ranks divide among them.
    sharding: str = "none"
    # The weights whose products run in FP8, with the outputs and the inputs of each matrix.
    fp8_weights: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)

    @property
    def state_layouts(self) -> tuple[str, ...]:
        return tuple(device.state_layout for device in self.devices)

    def __str__(self) -> str:
        elements = sum(map(math.prod, self.trainable.values()))
        title = (
            f"{len(self.trainable)} trainable tensors with {elements:,} elements, "
            f"precision={self.precision}, micro_batches={self.micro_batches}"
        )
        title += f", for the {self.gpu}" if self.gpu else ""
        lines = [title + (f", on each of {self.ranks} ranks" if self.ranks > 1 else "")]
        if self.sharding in _SHARDED:
            lines.append(f"to fit, the ranks shard {_SHARDED[self.sharding]}")
        if self.precision == "fp8":
            kinds = collections.Counter(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in self.fp8_weights)
            lines.append(f"the products of {len(self.fp8_weights)} weights run in FP8")
            lines += [f"  {count} x {kind}" for kind, count in kinds.items()]
        predicted = f"a step is predicted to take {self.predicted_ms:,.3f} ms"
        if len(self.devices) == 1:  # the cost model knows no CPU
            return "\n".join([*lines, *[predicted] * bool(self.gpu), str(self.devices[0])])
        lines.append(f"{predicted}, with a bubble of {self.bubble:.0%}")
        lines += [f"  stage {index}: {stage}" for index, stage in enumerate(self.stages)]
        return "\n".join(lines + [f"device {index}, {device}" for index, device in enumerate(self.devices)])


def _fields(kind: type, stored: dict[str, Any]) -> dict[str, Any]:
    values = {field.name: stored[field.name] for field in dataclasses.fields(kind)}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def _parse_device(device: dict[str, Any]) -> DevicePlan:
    general = [f"{attention['location']}: {attention['reason']}" for attention in device["general_attentions"]]
    return DevicePlan(**_fields(DevicePlan, {**device, "general_attentions": general}))


def parse_plan(text: str) -> Plan:
    plan = json.loads(text)
    plan["trainable"] = {tensor["name"]: tuple(tensor["shape"]) for tensor in plan["trainable"]}
    plan["fp8_weights"] = {weight["name"]: tuple(weight["shape"]) for weight in plan.get("fp8_weights", ())}
    plan["stages"] = [StagePlan(**_fields(StagePlan, stage)) for stage in plan["stages"]]
    plan["devices"] = list(map(_parse_device, plan["devices"]))
    return Plan(**_fields(Plan, plan))
