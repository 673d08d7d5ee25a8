"""Packs the build as a wheel, and uses it in an environment that has only what the wheel asks for."""

import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import finetuning

pytest.importorskip("scikit_build_core")

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
SYSTEM_LIBRARIES = re.compile(r"lib(c|m|dl|rt|z|pthread|gcc_s|stdc\+\+|gomp)\.so.*")


def run(*command, **keywords):
    process = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def link(source, destination):
    """The test adds to the folder `nvidia`, so that must be its own."""
    if destination.name != "nvidia":
        destination.symlink_to(source)
        return
    destination.mkdir()
    for part in source.iterdir():
        (destination / part.name).symlink_to(part)


def link_dependencies(distribution, extras, site_packages, linked):
    """In place of downloading gigabytes again."""
    for requirement in map(Requirement, distribution.requires or ()):
        is_wanted = not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in ("", *extras))
        if is_wanted and (requirement.name, *requirement.extras) not in linked:
            linked.add((requirement.name, *requirement.extras))
            dependency = importlib.metadata.distribution(requirement.name)
            assert requirement.specifier.contains(dependency.version, prereleases=True)
            for name in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
                if not (site_packages / name).exists():
                    link(dependency.locate_file(name), site_packages / name)
            link_dependencies(dependency, requirement.extras, site_packages, linked)


@pytest.mark.skipif(not (ROOT / "build/cmake_install.cmake").exists(), reason="there is no build to pack")
def test_the_wheel_fine_tunes_a_model_away_from_the_checkout(tmp_path):
    run(ROOT / "scripts/wheel", tmp_path)
    (wheel,) = tmp_path.glob("quipc-*-py3-none-linux_*.whl")
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    run(sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-deps", "--no-index", wheel)
    site_packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (installed,) = importlib.metadata.distributions(name="quipc", path=[str(site_packages)])
    link_dependencies(installed, (), site_packages, set())

    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "LD_LIBRARY_PATH")}
    native = site_packages / "quipc/_native"
    binaries = [*native.glob("bin/*"), *native.glob("lib/*.so")]
    assert {path.name for path in binaries} >= {
        "quipc",
        "libquipc_runtime.so",
        "libquipc_cpu.so",
        "libquipc_cuda.so",
        "libquipc_cuda12.so",
    }
    for package in ("llvm-22-dev", "nvidia-cudnn-frontend"):
        assert "without limitation" in next((native / "licenses" / package).iterdir()).read_text()
    for binary in binaries:
        for name, place in re.findall(r"(\S+) => (\S+)", run("ldd", binary, env=environment)):
            if (binary.name, place) == ("libquipc_cuda12.so", "not"):  # found, as this PyTorch is for CUDA 13
                assert re.fullmatch(r"lib(cudart|cublasLt|nvrtc)\.so\.12", name)
                continue
            assert place.startswith(str(home)) or SYSTEM_LIBRARIES.fullmatch(name), f"{binary.name} needs {name}"

    # With the wheels that PyTorch's builds for CUDA 12 bring, the other back end finds all its libraries too.
    for wheel in (ROOT / ".venv/cuda12-packages/nvidia").iterdir():
        (site_packages / "nvidia" / wheel.name).symlink_to(wheel)
    assert "not found" not in run("ldd", native / "lib/libquipc_cuda12.so", env=environment)

    model, data = finetuning.save_model(tmp_path / "model"), finetuning.write_texts(tmp_path / "texts.jsonl", 8)
    arguments = finetuning.arguments(model, data, "out", "--lora 2 --steps 2 --verify")
    run(home / "bin/quipc", "finetune", *arguments, cwd=tmp_path, env=environment)
    assert (tmp_path / "out/adapter_model.safetensors").exists()

    run(home / "bin/python", ROOT / "examples/export_classifier.py", "model.pt2", cwd=tmp_path, env=environment)
    run(
        home / "bin/quipc",
        "compile",
        "model.pt2",
        "--emit=lib",
        "--target=cpu",
        "-o",
        "lib",
        cwd=tmp_path,
        env=environment,
    )
    (library,) = (tmp_path / "lib").glob("libmodel.so")
    assert "not found" not in run("ldd", library, env=environment)
