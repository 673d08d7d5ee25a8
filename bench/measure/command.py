"""Measures `quipc finetune` from outside, by its own metrics."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import quipc
from catalog import Case, CommandVariant
from job import Turn
from measure.orders import Orders
from table import Row
from workloads.decoders import LORA_RANK
from workloads.stored import Chats

# The command's rate is the mean of its last 20 steps, so by then the first few have left it.
_WARM_UP_STEPS = 25
# The lines that say where the command's time went, and how it laid out the rows.
_SUMMARY = re.compile(r"^Seconds spent|% padding$|cannot take joined rows")


def _flags(case: Case, chats: Chats, variant: CommandVariant) -> list[str]:
    values = {
        "lora": LORA_RANK,
        "batch-size": chats.batch,
        "seq-len": chats.full_length if variant.full_rows else chats.length,
        "precision": case.precision,
        "devices": case.devices,
        "micro-batches": case.micro_batches if case.micro_batches > 1 else None,
        "memory-budget": chats.budget(),
    }
    return [f"--{name}={value}" for name, value in values.items() if value is not None] + list(variant.flags)


def measure_command(case: Case, chats: Chats, variant: CommandVariant, orders: Orders, turn: Turn) -> Row:
    """`ms` is the time for as many real tokens as a batch of full rows has."""
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "rows.jsonl"), Path(folder, "out")
        chats.write_rows(data, full=variant.full_rows)
        command = [sys.executable, "-m", "quipc", "finetune", str(chats.folder), f"--data={data}", f"--out={out}"]
        turn.take()
        start = turn.seconds()
        finished = subprocess.run(
            [*command, *_flags(case, chats, variant)], capture_output=True, text=True, check=False
        )
        seconds = turn.seconds() - start
        if finished.returncode:
            print(finished.stderr, file=sys.stderr)
            return {"error": finished.stderr.rpartition("error: ")[2] or f"status {finished.returncode}"}
        records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        steps = [record for record in records if "tokens" in record]
    if orders.profile:
        print(finished.stdout)
    else:
        print(*filter(_SUMMARY.search, finished.stdout.splitlines()), sep="\n", file=sys.stderr)
    if any(step["skipped"] for step in steps):
        return {"error": "the command skipped a step"}
    rate = statistics.median(step["tokens_per_second"] for step in steps[min(_WARM_UP_STEPS, len(steps) - 1) :])
    return {
        "package": str(Path(quipc.__file__).parent),
        "ms": round(chats.batch * chats.full_length / rate * 1e3, 2),
        "tokens_per_second": round(rate),
        "command_s": round(seconds, 1),
        "outside_steps_s": round(seconds - sum(step["tokens"] for step in steps) / rate, 1),
    }
