"""Times `quipc compile` for an H100, from an empty kernel cache, on LoRA models that have no weights.

llama-N is lora-1b with N layers. lora-70b has Llama-2-70B's shapes and 1 x 4096 tokens. Each is compiled
without a budget, and with one that leaves a third of its arena. An archive holds a training and an
evaluation graph. No GPU is needed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from table import Row, print_table

GIB = 2**30
LAYERS = {f"llama-{layers}": layers for layers in (8, 20, 40, 80)}
MODELS = [*LAYERS, "lora-70b"]
QUIPC = [sys.executable, "-m", "quipc"]
COLUMNS = {
    "model": "model",
    "budget_gib": "budget GiB",
    "planned_gib": "planned GiB",
    "arena_over_live": "arena/live",
    "kernels": "kernels",
    "export_s": "export s",
    "compile_s": "compile s",
    "compile_cpu_s": "CPU s",
    "compiler_mib": "peak RSS MiB",
}


def export(name: str, archive: Path) -> float:
    """Runs in a process of its own: a child's peak RSS starts at its parent's, so the parent must stay small."""
    import torch

    import quipc
    from catalog import WORKLOADS
    from workloads.decoders import Shape

    llama_70b = {
        "shape": Shape(8192, 28672, 64, 8, 128),
        "vocabulary": 32000,
        "settings": {},
        "batch": 1,
        "length": 4096,
    }
    with torch.device("meta"):
        sizes = {"layers": LAYERS[name]} if name in LAYERS else {"layers": 80, **llama_70b}
        model, loss_fn, batch, _ = WORKLOADS["lora-1b"](**sizes)
    start = time.perf_counter()
    quipc.export(model, loss_fn, batch, archive, precision="bf16")
    return round(time.perf_counter() - start, 1)


def compile_cold(archive: Path, budget: int | None) -> Row:
    flags = [] if budget is None else [f"--memory-budget={budget}"]
    with tempfile.TemporaryDirectory() as folder:
        artifact = Path(folder) / "model.quip"
        command = [*QUIPC, "compile", str(archive), "-o", str(artifact), *flags]
        start = time.perf_counter()
        child = os.posix_spawn(command[0], command, {**os.environ, "QUIPC_CACHE_DIR": folder})
        _, status, usage = os.wait4(child, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit(f"quipc compile {archive} {' '.join(flags)} failed")
        (plan,) = json.loads(subprocess.check_output([*QUIPC, "inspect", "--json", str(artifact)]))["devices"]
    return {
        "budget_gib": budget and round(budget / GIB, 2),
        "planned_gib": round(plan["total_bytes"] / GIB, 2),
        "arena_over_live": round(plan["arena_bytes"] / plan["peak_live_bytes"], 4),
        "compile_s": round(seconds, 1),
        "compile_cpu_s": round(usage.ru_utime + usage.ru_stime, 1),
        "compiler_mib": usage.ru_maxrss // 1024,
        **{key: plan[key] for key in ("total_bytes", "arena_bytes", "kernels", "recomputed_ops", "head_chunks")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        "bench/scaling", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"{', '.join(MODELS)}; default: all")
    parser.add_argument("--archives", type=Path, metavar="FOLDER", help="keep the archives here, and reuse those there")
    parser.add_argument("--json", type=argparse.FileType("a"), metavar="FILE", help="append a line per compilation")
    arguments = parser.parse_args()
    for name in arguments.models:
        if name not in MODELS:
            parser.error(f"unknown model {name!r}: choose from {', '.join(MODELS)}")

    rows = []
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, max_tasks_per_child=1) as exporter:
        folder = arguments.archives or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.models or MODELS:
            print(name, file=sys.stderr, flush=True)
            archive = folder / f"{name}.pt2"
            seconds = None if archive.exists() else exporter.submit(export, name, archive).result()
            free = compile_cold(archive, None)
            bounded = compile_cold(archive, free["total_bytes"] - free["arena_bytes"] * 2 // 3)
            for row in (free, bounded):
                rows.append({"model": name, "export_s": seconds, **row})
                if arguments.json:
                    print(json.dumps(rows[-1]), file=arguments.json, flush=True)
    print_table(COLUMNS, rows)


if __name__ == "__main__":
    main()
