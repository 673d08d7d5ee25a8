"""Runs a trainer's own loss after the compiled pass, with that pass's results in place of the model's calls."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from quipc._attach import nests
from quipc._errors import Error
from quipc._state.effects import NotKept
from quipc._support import private

DRAWS = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "bernoulli", "multinomial"),
    *("normal", "uniform", "random", "exponential", "poisson", "gumbel_softmax"),
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"),
}
# Leaves of these types keep their value. Any other gives way to a Slot.
PLAIN = (type(None), bool, int, float, str)
_OTHER_PATH = (
    "the loss has called other modules than when it was compiled, so its gradient would be wrong. "
    "Do not choose them by a tensor's value"
)


def function_name(function: Any) -> str:
    return str(getattr(function, "__name__", "")).partition(".")[0]


def is_draw(name: str) -> bool:
    return name.removesuffix("_") in DRAWS


class Slot:
    """Takes the place of a tensor, or of an object that no step has."""

    def __init__(self, name: str) -> None:
        self.name = name


class Cue(NamedTuple):
    """A call that the compiled pass has made for the loss."""

    # A module, or the name of a function that draws random numbers.
    callee: nn.Module | str
    # Its result, with a Slot for each tensor.
    template: Any

    def outline(self) -> object:
        leaves = nests.leaves(self.template).items()
        return self.callee, type(self.template), [(path, type(v) is Slot or v) for path, v in leaves]


class _Drawing(TorchFunctionMode):
    def __init__(self, answer: Callable[[str], Any]) -> None:
        super().__init__()
        self._answer = answer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if not is_draw(name := function_name(func)):
            return func(*args, **(kwargs or {}))
        return args[0].copy_(self._answer(name)) if name.endswith("_") else self._answer(name)


@dataclasses.dataclass
class Script:
    """The calls of one trace, in order."""

    cues: list[Cue]

    def outline(self) -> object:
        return [cue.outline() for cue in self.cues]

    @contextlib.contextmanager
    def replaying(self, results: Mapping[str, torch.Tensor]) -> Iterator[None]:
        remaining = iter(self.cues)

        def fill(_: nests.Path, leaf: Any) -> Any:
            if type(leaf) is not Slot:
                return leaf
            return results[leaf.name] if leaf.name in results else NotKept(f"the output {leaf.name}")

        def answer(callee: nn.Module | str) -> Any:
            cue = next(remaining, None)
            if cue is None or cue.callee != callee:
                raise Error(_OTHER_PATH)
            return nests.rebuild(cue.template, fill)

        def answering(module: nn.Module) -> private.Patch:
            return private.replacing_call(module, lambda *_, **__: answer(module))

        callees = {cue.callee for cue in self.cues}
        with contextlib.ExitStack() as stack:
            for module in (callee for callee in callees if isinstance(callee, nn.Module)):
                stack.enter_context(answering(module))
            if any(isinstance(callee, str) for callee in callees):
                stack.enter_context(_Drawing(answer))
            yield
        if next(remaining, None):
            raise Error(_OTHER_PATH)
