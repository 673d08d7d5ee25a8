"""The update inside the step follows PyTorch's optimizers, state and settings."""

import copy
import functools

import pytest
import torch
from torch.optim import SGD, Adam, AdamW

import eager
import quipc
import tiny_models as tiny

OPTIMIZERS = {
    "sgd": functools.partial(SGD, lr=0.1),
    "sgd-decay-maximize": functools.partial(SGD, lr=0.01, weight_decay=0.1, maximize=True),
    "sgd-dampened-momentum": functools.partial(SGD, lr=0.1, momentum=0.9, dampening=0.3),
    "sgd-nesterov": functools.partial(SGD, lr=0.05, momentum=0.8, nesterov=True, weight_decay=0.01),
    "adam": functools.partial(Adam, lr=1e-2, eps=1e-5, weight_decay=0.01),
    "adam-decoupled-maximize": functools.partial(
        Adam, lr=1e-3, eps=1e-5, weight_decay=0.1, decoupled_weight_decay=True, maximize=True
    ),
    "adamw": functools.partial(AdamW, lr=1e-2, eps=1e-5, betas=(0.8, 0.95), weight_decay=0.1),
    "adamw-amsgrad": functools.partial(AdamW, lr=1e-2, eps=1e-5, betas=(0.9, 0.5), amsgrad=True),
}
STATEFUL = ["sgd-dampened-momentum", "adamw"]


class Pair:
    """An MLP trained by quipc, and its twin trained by PyTorch."""

    def __init__(self, device, make_optimizer):
        self.device = device
        self.model = tiny.mlp().to(device)
        self.twin = eager.twin(self.model, device)
        self.optimizer, self.twin_optimizer = make_optimizer(self.model), make_optimizer(self.twin)
        self.both = [(self.model, self.optimizer), (self.twin, self.twin_optimizer)]

    def compile(self, **options):
        self.trainer = eager.compile_step(
            self.model, tiny.class_loss, tiny.samples(), self.device, self.optimizer, **options
        )
        return self

    def step_eagerly(self):
        batch = tiny.samples()
        for model, optimizer in self.both:
            eager.step(model, tiny.class_loss, batch, optimizer)

    def step(self, count=1):
        for _ in range(count):
            batch = tiny.samples()
            loss = self.trainer.step(batch).loss
            eager.assert_close(loss, eager.step(self.twin, tiny.class_loss, batch, self.twin_optimizer))
            eager.assert_close(*(eager.snapshot(*side) for side in self.both))

    def set(self, group, **settings):
        for _, optimizer in self.both:
            optimizer.param_groups[group].update(settings)


def named(name):
    return lambda model: OPTIMIZERS[name](model.parameters())


def two_groups(model):
    matrices, vectors = ([p for p in model.parameters() if p.dim() == rank] for rank in (2, 1))
    return AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0, "lr": 3e-3}], lr=1e-2, eps=1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_moments_and_step_counts_match_after_each_of_twenty_steps(device, name):
    Pair(device, named(name)).compile().step(20)


def test_no_hyperparameter_is_baked_in(device):
    pair = Pair(device, two_groups).compile()
    pair.step()
    before = eager.snapshot(pair.model)
    pair.set(0, lr=0.0)
    pair.set(1, lr=0.0)
    pair.step()
    eager.assert_identical(eager.snapshot(pair.model), before)
    for settings in ({"lr": 1e-3}, {"weight_decay": 5.0}, {"betas": (0.5, 0.7)}, {"eps": 1e-2}, {"weight_decay": 0}):
        for group in (0, 1):
            pair.set(group, **settings)
            pair.step()


def test_sgd_follows_its_momentum_dampening_and_decay(device):
    pair = Pair(device, named("sgd-dampened-momentum")).compile()
    for settings in ({}, {"momentum": 0.5}, {"dampening": 0.7}, {"weight_decay": 0.2}):
        pair.set(0, **settings)
        pair.step(2)


def test_a_tensor_learning_rate_is_read_each_step(device):
    pair = Pair(device, lambda model: eager.adamw(model, torch.tensor(1e-2), foreach=False)).compile()
    for _ in range(3):
        pair.step()
        for _, optimizer in pair.both:
            optimizer.param_groups[0]["lr"].mul_(0.3)


@pytest.mark.parametrize("name", STATEFUL)
def test_existing_state_is_adopted(device, name):
    pair = Pair(device, named(name))
    for _ in range(3):
        pair.step_eagerly()
    pair.compile().step(3)
    pair.step_eagerly()
    pair.step(2)


@pytest.mark.parametrize("name", STATEFUL)
def test_parameters_of_one_group_keep_their_own_step_counts(device, name):
    pair = Pair(device, named(name))
    for trainable in (False, False, True):
        for model, _ in pair.both:
            model[0].requires_grad_(trainable)
        if not trainable:
            pair.step_eagerly()
    pair.compile().step(2)
    pair.set(0, lr=1e-3)
    pair.step(2)


