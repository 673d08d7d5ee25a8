"""Whatever Python state a loss reads is followed."""

import collections
import contextvars
import dataclasses
import functools
import logging
import os
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import eager
import quipc
from twins import Work, assert_same_loop, counting_work, mlp, mse, rows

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


def test_each_walk_over_the_modules_sees_the_present_ones():
    def loss_fn(model, batch):
        weights = (getattr(module, "share", 0.25) for _ in range(2) for module in extras.modules())
        return mse(model, batch) * sum(weights)

    def run(loop):
        del extras[:]
        extras.append(torch.nn.Sequential(torch.nn.Tanh()))
        loop.start(mlp(), loss_fn)
        loop.step()
        extras[0].append(torch.nn.ReLU())
        loop.step()
        extras[0][0].share = 2.0
        loop.step()
        extras[0][0] = extras[0][1]
        loop.step()

    extras = torch.nn.ModuleList()
    assert_same_loop(run)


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
