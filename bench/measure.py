"""Measures quipc on one workload, in a process of its own."""

import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

import quipc
from catalog import WORKLOADS, Case
from memory import bytes_outside_pytorch
from quipc import _progress

GIB = 2**30
ROUNDS, ROUND_SECONDS = 7, 0.2


def seconds_per_step(step: Callable[[], object], steps: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def profile_kernels(step: Callable[[], object]) -> list[tuple[float, int, str]]:
    """Milliseconds, launches and name of each kernel or copy of one step, slowest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds_per_step(step, 1)
    events = (event for event in profile.key_averages() if event.device_time_total)
    return sorted(((event.device_time_total / 1e3, event.count, event.key) for event in events), reverse=True)


def measure(case: Case, verify: bool, profile: bool, wait_for_turn: Callable[[], None]) -> dict[str, Any]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, loss_fn, batch, budget = WORKLOADS[case.workload](**dict(case.sizes))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    torch.cuda.empty_cache()
    outside_before, waited = bytes_outside_pytorch(), 0.0

    def wait_once_compiled(stage: str, done: int, total: int) -> None:
        nonlocal waited
        if stage == "compile" and done == total and not waited:
            compiled = time.perf_counter()
            wait_for_turn()
            waited = time.perf_counter() - compiled

    devices = [f"cuda:{stage % torch.cuda.device_count()}" for stage in range(case.devices)]
    options: dict[str, Any] = {"devices": devices, "micro_batches": case.micro_batches, "memory_budget": budget}
    with tempfile.TemporaryDirectory() as empty_cache, _progress.observed(wait_once_compiled):
        cold = os.environ.setdefault("QUIPC_CACHE_DIR", empty_cache) == empty_cache
        start = time.perf_counter()
        trainer = quipc.compile(model, loss_fn, batch, optimizer, precision="bf16", **options)
        first_loss = trainer.step(batch).loss
        first_step_seconds = time.perf_counter() - start - waited

    def step() -> quipc.StepResult:
        return trainer.step(batch)

    # Before verify, whose eager passes load kernels and workspaces that training does not need.
    torch.cuda.reset_peak_memory_stats()
    seconds_per_step(step, 2)
    peak = torch.cuda.max_memory_allocated() + bytes_outside_pytorch() - outside_before
    if verify:
        print(f"{case}: {trainer.verify(batch)}", flush=True)

    steps = max(1, round(ROUND_SECONDS / seconds_per_step(step, 2)))
    seconds = statistics.median(seconds_per_step(step, steps) for _ in range(ROUNDS))
    last = step()
    if last.skipped or not math.isfinite(last.loss):
        raise RuntimeError(f"the timed steps did not train: {last}")

    kernels = profile_kernels(step)
    if profile:
        print(f"{case}: {trainer.plan}\n{'ms':>9} {'launches':>8}  kernel, of {sum(k[0] for k in kernels):.3f} ms")
        for milliseconds, launches, kernel in kernels[:30]:
            print(f"{milliseconds:9.3f} {launches:8}  {kernel[:100]}", flush=True)

    def total(field: str) -> int:
        return sum(getattr(plan, field) for plan in trainer.plan.devices)

    return {
        "device": torch.cuda.get_device_name(),
        "verified": verify,
        "quipc_ms": round(seconds * 1e3, 3),
        "quipc_gib": round(peak / GIB, 3),
        "planned_gib": round(total("total_bytes") / GIB, 3),
        "arena_over_live": round(total("arena_bytes") / total("peak_live_bytes"), 4),
        "recomputed_ops": total("recomputed_ops"),
        "head_chunks": trainer.plan.devices[-1].head_chunks,
        "decoded_gib": round(total("decoded_bytes") / GIB, 3),
        "predicted_ms": trainer.plan.predicted_ms,
        "quipc_kernels": sum(launches for _, launches, _ in kernels),
        "quipc_first_step_s": round(first_step_seconds, 1),
        "cold_cache": cold,
        "first_loss": first_loss,
        "last_loss": last.loss,
    }
