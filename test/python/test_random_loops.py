"""Random sequences of changes, steps, evaluations and checkpoints end as they do in eager PyTorch."""

import copy
import random
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
from twins import assert_same_loop, mlp

MOVES = 40


class World:
    """Each public method is a move."""

    def __init__(self, run, choices, folder):
        self.run, self.choices, self.folder = run, choices, folder
        self.settings = types.SimpleNamespace(weight=0.5, step=0, terms={"size": 0.1}, is_robust=False)
        self.teacher, self.target = mlp().to(run.device), torch.ones(3, device=run.device)
        self.model = mlp(nn.BatchNorm1d(8), nn.Identity()).to(run.device)
        self.model[0].bias = None  # its gradient would be rounding noise
        self.model.offset = nn.Buffer(torch.zeros(3, device=run.device))
        self.spare, self.hook, self.saved = nn.Softsign(), None, None
        self.shadow = [parameter.detach().clone() for parameter in self.model.parameters()]
        optimizer = eager.adamw(self.model) if choices.random() < 0.5 else eager.sgd(self.model, 0.02, momentum=0.9)
        run.start(self.model, self._loss, optimizer)

    def _loss(self, model, batch):
        settings, output = self.settings, model(batch[0]) + model.offset
        loss = (F.smooth_l1_loss if settings.is_robust else F.mse_loss)(output, batch[1] * self.target)
        loss = loss + settings.terms["size"] * output.abs().mean()
        with torch.no_grad():
            taught = self.teacher(batch[0])
        return loss + settings.weight * min(1, (settings.step + 1) / 5) * F.mse_loss(output, taught)

    def step(self):
        self.run.step()
        self.settings.step += 1
        self.shadow = [0.9 * s + 0.1 * p.data for s, p in zip(self.shadow, self.model.parameters(), strict=True)]

    def evaluate(self):
        self.run.evaluate()

    def anneal(self):
        self.settings.weight = self.choices.random()

    def rebind_terms(self):
        self.settings.terms = {"size": self.choices.random()}

    def switch_loss(self):
        self.settings.is_robust = not self.settings.is_robust

    def switch_mode(self):
        module = self.choices.choice([self.model, self.model[1]])
        module.train(not module.training)

    def switch_hook(self):
        if self.hook:
            self.hook = self.hook.remove()
        else:
            self.hook = self.model[-1].register_forward_hook(lambda module, inputs, output: output * 0.5)

    def swap_module(self):
        self.spare, self.model[2] = self.model[2], self.spare

    def rebind_teacher(self):
        self.teacher = copy.deepcopy(self.teacher)
        self.edit_teacher()

    def edit_teacher(self):
        self.teacher[0].weight.data.mul_(self.choices.uniform(0.5, 1.5))

    def rebind_tensor(self):
        self.target = self.target * self.choices.uniform(0.5, 1.5)

    def assign_buffer(self):
        self.model.offset = self.model.offset + self.choices.uniform(-0.5, 0.5)

    def clamp_through_data(self):
        for parameter in self.model.parameters():
            parameter.data.clamp_(-0.3, 0.9)

    def set_rate(self):
        self.run.optimizer.param_groups[0]["lr"] = self.choices.uniform(0, 0.02)

    def evaluate_average_by_assignment(self):
        backup = [parameter.data for parameter in self.model.parameters()]
        for values in (self.shadow, backup):
            for parameter, value in zip(self.model.parameters(), values, strict=True):
                parameter.data = value
            self.evaluate()

    def evaluate_average_by_copy(self):
        backup = [parameter.data.clone() for parameter in self.model.parameters()]
        for values in (self.shadow, backup):
            for parameter, value in zip(self.model.parameters(), values, strict=True):
                parameter.data.copy_(value)
            self.evaluate()

    def reload_optimizer(self):
        self.run.optimizer.load_state_dict(copy.deepcopy(self.run.optimizer.state_dict()))

    def save(self):
        self.saved = copy.deepcopy(
            (self.model.state_dict(), self.run.optimizer.state_dict(), self.teacher, self.target)
        )
        if self.run.trainer:
            self.run.trainer.save_checkpoint(self.folder)

    def load(self):
        if not self.saved:
            return
        weights, state, self.teacher, self.target = copy.deepcopy(self.saved)
        if self.run.trainer:
            self.run.trainer.load_checkpoint(self.folder)
        else:
            self.model.load_state_dict(weights)
            self.run.optimizer.load_state_dict(state)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_loop_ends_as_in_pytorch(device, seed, tmp_path):
    moves = [name for name in vars(World) if not name.startswith("_")]

    def loop(run):
        choices = random.Random(seed)
        world = World(run, choices, tmp_path)
        # Every move comes at least once, and about every third one is a step.
        sequence = moves + choices.choices(moves, k=MOVES - len(moves)) + ["step"] * (MOVES // 2)
        choices.shuffle(sequence)
        for move in [*sequence, "step"]:
            getattr(world, move)()

    assert_same_loop(loop, device, seed, tolerance=1e-3)
