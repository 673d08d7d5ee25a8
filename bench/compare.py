"""Times quipc and tuned PyTorch on the same workloads, one after the other on one GPU.

quipc's gradients are verified before it is timed, through the public `step`. Its memory is PyTorch's
peak plus all else that the driver handed out since compiling began, library code included. Its time to
the first step starts from an empty kernel cache unless QUIPC_CACHE_DIR is set. The peer's figures are
those of its fastest mode; its memory is its allocator's peak, with its library code beside that.

A workload may have sizes of its own, as in gpt2-124m:batch=8,width=1024, and also `devices` and
`micro_batches`. All that are named compile side by side and are then timed in turn, so their weights
must fit the card together: name a large one by itself.
"""

import argparse
import functools
import json
import subprocess
import sys
from pathlib import Path

import torch

from catalog import UNVERIFIABLE, WORKLOADS, Case
from measure import measure
from peers import measure_peer
from table import Row, print_table
from turns import Job, take_turns

ROOT = Path(__file__).resolve().parents[1]
SIZES = ("batch", "length", "width")
COLUMNS = {
    "workload": "workload",
    "quipc_ms": "quipc ms",
    "peer_ms": "peer ms",
    "speedup": "peer/quipc",
    "peer_mode": "peer mode",
    "eager_ms": "eager ms",
    "quipc_kernels": "kernels",
    "peer_kernels": "peer kernels",
    "quipc_gib": "GiB",
    "planned_gib": "planned GiB",
    "arena_over_live": "arena/live",
    "peer_gib": "peer GiB",
    "peer_code_gib": "+ code",
    "quipc_first_step_s": "first step s",
    "peer_first_step_s": "peer first s",
    "verified": "verified",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench/run", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(WORKLOADS)}; default: all")
    for size in SIZES:
        parser.add_argument(f"--{size}", type=int, metavar="N", help=f"another {size} for every workload")
    parser.add_argument("--json", type=argparse.FileType("a"), metavar="FILE", help="append a line per workload")
    default_peers = ROOT.parent / "shared/peers/pytorch_peers.py"
    parser.add_argument("--peers", type=Path, default=default_peers, metavar="PATH", help="the peers' script")
    parser.add_argument("--no-peers", action="store_true", help="time quipc alone")
    parser.add_argument("--no-verify", action="store_true", help="for tuning only; the results are marked")
    parser.add_argument("--profile", action="store_true", help="print the plan and the slowest kernels")
    parser.add_argument("--commit", help="the commit to report, for a tree without .git")
    arguments = parser.parse_args()
    sizes = {size: getattr(arguments, size) for size in SIZES if getattr(arguments, size)}
    try:
        cases = [Case.parse(text, sizes) for text in dict.fromkeys(arguments.workloads or WORKLOADS)]
    except ValueError as error:
        parser.error(str(error))
    small = [case for case in cases if not case.workload.startswith("quip")]
    arguments.rounds = [cases] if arguments.workloads else [small, *([case] for case in cases if case not in small)]
    if not arguments.no_peers and not arguments.peers.is_file():
        parser.error(f"{arguments.peers} does not exist: pass --peers PATH or --no-peers")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs an NVIDIA GPU, and PyTorch sees none")
    if arguments.json and not arguments.commit:
        if not (ROOT / ".git").exists():
            parser.error("this tree has no .git: pass --commit")
        describe = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        arguments.commit = subprocess.check_output(describe, text=True).strip()
    return arguments


def run_round(cases: list[Case], arguments: argparse.Namespace) -> list[Row]:
    peers = [] if arguments.no_peers else list(dict.fromkeys(case.peer for case in cases if case.peer))
    jobs: list[tuple[str, Job]] = []
    for case in cases:
        verify = not arguments.no_verify and case.workload not in UNVERIFIABLE
        jobs.append((str(case), functools.partial(measure, case, verify, arguments.profile)))
    jobs += [(f"the peer {peer}", functools.partial(measure_peer, arguments.peers, peer)) for peer in peers]
    results = take_turns(jobs)
    peer_results = {
        peer: {"peer_error": result["error"]} if "error" in result else result
        for peer, result in zip(peers, results[len(cases) :], strict=True)
    }

    rows: list[Row] = []
    unmeasured = dict.fromkeys(("device", "quipc_ms", "peer_ms", "quipc_gib", "peer_gib"))
    for case, result in zip(cases, results, strict=False):
        row: Row = {"workload": str(case), "commit": arguments.commit, **unmeasured, **result}
        if case.peer in peer_results:
            row |= peer_results[case.peer]
        if row["quipc_ms"] and row["peer_ms"]:
            row["speedup"] = round(row["peer_ms"] / row["quipc_ms"], 2)
        if arguments.json:
            print(json.dumps(row), file=arguments.json, flush=True)
        rows.append(row)
    return rows


def main() -> int:
    arguments = parse_arguments()
    rows = [row for cases in arguments.rounds for row in run_round(cases, arguments)]
    print(*{row["device"] for row in rows if row["device"]})
    print_table(COLUMNS, rows)
    failed = [row["workload"] for row in rows if "error" in row or "peer_error" in row]
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
