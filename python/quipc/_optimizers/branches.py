"""Follows a step down both sides of each branch on a value that only the device knows, and joins the results."""

import functools

from quipc._optimizers.entries import Form, Outcome
from quipc._optimizers.graph import INDEPENDENCE, Graph, Node
from quipc._optimizers.refusal import Line, refuse
from quipc._optimizers.runs import Runner

_MOST_PATHS = 32

# The conditions that one parameter's update has met, with their answers.
Path = tuple[tuple[Node, bool], ...]


def _refuse_dependence(name: str, line: Line) -> None:
    refuse(f"lets another parameter's values decide how {name} is updated. {INDEPENDENCE}", line)


def _decide(
    taken: dict[str, dict[Node, bool]], plans: dict[str, list[bool]], usual: dict[str, bool], condition: Node
) -> bool:
    assert condition.owner is not None
    own, plan = taken[condition.owner], plans.get(condition.owner, [])
    if condition not in own:
        if len(own) == _MOST_PATHS:
            refuse("loops on a tensor's value. Loop a fixed number of times")
        own[condition] = plan[len(own)] if len(own) < len(plan) else usual[condition.owner]
    return own[condition]


def _explore(
    runner: Runner, forms: dict[str, Form], usual: dict[str, bool], found: dict[str, dict[Path, Outcome]]
) -> None:
    """All parameters walk their own trees side by side. `usual` is each one's first answer to a new condition."""
    pending: dict[str, list[list[bool]]] = {name: [[]] for name in forms}
    while plans := {name: own.pop() for name, own in pending.items() if own}:
        taken: dict[str, dict[Node, bool]] = {name: {} for name in forms}
        outcomes = runner.run(forms, functools.partial(_decide, taken, plans, usual))
        line = next((condition.line for own in taken.values() for condition in own), None)
        for name, outcome in outcomes.items():
            if found[name].setdefault(tuple(taken[name].items()), outcome) != outcome:
                _refuse_dependence(name, line)
            if len(found[name]) > _MOST_PATHS:
                refuse(f"branches on tensors' values in over {_MOST_PATHS} ways. Choose with torch.where", line)
            answers = list(taken[name].values())
            for depth in range(len(plans[name]), len(answers)) if name in plans else ():
                pending[name].append([*answers[:depth], not answers[depth]])


def choose(graph: Graph, condition: Node, if_true: Outcome, if_false: Outcome) -> Outcome:
    if differing := [key for key in if_true.form | if_false.form if _differs(if_true.form, if_false.form, key)]:
        nodes = [outcome.slots[differing[0]] for outcome in (if_false, if_true) if differing[0] in outcome.slots]
        refuse(
            f"gives state[{differing[0]!r}] another shape or type in some steps, or has it only in some. "
            "Create it in the first step, as a number or a tensor",
            condition.line or next((node.line for node in nodes), None),
        )
    slots = {key: graph.choose(condition, node, if_false.slots[key]) for key, node in if_true.slots.items()}
    return Outcome(graph.choose(condition, if_true.weights, if_false.weights), slots, if_true.form)


def _differs(first: Form, second: Form, key: str) -> bool:
    return key not in first or key not in second or first[key] != second[key]


def _join(graph: Graph, name: str, paths: dict[Path, Outcome]) -> Outcome:
    if list(paths) == [()]:
        return paths[()]
    condition = next(path[0][0] for path in paths if path)
    sides = [
        {path[1:]: own for path, own in paths.items() if path[:1] == ((condition, side),)} for side in (True, False)
    ]
    if not all(sides) or sum(map(len, sides)) != len(paths):
        _refuse_dependence(name, condition.line)
    return choose(graph, condition, *(_join(graph, name, side) for side in sides))


def follow_branches(runner: Runner, forms: dict[str, Form]) -> dict[str, Outcome]:
    found: dict[str, dict[Path, Outcome]] = {name: {} for name in forms}
    _explore(runner, forms, dict.fromkeys(forms, False), found)
    if len(branching := [name for name in forms if len(found[name]) > 1]) > 1:
        # Where all parameters answer alike, a branch on whether any has some property would look like each one's own.
        _explore(runner, forms, dict.fromkeys(forms, False) | dict.fromkeys(branching[::2], True), found)
    return {name: _join(runner.graph, name, paths) for name, paths in found.items()}
