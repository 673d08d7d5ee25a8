"""Whatever Python state a loss reads is followed, and what it advances is refused."""

import collections
import contextvars
import dataclasses
import functools
import gc
import itertools
import logging
import os
import random
import sys
import threading
import time
import types
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import quipc
import tiny_models as tiny
from twins import Work, assert_same_loop, counting_work, mlp, mse, refusal, rows

WEIGHT, STEPS, HISTORY = 0.5, 0, []
THIS_MODULE = sys.modules[__name__]


class Settings:
    shared = 0.5

    def __init__(self):
        self.own = self.hidden = 0.5

    @property
    def computed(self):
        return self.hidden

    @classmethod
    def of_class(cls):
        return cls.shared

    def __call__(self):
        return self.own

    def __getitem__(self, name):
        return getattr(self, name)


class Derived(Settings):
    def __call__(self):
        return super().__call__()


@dataclasses.dataclass(slots=True)
class Slotted:
    weight: float = 0.5


class Dotted(dict):
    __getattr__ = dict.__getitem__


def by_global():
    return lambda: WEIGHT, lambda value: setattr(THIS_MODULE, "WEIGHT", value)


def by_import():
    def read():
        from test_python_state import WEIGHT

        return WEIGHT

    return read, by_global()[1]


def by_closure():
    weight = 0.5

    def write(value):
        nonlocal weight
        weight = value

    return lambda: sum(weight for _ in range(1)), write


def attribute(make, read, name):
    def build():
        owner = make()
        return lambda: read(owner), lambda value: setattr(owner, name, value)

    return build


def item(make, read, key):
    def build():
        owner = make()
        return lambda: read(owner), lambda value: owner.__setitem__(key, value)

    return build


def rebound(make, read):
    """A new object in every step."""

    def build():
        holder = types.SimpleNamespace(value=make(0.5))
        return lambda: read(holder.value), lambda value: setattr(holder, "value", make(value))

    return build


def by_class(read):
    def build():
        kind = type("Kind", (Settings,), {"shared": 0.5})
        owner = kind()
        return lambda: read(owner), lambda value: setattr(kind, "shared", value)

    return build


def by_partial():
    function = functools.partial(lambda weight: weight, weight=0.5)
    return function, lambda value: function.keywords.update(weight=value)


def by_weak_reference():
    owner = Settings()
    reference = weakref.ref(owner)
    return lambda: reference().own, lambda value: setattr(owner, "own", value)


def by_cached_singleton():
    get = functools.cache(lambda: Settings())
    return lambda: get().own, lambda value: setattr(get(), "own", value)


def local_settings():
    local = threading.local()
    local.weight = 0.5
    return local


def matched(owner):
    match owner:
        case Settings(own=value):
            return value


def generate(owner):
    yield owner.own


NUMBERS = {
    "global": by_global,
    "import": by_import,
    "closure": by_closure,
    "attribute": attribute(Settings, lambda owner: owner.own, "own"),
    "getattr": attribute(Settings, lambda owner: getattr(owner, "own", 1), "own"),
    "computed name": attribute(Settings, lambda owner: getattr(owner, "".join(["o", "wn"])), "own"),
    "vars": attribute(Settings, lambda owner: vars(owner)["own"], "own"),
    "property": attribute(Settings, lambda owner: owner.computed, "hidden"),
    "call and super": attribute(Derived, lambda owner: owner(), "own"),
    "getitem": attribute(Settings, lambda owner: owner["own"], "own"),
    "through native code": attribute(Settings, lambda owner: max([owner], key=id).own, "own"),
    "generator": attribute(Settings, lambda owner: next(generate(owner)), "own"),
    "match": attribute(Settings, matched, "own"),
    "slots": attribute(Slotted, lambda owner: owner.weight, "weight"),
    "asdict": attribute(Slotted, lambda owner: dataclasses.asdict(owner)["weight"], "weight"),
    "thread-local": attribute(local_settings, lambda owner: owner.weight, "weight"),
    "class attribute": by_class(lambda owner: owner.shared),
    "class method": by_class(lambda owner: owner.of_class()),
    "dict": item(lambda: {"a": 0.5}, lambda owner: owner["a"], "a"),
    "dict.get": item(lambda: {"a": 0.5}, lambda owner: owner.get("a", 2), "a"),
    "dict.values": item(lambda: {"a": 0.5, "b": 0}, lambda owner: sum(owner.values()), "a"),
    "keywords": item(lambda: {"a": 0.5}, lambda owner: (lambda a: a)(**owner), "a"),
    "dotted dict": item(lambda: Dotted(a=0.5), lambda owner: owner.a, "a"),
    "UserDict": item(lambda: collections.UserDict(a=0.5), lambda owner: owner["a"], "a"),
    "list": item(lambda: [1, 0.5], lambda owner: owner[-1], 1),
    "partial": by_partial,
    "weak reference": by_weak_reference,
    "cached singleton": by_cached_singleton,
    "new tuple": rebound(lambda value: (1, (value, 2)), lambda owner: owner[1][0]),
    "new dict": rebound(lambda value: {"kl": value}, lambda owner: owner["kl"]),
    "new dataclass": rebound(Slotted, lambda owner: owner.weight),
    "new function": rebound(lambda value: lambda: value, lambda owner: owner()),
}


