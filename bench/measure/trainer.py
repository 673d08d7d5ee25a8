"""Measures quipc's `Trainer.step`."""

import math
from pathlib import Path
from typing import Any

import torch

import quipc
from catalog import Case
from internals import private_function
from job import Turn, processor_seconds
from measure.memory import bytes_outside_pytorch, in_gib
from measure.orders import LEARNING_RATE, Orders
from table import Row
from timing import median_milliseconds, print_kernels, profile_kernels, seconds_per_step
from workloads.base import GIB, LEAST, Workload


def _compile(case: Case, workload: Workload, device: str, turn: Turn) -> quipc.Trainer:
    def take_turn_once_compiled(stage: str, done: int, total: int) -> None:
        if stage == "compile" and done == total:  # what follows allocates, and times kernels to choose among them
            turn.take()

    model, loss_fn, batch, budget = workload
    job = model, loss_fn, batch, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
    stages = range(case.devices)
    devices = [device if device == "cpu" else f"cuda:{stage % torch.cuda.device_count()}" for stage in stages]
    options: dict[str, Any] = {"devices": devices, "micro_batches": case.micro_batches, "precision": case.precision}
    if case.host_gib is not None:
        options["host_budget"] = int(case.host_gib * GIB)
    with private_function("observed")(take_turn_once_compiled):
        try:
            return quipc.compile(*job, memory_budget=budget, **options)
        except quipc.MemoryBudgetError as error:
            if case.description.gib != LEAST:
                raise
            budget = error.least_bytes
        return quipc.compile(*job, memory_budget=budget, **options)


def _describe_plan(plan: quipc.Plan) -> Row:
    def total(field: str) -> int:
        return sum(getattr(device, field) for device in plan.devices)

    return {
        "planned_gib": in_gib(total("total_bytes")),
        "arena_over_live": round(total("arena_bytes") / total("peak_live_bytes"), 4),
        "decoded_gib": in_gib(total("decoded_bytes")),
        # `--against` runs this with releases whose plans leave the host alone.
        "host_gib": in_gib(sum(getattr(device, "host_bytes", 0) for device in plan.devices)),
        "recomputed_ops": total("recomputed_ops"),
        "head_chunks": plan.devices[-1].head_chunks,
        "general_attentions": sum(len(device.general_attentions) for device in plan.devices),
        "predicted_ms": plan.predicted_ms,
    }


def measure_trainer(case: Case, orders: Orders, turn: Turn) -> Row:
    on_gpu = orders.device == "cuda"
    with torch.device(orders.device):
        workload = case.description.build()
    torch.cuda.empty_cache()
    outside_before = bytes_outside_pytorch() if on_gpu else 0
    # The default budget is the memory that other jobs have left free.
    has_default_budget = workload.memory_budget is None
    row: Row = {"package": str(Path(quipc.__file__).parent)}

    start, processor_start = turn.seconds(), processor_seconds()
    try:
        trainer = _compile(case, workload, orders.device, turn)
    except quipc.CompileError as error:
        is_crowded = has_default_budget and isinstance(error, quipc.MemoryBudgetError)
        return row | {"error": f"refused: {error}", "lacked_memory": is_crowded}
    turn.take()

    def step() -> quipc.StepResult:
        return trainer.step(workload.batch)

    row["first_loss"] = step().loss
    row["first_step_s"] = round(turn.seconds() - start, 1)
    row["first_step_cpu_s"] = round(processor_seconds() - processor_start, 1)
    row |= _describe_plan(trainer.plan)
    row["lacked_memory"] = has_default_budget and (row["recomputed_ops"] > 0 or row["head_chunks"] > 1)

    if on_gpu:  # before verify, whose eager passes load kernels and workspaces that training does not need
        torch.cuda.reset_peak_memory_stats()
        seconds_per_step(step, 2)
        row["gib"] = in_gib(torch.cuda.max_memory_allocated() + bytes_outside_pytorch() - outside_before)
    if orders.verify:
        print(f"{case.name}: {trainer.verify(workload.batch)}", flush=True)
    row |= {"verified": orders.verify, "ms": median_milliseconds(step)}
    last = step()
    if last.skipped or not math.isfinite(last.loss):
        raise RuntimeError(f"the timed steps did not train: {last}")
    row["last_loss"] = last.loss

    kernels = profile_kernels(step) if on_gpu else []
    if orders.profile:
        print_kernels(f"{case.name}: {trainer.plan}", kernels)
    return row | {"kernels": sum(kernel.launches for kernel in kernels) or None}
