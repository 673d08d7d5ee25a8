"""Measures a peer in each of its modes, and reports the fastest."""

import contextlib
import functools
import gc
import math
from typing import Any

import torch

from job import Turn
from measure.memory import bytes_outside_pytorch, in_gib
from measure.orders import LEARNING_RATE, Orders
from peers.base import CompileOptions, Loss, Peer, Preparation
from table import Row
from timing import library_milliseconds, median_milliseconds, print_kernels, profile_kernels


class Training:
    """Steps under bf16 autocast, with a fused AdamW."""

    def __init__(self, peer: Peer, description: Any, orders: Orders) -> None:
        self._device, on_gpu = orders.device, orders.device == "cuda"
        options: CompileOptions = {"mode": "max-autotune-no-cudagraphs"} if orders.autotune else {}
        with torch.device(orders.device):
            # On the CPU, where only the tracing is of interest, Inductor would take minutes.
            model, self.losses, forces_cudnn = peer.tune(description, options if on_gpu else {"backend": "aot_eager"})
        if forces_cudnn and on_gpu:
            torch.backends.cuda.enable_flash_sdp(False)
            torch.backends.cuda.enable_mem_efficient_sdp(False)
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(trainable, LEARNING_RATE, fused=True, capturable=peer.captures and on_gpu)
        self.last_mode = list(self.losses)[-1]

    def step(self, loss: Loss | None = None) -> torch.Tensor:
        with torch.autocast(self._device, torch.bfloat16):
            value = (loss or self.losses[self.last_mode])()
        value.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return value.detach()


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _time_in_graph(training: Training) -> tuple[float, float]:
    """Captures the whole step, optimizer included. Returns its time and the last loss."""
    _release_memory()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        loss = training.step()
    return median_milliseconds(graph.replay), loss.item()


def measure_peer(peer: Peer, description: Any, orders: Orders, turn: Turn) -> Row:
    on_gpu = orders.device == "cuda"
    if peer.needs_gpu and not on_gpu:
        return {"error": "it needs a GPU"}
    if on_gpu and peer.captures:  # the default stream cannot be captured
        torch.cuda.set_stream(torch.cuda.Stream())
    compile_seconds, outside_before = 0.0, 0

    def first_step(training: Training) -> float:
        nonlocal compile_seconds, outside_before
        if on_gpu and not outside_before:
            outside_before = bytes_outside_pytorch()
        start, loss = turn.seconds(), training.step().item()
        compile_seconds += turn.seconds() - start
        return loss

    if peer.preparation is Preparation.REHEARSAL:
        # Past its limit, torch.compile would run the remaining layers eagerly.
        torch.compiler.config.recompile_limit, torch.compiler.config.fail_on_recompile_limit_hit = 64, True
        with contextlib.suppress(torch.OutOfMemoryError):  # what is left then compiles in the job's turn
            first_step(Training(peer, description.shortened(), orders))
        _release_memory()
    if peer.preparation is not Preparation.FIRST_STEP:
        turn.take()
    training = Training(peer, description, orders)
    row: Row = {"first_loss": first_step(training), "first_step_s": round(compile_seconds, 1)}
    _release_memory()
    turn.take()
    if on_gpu:
        row["code_gib"] = in_gib(bytes_outside_pytorch() - outside_before)

    times: dict[str, float] = {}
    peaks: dict[str, float] = {}
    for mode, loss in training.losses.items():
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        times[mode] = median_milliseconds(functools.partial(training.step, loss))
        if on_gpu:
            peaks[mode] = in_gib(torch.cuda.max_memory_allocated())
    row["last_loss"] = training.step().item()
    if on_gpu:
        kernels = profile_kernels(training.step)
        row |= {"kernels": sum(kernel.launches for kernel in kernels), "library_ms": library_milliseconds(kernels)}
        if orders.profile:
            print_kernels(f"{orders.case}, {orders.contender}:", kernels)
    if on_gpu and peer.captures:
        captured = f"{training.last_mode}+graph"
        peaks[captured] = peaks[training.last_mode]  # it replays the same buffers
        try:
            times[captured], row["last_loss"] = _time_in_graph(training)
        except RuntimeError as error:  # as when a step waits for the host
            row["note"] = f"not captured: {error}"
    if not math.isfinite(row["last_loss"]):
        raise RuntimeError(f"the timed steps did not train: the last loss is {row['last_loss']}")

    best = min(times, key=times.__getitem__)
    row |= {"mode": best, "ms": times[best], "gib": peaks.get(best)}
    return row | {"eager_ms": times.get("eager"), "eager_gib": peaks.get("eager")}
