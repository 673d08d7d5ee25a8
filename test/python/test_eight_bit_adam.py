"""AdamW with 8-bit moments: quipc's own, bitsandbytes' and torchao's."""

import functools
import io

import pytest
import torch
from torch import nn

import eager
import quipc
import tiny_models as tiny
from quipc._optimizers import eight_bit


def make_model():
    """Its matrices end in half a block, have whole blocks, and are too small to quantize."""
    return nn.Sequential(nn.Linear(24, 176), nn.Tanh(), nn.Linear(176, 32), nn.Tanh(), nn.Linear(32, 64))


def hand_over(source, target):
    torch.save(source.state_dict(), file := io.BytesIO())
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def find_class(package):
    return quipc.AdamW8bit if package == "quipc" else pytest.importorskip(f"{package}.optim").AdamW8bit


@pytest.mark.parametrize("is_signed", [True, False])
def test_the_levels_are_bitsandbytes_and_each_value_gets_the_nearest(is_signed):
    levels = pytest.importorskip("bitsandbytes.functional").create_dynamic_map(signed=is_signed)
    torch.testing.assert_close(eight_bit.decode(torch.arange(256), is_signed=is_signed), levels, rtol=2e-6, atol=0)
    between = torch.cat([levels[:-1].lerp(levels[1:], weight) for weight in (0.0, 0.49, 0.51, 1.0)])
    values = torch.cat([between, torch.tensor([-1.0 if is_signed else 0.0])])
    nearest = (values[:, None] - levels).abs().argmin(1)
    assert torch.equal(eight_bit.encode(values, is_signed=is_signed).long(), nearest)


@pytest.mark.parametrize("package", ["quipc", "bitsandbytes", "torchao"])
def test_twenty_steps_under_a_schedule_follow_the_eager_class_and_resume(device, package, tmp_path):
    make_optimizer = functools.partial(find_class(package), lr=1e-2, eps=1e-5, weight_decay=0.1)
    models = [model := make_model().to(device), eager.twin(model, device), eager.twin(model, device)]
    optimizers = [make_optimizer(own.parameters()) for own in models[:2]]
    optimizers.append(torch.optim.AdamW(models[2].parameters(), **make_optimizer.keywords))
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30) for optimizer in optimizers]
    trainer, start = (
        eager.compile_step(model, tiny.class_loss, tiny.samples(), device, optimizers[0]),
        eager.snapshot(model),
    )

    def step_eagerly(index, batch):
        with torch.compiler.set_stance("force_eager"):
            eager.step(models[index], tiny.class_loss, batch, optimizers[index])

    def changes(own):
        return {name: weight - start[name] for name, weight in eager.snapshot(own).items()}

    for _ in range(20):
        trainer.step(batch := tiny.samples())
        step_eagerly(1, batch)
        step_eagerly(2, batch)
        for scheduler in schedulers:
            scheduler.step()
    # bitsandbytes does not always take the nearest code, and each other one is an error of the size of quantizing's.
    ours, theirs, exact = (torch.cat([change.flatten() for change in changes(own).values()]) for own in models)
    assert eager.relative_error(ours, theirs) < eager.relative_error(theirs, exact) / 2 < 0.01
    weights = sum(parameter.numel() for parameter in model.parameters())
    assert trainer.plan.devices[0].optimizer_bytes < 6 * weights

    trainer.save_checkpoint(tmp_path)
    resumed = make_model().to(device)
    other = eager.compile_step(resumed, tiny.class_loss, batch, device, make_optimizer(resumed.parameters()))
    other.load_checkpoint(tmp_path)
    models[1].load_state_dict(model.state_dict())
    hand_over(optimizers[0], optimizers[1])
    start = eager.snapshot(model)
    trainer.step(batch)
    other.step(batch)
    step_eagerly(1, batch)
    eager.assert_identical(eager.snapshot(resumed), eager.snapshot(model))
    eager.assert_close(changes(model), changes(models[1]))

    model.load_state_dict(models[1].state_dict())
    hand_over(optimizers[1], optimizers[0])
    trainer.step(batch)
    step_eagerly(1, batch)
    eager.assert_close(changes(model), changes(models[1]))
