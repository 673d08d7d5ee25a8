"""Turns cases into jobs, and the jobs' figures into rows: one for each case and rival."""

import dataclasses
import os
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from catalog import Case, TrainerVariant
from measure.orders import QUIPC, STORE, Orders
from peers.base import Peer, Preparation
from table import Row
from turns import Job
from workloads.base import GIB
from workloads.stored import Chats, Stored

ROOT = Path(__file__).resolve().parents[1]
# A CUDA context with its libraries.
_PROCESS_BYTES = 3 * GIB // 4
# quipc's figures have no prefix in a row, but for these, which its rival has too.
_SHARED_FIGURES = ("ms", "gib", "kernels", "first_step_s", "first_step_cpu_s", "spread")
_NOTE_WIDTH = 240


@dataclasses.dataclass(frozen=True)
class Installation:
    """A Python, and the folder that it must take quipc from, if not from its own packages."""

    python: Path
    folder: Path | None = None

    @staticmethod
    def find(path: Path) -> "Installation":
        path = path.absolute()
        for folder in (path / "python", path):
            if (folder / "quipc/__init__.py").is_file():
                return Installation(Path(sys.executable), folder)
        if (path / "bin/python").is_file():
            return Installation(path / "bin/python")
        raise ValueError(
            f"{path} is no checkout of quipc, no folder that holds the package, and no virtual environment"
        )

    def job(self, name: str, orders: Orders, waiting_bytes: int, peer: Peer | None = None) -> Job:
        inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        paths = [entry for entry in inherited if not Path(entry, "quipc/__init__.py").exists()]
        if self.folder:
            paths = [str(self.folder), str(ROOT / "bench/startup"), *paths]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
        return Job(
            name,
            [str(self.python), str(ROOT / "bench/job.py")],
            environment | {"TQDM_DISABLE": "1"} | (peer.environment if peer else {}),
            dataclasses.asdict(orders) | {"first_import": peer.first_import if peer else None},
            waiting_bytes + _PROCESS_BYTES,
        )


THIS_CHECKOUT = Installation(Path(sys.executable), ROOT / "python")


@dataclasses.dataclass(frozen=True)
class Match:
    """quipc's runs of a case, and those of one rival: a peer or another quipc."""

    case: Case
    runs: list[Job]
    rival: str | None = None
    rival_runs: list[Job] = dataclasses.field(default_factory=list)

    def row(self, results: dict[Job, Row]) -> Row | None:
        """None while a result is missing."""
        if not all(job in results for job in (*self.runs, *self.rival_runs)):
            return None
        ours, theirs = (_fastest([results[job] for job in jobs]) for jobs in (self.runs, self.rival_runs))
        row: Row = {"workload": self.case.name, "peer": self.rival}
        row |= dict.fromkeys(("device", "quipc_ms", "peer_ms", "quipc_gib", "peer_gib"))
        row |= {f"quipc_{key}" if key in _SHARED_FIGURES else key: value for key, value in ours.items()}
        row |= {f"peer_{key}": value for key, value in theirs.items()}
        row["device"] = ours.get("device") or theirs.get("device")
        if "ms" in ours and "ms" in theirs:
            row["speedup"] = round(theirs["ms"] / ours["ms"], 3)
        notes = {QUIPC: ours.get("error"), self.rival: theirs.get("error", theirs.get("note"))}
        row["note"] = "; ".join(f"{who}: {textwrap.shorten(text, _NOTE_WIDTH)}" for who, text in notes.items() if text)
        return row


def _fastest(runs: list[Row]) -> Row:
    """One failure fails them all. `spread` is how much longer the slowest run took."""
    if not runs or (failures := [run for run in runs if "error" in run]):
        return failures[0] if runs else {}
    best = dict(min(runs, key=lambda run: run["ms"]))
    if len(runs) > 1:
        best["spread"] = round(max(run["ms"] for run in runs) / best["ms"] - 1, 3)
        best |= {key: min(run[key] for run in runs) for key in ("first_step_s", "first_step_cpu_s") if key in best}
    if "verified" in best:
        best["verified"] = any(run["verified"] for run in runs)
    return best


@dataclasses.dataclass
class Schedule:
    """The jobs of a run in their order, and the matches that they decide."""

    # With no case or contender.
    orders: Orders
    repeats: int
    peers_installation: Installation
    jobs: list[Job] = dataclasses.field(default_factory=list)
    matches: list[Match] = dataclasses.field(default_factory=list)
    _peer_runs: dict[tuple[int, str], list[Job]] = dataclasses.field(default_factory=dict)

    def add(self, case: Case, peers: Iterable[str], others: dict[str, Installation]) -> None:
        weights = case.description.weight_bytes() if self.orders.device == "cuda" else 0
        held = 0 if isinstance(case.description, Chats) else weights
        ours = self._quipc_runs(case, QUIPC, THIS_CHECKOUT, held, self.orders.verify and case.entry.is_verifiable)
        rivals = {name: self._quipc_runs(case, name, other, held, verify=False) for name, other in others.items()}
        rivals |= {name: self._runs_of_peer(case, name, weights) for name in peers}
        self.matches += [Match(case, ours, *rival) for rival in rivals.items()] or [Match(case, ours)]
        # Every other repeat runs backwards, so that a card that warms up favours neither side.
        for repeat, jobs in enumerate(zip(ours, *rivals.values(), strict=True)):
            self.jobs += [job for job in (reversed(jobs) if repeat % 2 else jobs) if job not in self.jobs]

    def _quipc_runs(self, case: Case, name: str, installation: Installation, held: int, verify: bool) -> list[Job]:
        orders = dataclasses.replace(self.orders, case=case.name, contender=QUIPC)
        return [
            installation.job(f"{case.name}/{name}", dataclasses.replace(orders, verify=verify and not repeat), held)
            for repeat in range(self.repeats)
        ]

    def _runs_of_peer(self, case: Case, name: str, weights: int) -> list[Job]:
        peer, title = case.entry.peers[name], f"{case.name}/{name}"
        orders = dataclasses.replace(self.orders, case=case.name, contender=name)
        if not isinstance(peer, Peer):
            needs_liger = isinstance(peer, TrainerVariant) and peer.liger
            installation = self.peers_installation if needs_liger else THIS_CHECKOUT
            return [installation.job(title, orders, 0) for _ in range(self.repeats)]
        held = 3 * weights if peer.preparation is Preparation.FIRST_STEP else 0  # with AdamW's moments, at most
        runs = [self.peers_installation.job(title, orders, held, peer) for _ in range(self.repeats)]
        return self._peer_runs.setdefault((id(peer), repr(case.peers_description)), runs)


def storing_jobs(cases: Sequence[Case], orders: Orders) -> list[Job]:
    """They write the models that the other jobs load."""
    by_folder = {case.description.folder: case for case in cases if isinstance(case.description, Stored)}
    return [
        THIS_CHECKOUT.job(f"{case.name}'s weights", dataclasses.replace(orders, case=case.name, contender=STORE), 0)
        for case in by_folder.values()
    ]
