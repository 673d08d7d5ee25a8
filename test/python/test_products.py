"""Layers that the compiler merges or chains still train as they were written."""

import torch
from torch import nn

import eager
import tiny_models as tiny


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.between, self.up = nn.Linear(24, 32), nn.Linear(32, 64), nn.Linear(24, 32)

    def forward(self, x):
        return self.between(self.gate(x).sigmoid() * self.up(x))


def test_merged_layers_keep_their_own_names_and_optimizer_state(device):
    model, batch = Gated(), tiny.samples()
    twin = eager.twin(model, device)
    optimizer, twin_optimizer = eager.adamw(model), eager.adamw(twin)
    trainer = eager.compile_step(model, tiny.class_loss, batch, device, optimizer)
    assert trainer.plan.devices[0].matmuls == 5
    assert trainer.plan.trainable == {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    for _ in range(3):
        trainer.step(batch)
        eager.step(twin, tiny.class_loss, batch, twin_optimizer)
    eager.assert_close(eager.snapshot(model, optimizer), eager.snapshot(twin, twin_optimizer))
    assert len({state["step"].data_ptr() for state in optimizer.state.values()}) == 6


def test_a_scaled_adapters_16_bit_weights_follow_steps_and_edits(device):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(24, 64).requires_grad_(False)
            self.down, self.up = nn.Linear(24, 4, bias=False), nn.Linear(4, 64, bias=False)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x)) * 3.3

    model, batch = Adapted(), tiny.samples(64)
    trainer = eager.compile_step(model, tiny.class_loss, batch, device, eager.sgd(model, 1.0), precision="bf16")
    for _ in range(2):
        trainer.verify(batch)
        trainer.step(batch)
    with torch.no_grad():
        model.up.weight.neg_()
    trainer.verify(batch)


def test_adapters_that_share_an_input_only_in_eval_mode_can_leave_it(device):
    class Adapters(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.dropout = nn.Linear(24, 16), nn.Dropout(0.5)
            self.pairs = nn.ModuleList(nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 64)) for _ in range(2))

        def forward(self, x):
            x = self.stem(x)
            return self.pairs[0](self.dropout(x)) * self.pairs[1](self.dropout(x))

    model, batch = Adapters().eval(), tiny.samples()
    trainer = eager.compile_step(model, tiny.class_loss, batch, device, precision="bf16")
    merged = trainer.plan.devices[0].matmuls
    trainer.verify(batch)
    model.train()
    assert not trainer.step(batch).skipped
    assert trainer.plan.devices[0].matmuls == merged + 3
    trainer.verify(batch)