def test_a_number_is_followed_wherever_it_lies_after_one_more_compile():
    places = {name: build() for name, build in NUMBERS.items()}

    def loss_fn(model, batch):
        size = model(batch[0]).abs().mean()
        terms = {name: size * read() for name, (read, _) in places.items()}
        return sum(terms.values()) / 100, terms

    model, batch = mlp(), rows()
    with counting_work() as work:
        trainer = eager.compile_step(model, loss_fn, batch, "cpu")
        for step in range(4):
            for position, (_, write) in enumerate(places.values()):
                write(0.5 + step * (position + 1) / 10)
            expected = loss_fn(model, batch)[1]
            eager.assert_close(trainer.step(batch).metrics, expected)
    assert work == Work(exports=2, compiles=2)


def by_environment():
    return lambda: os.environ.get("QUIPC_TEST_LOSS") == "b", lambda on: os.environ.update(QUIPC_TEST_LOSS="ab"[on])


def by_context_variable():
    variable = contextvars.ContextVar("switch")
    return lambda: variable.get(False), variable.set


def by_absence(read):
    def build():
        owner = Settings()
        return lambda: read(owner), lambda on: vars(owner).update(extra=1) if on else vars(owner).pop("extra", None)

    return build


def by_member(container, add, read):
    def build():
        held = container()
        return lambda: read(held), lambda on: (held.clear(), on and add(held))

    return build


def by_method():
    kind = type("Kind", (), {})
    owner, methods = kind(), (lambda self: False, lambda self: True)
    return lambda: owner.is_on(), lambda on: setattr(kind, "is_on", methods[on])


SWITCHES = {
    "flag": attribute(Settings, lambda owner: owner.own, "own"),
    "environment": by_environment,
    "context variable": by_context_variable,
    "hasattr": by_absence(lambda owner: hasattr(owner, "extra")),
    "default of getattr": by_absence(lambda owner: getattr(owner, "extra", 0)),
    "set": by_member(set, lambda held: held.add("kl"), lambda held: "kl" in held),
    "key": by_member(dict, lambda held: held.update(kl=1), lambda held: "kl" in held),
    "length": by_member(list, lambda held: held.append(None), len),
    "array": item(lambda: np.zeros(2), lambda owner: owner.any(), 1),
    "method": by_method,
}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_switch_compiles_once_for_each_position(name, monkeypatch):
    monkeypatch.setenv("QUIPC_TEST_LOSS", "a")

    def loop(run):
        read, write = SWITCHES[name]()
        write(False)
        run.start(mlp(), lambda model, batch: (F.l1_loss if read() else F.mse_loss)(model(batch[0]), batch[1]))
        for position in (False, True, False, True):
            write(position)
            run.step()

    assert assert_same_loop(loop) == Work(exports=1, compiles=1)


class Experiment:
    def __init__(self):
        self.weight, self.steps, self.losses = 0.5, 0, []
        self.state = {"weight": 2.0, "step": 0, "losses": []}

    def loss(self, model, batch):
        logging.getLogger("test").debug("step")
        warnings.filterwarnings("ignore", "never raised")
        return self.scaled(mse(model, batch), self.state) * self.weight

    @staticmethod
    def scaled(loss, state):
        return loss * state["weight"]


