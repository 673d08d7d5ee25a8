"""Builds the C and libtorch programs as their users would, and runs them."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch

import native
import quipc

EXAMPLES = Path(__file__).parents[2] / "examples"
TORCH = Path(torch.__file__).parent

needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="no CMake")


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("examples") / "classifier.pt2"
    runpy.run_path(str(EXAMPLES / "export_classifier.py"))["export"](path)
    return path


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation, moved to where it was not installed."""
    if not (native.BUILD / "cmake_install.cmake").exists():
        pytest.skip("quipc was not built here")
    folder = tmp_path_factory.mktemp("installed")
    native.run("cmake", "--install", native.BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "second")


def build_example(name, folder, *options):
    native.run("cmake", "-S", EXAMPLES / name, "-B", folder, *options)
    native.run("cmake", "--build", folder)
    return folder / "train"


@needs_cmake
def test_the_c_example_learns(device, archive, prefix, tmp_path):
    library = native.compile_archive(archive, tmp_path / "lib", "--emit=lib", device=device, tool=prefix / "bin/quipc")
    program = build_example("c", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={library}")
    output = native.run(program, tmp_path / "checkpoint")
    assert native.losses_in(output)[0] > 1
    assert float(output.split()[-1]) < 0.25
    assert native.checkpoint_bytes(tmp_path / "checkpoint")


@needs_cmake
def test_the_libtorch_example_learns(device, archive, prefix, tmp_path):
    artifact = native.compile_archive(archive, tmp_path / "classifier.quip", device=device, tool=prefix / "bin/quipc")
    program = build_example("libtorch", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}", f"-DTORCH_ROOT={TORCH}")
    assert float(native.run(program, artifact).split()[-1]) > 0.9
    assert "USAGE: quipc train" in native.run(prefix / "bin/quipc", "train", "--help")


def test_the_adapter_agrees_with_autograd(device, archive, tmp_path):
    library = native.compile_archive(archive, tmp_path / "lib", "--emit=lib", device=device)
    example = runpy.run_path(str(EXAMPLES / "export_classifier.py"))
    batch = {"points": torch.zeros(64, 2), "labels": torch.zeros(64, dtype=torch.int64)}
    quipc.export(example["build_model"](), example["loss_fn"], batch, tmp_path / "rounded.pt2", precision="bf16")
    rounded = native.compile_archive(tmp_path / "rounded.pt2", tmp_path / "rounded", "--emit=lib", device=device)
    flags = f"-isystem{TORCH}/include", f"-L{TORCH}/lib", f"-L{library}", f"-Wl,--no-as-needed,-rpath,{TORCH}/lib"
    libraries = "-ltorch", "-ltorch_cpu", "-lc10", "-lquipc_runtime"
    source = native.PROGRAMS / "check_adapter.cpp"
    program = native.link_program(
        source, tmp_path / "check", {"classifier": library, "rounded": rounded}, *flags, *libraries
    )
    assert native.run(program) == f"passed on {device}\n"
