"""Takes the place of a trainer's loss function. The loss that it returns brings compiled gradients."""

import contextlib
import gc
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from quipc._attach import followed, nests
from quipc._attach.backward_step import BackwardStep
from quipc._attach.options import Options
from quipc._attach.rehearsal import Caller, Rehearsal
from quipc._attach.replay import PLAIN, Script
from quipc._attach.unknown import Unknown
from quipc._errors import CompileError, Error
from quipc._plan import Plan
from quipc._state.recording import current_recording
from quipc._support import private

Context = contextlib.AbstractContextManager[object]
Arguments = dict[str, Any]

_LOSS = "loss"
_NO_LOSS = (
    "the step returned None whether its branches on tensors' values were all taken or none was, so there is no loss to "
    "compile. Join their conditions into one"
)
# How far the replay's loss may be from the compiled one, with and without 16-bit values between them.
_NARROW_TOLERANCE, _TOLERANCE = 3e-2, 1e-3


class Padded(NamedTuple):
    """Arguments of few distinct shapes, which give the original ones' loss."""

    arguments: Arguments
    # Turns a module's output for them into that for the original ones.
    cut: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
    # Whether the model gets them as one row, which needs a step of its own.
    is_joined: bool = False


class Host:
    """What one library's trainer needs."""

    # What the loss function reads of these two is guarded.
    trainer: Any
    function: Callable[..., Any]
    model: Any
    device: torch.device
    precision: str

    def call(self, arguments: Arguments) -> Any:
        """Of `function`."""
        raise NotImplementedError

    def progress(self) -> tuple[int, int]:
        """The updates so far, and this process's rank."""
        raise NotImplementedError

    def pad(self, arguments: Arguments, options: Options) -> Padded:
        """Where this does nothing, padding needs a proof."""
        return Padded(arguments)

    def hiding_counters(self) -> Context:
        """Around a trace and each check of its guards."""
        return contextlib.nullcontext()

    def tracing(self) -> Context:
        return contextlib.nullcontext()

    def while_running(self) -> None:
        """The device is busy with the pass, so the host's work costs no time."""

    def replaying(self) -> Context:
        return contextlib.nullcontext()

    def make_caller(self, arguments: Arguments) -> Caller:
        """For one trace. It takes out of the arguments what `pad` has added for it."""
        return operator.call

    def note_plan(self, plan: Plan) -> None:
        """Of a new step. `pad` is called again afterwards."""

    def recover(self, error: CompileError) -> bool:
        """Whether `pad` will now give something else to compile."""
        return False


def _is_per_row_data(value: object) -> bool:
    """Such as a list of texts."""
    is_sequence = isinstance(value, list | tuple)
    return is_sequence and not any(isinstance(leaf, torch.Tensor) for leaf in nests.leaves(value).values())


def _find_loss(returned: Any) -> Any:
    if isinstance(returned, Mapping):
        return returned.get(_LOSS)
    return returned[0] if isinstance(returned, tuple) else returned


def _with_loss(returned: Any, loss: torch.Tensor) -> Any:
    if isinstance(returned, Mapping):
        return {**returned, _LOSS: loss}
    return (loss, *returned[1:]) if isinstance(returned, tuple) else loss


