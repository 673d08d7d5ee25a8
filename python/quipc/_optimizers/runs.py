"""Runs an optimizer's step on stand-ins, and leaves the optimizer as it was."""

import collections
import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Container, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from quipc._errors import CompileError
from quipc._optimizers.calls import Calls
from quipc._optimizers.entries import Entry, Form, Outcome
from quipc._optimizers.graph import NUMBER, Graph, Node, NumberName, Type, widen
from quipc._optimizers.groups import GroupView, read_hyperparameters
from quipc._optimizers.numbers import Arithmetic
from quipc._optimizers.refusal import find_line, refuse
from quipc._optimizers.tensors import Recorder
from quipc._state.assumptions import Assumptions
from quipc._state.numbers import lifting_functions
from quipc._state.recording import Frames, Recording
from quipc._state.scope import is_followed
from quipc._support import private
from quipc._tensors.model import ModelTensors

WEIGHTS, GRADIENT = "weights", "gradient"


def as_self(text: str) -> str:
    """The recorder names what it meets by the way from `loss_fn`, for which it is given the optimizer."""
    return text.replace("loss_fn", "self", 1)


def _refuse_for_recorder(message: str, frames: Frames | None = None) -> NoReturn:
    """Its messages are about a loss, and their advice is for that."""
    refuse(as_self(message.removeprefix("the loss ").partition(". ")[0]), find_line(frames) if frames else None)


def foreign_modules(optimizer: Optimizer) -> list[str]:
    """Those of its classes and its step that are neither PyTorch's nor quipc's."""
    modules = {kind.__module__ for kind in type(optimizer).__mro__}
    function: Any = type(optimizer).step
    while function:
        modules.add(getattr(function, "__globals__", {}).get("__name__", "builtins"))
        function = getattr(function, "__wrapped__", None)
    return [name for name in modules if is_followed(name) and not name.startswith(("torch.optim", "builtins"))]


class Runner:
    def __init__(
        self,
        optimizer: Optimizer,
        step: Callable[[Any], Any],
        parameters: dict[str, torch.Tensor],
        trainable: Container[str],
        constants: Container[NumberName],
    ) -> None:
        """The step sees only `parameters`. The hyperparameters among `constants` are compiled in."""
        self._optimizer, self._step, self._parameters, self._trainable = optimizer, step, parameters, trainable
        self._constants = constants
        self.graph = Graph()
        self._recorder = Recorder(self.graph)
        values = {
            NumberName(index, name): value
            for index, group in enumerate(optimizer.param_groups)
            for name, value in read_hyperparameters(group, [key for key in group if key != "params"]).items()
        }
        self.arithmetic = Arithmetic(self._recorder, values)
        # For each group, the keys that the step has asked for.
        self.asked: list[dict[str, None]] = [{} for _ in optimizer.param_groups]
        # What the step has read besides: attributes, globals and closures. PyTorch's own classes read none.
        self.assumptions = Assumptions()
        own = foreign_modules(optimizer)
        self._globals = [vars(sys.modules[name]) for name in own if name in sys.modules]
        self._is_recorded = bool(own)

    def weights_of(self, name: str, part: str = WEIGHTS) -> Node:
        parameter = self._parameters[name]
        return self.graph.input(name, part, Type(tuple(parameter.shape), widen(parameter.dtype)))

    def _hyperparameter(self, group: int, name: str, value: Any) -> Any:
        number = NumberName(group, name)
        if number in self._constants:
            node = self.graph.constant(float(value), NUMBER)
        else:
            node = self.graph.input(None, number, NUMBER)
        if not isinstance(value, torch.Tensor):
            return self.arithmetic.number(node)
        return self._recorder.stand_in(self.graph.reshape(self.graph.convert(node, value.dtype), tuple(value.shape)))

    def _refuse_other(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer is not self._optimizer:
            refuse(f"calls that of another optimizer, {type(optimizer).__name__}. Pass quipc a list of optimizers")

    @contextlib.contextmanager
    def _tracing(self, state: dict[Any, Any], groups: list[GroupView]) -> Iterator[None]:
        with (
            mock.patch.object(self._optimizer, "state", state),
            mock.patch.object(self._optimizer, "param_groups", groups),
            register_optimizer_step_pre_hook(self._refuse_other),
            torch.compiler.set_stance("force_eager"),
            torch.inference_mode(False),
            torch.no_grad(),
            private.without_autocast(),
            lifting_functions(self._globals),
        ):
            try:
                yield
            except CompileError:
                raise
            except Exception as error:
                frames = list(traceback.walk_tb(error.__traceback__))[::-1]
                refuse(f"cannot be traced: {type(error).__name__}: {error}", find_line(frames))

    def run(self, forms: dict[str, Form], decide: Callable[[Node], bool]) -> dict[str, Outcome]:
        """Each parameter's state has that form before the step."""
        recorder, arithmetic = self._recorder, self.arithmetic
        calls, arithmetic.decide = Calls(recorder, arithmetic), decide
        new_entry = functools.partial(Entry, recorder, arithmetic)
        state: dict[Any, Any] = collections.defaultdict(new_entry)
        for name, parameter in self._parameters.items():
            weights = calls.stand_ins[id(parameter)] = recorder.stand_in(self.weights_of(name))
            if name in self._trainable:
                calls.gradients[id(weights)] = recorder.stand_in(self.weights_of(name, GRADIENT))
            if forms[name]:
                state[parameter].fill(name, forms[name])
        groups = [
            GroupView(
                group | {"params": [own for own in group["params"] if id(own) in calls.stand_ins]},
                functools.partial(self._hyperparameter, index),
                self.asked[index],
            )
            for index, group in enumerate(self._optimizer.param_groups)
        ]

        def step() -> dict[str, Outcome]:
            with calls, recorder:
                self._step(self._optimizer)
            outcomes, memories = {}, {weights.memory for weights in calls.stand_ins.values()}
            for name, parameter in self._parameters.items():
                entry = state.pop(parameter, {})
                if type(entry) is not Entry:
                    entry, given = new_entry(), entry
                    entry.update(given)
                outcomes[name] = entry.finish(calls.stand_ins[id(parameter)], memories)
            if state:
                key = next(iter(state))
                refuse(f"keeps self.state[{key!r}], which belongs to no parameter. Keep it in self.state[p]")
            return outcomes

        if not self._is_recorded:
            with self._tracing(state, groups):
                return step()
        recording = Recording(ModelTensors(nn.Module()), self._optimizer, self.assumptions, _refuse_for_recorder)
        with self._tracing(state, groups):
            outcomes = recording.run(step)
        for change in recording.lasting_changes():
            refuse(
                f"changes {as_self(change.name)}, which a compiled step would not do again. Keep it in self.state[p]",
                find_line([change.where] if change.where[0] else []),
            )
        recording.keep_reads()
        return outcomes
