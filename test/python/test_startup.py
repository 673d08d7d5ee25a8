"""What `quipc finetune` does while it imports."""

import resource

import torch

from quipc._command import startup
from quipc._support.private import TorchDispatchMode
from quipc._support.stack import on_roomy_stack


def test_waking_a_device_runs_to_its_end(device):
    """The command would hide a failure, and only start later."""
    names = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    with Listing():
        startup.wake(torch.device(device))
    assert (names.count("embedding"), names.count("median")) == (2, 2)


def test_deep_calls_on_a_roomy_stack_map_no_memory():
    """Elsewhere, some depths of these touch a fresh page in every call."""

    def descend(depth):
        return descend(depth - 1) if depth else [(lambda: None)() for _ in range(200)]

    def count_faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for depth in range(600):
            descend(depth)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert on_roomy_stack(count_faults)() < 100