class CompiledLoss:
    """It compiles at its first call."""

    def __init__(self, host: Host, options: Options) -> None:
        self._host, self._options = host, options
        self._step: BackwardStep | None = None
        self._is_joined = False
        # Those of the call at hand, and by name the numbers, flags and texts among them.
        self._arguments: Arguments = {}
        self._plain: dict[str, Any] = {}
        # The results of a graph are named "INDEX NAME", after its script. It has none if it needs no replay.
        self._scripts: list[Script | None] = [None]
        # The update that the latest call belonged to, and the calls before it in that update.
        self._position = -1, 0
        # What a trace tells a branch on a tensor's value, and the latest trace if it has ended without a loss.
        self._takes_branches = True
        self._lossless: Rehearsal | None = None

    def __call__(self, arguments: Arguments, wrapper: nn.Module) -> Any:
        """`wrapper` is the model, or the DDP around it."""
        if wrapper is self._host.model:
            return self._compute(arguments, is_distributed=False)
        returned: list[Any] = []

        def forward(_: object) -> Any:
            redirection.close()  # which the guards must not see
            returned.append(self._compute(arguments, is_distributed=True))
            return _find_loss(returned[0])

        # DDP shares the buffers before its module's call, and prepares for the backward pass after it.
        with contextlib.ExitStack() as redirection:
            redirection.enter_context(private.replacing_call(self._host.model, forward))
            loss = wrapper(None)
        return _with_loss(returned[0], loss)

    def _compute(self, arguments: Arguments, *, is_distributed: bool) -> Any:
        """Lightning's step may return None, to skip its batch."""
        for _ in ("one way", "the other"):
            try:
                return self._compute_once(arguments, is_distributed=is_distributed)
            except CompileError:
                lossless, self._lossless = self._lossless, None
                if lossless is None:
                    raise
            if not lossless.has_guessed:
                break
            self._takes_branches = not self._takes_branches  # as for `if loss.isnan(): return None`
        if self._host.call(arguments) is not None:
            raise CompileError(_NO_LOSS)
        return None

    def _compute_once(self, arguments: Arguments, *, is_distributed: bool) -> Any:
        host, self._lossless = self._host, None
        try:
            while (padded := host.pad(arguments, self._options)).is_joined != self._is_joined or self._step is None:
                self._compile(padded)
            batch = self._take_apart(padded.arguments)
            with host.hiding_counters():
                result = self._step.run(batch, self._advance(), lambda names: self._script_of(names) is not None)
        finally:
            self._arguments = {}
        host.while_running()
        outputs = {name.partition(" ")[2]: tensor for name, tensor in result.tensors.items()}
        returned = loss = outputs.pop(_LOSS)
        if script := self._script_of(list(result.tensors)):
            results = {name: padded.cut(tensor) for name, tensor in outputs.items()}
            with self._step.rewinding_buffers(), host.replaying(), script.replaying(results):
                returned = host.call(arguments)
            loss = _find_loss(returned)
        # Only now, so that the replay has overlapped the pass. It raises for an index out of range.
        compiled = result.loss
        if returned is None:
            return None
        if script:
            self._check_same(loss, compiled, outputs)
        return _with_loss(returned, self._step.with_gradients(loss, reaches_parameters=is_distributed))

    def _compile(self, padded: Padded) -> None:
        host, batch = self._host, self._take_apart(padded.arguments)
        if self._step:
            self._step = None
            gc.collect()  # of its memory, which the next one needs
        try:
            with host.hiding_counters():
                self._step = self._options.compile(
                    host.model, self._trace, batch, host.device, host.precision, is_joined=padded.is_joined
                )
        except CompileError as error:
            if not host.recover(error):
                raise
        else:
            self._is_joined = padded.is_joined
            host.note_plan(self._step.plan)

    def _advance(self) -> int:
        """A number for this call's random draws, which a resumed run arrives at too."""
        (update, rank), (latest, calls) = self._host.progress(), self._position
        self._position = update, calls + 1 if update == latest else 0
        return rank << 48 | update << 16 | self._position[1]

    def _script_of(self, names: list[str]) -> Script | None:
        return self._scripts[int(names[0].partition(" ")[0])]

    def _take_apart(self, arguments: Arguments) -> dict[str, torch.Tensor]:
        leaves = {nests.name_of(path): leaf for path, leaf in nests.leaves(arguments, _is_per_row_data).items()}
        plain = {name: leaf for name, leaf in leaves.items() if type(leaf) in PLAIN}
        if plain.keys() != self._plain.keys():
            self._plain.clear()
        self._plain.update(plain)
        self._arguments = arguments
        return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}

    def _trace(self, _: nn.Module, batch: dict[str, torch.Tensor]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        host, recording = self._host, current_recording.get()
        recording.follow(host.trainer, "trainer")
        recording.follow(host.function, "the loss function")
        recording.follow(self._plain, "the arguments")
        plain = followed.read_all(self._plain)

        def stand_in(path: nests.Path, _: object) -> Any:
            if (name := nests.name_of(path)) in batch:
                return batch[name].clone()  # what the loss writes into its batch, a replay writes again
            return plain[name] if name in plain else Unknown(f"{name} of the batch")

        arguments = recording.unreported(nests.rebuild, self._arguments, stand_in, _is_per_row_data)
        rehearsal = recording.unreported(Rehearsal, host.model, recording, self._takes_branches)
        caller = recording.unreported(host.make_caller, arguments)
        with host.tracing(), rehearsal.watching(caller):
            returned = host.call(arguments)
        if returned is None:
            recording.unreported(setattr, self, "_lossless", rehearsal)
            raise CompileError(_NO_LOSS)
        script, outputs = rehearsal.finish(returned, loss := _find_loss(returned))
        index = recording.unreported(self._enter, script)
        return loss, {}, {f"{index} {name}": tensor for name, tensor in {_LOSS: loss, **outputs}.items()}

    def _enter(self, script: Script | None) -> int:
        outlines = [known and known.outline() for known in self._scripts]
        if (outline := script and script.outline()) in outlines:
            return outlines.index(outline)
        self._scripts.append(script)
        return len(outlines)

    def _check_same(self, loss: Any, compiled: float, outputs: dict[str, torch.Tensor]) -> None:
        """A last defence against Python that has taken another path than in the trace."""
        own = float(loss.detach()) if isinstance(loss, torch.Tensor) else None
        is_narrow = torch.is_autocast_enabled(self._host.device.type) or any(
            tensor.dtype in (torch.float16, torch.bfloat16) for tensor in outputs.values()
        )
        tolerance = _NARROW_TOLERANCE if is_narrow else _TOLERANCE
        if own is None or not (
            math.isclose(own, compiled, rel_tol=tolerance, abs_tol=tolerance)
            or not (math.isfinite(own) or math.isfinite(compiled))
        ):
            raise Error(
                f"the loss is {own}, but the compiled pass has differentiated one of {compiled}. "
                "Do not let it depend on a branch on a tensor's value, or on state outside Python and PyTorch"
            )
