"""A GEMM with an epilogue, as today's compiler writes it and as each format version stored it.

Without a GPU these run on the stand-in for CUDA of test/runtime/recording, which logs what would be launched.
"""

import json
import re

import pytest

import freezing
import joined_layer
import native
from joined_layer import STAND_IN, find_joined, record_each_way, train_each_way
from native import QUIPC

VERSION_1, *LATER_VERSIONS = FROZEN = freezing.list_sets()
LOSSES = json.loads((VERSION_1 / "joined-losses.json").read_text())

needs_stand_in = pytest.mark.skipif(not STAND_IN.exists(), reason="needs the build tree")


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return joined_layer.export(tmp_path_factory.mktemp("joined") / "joined.pt2")


def addresses_in(*launches):
    return set(re.findall(r"\[\d+\+\d+\]", " ".join(launches)))


@needs_stand_in
def test_version_1_launches_its_epilogue_as_its_own_runtime_did(tmp_path):
    apart, joined = record_each_way(VERSION_1 / "joined.quip", tmp_path)
    launch = (VERSION_1 / "joined-launch.txt").read_text().strip()
    place = joined.index(launch)
    assert [*apart[:place], launch, *apart[place + 3 :]] == joined


@needs_stand_in
@pytest.mark.parametrize("frozen", LATER_VERSIONS, ids=lambda path: path.name)
def test_a_later_version_launches_what_it_did(frozen, tmp_path):
    _, joined = record_each_way(frozen / "joined.quip", tmp_path)
    assert find_joined(joined) == (frozen / "joined-launch.txt").read_text().strip()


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
    assert joined_layer.train_on_cpu(archive, tmp_path) == pytest.approx(LOSSES, rel=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("frozen", [*FROZEN, None], ids=lambda path: path.name if path else "current")
def test_each_way_gives_the_losses(archive, frozen, tmp_path):
    if frozen:
        artifact = frozen / "joined.quip"
    else:
        artifact = native.compile_archive(archive, tmp_path / "joined.quip", *joined_layer.OPTIMIZER, device="cuda")
    for losses, _ in train_each_way(artifact, tmp_path, len(LOSSES)).values():
        assert losses == pytest.approx(LOSSES, rel=5e-3)
