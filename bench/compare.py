"""Times quipc beside its peers, or beside another quipc. docs/performance.md has the method.

  bench/run                                        the default workloads, each beside its first peer
  bench/run lora-8b full-1b --peers torch,fp8      beside several peers
  bench/run gpt2-124m:batch=8,width=1024           at other sizes
  bench/run lora-1b:gib=least,micro_batches=2      with other options for quipc: also devices and precision
  bench/run --against ../other-checkout            has a change made quipc slower?
  bench/run --tiny moe-4l                          at a size that a CPU can run

Every job has a process of its own. They compile side by side, and are then timed one at a time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from catalog import DEFAULT_WORKLOADS, WORKLOADS, Case
from matches import ROOT, Installation, Schedule, storing_jobs
from measure.orders import Orders
from table import Row, print_table
from turns import Job, Limits, take_turns

SIZES = ("batch", "length", "width")
PEERS_ENVIRONMENT = ROOT / ".venv-peers"
# The share of a card that jobs may hold while they wait. The rest is for the job whose turn it is.
WAITING_SHARE = 1 / 3
COLUMNS = {
    "workload": "workload",
    "peer": "peer",
    "quipc_ms": "quipc ms",
    "peer_ms": "peer ms",
    "speedup": "peer/quipc",
    "quipc_spread": "spread",
    "peer_spread": "peer spread",
    "peer_mode": "peer mode",
    "peer_eager_ms": "eager ms",
    "tokens_per_second": "tokens/s",
    "outside_steps_s": "outside steps s",
    "quipc_kernels": "kernels",
    "peer_kernels": "peer kernels",
    "quipc_gib": "GiB",
    "planned_gib": "planned GiB",
    "arena_over_live": "arena/live",
    "peer_gib": "peer GiB",
    "peer_code_gib": "+ code",
    "quipc_first_step_s": "first step s",
    "peer_first_step_s": "peer first s",
    "quipc_first_step_cpu_s": "CPU s",
    "peer_first_step_cpu_s": "peer CPU s",
    "verified": "verified",
}


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    listing = "\n".join(
        f"  {name:<15}{'*' if name in DEFAULT_WORKLOADS else ' '} {', '.join(entry.peers)}".rstrip()
        for name, entry in WORKLOADS.items()
    )
    parser = argparse.ArgumentParser(
        "bench/run",
        description=__doc__,
        epilog=f"workloads and their peers (* runs by default):\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, peers = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("workloads", nargs="*", metavar="WORKLOAD[:KEY=VALUE,...]", help="see below, or `all`")
    for size in SIZES:
        add(f"--{size}", type=_count, metavar="N", help=f"another {size} for every workload")
    add("--tiny", action="store_true", help="shrink every workload; without a GPU, run on the CPU")
    peers("--peers", metavar="NAME,...", help="for the workloads that have them, or `all`; default: each one's first")
    peers("--no-peers", action="store_true", help="time quipc alone")
    add(
        "--against",
        action="append",
        default=[],
        type=Path,
        metavar="FOLDER",
        help="another quipc, in place of the default peers: a built checkout, an installed package or an environment",
    )
    add("--repeats", type=_count, metavar="N", help="processes for each side; default: 1, or 2 with --against")
    add("--peers-python", type=Path, metavar="FILE", help="default: that of .venv-peers if there is one, else this one")
    add("--autotune", action="store_true", help="compile peers with max-autotune, which runs one job at a time")
    add("--jobs", type=_count, default=len(os.sched_getaffinity(0)), metavar="N", help="default: one for each core")
    add("--timeout", type=_count, default=600, metavar="S", help="for a job to compile, and for its turn; default: 600")
    add("--no-verify", action="store_true", help="for tuning only; the results are marked")
    add("--profile", action="store_true", help="print the plan and the slowest kernels")
    add("--json", type=argparse.FileType("a"), metavar="FILE", help="append each row as soon as it is known")
    add("--commit", help="the commit to report, for a tree without .git")
    return parser


def choose_cases(arguments: argparse.Namespace) -> list[Case]:
    sizes = [f"{size}={getattr(arguments, size)}" for size in SIZES if getattr(arguments, size)]
    texts = WORKLOADS if arguments.workloads == ["all"] else arguments.workloads or DEFAULT_WORKLOADS
    parts = (text.partition(":") for text in dict.fromkeys(texts))
    sized = (f"{name}:{','.join([*sizes, changes])}".rstrip(",:") for name, _, changes in parts)
    return [Case.parse(text, tiny=arguments.tiny) for text in sized]


def choose_peers(arguments: argparse.Namespace, cases: list[Case]) -> dict[str, list[str]]:
    if not arguments.peers:
        count = 0 if arguments.no_peers or arguments.against else 1
        return {case.name: list(case.entry.peers)[:count] for case in cases}
    known = dict.fromkeys(name for case in cases for name in case.entry.peers)
    wanted = list(known) if arguments.peers == "all" else arguments.peers.split(",")
    if unknown := [name for name in wanted if name not in known]:
        raise ValueError(f"these workloads have no peer {unknown[0]!r}: they have {', '.join(known) or 'none'}")
    return {case.name: [name for name in wanted if name in case.entry.peers] for case in cases}


def find_commit() -> str:
    if not (ROOT / ".git").exists():
        raise ValueError("this tree has no .git: pass --commit")
    describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.check_output(describe, text=True).strip()


def make_schedule(arguments: argparse.Namespace, shelf: str) -> Schedule:
    cases = choose_cases(arguments)
    peers = choose_peers(arguments, cases)
    others = {str(path): Installation.find(path) for path in arguments.against}
    python = arguments.peers_python or PEERS_ENVIRONMENT / "bin/python"
    if arguments.peers_python and not python.is_file():
        raise ValueError(f"{python} does not exist")
    if not torch.cuda.is_available() and not arguments.tiny:
        raise ValueError("the benchmark needs an NVIDIA GPU, and PyTorch sees none. --tiny runs on the CPU")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    orders = Orders(
        "", "", device, arguments.tiny, shelf, not arguments.no_verify, arguments.profile, arguments.autotune
    )
    repeats = arguments.repeats or (2 if others else 1)
    schedule = Schedule(orders, repeats, Installation(python if python.is_file() else Path(sys.executable)))
    for case in cases:
        schedule.add(case, peers[case.name], others)
    return schedule


def run(schedule: Schedule, arguments: argparse.Namespace) -> list[Row]:
    card_bytes = torch.cuda.get_device_properties(0).total_memory if schedule.orders.device == "cuda" else sys.maxsize
    limits = Limits(1 if arguments.autotune else arguments.jobs, int(card_bytes * WAITING_SHARE), arguments.timeout)
    for job, result in take_turns(storing_jobs([match.case for match in schedule.matches], schedule.orders), limits):
        if "error" in result:
            sys.exit(f"cannot write {job.name}: {result['error']}")
    results: dict[Job, Row] = {}
    rows: dict[int, Row] = {}
    for job, result in take_turns(schedule.jobs, limits):
        results[job] = result
        print(f"{job.name}: {result.get('error') or str(result['ms']) + ' ms'}", file=sys.stderr, flush=True)
        for index, match in enumerate(schedule.matches):
            if index not in rows and (row := match.row(results)):
                rows[index] = row | {"commit": arguments.commit, "tiny": arguments.tiny}
                if arguments.json:
                    print(json.dumps(rows[index]), file=arguments.json, flush=True)
    return [rows[index] for index in sorted(rows)]


def main(command_line: list[str] | None = None) -> int:
    parser = make_parser()
    arguments = parser.parse_args(command_line)
    with tempfile.TemporaryDirectory(prefix="quipc-bench-") as shelf:
        try:
            arguments.commit = arguments.commit or (arguments.json and find_commit())
            schedule = make_schedule(arguments, shelf)
        except ValueError as error:
            parser.error(str(error))
        rows = run(schedule, arguments)
    print(*{row["device"] for row in rows if row["device"]})
    print_table(COLUMNS, rows)
    return 1 if any("error" in row or "peer_error" in row for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