@pytest.mark.parametrize("name", STATEFUL)
def test_loading_or_clearing_the_optimizers_state_is_seen(device, name):
    pair = Pair(device, named(name)).compile()
    pair.step(2)
    saved = copy.deepcopy(pair.optimizer.state_dict())
    pair.set(0, lr=1e-3)
    pair.step(2)
    for _, optimizer in pair.both:
        optimizer.load_state_dict(copy.deepcopy(saved))
    pair.step(2)
    for _, optimizer in pair.both:
        optimizer.state.clear()
    pair.step(2)


@pytest.mark.parametrize("limit", [0.05, 100.0])
def test_clipping_uses_the_norm_of_all_gradients(device, limit):
    def all_but_the_first_layer(model):
        return SGD(model[1:].parameters(), lr=1.0)

    pair = Pair(device, all_but_the_first_layer).compile(clip_grad_norm=limit)
    batch = tiny.samples()
    eager.loss_of(pair.twin, tiny.class_loss, batch).backward()
    eager.assert_close(pair.trainer.gradients(batch), {name: p.grad for name, p in pair.twin.named_parameters()})
    norm = torch.nn.utils.clip_grad_norm_(pair.twin.parameters(), limit)
    pair.twin_optimizer.step()
    assert 0.05 < norm < 100
    eager.assert_close(pair.trainer.step(batch).grad_norm, norm)
    eager.assert_close(eager.snapshot(pair.model), eager.snapshot(pair.twin))


@pytest.mark.parametrize("name", STATEFUL)
def test_a_nonfinite_step_is_skipped_whole_and_reported(device, name):
    pair = Pair(device, named(name)).compile()
    poisoned = tiny.samples()
    poisoned[0][3, 5] = torch.inf
    assert pair.trainer.step(poisoned).skipped
    pair.step(2)
    before = eager.snapshot(pair.model, pair.optimizer)
    assert pair.trainer.step(poisoned).skipped
    eager.assert_identical(eager.snapshot(pair.model, pair.optimizer), before)
    pair.step(2)


def test_without_skip_nonfinite_the_update_is_applied_as_in_pytorch(device):
    pair = Pair(device, named("adamw")).compile(skip_nonfinite=False)
    pair.step(2)
    poisoned = tiny.samples()
    poisoned[0][3, 5] = torch.inf
    assert not pair.trainer.step(poisoned).skipped
    assert pair.model[0].weight.isnan().any()


def test_updates_too_small_for_a_bf16_parameter_add_up_in_its_master_copy(device):
    model = torch.nn.ParameterList([torch.ones(8, dtype=torch.bfloat16)])
    batch = torch.ones(8, dtype=torch.bfloat16)
    trainer = eager.compile_step(model, lambda m, x: (m[0] * x).sum(), batch, device, eager.sgd(model, 2**-12), "bf16")
    for index in range(64):
        trainer.step(batch)
        if index % 4 == 0:
            trainer.refresh()
    assert model[0].dtype == torch.bfloat16
    assert model[0].tolist() == [1 - 2**-6] * 8


def test_changes_to_what_was_compiled_in_are_errors():
    pair = Pair("cpu", lambda model: SGD(model[1:].parameters(), lr=0.1)).compile()
    before, group = eager.snapshot(pair.model), pair.optimizer.param_groups[0]
    for change, message in [
        ({"nesterov": True}, "nesterov of parameter group 0 changed"),
        ({"maximize": True}, "maximize of parameter group 0 changed"),
        ({"momentum": 0.9}, "momentum of parameter group 0 changed from 0"),
        ({"lr": float("nan")}, "lr of parameter group 0 is nan"),
        ({"params": group["params"][1:]}, "tensors of parameter group 0 changed"),
    ]:
        original = dict(group)
        group.update(change)
        with pytest.raises(quipc.Error, match=message):
            pair.trainer.step(tiny.samples())
        group.update(original)
    pair.optimizer.add_param_group({"params": pair.model[0].parameters()})
    with pytest.raises(quipc.Error, match="parameter groups were added"):
        pair.trainer.step(tiny.samples())
    pair.optimizer.param_groups.pop()
    eager.assert_identical(eager.snapshot(pair.model), before)
    pair.step()


def test_optimizers_that_cannot_be_followed_are_refused():
    class Lookahead(Adam):
        def step(self, closure=None):
            return super().step(closure)

    model = tiny.mlp()
    hooked = eager.sgd(model)
    hooked.register_step_post_hook(lambda *arguments: None)
    for optimizer, message in [
        (torch.optim.RMSprop(model.parameters()), "RMSprop is not supported"),
        (Lookahead(model.parameters()), "Lookahead is not supported"),
        (hooked, r"hook <lambda> \(.*test_optimizers.py:\d+\) on the optimizer"),
        (eager.sgd(tiny.mlp()), r"shape \[64, 24\], is not a parameter of the model"),
        (eager.sgd(tiny.mlp().requires_grad_(False)), "nothing to train"),
    ]:
        with pytest.raises(quipc.CompileError, match=message):
            eager.compile_step(model, tiny.class_loss, tiny.samples(), "cpu", optimizer)
