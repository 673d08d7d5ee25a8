"""The update inside the step follows PyTorch's optimizers, state and settings."""

import copy
import functools
import io

import pytest
import torch
from torch.optim import SGD, Adam, AdamW
from torch.optim.optimizer import register_optimizer_step_post_hook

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


def test_changes_to_what_was_compiled_in_compile_again():
    pair = Pair("cpu", lambda model: SGD(model[1:].parameters(), lr=0.1)).compile()
    for change in ({"momentum": 0.9}, {"nesterov": True}, {"maximize": True}):
        pair.set(0, **change)
        pair.step(2)
    before = eager.snapshot(pair.model)
    pair.set(0, lr=float("nan"))
    with pytest.raises(quipc.Error, match="lr of parameter group 0 is nan"):
        pair.trainer.step(tiny.samples())
    eager.assert_identical(eager.snapshot(pair.model), before)
    pair.set(0, lr=0.01)
    for model, optimizer in pair.both:
        model.zero_grad()
        optimizer.add_param_group({"params": model[0].parameters()})
    pair.step()


def test_optimizers_that_cannot_be_followed_are_refused():
    model = tiny.mlp()
    hooked = eager.sgd(model)
    hooked.register_step_post_hook(lambda *arguments: None)
    for optimizer, message in [
        (hooked, r"hook <lambda> \(.*test_optimizers.py:\d+\) on the optimizer"),
        (eager.sgd(tiny.mlp()), r"shape \[64, 24\], is not a parameter of the model"),
        (eager.sgd(tiny.mlp().requires_grad_(False)), "nothing to train"),
    ]:
        with pytest.raises(quipc.CompileError, match=message):
            eager.compile_step(model, tiny.class_loss, tiny.samples(), "cpu", optimizer)


def test_resetting_one_layers_state_is_followed_and_checkpoints_cross_it(device, tmp_path):
    pair, saved = Pair(device, named("adamw")).compile(), {}

    def save(name):
        pair.trainer.save_checkpoint(tmp_path / name)
        saved[name] = copy.deepcopy([owner.state_dict() for owner in pair.both[1]])

    pair.step(3)
    save("together")
    for model, optimizer in pair.both:
        for value in optimizer.state[model[4].weight].values():
            value.zero_()
        optimizer.state[model[0].weight]["step"].data.zero_()
    pair.set(0, lr=3e-3)
    save("apart")
    pair.step(2)
    for name in ("together", "apart"):
        pair.trainer.load_checkpoint(tmp_path / name)
        for owner, state in zip(pair.both[1], saved[name], strict=True):
            owner.load_state_dict(state)
        pair.step(2)
        pair.compile()  # with the step counts as they now are


def test_python_code_that_joins_the_optimizers_step_later_is_refused(tmp_path, monkeypatch):
    pair = Pair("cpu", named("adamw")).compile()
    optimizer = pair.optimizer
    torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1.0)  # whose wrapper of step() is harmless
    pair.step()
    before, inner = eager.snapshot(pair.model, optimizer), optimizer.step
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda *_: None):
            with pytest.raises(quipc.Error, match="hook <lambda>"):
                pair.trainer.step(tiny.samples())
            pair.trainer.save_checkpoint(tmp_path)
    for owner, step in [
        (optimizer, lambda: inner()),
        (optimizer, functools.wraps(inner)(lambda: inner())),
        (optimizer, pair.twin_optimizer.step),
        (AdamW, functools.wraps(AdamW.step)(lambda self: None)),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, "step", step)
            with pytest.raises(quipc.Error, match="step was replaced"):
                pair.trainer.step(tiny.samples())
    eager.assert_identical(eager.snapshot(pair.model, optimizer), before)
    pair.step()


