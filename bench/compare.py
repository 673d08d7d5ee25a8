"""Times quipc and tuned PyTorch on the same workloads, one after the other on one GPU.

quipc's gradients are verified before it is timed, through the public `step`. Its memory is PyTorch's
peak plus all else that the driver handed out since compiling began, library code included. Its time to
the first step starts from an empty kernel cache unless QUIPC_CACHE_DIR is set. The peer's figures are
those of its fastest mode.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from measure import measure
from table import Row, print_table
from workloads import PEERS, WORKLOADS

ROOT = Path(__file__).resolve().parents[1]
# The peer's figure for the memory of each of its modes. A captured step replays the compiled one's buffers.
PEER_MEMORY = {"eager": "eager_gib", "compile": "compile_gib", "compile+graph": "compile_gib"}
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
    "quipc_first_step_s": "first step s",
    "peer_first_step_s": "peer first s",
    "verified": "verified",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench/run", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"{', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--json", type=argparse.FileType("a"), metavar="FILE", help="append a line per workload")
    default_peers = ROOT.parent / "shared/peers/pytorch_peers.py"
    parser.add_argument("--peers", type=Path, default=default_peers, metavar="PATH", help="the peers' script")
    parser.add_argument("--no-peers", action="store_true", help="time quipc alone")
    parser.add_argument("--no-verify", action="store_true", help="for tuning only; the results are marked")
    parser.add_argument("--profile", action="store_true", help="print the plan and the slowest kernels")
    parser.add_argument("--commit", help="the commit to report, for a tree without .git")
    arguments = parser.parse_args()
    arguments.workloads = list(dict.fromkeys(arguments.workloads or WORKLOADS))
    for name in arguments.workloads:
        if name not in WORKLOADS:
            parser.error(f"unknown workload {name!r}: choose from {', '.join(WORKLOADS)}")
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


def run_quipc(name: str, arguments: argparse.Namespace) -> Row:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(measure, name, not arguments.no_verify, arguments.profile).result()
        except Exception as error:
            print(f"{name} failed: {error.__cause__ or error}", file=sys.stderr, flush=True)
            return {"error": f"{type(error).__name__}: {error}"}


def summarize_peer(peer: Row) -> Row:
    if "error" in peer:
        return {"peer_error": peer["error"]}
    mode = min(PEER_MEMORY, key=lambda mode: peer[f"{mode}_ms"])
    return {
        "peer_ms": peer[f"{mode}_ms"],
        "peer_mode": mode,
        "peer_gib": peer[PEER_MEMORY[mode]],
        "peer_kernels": peer["kernels"],
        "peer_first_step_s": peer["compile_s"],
        "eager_ms": peer["eager_ms"],
    }


def run_peers(script: Path, names: list[str]) -> dict[str, Row]:
    """In one call, as the script then compiles them side by side and times them in turn."""
    with tempfile.NamedTemporaryFile("r", suffix=".jsonl") as results:
        status = subprocess.call([sys.executable, "-B", str(script), *names, "--json", results.name])
        peers = {peer["workload"]: summarize_peer(peer) for peer in map(json.loads, results)}
    return {name: peers.get(name, {"peer_error": f"{script} ended with status {status}"}) for name in names}


def main() -> int:
    arguments = parse_arguments()
    unmeasured = dict.fromkeys(("device", "quipc_ms", "peer_ms", "quipc_gib", "peer_gib"))
    rows: list[Row] = [
        {"workload": name, "commit": arguments.commit, **unmeasured, **run_quipc(name, arguments)}
        for name in arguments.workloads
    ]
    peer_names = {name: PEERS.get(name, name) for name in arguments.workloads}
    peers = {} if arguments.no_peers else run_peers(arguments.peers, list(dict.fromkeys(peer_names.values())))
    for row in rows:
        row.update(peers.get(peer_names[row["workload"]], {}))
        if row["quipc_ms"] and row["peer_ms"]:
            row["speedup"] = round(row["peer_ms"] / row["quipc_ms"], 2)
        if arguments.json:
            print(json.dumps(row), file=arguments.json, flush=True)
    print(*{row["device"] for row in rows if row["device"]})
    print_table(COLUMNS, rows)
    failed = [row["workload"] for row in rows if "error" in row or "peer_error" in row]
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
