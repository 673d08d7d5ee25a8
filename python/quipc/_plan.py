"""The compiler's summary of a step."""

import dataclasses
import json
import math
from typing import Any


@dataclasses.dataclass(frozen=True)
class DevicePlan:
    """The memory and the work of one device."""

    target: str
    memory_budget: int | None
    total_bytes: int
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    frozen_bytes: int
    derived_bytes: int
    input_bytes: int
    arena_bytes: int
    peak_live_bytes: int
    recomputed_ops: int
    head_chunks: int
    kernels: int
    generated_kernels: int
    matmuls: int
    fused_attentions: int
    general_attentions: tuple[str, ...]

    def __str__(self) -> str:
        parts = {
            "parameters": self.parameter_bytes,
            "gradients": self.gradient_bytes,
            "optimizer state": self.optimizer_bytes,
            "frozen tensors": self.frozen_bytes,
            "derived tensors": self.derived_bytes,
            "inputs": self.input_bytes,
            "arena": self.arena_bytes,
            "total": self.total_bytes,
        }
        if self.memory_budget is not None:
            parts["budget"] = self.memory_budget
        lines = [
            f"{self.target}: {self.kernels} kernels a step ({self.generated_kernels} generated, "
            f"{self.matmuls} matrix products, {self.fused_attentions} fused attentions)",
            *(f"  {name:<16}{size / 2**20:>12,.2f} MiB" for name, size in parts.items()),
        ]
        if self.recomputed_ops:
            lines.append(f"  to fit, {self.recomputed_ops} operations are recomputed")
        if self.head_chunks > 1:
            lines.append(f"  to fit, the output head runs in {self.head_chunks} chunks")
        if self.general_attentions:
            lines.append(
                f"  {len(self.general_attentions)} attentions take the general path; the first is "
                f"{self.general_attentions[0]}"
            )
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a step trains and what it needs. Printing it gives a table."""

    precision: str
    micro_batches: int
    dropout: bool
    trainable: dict[str, tuple[int, ...]]
    devices: tuple[DevicePlan, ...]

    def __str__(self) -> str:
        elements = sum(map(math.prod, self.trainable.values()))
        title = (
            f"{len(self.trainable)} trainable tensors with {elements:,} elements, "
            f"precision={self.precision}, micro_batches={self.micro_batches}"
        )
        return "\n".join([title, *map(str, self.devices)])


def _parse_device(device: dict[str, Any]) -> DevicePlan:
    values = {field.name: device[field.name] for field in dataclasses.fields(DevicePlan)}
    values["general_attentions"] = tuple(f"{a['location']}: {a['reason']}" for a in device["general_attentions"])
    return DevicePlan(**values)


def parse_plan(text: str) -> Plan:
    plan = json.loads(text)
    return Plan(
        precision=plan["precision"],
        micro_batches=plan["micro_batches"],
        dropout=plan["dropout"],
        trainable={tensor["name"]: tuple(tensor["shape"]) for tensor in plan["trainable"]},
        devices=tuple(map(_parse_device, plan["devices"])),
    )