@pytest.mark.parametrize("stages", [1, 2])
def test_edits_of_the_state_are_followed_and_replaced_state_is_left_alone(device, stages):
    def tied(model):
        model[6].weight = model[4].weight
        return eager.adamw(model)

    pair = Pair(device, tied).compile(stages=stages, placement={"6": stages - 1})
    pair.step(2)
    for model, optimizer in pair.both:
        optimizer.state[model[4].weight]["exp_avg"].data.mul_(-9)
        optimizer.state[model[0].weight]["exp_avg"].data = torch.ones_like(model[0].weight)
    pair.step(2)
    kept = [optimizer.state_dict() for _, optimizer in pair.both]
    for _, optimizer in pair.both:
        optimizer.state.clear()
    pair.step(2)
    for saved, (_, optimizer) in zip(kept, pair.both, strict=True):
        optimizer.load_state_dict(saved)
    pair.step(2)

    entry = pair.optimizer.state[pair.model[0].bias]
    view, entry["exp_avg"] = entry["exp_avg"][:3], entry["exp_avg"].clone()
    with pytest.raises(quipc.Error, match=r"exp_avg for 0\.bias was replaced while a view"):
        pair.trainer.step(tiny.samples())
    del view
    pair.step()


@pytest.mark.parametrize("limit", [None, 1.0])
def test_finite_gradients_whose_squares_overflow_are_applied(device, limit):
    model, batch = torch.nn.ParameterList([torch.zeros(2)]), torch.tensor([3e30, 4e30])
    optimizer = eager.sgd(model, 1.0 if limit else 2e-31)
    trainer = eager.compile_step(model, lambda m, x: (m[0] * x).sum(), batch, device, optimizer, clip_grad_norm=limit)
    result = trainer.step(batch)
    assert not result.skipped
    assert result.grad_norm == pytest.approx(5e30)
    assert model[0].tolist() == pytest.approx([-0.6, -0.8])


@pytest.mark.parametrize(("precision", "stages", "tolerance"), [("fp32", 1, 1e-4), ("fp16", 2, 5e-3)])
def test_a_second_optimizer_gets_its_gradients(device, precision, stages, tolerance):
    pair = Pair(device, lambda model: SGD(model[1:].parameters(), lr=0.1))
    pair.compile(precision=precision, stages=stages, micro_batches=2, clip_grad_norm=0.3)
    others = [SGD(model[0].parameters(), lr=1.0, momentum=0.9) for model, _ in pair.both]
    poisoned = tiny.samples()
    poisoned[0][0, 0] = torch.inf
    assert pair.trainer.step(poisoned).skipped
    assert pair.model[0].weight.grad is None
    total = 0
    for index in range(4):  # two steps add up
        batch = tiny.samples()
        pair.trainer.step(batch)
        pair.twin.zero_grad()
        eager.loss_of(pair.twin, tiny.class_loss, batch).backward()
        assert torch.nn.utils.clip_grad_norm_(pair.twin.parameters(), 0.3) > 0.3
        pair.twin_optimizer.step()
        total = total + pair.twin[0].weight.grad
        eager.assert_close(pair.model[0].weight.grad, total, tolerance)
        if index % 2:
            pair.twin[0].weight.grad, total = total, 0
            for other, (model, _) in zip(others, pair.both, strict=True):
                model[0].bias.grad = None
                other.step()
                other.zero_grad()
    eager.assert_close(eager.snapshot(pair.model), eager.snapshot(pair.twin), tolerance)
    assert pair.model[4].weight.grad is None


@pytest.mark.parametrize(
    ("precision", "stages", "tolerance"), [("fp32", 1, 1e-4), ("fp32", 2, 1e-4), ("fp16", 1, 5e-3)]
)
def test_trainable_tensors_outside_the_model_get_their_gradients(device, precision, stages, tolerance):
    def build():
        torch.manual_seed(1)
        model, outside = tiny.mlp().to(device), torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(3))
        left, right, teacher = outside.to(device)
        outside.temperature = torch.nn.Parameter(torch.ones(64, device=device))
        left.bias.register_hook(torch.neg)

        def loss_fn(model, batch):
            hidden = model[:4](batch[0]) * outside.temperature
            logits = model[4:](hidden) * outside.temperature
            with torch.no_grad():
                target = teacher(logits)
            return torch.nn.functional.cross_entropy(left(logits) * right(logits) + target, batch[1])

        return model, outside, loss_fn, eager.sgd(model), eager.sgd(outside, 1.0)

    model, outside, loss_fn, optimizer, other = build()
    twin, twin_outside, twin_loss, twin_optimizer, twin_other = build()
    options = {"clip_grad_norm": 0.01, "micro_batches": 2, "placement": {"4": stages - 1}}
    trainer = eager.compile_step(model, loss_fn, tiny.samples(), device, optimizer, precision, stages, **options)
    assert trainer.plan.trainable.keys() == dict(model.named_parameters()).keys()
    for batch in [tiny.samples() for _ in range(3)]:
        for each in (other, twin_other, twin_optimizer):
            each.zero_grad()
        result = trainer.step(batch)
        eager.loss_of(twin, twin_loss, batch).backward()
        eager.assert_close(result.grad_norm, torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.01), tolerance)
        gradients = [
            {n: p.grad for n, p in o.named_parameters() if p.grad is not None} for o in (outside, twin_outside)
        ]
        eager.assert_close(*gradients, tolerance)
        for each in (other, twin_other, twin_optimizer):
            each.step()
        trainer.evaluate(batch)
    trainer.verify(batch)


