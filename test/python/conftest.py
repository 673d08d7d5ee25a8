import os
import zlib

import pytest
import torch

pytest.register_assert_rewrite("eager", "attached")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def pytest_configure():
    # PyTorch lists the factories that `with torch.device` affects at its first use. Inside `from_pretrained`, which
    # replaces `torch.linspace`, that list would lack the real one for good.
    with torch.device("cpu"):
        torch.empty(0)
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        threads = max(1, len(os.sched_getaffinity(0)) // int(workers))
        torch.set_num_threads(threads)
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))  # for the CPU target


def pytest_collection_modifyitems(items):
    """`-m cuda` picks the tests that need a GPU, and `-m cpu` all the others."""
    for item in items:
        item.add_marker(needs_gpu if item.get_closest_marker("cuda") else pytest.mark.cpu)
        if item.get_closest_marker("exclusive") and "PYTEST_XDIST_WORKER" in os.environ:
            item.add_marker(pytest.mark.skip(reason="needs the GPU to itself: run `pytest -m exclusive`"))


@pytest.fixture(autouse=True)
def _repeatable(request, monkeypatch):
    """The CPU target runs each test's commands in an order of its own, over a poisoned arena."""
    torch.manual_seed(0)
    if "QUIPC_CPU_SHUFFLE" not in os.environ:
        monkeypatch.setenv("QUIPC_CPU_SHUFFLE", str(zlib.crc32(request.node.name.encode()) % 100_000 + 1))


@pytest.fixture
def buffers_alone(monkeypatch):
    """A GPU's budget leaves out code and graphs, beside which a tiny model would gain nothing by recomputing.

    As on the CPU, it uses the host's memory only if it is given a budget for that.
    """
    from quipc._training import api, budget

    counting, flags = api.target_flags, ["--count-overhead=false", "--host-budget=0"]
    monkeypatch.setattr(api, "target_flags", lambda *arguments: [*counting(*arguments), *flags])
    monkeypatch.setattr(budget, "pinnable_bytes", lambda: 0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """The name of a device, for `quipc.compile(devices=[device])` and `Tensor.to`."""
    return request.param


@pytest.fixture
def out(tmp_path):
    """A folder for `quipc finetune --out` that does not exist yet."""
    return tmp_path / "out"