def test_what_the_loss_does_not_read_costs_nothing():
    def loop(run):
        global STEPS
        experiment = Experiment()
        model = run.start(mlp(), experiment.loss)
        for STEPS in range(3):
            run.step()
            experiment.steps = experiment.state["step"] = model.steps = STEPS
            for history in (HISTORY, experiment.losses, experiment.state["losses"]):
                history.append(STEPS)
            experiment.weight = float("0.5")

    assert assert_same_loop(loop) == Work()


@pytest.mark.parametrize("stages", [1, 2])
def test_modes_are_followed_and_going_back_compiles_nothing(device, stages):
    def loop(run):
        model = run.start(mlp(nn.BatchNorm1d(8)), lambda m, b: mse(m, b) * (2 if m.training else 1), stages=stages)
        for _ in range(2):
            for change in (model[1].eval, model.eval, model.train):
                change()
                run.step()
                run.evaluate()

    assert assert_same_loop(loop, device) == Work(exports=3, compiles=3)


class Merging(nn.Linear):
    """As loralib's layers do."""

    def __init__(self):
        super().__init__(8, 8)
        self.delta, self.scale, self.merged = nn.Parameter(torch.randn(8, 8) / 4), 2.0, False

    def train(self, mode=True):
        self.scale = 2.0 if mode else 1.0
        if self.merged == mode:
            self.weight.data += self.delta * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return (super().forward(x) + (0 if self.merged else x @ self.delta.T)) * self.scale


def test_evaluation_runs_an_override_of_train_and_keeps_nothing_of_it():
    def loop(run):
        model = run.start(mlp(Merging()))
        for _ in range(2):
            run.step()
            run.evaluate()
            assert (model[1].merged, model[1].scale, model.training) == (False, 2.0, True)

    assert assert_same_loop(loop) == Work(exports=1, compiles=1)


def test_forward_hooks_are_followed():
    def loop(run):
        model = run.start(mlp())
        registrations = (
            lambda: model[0].register_forward_hook(lambda module, inputs, output: output * 3),
            lambda: model[2].register_forward_pre_hook(lambda module, inputs: -inputs[0]),
            lambda: nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output + 0.1),
        )
        for register in registrations:
            with register():
                run.step()
            run.step()
        model[1].forward = torch.sigmoid
        run.step()

    assert assert_same_loop(loop) == Work(exports=4, compiles=4)


def test_a_rebound_teacher_or_tensor_needs_no_export(device):
    def loop(run):
        teacher, scale = mlp().to(device), torch.ones(3, device=device)
        run.start(mlp(), lambda model, batch: F.mse_loss(model(batch[0]), teacher(batch[0]).detach() * scale))
        for _ in range(3):
            old, values = teacher, eager.snapshot(teacher)
            teacher, scale = mlp().to(device), torch.rand(3).to(device)
            run.step()
            eager.assert_identical(eager.snapshot(old), values)
        assert run.work in (None, Work())
        teacher = mlp(nn.BatchNorm1d(8)).to(device).eval()
        run.step()

    assert assert_same_loop(loop, device) == Work(exports=1, compiles=1)


def test_teachers_that_the_loop_has_dropped_are_freed():
    state, batch, weights = types.SimpleNamespace(teacher=mlp(), phase="a"), rows(), []

    def loss_fn(model, batch):
        return F.mse_loss(model(batch[0]), state.teacher(batch[0]).detach()) * len(state.phase)

    trainer = eager.compile_step(mlp(), loss_fn, batch, "cpu")
    for state.phase in "bbbbb":
        weights.append(weakref.ref(state.teacher[0].weight))
        state.teacher = mlp()
        trainer.step(batch)
    gc.collect()
    # The first one's graph is kept for a return to the first phase.
    assert [weight() is None for weight in weights[1:]] == [True] * 4


def test_starting_anew_keeps_the_random_counter_and_the_loss_scale(device):
    def run(is_restructured):
        torch.manual_seed(0)
        model, batch = mlp(nn.Dropout(0.5), nn.Identity()), rows()
        trainer = eager.compile_step(model, lambda m, b: 100 * mse(m, b), batch, device, eager.sgd(model, 0), "fp16")
        for _ in range(3):
            trainer.step(batch)
        if is_restructured:
            model[2] = nn.Identity()
        return trainer.step(batch).loss, trainer.loss_scale

    expected = run(is_restructured=False)
    assert expected[1] < 2**14
    assert run(is_restructured=True) == expected