def test_a_batch_that_requires_a_gradient_is_refused():
    pair, (inputs, labels) = Pair("cpu", named("sgd")).compile(), tiny.samples()
    batch = (torch.nn.Linear(24, 24)(inputs), labels)
    with pytest.raises(quipc.InputError, match=r"batch\[0\] requires a gradient"):
        pair.trainer.step(batch)
    eager.assert_close(pair.trainer.evaluate(batch), tiny.class_loss(pair.twin, batch))
    pair.step()


@pytest.mark.parametrize(("name", "dtype"), [("adamw-amsgrad", torch.bfloat16), ("sgd", torch.float16)])
def test_the_state_of_16_bit_parameters_survives_state_dicts_and_other_trainers(device, name, dtype):
    first, (inputs, labels) = tiny.mlp().to(dtype), tiny.samples()
    batch = inputs.to(dtype), labels

    def start():
        model = eager.twin(first, device)
        return model, OPTIMIZERS[name](model.parameters(), lr=1e-4)

    def compile_step(model, optimizer):
        return eager.compile_step(model, tiny.class_loss, batch, device, optimizer, deterministic=True)

    def train(trainer, steps=5):
        for _ in range(steps):
            trainer.step(batch)

    def save(*owners):
        torch.save([owner.state_dict() for owner in owners], file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    unbroken, ours = start(), start()
    train(compile_step(*unbroken), 20)
    train(compile_step(*ours))
    saved, ours = save(*ours), start()
    for owner, state in zip(ours, saved, strict=True):
        owner.load_state_dict(state)
    trainer = compile_step(*ours)
    train(trainer)
    saved = save(*ours)
    train(trainer)
    for owner, state in reversed(list(zip(ours, saved, strict=True))):
        owner.load_state_dict(state)
        trainer.refresh()
    train(trainer)
    train(compile_step(*ours), 2)
    train(trainer, 3)
    eager.assert_identical(eager.snapshot(*ours), eager.snapshot(*unbroken))

    model, optimizer = start()
    optimizer.load_state_dict(saved[1])
    eager.step(model, tiny.class_loss, batch, optimizer)


@pytest.mark.parametrize("kind", [AdamW, functools.partial(AdamW, fused=True), quipc.AdamW8bit])
def test_loaded_state_goes_straight_to_its_place(device, kind):
    model, batch = (
        torch.nn.Linear(512, 512, bias=False, dtype=torch.bfloat16, device=device),
        torch.randn(4, 512).bfloat16(),
    )
    optimizer = kind(model.parameters())
    trainer = eager.compile_step(model, lambda m, x: m(x).float().square().mean(), batch, device, optimizer)
    trainer.step(batch)
    expected, place = eager.snapshot(model, optimizer), optimizer.state[model.weight]["exp_avg"].data_ptr()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    optimizer.state[model.weight]["exp_avg"].zero_()
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    optimizer.load_state_dict(saved)
    assert optimizer.state[model.weight]["exp_avg"].data_ptr() == place
    assert {type(value) for value in saved["state"][0].values()} <= {torch.Tensor, dict, int}
    eager.assert_identical(eager.snapshot(model, optimizer), expected)
