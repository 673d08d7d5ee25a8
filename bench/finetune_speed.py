"""Compares the steady tokens/s of `quipc finetune`, unpacked and packed, with the step that bench/run times.

The processes compile side by side, and then take turns on the GPU. The weights and the tokens are random.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import quipc
from measure import ROUNDS, seconds_per_step
from quipc._finetune.command import finetune
from quipc._finetune.loop import Loop
from table import print_table
from workloads import WORKLOADS, Workload

DEVICE = "cuda"
LANGUAGE_MODELS = ("smol-135m", "gpt2-124m", "lora-1b")
MODES = ("step", "unpacked", "packed")
STEPS, WARM_UP_STEPS = 50, 25
COLUMNS = {
    "workload": "workload",
    "step": "bench/run tokens/s",
    "unpacked": "finetune",
    "command_ratio": "ratio",
    "packed": "finetune --pack",
    "packing_ratio": "packed/unpacked",
}


@contextlib.contextmanager
def alone(barrier: Any, lock: Any) -> Iterator[None]:
    barrier.wait()
    with lock:
        yield
    barrier.wait()


def time_step(workload: Workload, turn: contextlib.AbstractContextManager[None]) -> float:
    model, loss_fn, batch = workload.model, workload.loss_fn, workload.batch
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    trainer = quipc.compile(model, loss_fn, batch, optimizer, precision="bf16")
    with turn:
        seconds = [seconds_per_step(lambda: trainer.step(batch), STEPS // ROUNDS) for _ in range(ROUNDS)]
    return batch[0].numel() / statistics.median(seconds)


def write_job(workload: Workload, folder: Path, *, packed: bool) -> list[str]:
    """The arguments that train the same model on the same shapes. Packed documents fill up to half a row each."""
    model: Any = workload.model
    rows, length = workload.batch[0].shape
    options = f"--batch-size {rows} --seq-len {length} --steps {STEPS} --lr 1e-5 --precision bf16 --validation 0"
    if hasattr(model, "peft_config"):
        options += f" --lora {model.peft_config['default'].r}"
        model = model.unload()
    model.save_pretrained(folder / "model")
    tokens = 0
    with (folder / "data.jsonl").open("w") as file:
        while tokens < (STEPS + 1) * rows * length:
            ids = random.choices(range(model.config.vocab_size), k=random.randint(8, length // 2) if packed else length)
            print(json.dumps({"input_ids": ids}), file=file)
            tokens += len(ids)
    paths = [str(folder / "model"), "--data", str(folder / "data.jsonl"), "--out", str(folder / "out")]
    return [*paths, *options.split(), "--save-every=0", *["--pack"] * packed]


def time_command(arguments: list[str], out: Path, turn: contextlib.AbstractContextManager[None]) -> float:
    run = Loop.run

    def run_alone(*given: Any) -> int:
        with turn:
            return run(*given)

    with mock.patch.object(Loop, "run", run_alone), contextlib.redirect_stdout(io.StringIO()) as printed:
        status = finetune(arguments)
    if status or "general path" in printed.getvalue() or "skipped" in printed.getvalue():
        raise RuntimeError(
            f"the command failed, skipped a step or left the fused attention path:\n{printed.getvalue()}"
        )
    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return float(statistics.median(record["tokens_per_second"] for record in records[WARM_UP_STEPS:]))


def tokens_per_second(name: str, mode: str, barrier: Any, lock: Any) -> float:
    torch.manual_seed(0)
    random.seed(0)
    try:
        with torch.device(DEVICE):
            workload = WORKLOADS[name]()
        if mode == "step":
            return time_step(workload, alone(barrier, lock))
        with tempfile.TemporaryDirectory() as folder:
            arguments = write_job(workload, Path(folder), packed=mode == "packed")
            del workload
            return time_command(arguments, Path(folder) / "out", alone(barrier, lock))
    except BaseException:
        barrier.abort()
        raise


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=LANGUAGE_MODELS, help="default: all")
    names = list(dict.fromkeys(parser.parse_args().workload or LANGUAGE_MODELS))
    jobs, context = [(name, mode) for name in names for mode in MODES], multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        turns = manager.Barrier(len(jobs)), manager.Lock()
        futures = {job: pool.submit(tokens_per_second, *job, *turns) for job in jobs}
        failures = {job: error for job, future in futures.items() if (error := future.exception())}
    for job, error in failures.items():
        print(*job, f"failed: {error.__cause__ or error}", file=sys.stderr)
    if failures:
        return 1
    rows = []
    for name in names:
        step, unpacked, packed = (round(futures[name, mode].result()) for mode in MODES)
        ratios = {"command_ratio": round(unpacked / step, 3), "packing_ratio": round(packed / unpacked, 3)}
        rows.append({"workload": name, "step": step, "unpacked": unpacked, "packed": packed, **ratios})
    print_table(COLUMNS, rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
