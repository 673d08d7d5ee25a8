"""Cards and releases of CUDA other than those at hand, and machines whose card cannot be used."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import native
import quipc
import tiny_models as tiny
from quipc._devices import cards
from quipc._devices.choice import default_device_type
from quipc._devices.host_memory import available_bytes
from quipc._devices.ranks import Ranks
from quipc._engine import cuda

GIB = 2**30


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def plan_attention(gpu, size=64, dropout=0.0, **options):
    def loss_fn(model, x):
        return (F.scaled_dot_product_attention(*model, dropout_p=dropout, is_causal=True) * x).sum()

    model = nn.ParameterList(torch.empty(4, 8, 1024, size, device="meta") for _ in range(3))
    return quipc.compile(model, loss_fn, torch.ones(1), eager.sgd(model), gpu=gpu, **options).plan


def test_a_plan_follows_the_card_that_is_named():
    a100, h100, small = map(plan_attention, ("a100", "H100", "A100 40GB"))
    assert (a100.gpu, small.gpu, a100.precision) == ("A100", "A100-40GB", "bf16")
    assert a100.devices[0].arena_bytes >= h100.devices[0].arena_bytes + 4 * 4 * 8 * 1024 * 64
    assert small.predicted_ms > a100.predicted_ms > 1.5 * h100.predicted_ms
    assert 38 * GIB < small.devices[0].memory_budget < 40 * GIB < 78 * GIB < a100.devices[0].memory_budget
    assert "for the A100-40GB" in str(small)
    unlisted = plan_attention("sm_87")
    assert (unlisted.gpu, unlisted.devices[0].memory_budget) == ("sm_87", None)


@pytest.mark.parametrize(
    ("card", "options"), [("A100", {"size": 256}), ("B200", {"dropout": 0.1, "deterministic": True})]
)
def test_what_cudnn_cannot_run_on_a_card_is_fused_all_the_same(card, options):
    plan = plan_attention(card, **options).devices[0]
    assert (plan.fused_attentions, plan.general_attentions) == (1, ())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "A1000"}, "'A1000' is not known.*quipc cards"),
        ({"gpu": "sm_75"}, "sm_80 or later"),
        ({"gpu": 80}, "must be a card's name"),
        ({"gpu": "A100", "devices": ["cpu"]}, "the devices are the CPU"),
    ],
)
def test_a_bad_card_is_refused(options, message):
    with pytest.raises(quipc.CompileError, match=message):
        plan_attention(**options)


def test_a_gpus_budget_counts_code_graphs_and_nccl(tmp_path):
    def plan(*flags):
        output = native.run(native.QUIPC, "compile", tmp_path / "a.pt2", "--emit=plan", *flags)
        return json.loads(output)["devices"][0]

    model = tiny.mlp()
    quipc.export(model, tiny.class_loss, tiny.samples(), tmp_path / "a.pt2", precision="fp32")
    alone, shared = plan(), plan("--ranks=2", "--accumulate=sum")
    parts = ("parameter", "gradient", "optimizer", "frozen", "derived", "input", "link", "arena", "overhead")
    assert alone["total_bytes"] == sum(alone[f"{part}_bytes"] for part in parts)
    assert alone["overhead_bytes"] > alone["kernels"] * 80 * 1024
    assert shared["overhead_bytes"] > alone["overhead_bytes"] + 1.6e9
    assert plan("--target=cpu")["overhead_bytes"] == 0
    short = f"--memory-budget={alone['total_bytes'] - alone['overhead_bytes'] // 2}"
    assert "code, graphs" in native.refusal(native.QUIPC, "compile", tmp_path / "a.pt2", "--emit=plan", short)


def test_the_least_budget_is_not_that_of_kernels_that_take_more_than_they_save():
    def plan(budget):
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(8, 2048))
        batch = torch.ones(2048, 8), torch.ones(2048, dtype=torch.long)
        return quipc.compile(model, tiny.class_loss, batch, eager.sgd(model), gpu="L4", memory_budget=budget).plan

    with pytest.raises(quipc.MemoryBudgetError) as refusal:
        plan(1)
    assert refusal.value.least_bytes < 1.1 * plan(None).devices[0].total_bytes
    assert plan(refusal.value.least_bytes).devices[0].head_chunks == 1


MEMINFO = {
    "proc/meminfo": f"MemTotal: {128 * GIB // 1024} kB\nMemAvailable: {64 * GIB // 1024} kB\nHugePages_Total: 0\n"
}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n"}, 64 * GIB),
        (
            {
                "proc/self/cgroup": "0::/job/task\n",
                "sys/fs/cgroup/job/task/memory.max": "max\n",
                "sys/fs/cgroup/job/memory.max": f"{8 * GIB}\n",
                "sys/fs/cgroup/job/memory.current": f"{7 * GIB}\n",
                "sys/fs/cgroup/job/memory.stat": f"anon 5\nactive_file {GIB}\ninactive_file {2 * GIB}\n",
            },
            4 * GIB,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu,cpuacct:/docker/ab\n4:memory:/docker/ab\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{3 * GIB}\n",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{GIB}\n",
            },
            2 * GIB,
        ),
    ],
    ids=["no-limit", "an-ancestors-limit", "a-container-of-version-1"],
)
def test_the_hosts_room_honours_control_groups(tmp_path, files, expected):
    write_files(tmp_path, MEMINFO | files)
    assert available_bytes(tmp_path) == expected


@pytest.fixture
def broken_machine(tmp_path, monkeypatch):
    """It has an NVIDIA card, and PyTorch sees none."""
    card = "sys/bus/pci/devices/0000:01:00.0"
    write_files(tmp_path, {f"{card}/vendor": "0x10de\n", f"{card}/class": "0x030200\n"})
    monkeypatch.setattr(cards, "_ROOT", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in ("CUDA_VISIBLE_DEVICES", "QUIPC_CUDA"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.mark.parametrize(
    ("release", "driver", "reason"),
    [
        (None, "580.1", "built without CUDA"),
        ("13.0", "535.183.01", "driver is 535.183.01.*needs 580 or later.*CUDA 12"),
        ("12.6", "535.183.01", "No device nodes.*container"),
    ],
)
def test_a_card_that_pytorch_cannot_use_is_an_error_that_says_why(broken_machine, monkeypatch, release, driver, reason):
    def fail():
        raise RuntimeError("No device nodes.")

    write_files(broken_machine, {"sys/module/nvidia/version": f"{driver}\n"})
    monkeypatch.setattr(torch.version, "cuda", release)
    monkeypatch.setattr(cuda, "torch_cuda_version", lambda: release)
    monkeypatch.setattr(torch.cuda, "init", fail)
    model = tiny.mlp()
    for devices in (None, ["cuda:0"]):
        with pytest.raises(quipc.CompileError, match=reason):
            quipc.compile(model, tiny.class_loss, tiny.samples(), eager.sgd(model), devices=devices)


def test_the_cpu_is_the_default_where_the_card_is_hidden_or_of_another_kind(broken_machine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert default_device_type() == "cpu"
    next(broken_machine.glob("sys/bus/pci/devices/*/class")).write_text("0x020700\n")
    assert default_device_type() == "cpu"


@dataclasses.dataclass
class TwoRanks:
    others: list

    def gather(self, activity, value):
        return [value, self.others]


@pytest.mark.parametrize(
    ("name", "capability", "others", "expected"),
    [
        ("NVIDIA A100-SXM4-40GB", (8, 0), [], "--gpu=A100-40GB --ptx=false"),
        ("NVIDIA A100 80GB PCIe", (8, 0), [[80, "A100-40GB"]], "--gpu=A100 --ptx=false"),
        ("NVIDIA GeForce RTX 4070", (8, 9), [], "--gpu=sm_89 --ptx=false"),
        ("NVIDIA H100 80GB HBM3", (9, 0), [[86, "A10"]], "--gpu=A10 --ptx=true"),
        ("Tesla T4", (7, 5), [], "compute capability 7.5, and quipc needs 8.0"),
        ("NVIDIA B200", (10, 0), [], "has no kernels"),
    ],
)
def test_the_cards_that_are_present_choose_the_plan(monkeypatch, name, capability, others, expected):
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_name": name,
        "get_device_capability": capability,
        "get_arch_list": ["sm_75", "sm_80", "sm_90"],
    }
    for function, answer in answers.items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
    monkeypatch.delenv("QUIPC_GPU", raising=False)
    try:
        found = " ".join(cards.target_flags([torch.device("cuda:0")], None, TwoRanks(others) if others else Ranks()))
    except quipc.CompileError as error:
        found = str(error)
    assert expected in found


@pytest.mark.parametrize(("version", "major"), [("12.6", "12"), ("12.10", "12"), ("13.2", "13"), ("12.4", None)])
def test_pytorchs_build_chooses_the_release_of_cuda(monkeypatch, version, major):
    assert cuda.torch_cuda_version() == torch.version.cuda
    monkeypatch.delenv("QUIPC_CUDA", raising=False)
    monkeypatch.setattr(cuda, "torch_cuda_version", lambda: version)
    assert getattr(cuda.find_release(), "major", None) == major


@pytest.mark.parametrize(("backend", "other"), [("libquipc_cuda12.so", ".so.13"), ("libquipc_cuda.so", ".so.12")])
def test_the_runtime_uses_the_back_end_that_is_loaded_and_no_other_release(backend, other):
    if not (native.BUILD / "CMakeCache.txt").exists():
        pytest.skip("only a build has both releases at hand")
    program = f"""
import ctypes
ctypes.CDLL({str(native.BUILD / "lib" / backend)!r})
ctypes.CDLL({str(native.BUILD / "lib/libquipc_runtime.so")!r}).quipc_nccl_id(ctypes.create_string_buffer(128))
print(open("/proc/self/maps").read())"""
    environment = {name: value for name, value in os.environ.items() if name != "QUIPC_CUDA"}
    loaded = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert "libnccl" in loaded
    assert not any(f"lib{name}{other}" in loaded for name in ("cudart", "cublasLt", "nvrtc"))
