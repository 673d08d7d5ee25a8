"""Traces an optimizer's step into one rule for each parameter, which serves the first step and all later ones."""

import dataclasses
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from quipc._errors import CompileError
from quipc._optimizers.branches import choose, follow_branches
from quipc._optimizers.entries import STEP_SLOT, Form, Outcome, form_of, has_form, slot_name, slots_of
from quipc._optimizers.graph import FLAG, INDEPENDENCE, Node, NumberName, Type, aten
from quipc._optimizers.refusal import refuse
from quipc._optimizers.runs import GRADIENT, Runner, foreign_modules
from quipc._optimizers.serializing import Rules
from quipc._optimizers.tensors import type_of
from quipc._state.assumptions import Assumptions

_COUNT = Type((), torch.float32)


class Held(NamedTuple):
    tensor: torch.Tensor
    group: int
    is_trainable: bool
    # Its present state.
    entry: dict[str, Any]


class Layout(NamedTuple):
    """A parameter's state before its first step, and after each."""

    before: Form
    after: Form


@dataclasses.dataclass(frozen=True)
class TracedStep:
    # As the manifest has them.
    rules: dict[str, dict[str, Any]]
    # Both by the name of a trainable parameter.
    rule_names: dict[str, str]
    layouts: dict[str, Layout]
    # The rules hold while these keys of each group keep their outline, the guards their values, and the assumptions.
    keys: list[list[str]]
    guards: dict[Node, Any]
    assumptions: Assumptions


def _trace_first_step(runner: Runner, held: dict[str, Held]) -> tuple[dict[str, Form], dict[str, Outcome]]:
    """From no state, unless the step needs some that it does not make itself, as Adagrad's does."""
    empty: dict[str, Form] = {name: {} for name in held}
    try:
        first = follow_branches(runner, empty)
        if all(
            not own.entry or has_form(own.entry, first[name].form) for name, own in held.items() if own.is_trainable
        ):
            return empty, first
    except CompileError:
        if not any(own.entry for own in held.values()):
            raise
    tensors = [value for own in held.values() for value in own.entry.values() if isinstance(value, torch.Tensor)]
    if len(set(map(id, tensors))) < len(tensors):
        refuse("has one tensor twice in its state. Give each place a clone()")
    present = {name: form_of(own.entry, own.tensor) for name, own in held.items()}
    return present, follow_branches(runner, present)


def _add_rule(runner: Runner, rules: Rules, name: str, group: int, first: Outcome, later: Outcome) -> str:
    graph = runner.graph
    for node in (node for outcome in (first, later) for node in (outcome.weights, *outcome.slots.values())):
        if node.owner not in (name, None):
            refuse(f"gives {name} or its state values of {node.owner}. {INDEPENDENCE}", node.line)
    count = graph.input(name, STEP_SLOT, _COUNT)
    outcome = choose(graph, graph.call(aten.eq.Scalar, {"self": count, "other": 0}, (FLAG,)), first, later)
    slots = {key: graph.input(name, slot_name(key), slot.type) for key, slot in slots_of(outcome.form).items()}
    inputs = [runner.weights_of(name, GRADIENT), runner.weights_of(name), *slots.values(), count]
    counted = graph.call(aten.add.Scalar, {"self": count, "other": 1}, (_COUNT,))
    return rules.add(group, inputs, [outcome.weights, *map(outcome.slots.__getitem__, slots), counted])


def _find_representatives(optimizer: Optimizer, held: dict[str, Held]) -> dict[str, str]:
    """PyTorch's and quipc's classes treat like parameters alike, so one stands for all, which saves seconds."""
    if foreign_modules(optimizer):
        return {name: name for name in held}
    firsts: dict[object, str] = {}
    return {
        name: firsts.setdefault(
            (own.group, own.is_trainable, type_of(own.tensor), *form_of(own.entry, own.tensor).items()), name
        )
        for name, own in held.items()
    }


def trace_step(
    optimizer: Optimizer, step: Callable[[Any], Any], held: dict[str, Held], constants: Container[NumberName] = ()
) -> TracedStep:
    """`held` has all the optimizer's parameters. The hyperparameters among `constants` are compiled in."""
    representatives = _find_representatives(optimizer, held)
    represented = {name: representatives[name] for name, own in held.items() if own.is_trainable}
    held = {name: held[name] for name in representatives.values()}
    trainable = [name for name, own in held.items() if own.is_trainable]
    runner = Runner(optimizer, step, {name: own.tensor for name, own in held.items()}, set(trainable), constants)
    before, first = _trace_first_step(runner, held)
    after = {name: outcome.form for name, outcome in first.items()}
    later = first if after == before else follow_branches(runner, after)
    for name in held.keys() - trainable:
        for node in {first[name].weights, later[name].weights} - {runner.weights_of(name)}:
            refuse(f"changes {name}, which is frozen", node.line)
    for name in trainable:
        if changed := [key for key, slot in slots_of(before[name]).items() if after[name].get(key) != slot]:
            refuse(f"removes state[{changed[0]!r}] of {name}, or gives it another shape or type")
    rules = Rules()
    names = {name: _add_rule(runner, rules, name, held[name].group, first[name], later[name]) for name in trainable}
    names = {name: names[other] for name, other in represented.items()}
    layouts = {name: Layout(before[other], after[other]) for name, other in represented.items()}
    keys = list(map(list, runner.asked))
    return TracedStep(rules.by_name, names, layouts, keys, runner.arithmetic.guards, runner.assumptions)
