"""What `quipc finetune` does while it imports."""

import torch

from quipc._command import startup
from quipc._support.private import TorchDispatchMode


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
