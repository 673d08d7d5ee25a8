"""Optimizers whose step is traced follow PyTorch, or are refused by their line."""

import copy
import functools
import io
import math
import random
import re
import subprocess

import pytest
import torch
from torch import nn, optim

import eager
import quipc
import tiny_models as tiny
from own_optimizers import Lion, Plain, Quirky
from quipc._engine.files import native_file


class Branches(nn.Module):
    """The compiler merges the first three layers into one."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = nn.Linear(24, 16), nn.Linear(24, 8), nn.Linear(24, 8)
        self.head = nn.Linear(16, 64, bias=False)

    def forward(self, x):
        return self.head(self.query(x).tanh() * torch.cat([self.key(x).sigmoid(), self.value(x)], 1))


def muon_and_adamw(parameters):
    parameters = list(parameters)
    matrices, others = ([p for p in parameters if (p.dim() == 2) == is_matrix] for is_matrix in (True, False))
    return [optim.Muon(matrices, lr=2e-2), optim.AdamW(others, lr=1e-2, eps=1e-5)]


OPTIMIZERS = {
    "muon-adamw": muon_and_adamw,
    "adafactor": functools.partial(optim.Adafactor, lr=0.3, weight_decay=0.1),
    "rmsprop": functools.partial(optim.RMSprop, lr=1e-3, eps=1e-5, momentum=0.5, centered=True, weight_decay=0.1),
    "nadam": functools.partial(optim.NAdam, lr=1e-2, eps=1e-5, maximize=True),
    "radam": functools.partial(optim.RAdam, lr=1e-2, eps=1e-5, weight_decay=0.1, decoupled_weight_decay=True),
    "adagrad": functools.partial(optim.Adagrad, lr=0.05, lr_decay=0.1, initial_accumulator_value=0.01),
    "lion": Lion,
    "quirky": Quirky,
}
# Muon orthogonalizes in bf16, so a change of 1e-6 in the inputs moves PyTorch's own updates by 2%.
MUON_TOLERANCE = 0.05


def listed(optimizer):
    return optimizer if isinstance(optimizer, list) else [optimizer]


class Run:
    """A model, its optimizers and their schedules."""

    def __init__(self, model, make_optimizer):
        self.model, self.optimizer = model, make_optimizer(model.parameters())
        self.optimizers = listed(self.optimizer)
        self.schedulers = [optim.lr_scheduler.LambdaLR(own, lambda n: (n + 1) / 4 * 0.8**n) for own in self.optimizers]
        self.trainer = self.clipping = None

    def compile(self, device, **options):
        self.trainer = eager.compile_step(
            self.model, tiny.class_loss, tiny.samples(), device, self.optimizer, **options
        )
        return self

    def step(self, batch):
        if self.trainer:
            self.trainer.step(batch)
        else:
            self.model.zero_grad()
            eager.loss_of(self.model, tiny.class_loss, batch).backward()
            if self.clipping:
                nn.utils.clip_grad_norm_(self.model.parameters(), self.clipping)
            for optimizer in self.optimizers:
                optimizer.step()
        for scheduler in self.schedulers:
            scheduler.step()

    def weights(self):
        return eager.snapshot(self.model)

    def state(self):
        return {
            f"{name}:{key}": torch.as_tensor(value).cpu().clone()
            for name, parameter in self.model.named_parameters()
            for optimizer in self.optimizers
            for key, value in optimizer.state.get(parameter, {}).items()
            if not isinstance(value, str)
        }


def pair(device, make_optimizer, make_model=Branches):
    model = make_model().to(device)
    return Run(eager.twin(model, device), make_optimizer), Run(model, make_optimizer)


def follow(ours, theirs, steps, tolerance=1e-3):
    """Compares what the steps have changed, which is far less than the weights."""
    starts = [run.weights() for run in (ours, theirs)]
    for _ in range(steps):
        batch = tiny.samples()
        for run in (ours, theirs):
            run.step(batch)
        changes = [
            {name: weight - start[name] for name, weight in run.weights().items()}
            for run, start in zip((ours, theirs), starts, strict=True)
        ]
        eager.assert_close(*changes, tolerance)
        if state := theirs.state():
            eager.assert_close(ours.state(), state, tolerance)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_twenty_steps_under_a_schedule_follow_pytorch_and_resume(device, name, tmp_path):
    ours, theirs = pair(device, OPTIMIZERS[name])
    plan = ours.compile(device).trainer.plan
    follow(ours, theirs, 20, MUON_TOLERANCE if "muon" in name else 1e-3)
    assert ours.trainer.plan is plan

    ours.trainer.save_checkpoint(tmp_path)
    resumed = Run(Branches().to(device), OPTIMIZERS[name]).compile(device)
    resumed.trainer.load_checkpoint(tmp_path)
    for new, old in zip(resumed.schedulers, ours.schedulers, strict=True):
        new.load_state_dict(old.state_dict())
    follow(resumed, ours, 3, tolerance=0)


def test_muon_sees_each_merged_matrix_and_is_as_accurate_as_pytorch(device):
    ours, theirs = pair(device, muon_and_adamw)
    batch, start = tiny.samples(), ours.weights()
    gradients, exact = eager.gradients(theirs.model, tiny.class_loss, batch)[1], {}
    group = theirs.optimizers[0].param_groups[0]
    for name in (name for name in gradients if name.endswith("weight")):
        x = gradients[name].double().cpu() / gradients[name].norm().item()
        for _ in range(5):
            x = 3.4445 * x - 4.775 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
        exact[name] = -group["lr"] * (x * max(1, x.shape[0] / x.shape[1]) ** 0.5 + 0.1 * start[name])
    for run in (ours.compile(device), theirs):
        run.step(batch)
    changes = [{name: run.weights()[name] - start[name] for name in exact} for run in (ours, theirs)]
    eager.assert_within_twice(*changes, exact)


def test_stages_micro_batches_clipping_and_skipped_steps(device):
    def tied():
        model = tiny.mlp()
        model[6].weight = model[4].weight
        return model

    def two(parameters):
        parameters = list(parameters)
        return [optim.SGD(parameters[:2], lr=0.1, momentum=0.9), OPTIMIZERS["nadam"](parameters[2:])]

    ours, theirs = pair(device, two, tied)
    ours.compile(device, stages=2, placement={"6": 1}, micro_batches=2, clip_grad_norm=0.1)
    theirs.clipping, bad = 0.1, tiny.samples()
    bad[0][0, 0] = float("nan")
    for _ in range(2):
        before = ours.weights() | {key: value for key, value in ours.state().items() if "momentum" not in key}
        assert ours.trainer.step(bad).skipped
        after = ours.weights() | {key: value for key, value in ours.state().items() if "momentum" not in key}
        eager.assert_identical(after, before)
        follow(ours, theirs, 3)


@pytest.mark.parametrize("name", ["radam", "quirky"])
def test_state_moves_between_eager_and_compiled_steps(device, name):
    ours, theirs = pair(device, OPTIMIZERS[name])
    follow(ours, theirs, 4)
    trainer = ours.compile(device).trainer
    follow(ours, theirs, 2)
    ours.trainer = None
    follow(ours, theirs, 1)
    ours.trainer = trainer
    follow(ours, theirs, 1)
    saved = [copy.deepcopy(run.optimizer.state_dict()) for run in (ours, theirs)]
    assert type(saved[0]["state"][0]["step"]) is type(saved[1]["state"][0]["step"])
    for run in (ours, theirs):
        del run.optimizer.state[run.model.key.weight]
    follow(ours, theirs, 2)
    for run, state in zip((ours, theirs), saved, strict=True):
        run.optimizer.load_state_dict(state)
        for entry in run.optimizer.state.values():
            entry.update({"kind": "quirky"} if "kind" in entry else {})  # PyTorch loads a string as a generator's name
    follow(ours, theirs, 2)


def test_16_bit_weights_are_updated_in_fp32_and_a_state_dict_loses_nothing(device):
    def loss_fn(model, batch):
        return tiny.class_loss(model, (batch[0].bfloat16(), batch[1]))

    model, batches = Branches().to(device, torch.bfloat16), [tiny.samples() for _ in range(4)]
    exact, copied = eager.twin(model, device).float(), eager.twin(model, device)
    optimizer, reference, other = (OPTIMIZERS["nadam"](own.parameters()) for own in (model, exact, copied))
    trainer = eager.compile_step(model, loss_fn, batches[0], device, optimizer, precision="bf16")
    for batch in batches:
        for name, gradient in trainer.gradients(batch).items():
            exact.get_parameter(name).grad = gradient
        reference.step()
        trainer.step(batch)
    saved = optimizer.state_dict()
    masters = [saved["state"][index]["quipc_exact"]["master"]["step"] for index in range(7)]
    eager.assert_close(dict(enumerate(masters)), dict(enumerate(exact.parameters())), 1e-5)
    torch.save(saved, file := io.BytesIO())
    copied.load_state_dict(model.state_dict())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for own in (trainer, eager.compile_step(copied, loss_fn, batches[0], device, other, precision="bf16")):
        own.step(batches[0])
    eager.assert_identical(eager.snapshot(copied, other), eager.snapshot(model, optimizer))


def test_merged_adapters_get_their_scaled_16_bit_copies_in_fp16_and_on_two_stages(device):
    model, batch = tiny.lora(tiny.llama(), lora_alpha=24).to(device), tiny.tokens()
    exact = eager.twin(model, device)
    optimizer, reference = (OPTIMIZERS["adafactor"](own.parameters()) for own in (model, exact))
    trainer = eager.compile_step(model, tiny.lm_loss, batch, device, optimizer, precision="fp16", stages=2)
    for _ in range(3):
        gradients = trainer.gradients(batch)
        eager.assert_close(gradients, eager.gradients(exact, tiny.lm_loss, batch)[1], 0.01)
        for name, gradient in gradients.items():
            exact.get_parameter(name).grad = gradient.to(device)
        reference.step()
        assert not trainer.step(batch).skipped
    eager.assert_close(eager.snapshot(model, optimizer), eager.snapshot(exact, reference))


def test_changes_of_what_the_step_reads_are_followed():
    scale = 1.0

    def update(optimizer, group, p):
        gradient = p.grad if group.get("decay", 0.0) == 0 else p.grad + group["decay"] * p
        p.sub_(gradient * group["lr"] * scale * (1 + optimizer.calls))

    ours, theirs = pair("cpu", lambda parameters: Plain(parameters, update), lambda: nn.Linear(24, 64))
    ours.compile("cpu")

    def is_compiled_again(**settings):
        plan = ours.trainer.plan
        for run in (ours, theirs):
            run.optimizer.param_groups[0].update(settings)
        follow(ours, theirs, 2)
        return ours.trainer.plan is not plan

    assert [is_compiled_again(decay=decay) for decay in (0.0, 0.5, 0.25, 0.0)] == [False, True, False, True]
    assert not is_compiled_again(unread=3)
    scale = 2.0
    assert is_compiled_again()
    ours.optimizer.calls = theirs.optimizer.calls = 1
    assert is_compiled_again()

    def change_it_in_every_step():
        for _ in range(10):
            ours.optimizer.calls += 1
            ours.step(tiny.samples())

    with pytest.raises(quipc.CompileError, match=r"8 times in a row, and now self\.calls changed"):
        change_it_in_every_step()


def test_state_that_the_constructor_makes_outlasts_a_recompilation():
    def update(optimizer, group, p):
        optimizer.state[p]["step"] += 1
        p -= p.grad / math.sqrt(optimizer.state[p]["step"] + optimizer.calls)

    ours, theirs = pair("cpu", lambda parameters: Plain(parameters, update), lambda: nn.Linear(24, 64))
    for run in (ours, theirs):
        run.optimizer.state.update({run.model.weight: {"step": 3}, run.model.bias: {"step": 0}})
    follow(ours.compile("cpu"), theirs, 2)
    ours.optimizer.calls = theirs.optimizer.calls = 1
    follow(ours, theirs, 2)


def combines_parameters(optimizer, group, p):
    p -= p.grad / sum(other.grad.norm() for other in group["params"])


def skips_all_for_one(optimizer, group, p):
    if not any([bool(other.grad.isnan().any()) for other in group["params"]]):  # noqa: C419
        p -= p.grad


def draws(optimizer, group, p):
    p -= torch.randn_like(p)


def draws_in_python(optimizer, group, p):
    p -= random.random()


def counts_in_itself(optimizer, group, p):
    optimizer.calls += 1


def counts_in_the_group(optimizer, group, p):
    group["count"] = group.get("count", 0) + 1


def decomposes(optimizer, group, p):
    p -= torch.linalg.svd(torch.atleast_2d(p.grad))[1].sum()


def leaves_pytorch(optimizer, group, p):
    p -= float(p.grad.sum())


def indexes(optimizer, group, p):
    p -= p.grad.flatten()[p.grad.argmax(keepdim=True).flatten()]


def uses_the_rate_as_a_size(optimizer, group, p):
    p[: int(group["lr"] * 10)] = 0


def loops(optimizer, group, p):
    while p.norm() > 1:
        p /= 2


def keeps_a_list(optimizer, group, p):
    optimizer.state[p]["history"] = [p.grad]


def aliases_its_weights(optimizer, group, p):
    optimizer.state[p]["start"] = p.data


def shares_a_count(optimizer, group, p):
    optimizer.state[p]["count"] = optimizer.state[group["params"][0]].get("count", torch.zeros(())).add_(1)


def uses_an_outside_tensor(optimizer, group, p, mask=torch.ones(64)):  # noqa: B008
    p -= mask.sum()


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (combines_parameters, "combines bias with weight"),
        (skips_all_for_one, "lets another parameter's values decide"),
        (draws, "draws random numbers"),
        (draws_in_python, "draws from"),
        (counts_in_itself, "changes self.calls"),
        (counts_in_the_group, r"changes group\['count'\]"),
        (decomposes, "linalg_svd.*is not supported"),
        (leaves_pytorch, "needs a tensor's value in Python"),
        (indexes, "index with a tensor"),
        (uses_the_rate_as_a_size, "needs the value of a number"),
        (loops, "loops on|branches on"),
        (keeps_a_list, r"keeps a list in state\['history'\]"),
        (aliases_its_weights, "needs a clone"),
        (shares_a_count, "needs a clone"),
        (uses_an_outside_tensor, "no parameter of the optimizer"),
    ],
)
def test_what_cannot_be_traced_is_refused_by_its_line(update, message):
    model = nn.Linear(24, 64)
    optimizer, before = Plain(model.parameters(), update), eager.snapshot(model)
    with pytest.raises(quipc.CompileError, match=message) as refusal:
        eager.compile_step(model, tiny.class_loss, tiny.samples(), "cpu", optimizer)
    assert f"{__file__}:{update.__code__.co_firstlineno + 1}" in str(refusal.value)
    eager.assert_identical(eager.snapshot(model), before)
    assert (optimizer.state, optimizer.calls, list(optimizer.param_groups[0])) == ({}, 0, ["params", "lr"])


def test_bad_lists_and_steps_that_need_more_than_gradients_are_refused():
    model = nn.Linear(24, 64)
    inner = optim.Adam(model.parameters())
    for optimizer, message in [
        ([], "an empty list"),
        ([eager.sgd(model), "adamw"], "not SGD, str"),
        ([eager.sgd(model), optim.RMSprop([model.bias])], "bias is in two of the optimizers"),
        (optim.LBFGS(model.parameters()), "closure"),
        (Plain(model.parameters(), lambda *_: inner.step()), "another optimizer, Adam"),
    ]:
        with pytest.raises(quipc.CompileError, match=message):
            quipc.compile(model, tiny.class_loss, tiny.samples(), optimizer, devices=["cpu"])
    assert not inner.state


def test_a_checkpoint_of_the_c_api_gives_the_groups_their_numbers(tmp_path):
    ours, theirs = pair("cpu", OPTIMIZERS["adafactor"])
    theirs.optimizer.param_groups[0]["eps"] = (None, 0.5)
    theirs.compile("cpu").trainer.step(tiny.samples())
    theirs.trainer._runtime.save_checkpoint(bytes(tmp_path), b"{}", {})
    ours.compile("cpu").trainer.load_checkpoint(tmp_path)
    assert ours.optimizer.param_groups[0]["eps"] == (None, 0.5)
    follow(ours, theirs, 2, tolerance=0)


def test_an_archive_has_the_rules_with_what_they_branch_on_compiled_in(tmp_path):
    model, archive = Branches(), tmp_path / "model.pt2"
    export = functools.partial(quipc.export, model, tiny.class_loss, tiny.samples(), archive, precision="fp32")
    with pytest.raises(quipc.CompileError, match="an archive holds no state"):
        export(optimizer=OPTIMIZERS["adagrad"](model.parameters()))
    export(optimizer=optim.RMSprop(model.parameters(), weight_decay=0.0))
    command = [native_file("bin/quipc"), "compile", archive, "--target=cpu", "--emit=mlir", "--stop-after=optimize"]
    text = subprocess.run([*command, "-o", "-"], capture_output=True, text=True, check=True).stdout
    assert 'columns = ["alpha", "eps", "lr"]' in text
    assert re.search(r'label = "key.weight", slot = "state.square_avg"} : tensor<8x24xf32>', text)
    assert 'member_names = ["query.weight", "key.weight", "value.weight"]' in text
