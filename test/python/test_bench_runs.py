"""`bench/run` gives each job the machine to itself, and reports what became of it."""

import itertools
import json
import os
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "bench"))

import compare  # noqa: E402
from turns import Job, Limits, take_turns  # noqa: E402

# Speaks job.py's side of the protocol, without PyTorch.
SCRIPT = """
import os, sys, time
from multiprocessing.connection import Connection
from job import Turn

connection = Connection(int(sys.argv[1]))
orders, row = connection.recv(), {"started": time.monotonic(), "cache": os.environ["QUIPC_CACHE_DIR"]}
exec(orders["before"])
row["ready"] = time.monotonic()
Turn(connection).take()
row["began"] = time.monotonic()
time.sleep(0.05)
exec(orders["during"])
connection.send(row | {"ended": time.monotonic()})
"""


def run_scripts(limits, *scripts, waiting_bytes=0):
    command, environment = [sys.executable, "-S", "-c", SCRIPT], {"PYTHONPATH": str(ROOT / "bench")}
    jobs = [
        Job(str(index), command, environment, {"before": before, "during": during}, waiting_bytes)
        for index, (before, during) in enumerate(scripts)
    ]
    rows = dict(take_turns(jobs, limits))
    return [rows[job] for job in jobs]


def test_jobs_prepare_side_by_side_and_are_timed_alone():
    slow, *_ = rows = run_scripts(Limits(3, 0, 60), ("time.sleep(0.5)", ""), ("", ""), ("", ""))
    assert min(row["began"] for row in rows) > slow["ready"]
    assert all(first["ended"] < second["began"] for first, second in itertools.pairwise(rows))
    assert max(row["started"] for row in rows) < slow["ended"]
    assert len({row["cache"] for row in rows}) == 3


@pytest.mark.parametrize("limits", [Limits(2, 100, 60), Limits(8, 20, 60)])
def test_jobs_beyond_a_limit_start_after_the_others_have_ended(limits):
    first, second, third = run_scripts(limits, *[("", "")] * 3, waiting_bytes=10)
    assert second["started"] < first["ended"] < second["ended"] < third["started"]


def test_a_job_that_dies_or_hangs_leaves_the_others_their_turns():
    rows = run_scripts(Limits(4, 0, 3), ("os._exit(3)", ""), ("", "os._exit(4)"), ("time.sleep(600)", ""), ("", ""))
    assert [row.get("error") for row in rows] == [
        "its process ended with status 3",
        "its process ended with status 4",
        "it ran out of time: see --timeout",
        None,
    ]


def test_a_job_that_lacked_memory_runs_once_more_alone():
    crowded, other = run_scripts(Limits(2, 0, 60), ("", "row['lacked_memory'] = True"), ("", ""))
    assert crowded["started"] > other["ended"]
    assert "lacked_memory" not in crowded


def plan(*command_line):
    return compare.make_schedule(compare.make_parser().parse_args(["--tiny", *command_line]), "shelf")


def test_two_checkouts_alternate_and_only_the_first_run_is_verified():
    jobs = plan("mlp", "--against", str(ROOT)).jobs
    assert [job.name for job in jobs] == ["mlp/quipc", f"mlp/{ROOT}", f"mlp/{ROOT}", "mlp/quipc"]
    assert [job.orders["verify"] for job in jobs] == [True, False, False, False]


def test_cases_that_differ_only_for_quipc_share_a_peers_run():
    schedule = plan(
        "lora-1b", "lora-1b-5gib", "lora-1b:micro_batches=2", "lora-1b:length=16", "quip-7b", "quip-7b-8gib"
    )
    assert [job.name for job in schedule.jobs if job.name.endswith("/torch")] == [
        "lora-1b/torch",
        "lora-1b:length=16/torch",
        "quip-7b/torch",
    ]


def test_a_row_has_each_sides_fastest_run_unless_one_failed():
    (match,) = plan("mlp", "--repeats=2").matches
    results = dict(zip(match.runs + match.rival_runs, [{"ms": ms} for ms in (2.2, 2.0, 3.0, 3.6)], strict=True))
    row = match.row(results)
    assert [row[key] for key in ("quipc_ms", "peer_ms", "speedup", "quipc_spread", "peer_spread")] == [
        2,
        3,
        1.5,
        0.1,
        0.2,
    ]
    row = match.row(results | {match.rival_runs[1]: {"error": "it fell"}})
    assert (row["peer_ms"], row["note"], "speedup" in row) == (None, "torch: it fell", False)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("mlp2", "unknown workload 'mlp2'"),
        ("mlp:length=3", "mlp has no length"),
        ("mlp:batch=0", "batch must be a positive number"),
        ("mlp:gib=nan", "gib must be a positive number"),
        ("mlp --peers liger", "no peer 'liger': they have torch"),
        ("mlp --against docs", "is no checkout of quipc"),
    ],
)
def test_a_mistake_is_named(command_line, message, capsys):
    with pytest.raises(SystemExit):
        compare.main(["--tiny", *command_line.split()])
    assert message in capsys.readouterr().err


def test_a_run_times_another_installation_and_reports_a_refusal(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("QUIPC_CACHE_DIR", os.environ.get("QUIPC_CACHE_DIR", str(tmp_path / "cache")))
    other, rows = tmp_path / "other", tmp_path / "rows.jsonl"
    shutil.copytree(ROOT / "python/quipc", other / "quipc", symlinks=True, ignore=shutil.ignore_patterns("_native"))
    (other / "quipc/_native").symlink_to((ROOT / "python/quipc/_native").resolve())
    for source in (other / "quipc").rglob("*.py"):  # an installation that knows no bf16
        source.write_text(source.read_text().replace('"bf16"', '"bf17"'))
    flags = [f"--against={other}", "--repeats=1", f"--json={rows}", "--commit=abc"]
    assert compare.main(["--tiny", "mlp", *flags]) == 1
    row = json.loads(rows.read_text())
    assert (row["package"], row["peer_package"]) == (str(ROOT / "python/quipc"), str(other / "quipc"))
    assert (row["commit"], row["verified"], row["peer_ms"]) == ("abc", True, None)
    assert row["quipc_ms"] > 0
    assert row["last_loss"] < row["first_loss"]
    assert f"{other}: refused: precision" in capsys.readouterr().out


@pytest.mark.parametrize("workload", ["trl-sft", "trl-dpo"])
def test_a_trl_script_trains_alike_with_and_without_quipc(tmp_path, monkeypatch, workload):
    from measure import Orders, measure

    monkeypatch.setitem(sys.modules, "fla", None)
    turn = SimpleNamespace(take=lambda: None, seconds=time.perf_counter)
    _, ours, theirs = (
        measure(Orders(f"{workload}:rows=4,layers=1", contender, "cpu", True, str(tmp_path)), turn)
        for contender in ("store", "quipc", "trl")
    )
    assert ("package" in ours, "package" in theirs) == (True, False)
    assert ours["last_loss"] == pytest.approx(theirs["last_loss"], rel=2e-3)
    assert ours["tokens_per_second"] > 0


def test_a_plan_of_the_first_release_can_be_described():
    from measure.trainer import _describe_plan

    sizes = dict.fromkeys(("total_bytes", "arena_bytes", "peak_live_bytes", "decoded_bytes"), 2**30)
    device = SimpleNamespace(**sizes, recomputed_ops=0, head_chunks=1, general_attentions=())
    row = _describe_plan(SimpleNamespace(devices=[device], predicted_ms=1.0))
    assert (row["planned_gib"], row["host_gib"]) == (1, 0)
