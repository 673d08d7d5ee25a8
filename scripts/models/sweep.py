"""Verifies every causal language model and image-text model of transformers at a tiny size.

Verdicts are kept, so a second run tries only the models that it names, or else those that have not been verified.
"""

import argparse
import dataclasses
import fnmatch
import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from page import render
from tiny_batches import loss_fn
from trial import CRASHED, TEXT, VERIFIED, WRONG, Verdict, build, list_models, try_model

import quipc

ROOT = Path(__file__).resolve().parents[2]
_MOST_SECONDS = 600


class Verdicts:
    """A file for each model, so that an interrupted run loses nothing."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, name: str) -> Verdict | None:
        path = self._folder / f"{name}.json"
        return Verdict(**json.loads(path.read_text())) if path.exists() else None

    def put(self, name: str, verdict: Verdict) -> None:
        path = self._folder / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".new").write_text(json.dumps(dataclasses.asdict(verdict)))
        path.with_suffix(".new").replace(path)
        print(f"{name}: {verdict.outcome} {' '.join(verdict.reason.split()):.200}", flush=True)


def _warm_up() -> None:
    """The first trace imports much of PyTorch, which each fork would do again. It starts no thread and no GPU."""
    model, (batch, _) = build(f"{TEXT}/llama")
    torch.optim.SGD(model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        quipc.export(model, loss_fn, batch, Path(folder, "model.pt2"), precision="fp32")


def _run_in_forks(names: list[str], verdicts: Verdicts, options: argparse.Namespace) -> None:
    def run(name: str) -> None:
        torch.set_num_threads(1)  # or autograd's threads would race to replace the parent's pool
        resource.setrlimit(resource.RLIMIT_CPU, (_MOST_SECONDS, _MOST_SECONDS))
        verdicts.put(name, try_model(name, options.device, options.precision))

    waiting, running = names[::-1], dict[Any, multiprocessing.process.BaseProcess]()
    while waiting or running:
        while waiting and len(running) < options.jobs:
            name = waiting.pop()
            fork = multiprocessing.get_context("fork").Process(target=run, args=(name,), name=name)
            fork.start()
            running[fork.sentinel] = fork
        for ended in map(running.pop, multiprocessing.connection.wait(list(running))):
            ended.join()
            if ended.exitcode:
                verdicts.put(ended.name, Verdict(CRASHED, f"its process ended with status {ended.exitcode}"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as llama, images/llava or 'text/qwen*'")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--precision", choices=("bf16", "fp16", "fp32"), help="default: that of quipc.compile")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="models to try at once")
    parser.add_argument("--verdicts", type=Path, help="the folder that keeps them (default: in build/models)")
    parser.add_argument("--page", type=Path, help="write the table of all kept verdicts, as in docs/models.md")
    options = parser.parse_args()
    if options.page and (options.device != "cpu" or options.precision):
        parser.error("--page is for the default device and precision")
    setting = "-".join(filter(None, (transformers.__version__, options.device, options.precision)))
    verdicts, every = Verdicts(options.verdicts or ROOT / "build/models" / setting), list_models()
    names = [] if options.names else [name for name in every if verdicts.get(name) != Verdict(VERIFIED)]
    for pattern in options.names:
        names += fnmatch.filter(every, pattern if "/" in pattern else f"*/{pattern}") or parser.error(
            f"transformers has no model {pattern}"
        )
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    _warm_up()
    gc.freeze()  # or each fork would copy every page that its collector visits
    start = time.monotonic()
    _run_in_forks(list(dict.fromkeys(names)), verdicts, options)
    print(f"Tried {len(set(names))} models in {time.monotonic() - start:.0f} s")
    known = {name: verdicts.get(name) for name in every}
    if options.page:
        options.page.write_text(render(known))
    return any(verdict and verdict.outcome in (WRONG, CRASHED) for verdict in map(known.get, names))


if __name__ == "__main__":
    sys.exit(main())
