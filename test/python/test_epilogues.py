"""A GEMM with an epilogue, as today's compiler writes it and as format version 1 stored it.

Without a GPU these run on the stand-in for CUDA of test/runtime/recording, which logs what would be launched.
"""

import json
import os
import re
from pathlib import Path

import pytest

import joined_layer
import native
from native import BUILD, QUIPC

FROZEN = Path(__file__).parent / "version_1"
LOSSES = json.loads((FROZEN / "joined-losses.json").read_text())
STAND_IN = BUILD / "runtime/tests/recording/libnccl.so.2"
# The first line of a cache's entry that names an alternative counts. The last one joins the most.
APART, JOINED = "0", "2\n1"

needs_stand_in = pytest.mark.skipif(not STAND_IN.exists(), reason="needs the build tree")


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return joined_layer.export(tmp_path_factory.mktemp("joined") / "joined.pt2")


def train_each_way(artifact, folder, steps, **variables):
    """Returns the losses and the launches, by the way that the choices were made."""
    inputs, cache, log = joined_layer.write_inputs(folder), folder / "cache", folder / "launches"
    environment = os.environ | variables | {"QUIPC_CACHE_DIR": str(cache), "QUIPC_LAUNCH_LOG": str(log)}
    outcomes = {}
    for way in ("timed", APART, JOINED):
        for entry in cache.glob("algorithms/*"):
            entry.write_text(way)
        log.write_text("")
        flags = "--out", folder / f"out{len(outcomes)}", f"--steps={steps}"
        output = native.run(QUIPC, "train", artifact, *inputs, *flags, env=environment)
        outcomes[way] = native.losses_in(output), log.read_text().splitlines()
    return outcomes


def record_each_way(artifact, folder):
    outcomes = train_each_way(artifact, folder, 1, LD_PRELOAD=str(STAND_IN), QUIPC_CUDA="13")
    return outcomes[APART][1], outcomes[JOINED][1]


def addresses_in(*launches):
    return set(re.findall(r"\[\d+\+\d+\]", " ".join(launches)))


def find_joined(launches):
    (launch,) = (launch for launch in launches if launch.startswith("joined_"))
    return launch


@needs_stand_in
def test_version_1_launches_its_epilogue_as_its_own_runtime_did(tmp_path):
    apart, joined = record_each_way(FROZEN / "joined.quip", tmp_path)
    launch = (FROZEN / "joined-launch.txt").read_text().strip()
    place = joined.index(launch)
    assert [*apart[:place], launch, *apart[place + 3 :]] == joined


@needs_stand_in
def test_a_joined_launch_gets_the_memory_of_its_steps(archive, tmp_path):
    artifact = tmp_path / "joined.quip"
    native.run(QUIPC, "compile", archive, "-o", artifact, "--gpu=H100", "--ptx=false", *native.nvrtc_flags())
    apart, joined = record_each_way(artifact, tmp_path)
    launch = find_joined(joined)
    last = next(place for place, line in enumerate(apart) if line.split()[0] == launch.split()[0][len("joined_") :])
    assert [line.split()[0] for line in apart[last - 2 : last]] == ["cublasLtMatmul"] * 2
    # cuBLASLt gets the bias through its descriptor.
    assert addresses_in(*apart[last - 2 : last + 1]) < addresses_in(launch)
    assert len(addresses_in(launch)) == 7
    assert "<<<132, 384," in launch


def test_the_cpu_runs_the_steps_in_order(archive, tmp_path):
    artifact = native.compile_archive(archive, tmp_path / "joined.quip", *joined_layer.OPTIMIZER)
    flags = *joined_layer.write_inputs(tmp_path), "--out", tmp_path / "out", f"--steps={len(LOSSES)}"
    assert native.losses_in(native.run(QUIPC, "train", artifact, *flags)) == pytest.approx(LOSSES, rel=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("is_stored", [True, False], ids=["version 1", "current"])
def test_each_way_gives_the_losses(archive, is_stored, tmp_path):
    artifact = FROZEN / "joined.quip"
    if not is_stored:
        artifact = native.compile_archive(archive, tmp_path / "joined.quip", *joined_layer.OPTIMIZER, device="cuda")
    for losses, _ in train_each_way(artifact, tmp_path, len(LOSSES)).values():
        assert losses == pytest.approx(LOSSES, rel=5e-3)
