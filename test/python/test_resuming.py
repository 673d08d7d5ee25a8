"""A run that is saved and loaded goes on as if it had never stopped."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import eager
import quipc
import tiny_models as tiny

STEPS, INTERRUPTION = 20, 7


class Run:
    """With dropout, a loss scale, and a schedule that changes the rate and a beta."""

    def __init__(self, device, seed, **options):
        torch.manual_seed(seed)
        self.model = tiny.SkippingMlp(2, dropout=0.2)
        self.optimizer = eager.adamw(self.model)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.01 * (1 + seed), total_steps=STEPS + 1)
        options = {"seed": seed, "deterministic": True, "precision": "fp16", "memory_budget": "1GiB", **options}
        self.trainer = eager.compile_step(
            self.model, tiny.class_loss, tiny.samples(), device, self.optimizer, **options
        )

    def train(self, steps):
        losses = []
        for step in steps:
            torch.manual_seed(step)
            inputs, labels = tiny.samples()
            losses.append(self.trainer.step((inputs * (torch.inf if step == 3 else 1), labels)).loss)
            self.scheduler.step()
        return losses

    def resume(self, folder):
        self.trainer.load_checkpoint(folder)
        self.scheduler.last_epoch = INTERRUPTION
        return self.train(range(INTERRUPTION, STEPS))

    def state(self):
        return {**eager.snapshot(self.model, self.optimizer), "scale": torch.tensor(self.trainer.loss_scale)}


def test_a_new_process_continues_bit_for_bit_and_so_do_other_stages(device, tmp_path):
    run, folder = Run(device, seed=0), tmp_path / "new folder" / "checkpoint"
    run.train(range(INTERRUPTION))
    run.trainer.save_checkpoint(folder)
    losses, expected = run.train(range(INTERRUPTION, STEPS)), run.state()
    assert expected["scale"] == 32768

    subprocess.run([sys.executable, __file__, device, folder], check=True)
    resumed_losses, resumed = torch.load(folder / "resumed.pt")
    assert resumed_losses == losses
    eager.assert_identical(resumed, expected)

    assert run.resume(folder) == losses
    eager.assert_identical(run.state(), expected)

    staged = Run(device, seed=2, stages=2)
    assert staged.resume(folder) == pytest.approx(losses, rel=2**-9)
    eager.assert_close(staged.state(), expected, 2**-6)


def test_what_does_not_fit_is_refused_and_changes_nothing(tmp_path):
    def build(width=4, **options):
        model = torch.nn.Linear(4, width)
        optimizer = eager.sgd(model, momentum=0.9, **options)
        return model, optimizer, eager.compile_step(model, lambda m, x: m(x).square().sum(), batch, "cpu", optimizer)

    batch = torch.ones(2, 4)
    model, optimizer, trainer = build(dampening=0.5, lr=torch.tensor(0.125))
    rate = optimizer.param_groups[0]["lr"]
    trainer._save_checkpoint(tmp_path / "fresh", {"position": 3})
    trainer.step(batch)
    stepped = eager.snapshot(model, optimizer)
    build(width=5)[2].save_checkpoint(tmp_path / "wider")
    build(maximize=True)[2].save_checkpoint(tmp_path / "ascending")
    for name, message in (
        ("missing", "missing"),
        ("wider", "weight|bias"),
        ("ascending", "maximize of parameter group 0"),
    ):
        with pytest.raises(quipc.Error, match=message):
            trainer.load_checkpoint(tmp_path / name)
    eager.assert_identical(eager.snapshot(model, optimizer), stepped)

    rate.fill_(1.0)
    assert trainer._load_checkpoint(tmp_path / "fresh") == {"position": 3}
    assert optimizer.param_groups[0]["lr"] is rate
    assert not optimizer.state
    trainer.step(batch)
    eager.assert_identical(eager.snapshot(model, optimizer), stepped)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.head = nn.Linear(24, 64).requires_grad_(False), nn.Linear(64, 64)
        self.table, self.temperature = nn.Buffer(torch.randn(2000)), nn.Buffer(torch.ones(()))
        self.angles = nn.Buffer(torch.arange(1.0, 65).log(), persistent=False)
        self.unread = nn.Buffer(torch.zeros(2000))

    def forward(self, x):
        return self.head(self.base(x) * self.angles.cos() + self.table.mean()) / self.temperature


def nudge(tensor):
    """One bit, in the middle."""
    tensor.data.view(-1).view(torch.int32)[tensor.numel() // 2 + 1] ^= 1


def test_a_checkpoint_knows_every_bit_of_what_is_frozen(device, tmp_path):
    original, batch = nn.ModuleList([Adapted(), nn.Linear(24, 24).requires_grad_(False)]).to(device), tiny.samples()

    def build(edit=lambda model, teacher: None, **options):
        model, teacher = copy.deepcopy(original)
        edit(model, teacher)

        def loss_fn(model, batch):
            scale = torch.tensor([float(len(batch[0]))], device=batch[0].device)
            return tiny.class_loss(model, (teacher(batch[0]) * scale.sign(), batch[1]))

        return model, eager.compile_step(model, loss_fn, batch, device, **options)

    _, first = build()
    first.step(batch)
    first.save_checkpoint(tmp_path)
    for edit, message in [
        (lambda model, _: nudge(model.base.weight), "frozen 'base.weight' has other values"),
        (lambda model, _: nudge(model.table), "frozen 'table' has other values"),
        (lambda model, _: model.temperature.add_(1e-7), "frozen 'temperature' has other values"),
        (lambda model, _: model.angles.mul_(1.001), "frozen 'angles' has other values"),
        (lambda _, teacher: nudge(teacher.weight), r"frozen F32\[24, 24\] outside the model"),
    ]:
        model, trainer = build(edit)
        if "outside" in message:  # the trainer may then have more tensors than the checkpoint
            trainer.evaluate(batch)
        before = eager.snapshot(model)
        with pytest.raises(quipc.Error, match=message):
            trainer.load_checkpoint(tmp_path)
        eager.assert_identical(eager.snapshot(model), before)

    # Another device may round a computed table differently, and another batch has other constants.
    _, trainer = build(lambda model, _: nudge(model.angles))
    trainer.step(tiny.samples(5))
    trainer.load_checkpoint(tmp_path)
    assert trainer.step(batch).loss == pytest.approx(first.step(batch).loss, rel=1e-6)


def test_a_checkpoint_holds_what_the_loop_has_edited(device, tmp_path):
    original, batch = Adapted(), tiny.samples()
    model, other = (eager.twin(original, device) for _ in range(2))
    first, second = (eager.compile_step(m, tiny.class_loss, batch, device, precision="bf16") for m in (model, other))
    first.save_checkpoint(tmp_path / "start")
    model.temperature = model.temperature / 2
    first.step(batch)
    first.load_checkpoint(tmp_path / "start")
    eager.assert_identical(eager.snapshot(model), eager.snapshot(original))

    for tensor in (model.temperature, model.table, model.unread, model.base.bias):
        tensor.data.add_(1)
    first.step(batch)
    first.save_checkpoint(tmp_path / "edited")
    stored = safetensors.torch.load_file(tmp_path / "edited/weights.safetensors")
    assert stored.keys() == {"head.weight", "head.bias", "temperature", "table", "unread", "base.bias"}
    second.load_checkpoint(tmp_path / "edited")
    eager.assert_identical(eager.snapshot(other), eager.snapshot(model))
    assert second.step(batch).loss == pytest.approx(first.step(batch).loss, rel=1e-6)
    second.save_checkpoint(tmp_path / "again")
    assert safetensors.torch.load_file(tmp_path / "again/weights.safetensors").keys() == stored.keys()


if __name__ == "__main__":
    second = Run(sys.argv[1], seed=1)
    torch.save((second.resume(sys.argv[2]), second.state()), Path(sys.argv[2]) / "resumed.pt")
