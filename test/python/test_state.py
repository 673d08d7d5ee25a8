"""The module is always current, and nothing but a step changes it."""

import copy
import gc
import random

import pytest
import torch
from torch import nn

import eager
import quipc
import tiny_models as tiny


class Tracker(nn.Module):
    """Has a buffer that training writes, a frozen layer, and dropout."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.frozen = nn.Linear(24, 24).requires_grad_(False)
        self.body = tiny.mlp(dropout)
        self.mean = nn.Buffer(torch.zeros(24))

    def forward(self, x):
        if self.training:
            self.mean.mul_(0.9).add_(0.1 * x.mean(0))
        return self.body(self.frozen(x - self.mean))


def test_buffers_follow_the_steps_and_frozen_tensors_stay_identical(device):
    model = Tracker()
    twin, frozen = eager.twin(model, device), eager.snapshot(model.frozen)
    twin_optimizer = eager.sgd(twin)
    trainer = eager.compile_step(model, tiny.class_loss, tiny.samples(), device)
    for batch in [tiny.samples() for _ in range(3)]:
        trainer.step(batch)
        eager.step(twin, tiny.class_loss, batch, twin_optimizer)
        eager.assert_close(eager.snapshot(model), eager.snapshot(twin))
    eager.assert_identical(eager.snapshot(model.frozen), frozen)
    assert trainer.plan.trainable == {name: tuple(p.shape) for name, p in model.body.named_parameters("body")}


def test_compiling_verifying_and_evaluating_change_no_state(device):
    model, batch = Tracker(dropout=0.5).to(device), tiny.samples()
    model.frozen.eval()
    optimizer = eager.adamw(model)
    eager.step(model, tiny.class_loss, batch, optimizer)
    twin, twin_optimizer = copy.deepcopy((model, optimizer))

    def state():
        generators = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if device == "cuda" else [])]
        return {
            **eager.snapshot(model, optimizer),
            **{f"{name}.grad": p.grad.clone() for name, p in model.named_parameters() if p.grad is not None},
            "generators": torch.cat(generators),
            "python's generator": torch.tensor(random.getstate()[1]),
            "modes": torch.tensor([module.training for module in model.modules()]),
        }

    before = state()
    trainer = eager.compile_step(model, tiny.class_loss, batch, device, optimizer, deterministic=True)
    eager.assert_identical(state(), before)
    for action in (trainer.verify, trainer.gradients, trainer.evaluate):
        action(batch)
        eager.assert_identical(state(), before)
    # The random counter is not visible, but the next mask shows it.
    untouched = eager.compile_step(twin, tiny.class_loss, batch, device, twin_optimizer, deterministic=True)
    eager.assert_close(trainer.step(batch).loss, untouched.step(batch).loss, 1e-6)


def test_a_failed_compile_leaves_the_model_and_optimizer_untouched(device):
    model, batch = tiny.mlp(), tiny.samples()
    optimizer = eager.adamw(model)
    eager.step(model, tiny.class_loss, batch, optimizer)
    before, addresses = eager.snapshot(model, optimizer), [p.data_ptr() for p in model.parameters()]
    with pytest.raises(quipc.CompileError) as error:
        eager.compile_step(
            model, lambda m, b: torch.linalg.svdvals(m(b[0])).polygamma(2).sum(), batch, device, optimizer
        )
    for part in ("svdvals", "polygamma", "test_state.py"):
        assert part in str(error.value)
    eager.assert_identical(eager.snapshot(model, optimizer), before)
    assert [p.data_ptr() for p in model.parameters()] == addresses


def test_no_16_bit_copy_of_a_weight_goes_stale(device):
    model, batch = Tracker(), tiny.samples()
    optimizer = eager.sgd(model, 3.0)
    trainer = eager.compile_step(model, tiny.class_loss, batch, device, optimizer, "bf16")
    losses = [trainer.step(batch).loss]
    optimizer.param_groups[0]["lr"] = 0.0

    def assert_next_loss_is_current():
        expected = eager.loss_of(eager.twin(model, device), tiny.class_loss, batch, "bf16").item()
        assert eager.relative_error(losses[-1], expected) > 0.03, "a stale copy would not show"
        losses.append(trainer.step(batch).loss)
        eager.assert_close(losses[-1], expected, 2**-8)

    assert_next_loss_is_current()
    model.load_state_dict({name: 4 * value for name, value in Tracker().state_dict().items()})
    assert_next_loss_is_current()
    with torch.no_grad():
        model.frozen.weight.zero_()
        model.frozen.bias.mul_(20).neg_()
    assert_next_loss_is_current()
    model.body[6].weight.data.mul_(3)
    assert_next_loss_is_current()
    model.body[6].weight.data = model.body[6].weight.data / 9
    assert_next_loss_is_current()


def test_replaced_and_swapped_tensors_are_taken_up(device):
    model, batch = Tracker(), tiny.samples()
    trainer = eager.compile_step(model, tiny.class_loss, batch, device)
    model.frozen.weight = nn.Parameter(torch.randn(24, 24, device=device).T, requires_grad=False)
    model.mean = torch.randn(24, device=device)
    first, second = model.body[4].weight, model.body[6].weight
    first.data, second.data = second.data, first.data
    twin = eager.twin(model, device)
    trainer.step(batch)
    eager.step(twin, tiny.class_loss, batch, eager.sgd(twin))
    eager.assert_close(eager.snapshot(model), eager.snapshot(twin))


def test_changes_to_the_models_structure_are_followed_or_are_errors():
    model, batch = Tracker(), tiny.samples()
    trainer = eager.compile_step(model, tiny.class_loss, batch, "cpu")
    for owner, attribute, value, message in [
        (model.frozen.bias, "requires_grad", True, None),
        (model.body[0].bias, "requires_grad", False, None),
        (model.body[0], "bias", nn.Parameter(torch.zeros(64)), "is not a parameter of the model"),
        (model.body[0].bias, "data", torch.zeros(3), "in body.0: the loss could not be exported"),
        (model, "frozen", nn.Tanh(), None),
    ]:
        original = getattr(owner, attribute)
        setattr(owner, attribute, value)
        if message:
            with pytest.raises(quipc.Error, match=message):
                trainer.step(batch)
        else:
            eager.assert_close(
                trainer.gradients(batch), eager.gradients(eager.twin(model, "cpu"), tiny.class_loss, batch)[1]
            )
        setattr(owner, attribute, original)
    trainer.verify(batch)


def test_each_result_stays_its_own_steps(device):
    model = nn.ParameterList([torch.ones(1)])
    trainer = eager.compile_step(model, lambda m, x: (m[0] * x).sum(), torch.ones(1), device, eager.sgd(model, 0.0))
    results = [trainer.step(torch.tensor([index + 1.0])) for index in range(100)]
    del trainer
    gc.collect()
    assert [(result.loss, result.grad_norm) for result in results] == [(n, n) for n in range(1, 101)]


@pytest.mark.parametrize("place", ["host", "device"])
def test_the_batch_may_be_overwritten_as_soon_as_step_returns(device, place):
    inputs, labels = torch.randn(1000, 16, 24), torch.randint(64, (1000, 16))

    def train(synchronous):
        torch.manual_seed(1)
        model = tiny.mlp()
        batch = eager.to_device(tiny.samples(), device if place == "device" else "cpu")
        if (device, place) == ("cuda", "host"):
            batch = batch[0].pin_memory(), batch[1]
        trainer = eager.compile_step(model, tiny.class_loss, batch, device, deterministic=True)
        for x, y in zip(inputs.to(batch[0].device), labels.to(batch[0].device), strict=True):
            if synchronous:
                assert not trainer.step((x, y)).skipped
            else:
                trainer.step((batch[0].copy_(x), batch[1].copy_(y)))
                batch[0].fill_(torch.nan)
        return eager.snapshot(model)

    eager.assert_identical(train(synchronous=False), train(synchronous=True))


def test_evaluating_and_destroying_another_trainer_leave_training_as_it_was(device):
    batches = [tiny.samples() for _ in range(4)]

    def train(interrupted):
        torch.manual_seed(1)
        model = Tracker(dropout=0.2)
        optimizer = eager.adamw(model)
        trainer = eager.compile_step(model, tiny.class_loss, batches[0], device, optimizer, "bf16", deterministic=True)
        for index, batch in enumerate(batches):
            trainer.step(batch)
            if interrupted and index == 1:
                trainer.evaluate(batch)
                eager.compile_step(tiny.mlp(), tiny.class_loss, batch, device, precision="bf16").step(batch)
                gc.collect()
        return eager.snapshot(model, optimizer)

    eager.assert_identical(train(interrupted=True), train(interrupted=False))


def test_two_trainers_can_share_a_model_and_its_optimizer(device):
    model = Tracker()
    twin = eager.twin(model, device)
    optimizer, twin_optimizer = eager.adamw(model), eager.adamw(twin)
    trainers = {
        rows: eager.compile_step(model, tiny.class_loss, tiny.samples(rows), device, optimizer) for rows in (4, 9)
    }
    for rows in (4, 9, 9, 4, 4, 9):
        batch = tiny.samples(rows)
        trainers[rows].step(batch)
        eager.step(twin, tiny.class_loss, batch, twin_optimizer)
    del trainers
    gc.collect()
    eager.assert_close(eager.snapshot(model, optimizer), eager.snapshot(twin, twin_optimizer))


def test_a_teacher_that_another_trainer_updates_is_read_afresh(device):
    teacher, student, batch = tiny.mlp(), tiny.mlp(), tiny.samples()
    teaching = eager.compile_step(teacher, tiny.class_loss, batch, device, eager.sgd(teacher, 3.0))

    def loss_fn(model, x):
        with torch.no_grad():
            target = teacher(x)
        return (model(x) - target).float().square().mean()

    learning = eager.compile_step(student.to(device), loss_fn, batch[0], device, eager.sgd(student, 0.0), "bf16")
    before = learning.step(batch[0]).loss
    teaching.step(batch)
    after = learning.step(batch[0]).loss
    eager.assert_close(after, eager.loss_of(student, loss_fn, batch[0], "bf16"), 2**-8)
    assert eager.relative_error(before, after) > 0.1


@pytest.mark.parametrize("cause", ["unused", "detached", "no_grad"])
def test_a_tensor_with_no_path_to_the_loss_is_an_error_unless_allowed(device, cause):
    def loss_fn(model, x):
        with torch.set_grad_enabled(cause != "no_grad"):
            hidden = x if cause == "unused" else model["lost"](x)
        return model["head"](hidden.detach() if cause == "detached" else hidden).square().mean()

    model, batch = nn.ModuleDict({"lost": nn.Linear(4, 4), "head": nn.Linear(4, 3)}), torch.randn(5, 4)
    optimizer = eager.adamw(model, weight_decay=0.5)
    with pytest.raises(quipc.CompileError, match=r"lost\.weight"):
        eager.compile_step(model, loss_fn, batch, device, optimizer)
    trainer = eager.compile_step(model, loss_fn, batch, device, optimizer, allow_unused=True)
    assert list(trainer.verify(batch).gradients) == ["head.weight", "head.bias"]
    before = eager.snapshot(model["lost"])
    trainer.step(batch)
    eager.assert_identical(eager.snapshot(model["lost"], optimizer), before)


def test_a_frozen_language_model_teaches_from_outside_the_model(device):
    teacher, student, batch = tiny.llama(num_hidden_layers=1).bfloat16().eval(), tiny.bigram(), tiny.tokens(4, 8)

    def loss_fn(model, batch):
        with torch.no_grad():
            targets = teacher(input_ids=batch["input_ids"], use_cache=False).logits.float().mul(20).softmax(-1)
        return nn.functional.cross_entropy(model(batch["input_ids"]).flatten(0, 1), targets.flatten(0, 1))

    before = eager.snapshot(teacher)
    trainer = eager.compile_step(student, loss_fn, batch, device, precision="bf16", micro_batches=2)
    assert trainer.plan.trainable.keys() == dict(student.named_parameters()).keys()
    trainer.verify(batch)
    trainer.step(batch)
    eager.assert_identical(eager.snapshot(teacher), before)
    assert all(parameter.is_cpu for parameter in teacher.parameters())
    teacher.load_state_dict(tiny.llama(num_hidden_layers=1).state_dict())
    trainer.verify(batch)
