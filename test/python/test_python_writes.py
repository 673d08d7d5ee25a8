"""What a loss writes into Python's state is stored, set up once, or refused."""

import collections
import dataclasses
import functools
import itertools
import random
import threading
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import eager
import quipc
import tiny_models as tiny
from twins import Work, assert_same_loop, mlp, mse, rows

STEPS = 0


@dataclasses.dataclass(slots=True)
class Counter:
    calls: int = 0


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
    state = types.SimpleNamespace(inner=Counter())

    def bump():
        state.inner.calls += 1

    return bump, lambda: state.inner.calls, r"attribute state\.inner\.calls"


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