def test_a_critic_outside_the_model_may_be_unfrozen_and_rebound(device):
    def loop(run):
        critic = nn.Linear(3, 1).to(device).requires_grad_(False)
        run.start(mlp(), lambda model, batch: critic(model(batch[0])).square().mean())
        run.step()
        critic.requires_grad_(True)
        for _ in range(2):
            run.step()
            run.evaluate()
            run.losses.append(critic.weight.grad.clone())
            critic = nn.Linear(3, 1).to(device)
        critic.requires_grad_(False)
        run.step()
        assert critic.weight.grad is None

    assert_same_loop(loop, device)


def test_a_changed_structure_is_followed_with_the_optimizers_state(device):
    def loop(run):
        model = mlp(nn.Identity()).to(device)
        model[0].requires_grad_(False)
        run.start(model, optimizer=eager.adamw(model))
        run.step(2)
        identity, model[1] = model[1], nn.Softsign()
        run.step()
        model[1] = identity
        run.step()
        model[0].requires_grad_(True)
        run.step(2)
        model.append(nn.Linear(3, 3).to(device))
        run.optimizer.add_param_group({"params": model[-1].parameters()})
        run.step(2)
        run.evaluate()

    assert assert_same_loop(loop, device).compiles == 4


def test_a_write_is_seen_after_python_has_specialized_it():
    model, batch, holder = mlp(), rows(), Settings()

    def write(value):
        global WEIGHT
        holder.own = WEIGHT = value

    write(1.0)
    trainer = eager.compile_step(model, lambda m, b: mse(m, b) + holder.own + WEIGHT, batch, "cpu", eager.sgd(model, 0))
    loss = trainer.step(batch).loss
    for _ in range(3000):
        write(1.0)
    trainer.step(batch)
    write(2.0)
    eager.assert_close(trainer.step(batch).loss, loss + 2)


def test_a_shared_module_is_followed():
    def loop(run):
        shared = nn.LeakyReLU(0.5)
        run.start(mlp(shared, nn.Linear(8, 8), shared))
        for shared.negative_slope in (0.5, 0.1, 0.2):
            run.step()

    assert assert_same_loop(loop) == Work(exports=1, compiles=1)


def test_peft_adapters_can_be_merged_and_disabled():
    import peft

    def loop(run):
        model = peft.get_peft_model(mlp(), peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False))
        run.start(model)
        for _ in range(2):
            run.step()
            with model.disable_adapter():
                run.evaluate()
            run.evaluate()
            model.merge_adapter()
            run.evaluate()
            model.unmerge_adapter()

    assert assert_same_loop(loop).compiles <= 3


def test_a_stock_model_that_warns_and_sets_itself_up_is_compiled_once():
    def loss_fn(model, batch):
        output = model(**batch, output_hidden_states=True)
        return output.loss + output.hidden_states[1].square().mean()

    def loop(run):
        model = tiny.lora(tiny.llama(num_hidden_layers=1))
        model.gradient_checkpointing_enable()
        run.start(model, loss_fn, batch=tiny.tokens(2, 8))
        for _ in range(2):
            run.step()
            model.eval().generate(run.batch["input_ids"], max_new_tokens=2)
            model.train()

    assert assert_same_loop(loop) == Work()


