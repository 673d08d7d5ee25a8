"""The plain PyTorch loop that the tests compare with. It shares no code with `Trainer.verify`."""

import copy
import os

import pytest
import torch
from torch.utils import _pytree as pytree

import quipc

FP32_TOLERANCE = 1e-4
AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_IS_HOPPER = (
    torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) and "QUIPC_GPU" not in os.environ
)
ON_HOPPER = [pytest.mark.cuda, pytest.mark.skipif(not _IS_HOPPER, reason="needs an sm_90 GPU, and its own plans")]


def to_device(batch, device):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch)


def sgd(model, lr=0.1, **options):
    return torch.optim.SGD(model.parameters(), lr=lr, **options)


def adamw(model, lr=1e-2, **options):
    # A large eps keeps Adam from hiding a wrong scale, and from turning rounding noise into steps.
    return torch.optim.AdamW(model.parameters(), lr=lr, eps=1e-5, **options)


def devices(device, stages):
    """Several stages take turns on as many GPUs as there are."""
    if device != "cuda" or stages == 1:
        return [device] * stages
    return [f"cuda:{stage % torch.cuda.device_count()}" for stage in range(stages)]


def compile_step(model, loss_fn, batch, device, optimizer=None, precision="fp32", stages=1, **options):
    optimizer, chosen = optimizer or sgd(model), devices(device, stages)
    return quipc.compile(model, loss_fn, batch, optimizer, devices=chosen, precision=precision, **options)


def kernels_of_step(trainer, batch):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        trainer.step(batch)
        torch.cuda.synchronize()
    return [event.key for event in profile.key_averages()]


def twin(model, device):
    return copy.deepcopy(model).to(device)


def loss_of(model, loss_fn, batch, precision="fp32"):
    device = next(model.parameters()).device
    with torch.autocast(device.type, AUTOCAST_DTYPES.get(precision), enabled=precision in AUTOCAST_DTYPES):
        return loss_fn(model, to_device(batch, device))


def gradients(model, loss_fn, batch, precision="fp32"):
    """Returns the loss too."""
    loss = loss_of(model, loss_fn, batch, precision)
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    values = torch.autograd.grad(loss, list(trainable.values()), allow_unused=True)
    return loss.item(), {name: value for name, value in zip(trainable, values, strict=True) if value is not None}


def step(model, loss_fn, batch, optimizer, precision="fp32"):
    optimizer.zero_grad()
    loss = loss_of(model, loss_fn, batch, precision)
    loss.backward()
    optimizer.step()
    return loss.item()


def snapshot(model, optimizer=None):
    """Copies of every tensor of the model and of the optimizer's state."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    for name, parameter in model.named_parameters() if optimizer else ():
        tensors |= {f"{name}:{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    return {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}


def relative_error(actual, expected):
    actual, expected = (torch.as_tensor(t, dtype=torch.float64).detach().cpu() for t in (actual, expected))
    assert actual.shape == expected.shape
    distance = (actual - expected).norm()
    return 0.0 if distance == 0 else float(distance / expected.norm())


def assert_close(actual, expected, tolerance=FP32_TOLERANCE):
    if not isinstance(expected, dict):
        actual, expected = {"value": actual}, {"value": expected}
    assert expected
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert not {name: error for name, error in errors.items() if not error <= tolerance}


def assert_within_twice(actual, autocast, exact):
    """Each tensor's error is at most twice that of PyTorch's autocast."""
    assert exact
    assert actual.keys() == exact.keys()
    errors = {name: [relative_error(tensors[name], exact[name]) for tensors in (actual, autocast)] for name in exact}
    assert not {name: (ours, theirs) for name, (ours, theirs) in errors.items() if not ours <= 2 * theirs}


def assert_identical(actual, expected):
    assert expected
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name].cpu(), expected[name].cpu())] == []
