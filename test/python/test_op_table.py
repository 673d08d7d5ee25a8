"""The table of ops is current and covers Core ATen, and a seeded part of PyTorch's own samples passes."""

import random
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import opinfo
from quipc._engine.compiler import imported_ops
from quipc._tracing.expansions import DECOMPOSED

needs_samples = pytest.mark.skipif(not find_spec("expecttest"), reason="PyTorch's samples need expecttest")


@pytest.fixture(scope="module")
def table():
    return runpy.run_path(str(Path(__file__).parents[2] / "scripts/op_table.py"))


def test_the_page_of_ops_is_current(table):
    assert table["PAGE"].read_text() == table["render"](), "run scripts/op_table.py"


def test_nine_tenths_of_core_aten_are_supported(table):
    assert len(table["missing_core_ops"]()) <= 0.1 * len(table["core_ops"]())


def test_every_listed_op_exists():
    names = {name.partition(".")[0] for name in imported_ops() if "::" not in name} | DECOMPOSED
    assert [name for name in names if not hasattr(torch.ops.aten, name)] == []


@needs_samples
def test_a_seeded_part_of_the_opinfo_samples_passes(device):
    listed = {name.partition(".")[0] for name in imported_ops()} | DECOMPOSED
    names = [name for name, op in opinfo.all_ops(device).items() if op.name.removeprefix("nn.functional.") in listed]
    verdicts = opinfo.run(random.Random(0).sample(names, 45), device, most=1)
    assert [verdict for verdict in verdicts if verdict.outcome == "wrong"] == []
    assert sum(verdict.outcome == "passed" for verdict in verdicts) >= 30


@needs_samples
def test_the_opinfo_script_sees_a_wrong_gradient():
    (sample,) = opinfo.collect(opinfo.all_ops("cpu")["sin"], "cpu", 1, 0)
    gradients = sample.expected(torch.float32)
    assert opinfo.judge(sample, gradients).outcome == "passed"
    for error in (1e-2, torch.nan):
        assert opinfo.judge(sample, gradients | {"tensors.0": gradients["tensors.0"] + error}).outcome == "wrong"