class Reverse(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -Reverse.strength * gradient


def reversed_loss(model, batch):
    return F.mse_loss(model[2](Reverse.apply(model[1](model[0](batch[0])))), batch[1])


def test_a_class_attribute_that_a_backward_reads_is_followed():
    def loop(run):
        Reverse.strength = 1.0
        run.start(mlp(), reversed_loss)
        for Reverse.strength in (1.0, 0.1, 2.0):
            run.step()

    assert assert_same_loop(loop) == Work(exports=1, compiles=1)


def test_a_backward_that_reads_what_the_loss_changes_later_is_refused():
    def loss_fn(model, batch):
        Reverse.strength = 1.0
        loss = reversed_loss(model, batch)
        Reverse.strength = 3.0
        return loss

    with pytest.raises(quipc.CompileError, match=r"backward .* reads Reverse\.strength"):
        eager.compile_step(mlp(), loss_fn, rows(), "cpu")


def global_counter():
    def bump():
        global STEPS
        STEPS += 1

    return bump, lambda: STEPS, "variable STEPS"


def closure_counter():
    calls = 0

    def bump():
        nonlocal calls
        calls += 1

    return bump, lambda: calls, "variable calls"


def nested_counter():
    state = types.SimpleNamespace(inner=Slotted(0))

    def bump():
        state.inner.weight += 1

    return bump, lambda: state.inner.weight, r"attribute state\.inner\.weight"


def dict_counter():
    counts = collections.defaultdict(int)

    def bump():
        counts["calls"] += 1

    return bump, lambda: dict(counts), r"counts\['calls'\]"


def array_counter():
    counts = np.zeros(1)
    return lambda: np.add(counts, 1, out=counts), counts.tolist, "container counts"


def queue_of_values():
    values = collections.deque([1, 2, 3])
    return values.popleft, lambda: list(values), "container"


def first_call_flag():
    state = {"is_first": True}

    def read():
        was_first, state["is_first"] = state["is_first"], False
        return 2 if was_first else 1

    return read, lambda: dict(state), r"state\['is_first'\]"


def iterator(make):
    def build():
        values = make()
        return lambda: next(values), lambda: repr(values), "iterator values"

    return build


def generator(make, draw, state):
    def build():
        source = make()
        return lambda: draw(source), lambda: repr(state(source)), "draws from the generator source"

    return build


ADVANCING = {
    "global": global_counter,
    "closure": closure_counter,
    "nested attribute": nested_counter,
    "dict": dict_counter,
    "array": array_counter,
    "deque": queue_of_values,
    "first call": first_call_flag,
    "count": iterator(itertools.count),
    "generator": iterator(lambda: (value for value in range(9))),
    "numpy": generator(np.random.default_rng, lambda source: source.beta(1, 1), lambda s: s.bit_generator.state),
    "random": generator(random.Random, lambda source: source.uniform(0, 1), random.Random.getstate),
    "torch": generator(torch.Generator, lambda source: torch.rand((), generator=source), torch.Generator.get_state),
    "file": lambda: (lambda: len(Path(__file__).read_text()), list, "reads a file"),
    "thread": lambda: (lambda: threading.Thread(name="t").start(), list, "starts a thread"),
    "unseeded": lambda: (lambda: np.random.default_rng().random(), list, "seeds at random"),
    "clock": lambda: (lambda: time.time() % 1, list, "clock"),
}


@pytest.mark.parametrize("name", ADVANCING)
def test_state_that_the_loss_advances_is_refused_and_left_as_it_was(name):
    advance, read, message = ADVANCING[name]()

    def loss_fn(model, batch):
        value = advance()
        return mse(model, batch) * (value if isinstance(value, int | float) else 1)

    before = read()
    with pytest.raises(quipc.CompileError, match=message):
        eager.compile_step(mlp(), loss_fn, rows(), "cpu")
    assert read() == before


def test_what_the_first_call_sets_up_is_set_up_by_the_first_step():
    def loop(run):
        state = types.SimpleNamespace(initial=1.0, weight=None)

        def loss_fn(model, batch):
            if state.weight is None:
                state.weight = state.initial
            return mse(model, batch) * state.weight

        run.start(mlp(), loss_fn)
        assert state.weight is None
        state.initial = 0.5
        run.step()
        assert state.weight == 0.5
        for state.weight in (0.2, 0.3, 0.4):
            run.step()

    assert assert_same_loop(loop).compiles == 2


def test_a_cached_function_keeps_nothing_of_the_trace():
    def loop(run):
        mask = functools.cache(lambda size: torch.ones(size, size).tril())
        run.start(mlp(), lambda model, batch: (model(batch[0]) @ mask(3)).square().mean())
        run.step()
        run.evaluate()
        run.verify()
        assert mask(3).sum() == 6

    assert_same_loop(loop)


def test_what_the_loss_stores_is_stored_or_says_that_it_is_not_kept():
    features, log = {}, types.SimpleNamespace(parts=[], rows=None)

    def keep(module, inputs, output):
        features["hidden"] = output
        log.parts.append(output.mean())

    def loss_fn(model, batch):
        log.parts.clear()
        log.rows = len(batch[0])
        return mse(model, batch) + sum(value.square().mean() for value in features.values()) + sum(log.parts)

    def loop(run):
        features.clear()
        model = mlp()
        model[0].register_forward_hook(keep)
        run.start(model, loss_fn)
        assert not features
        run.step(3)

    assert assert_same_loop(loop) == Work()
    assert log.rows == 8
    for use in (lambda value: value.item(), float, torch.relu, lambda value: value + 1, lambda value: f"{value:.2f}"):
        with pytest.raises(quipc.Error, match=r"assigns features\['hidden'\], but a compiled step does not keep"):
            use(features["hidden"])


def test_a_list_that_the_loss_renews_carries_no_state():
    def loop(run):
        model = mlp()
        model.outputs = []
        model[0].register_forward_hook(lambda module, inputs, output: model.outputs.append(output))
        nn.utils.parametrizations.weight_norm(model[2])

        def loss_fn(model, batch):
            with nn.utils.parametrize.cached():
                loss = mse(model, batch) + sum(output.mean() for output in model.outputs)
            model.outputs = []
            return loss

        run.start(model, loss_fn)
        run.step(2)

    assert assert_same_loop(loop) == Work()


def test_an_attribute_of_a_parameter_is_followed():
    def loop(run):
        model = mlp()
        model[0].weight.decay = 0.5
        run.start(
            model, lambda m, b: mse(m, b) + sum(getattr(p, "decay", 0) * p.square().sum() for p in m.parameters())
        )
        run.step()
        model[0].weight.decay, model[2].bias.decay = 0.1, 2.0
        run.step()

    assert_same_loop(loop)


def test_a_recurrent_layer_and_weight_norm_keep_working():
    def loop(run):
        with pytest.warns(FutureWarning):
            model = nn.Sequential(nn.utils.weight_norm(nn.Linear(6, 4)), nn.GRU(4, 3))
        run.start(model, lambda m, b: F.mse_loss(m(b[0])[0], b[1]))
        for _ in range(2):
            run.step()
            run.verify()
            model(run.batch[0])

    assert assert_same_loop(loop) == Work()


def halve(*gradients):
    return gradients[0] / 2


LATE_HOOKS = {
    "tensor": lambda model: model[0].weight.register_hook(halve),
    "accumulated": lambda model: model[0].bias.register_post_accumulate_grad_hook(halve),
    "node": lambda model: torch.autograd.graph.get_gradient_edge(model[2].bias).node.register_prehook(halve),
    "module": lambda model: model[2].register_full_backward_hook(halve),
    "all modules": lambda model: nn.modules.module.register_module_full_backward_pre_hook(halve),
}


@pytest.mark.parametrize("name", LATE_HOOKS)
def test_a_backward_hook_that_is_added_later_is_refused(name):
    handles = []

    def loop(run):
        model = run.start(mlp())
        run.step()
        handles.append(LATE_HOOKS[name](model))

    try:
        refusal(loop, "hook halve")
    finally:
        for handle in handles:
            handle.remove()


def test_hooks_on_saved_tensors_are_refused_unless_they_only_move_them():
    model, batch, hooks = mlp(), rows(), torch.autograd.graph.saved_tensors_hooks(halve, halve)

    def under(context):
        def loss_fn(model, batch):
            with context:
                return mse(model, batch)

        return loss_fn

    with pytest.raises(quipc.CompileError, match=r"hook halve .* on saved tensors"):
        eager.compile_step(model, under(hooks), batch, "cpu")
    trainer = eager.compile_step(model, under(torch.autograd.graph.save_on_cpu()), batch, "cpu")
    eager.assert_close(trainer.gradients(batch), eager.gradients(model, mse, batch)[1])
    with hooks, pytest.raises(quipc.CompileError, match="on saved tensors"):
        trainer.step(batch)


def test_a_backward_hook_on_a_module_outside_the_model_is_refused():
    critic = nn.Linear(3, 1).requires_grad_(False)
    critic.register_full_backward_hook(halve)
    with pytest.raises(quipc.CompileError, match="hook"):
        eager.compile_step(mlp(), lambda model, batch: critic(model(batch[0])).mean(), rows(), "cpu")


@pytest.mark.parametrize("name", ["a b", 'say "no"', "é\n\\", "x'] + 1 #", "\udc80", "a\0b", "$numbers"])
def test_an_odd_name_works_or_is_refused_by_name(name):
    def loop(run):
        run.start(nn.ModuleDict({name: mlp()}), lambda model, batch: mse(model[name], batch))
        run.step()

    if "\0" in name or "\udc80" in name:
        with pytest.raises(quipc.CompileError, match="name"):
            assert_same_loop(loop)
    else:
        assert_same_loop(loop)
