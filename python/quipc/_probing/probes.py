"""Finds out by trial whether a model keeps joined documents apart, and whether it evaluates as it trains."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from quipc._data.arrangement import Arrangement
from quipc._data.layouts import IGNORED
from quipc._models.masks import mask_documents, number_documents
from quipc._recurrences.stock import Recurrences
from quipc._support.private import TorchDispatchMode
from quipc._tracing.modes import in_modes

Tensors = dict[str, torch.Tensor]

SEE_EACH_OTHER = "documents in one row would see each other"
_DO_NOT_RESTART = "its positions do not restart with each document"

# Three documents, of which the middle one is watched. Their sum is a prime, so that nothing else has that size.
_OUTER, _MIDDLE = 5, 7
_LENGTH = 2 * _OUTER + _MIDDLE
_WATCHED = slice(_OUTER, _OUTER + _MIDDLE)
# Of the effect without a boundary. Not zero, as a mixture of experts rounds otherwise when its routing changes.
_MOST_ROUNDING_IN_LOGITS, _MOST_ROUNDING_IN_A_LOSS = 0.1, 0.05
_TRIALS = 3
# Of the values that stand in for zeros which training will change.
_DEVIATION = 0.01

_aten = torch.ops.aten
_LOOKUPS = {
    *(_aten.index, _aten.index_select, _aten.gather, _aten.embedding),
    *(_aten.index_put, _aten.index_put_, _aten.index_add, _aten.index_add_, _aten.index_copy, _aten.index_copy_),
    *(_aten.scatter, _aten.scatter_, _aten.scatter_add, _aten.scatter_add_),
}


def _map(function: Callable[[torch.Tensor], object], value: Any) -> Any:
    """For the arguments and results of ops. PyTorch's own maps would take most of a trial's time."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    return [_map(function, item) for item in value] if isinstance(value, list | tuple) else value


def _tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _map(found.append, value)
    return found


@contextlib.contextmanager
def as_if_exported() -> Iterator[None]:
    """Models ask, and then take the path that is compiled. PyTorch's plain attention needs no plan to be built."""
    with (
        torch.no_grad(),
        sdpa_kernel(SDPBackend.MATH),
        mock.patch.multiple(torch.compiler, is_compiling=lambda: True, is_exporting=lambda: True),
    ):
        yield


@contextlib.contextmanager
def _as_if_trained(model: nn.Module) -> Iterator[None]:
    """A branch that ends in zeros, as an adapter or a new gate does, shows what it mixes only once they have moved."""
    generator = torch.Generator().manual_seed(0)
    zeros = [(weight, weight.data) for weight in model.parameters() if weight.requires_grad and not weight.any()]
    try:
        for weight, values in zeros:
            weight.data = _DEVIATION * torch.randn(values.shape, generator=generator, device="cpu").to(values)
        yield
    finally:
        for weight, values in zeros:
            weight.data = values


class _PlaceWatcher(TorchDispatchMode):
    """Follows the indices of a row's tokens, and repeats each op on them as if they lay at the end of a long row.

    Comparing two of them, as a causal mask or a window does, gives the same there. Chunks and position tables do not.
    """

    def __init__(self, longest: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # The second shows what repeats with a period.
        self._offsets = [max(longest - _LENGTH, 2) - back for back in range(2)]
        # By the id of each tensor that depends on the place: the tensor, and its value at each offset.
        self._moved: dict[int, tuple[torch.Tensor, list[torch.Tensor]]] = {}
        self.does_place_matter = False
        self.roundoff = 0.0

    def _repeat(self, op: Any, arguments: Any, place: int) -> list[torch.Tensor]:
        args, kwargs = _map(lambda t: (self._moved[id(t)][1][place] if id(t) in self._moved else t).clone(), arguments)
        return _tensors_in(op(*args, **kwargs))

    def _follow(self, here: torch.Tensor, there: list[torch.Tensor], *, meets_others: bool) -> None:
        self._moved.pop(id(here), None)
        if all(map(here.equal, there)):
            return
        self._moved[id(here)] = here, there
        if here.is_floating_point():  # it may yet be rounded to the same
            self.does_place_matter |= meets_others
        else:
            self.does_place_matter |= not all(map(torch.equal, (here + offset for offset in self._offsets), there))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given, repeated = _tensors_in((args, kwargs)), []
        is_moved = [id(tensor) in self._moved for tensor in given]
        if any(is_moved[1:]) and op.overloadpacket in _LOOKUPS:
            self.does_place_matter |= _LENGTH not in given[0].shape
        elif any(is_moved) and not self.does_place_matter:
            repeated = [self._repeat(op, (args, kwargs), place) for place in range(len(self._offsets))]
        result = op(*args, **kwargs)
        for index, tensor in enumerate(_tensors_in(result)):
            if repeated:
                meets_others = any(other.dim() and id(other) not in self._moved for other in given)
                self._follow(tensor, [results[index] for results in repeated], meets_others=meets_others)
            if tensor.is_floating_point():
                self.roundoff = max(self.roundoff, torch.finfo(tensor.dtype).eps)
        if op.overloadpacket is _aten.arange and len(result) == _LENGTH:
            self._moved[id(result)] = result, [result + offset for offset in self._offsets]
        return result


def _draw_tokens(model: Any, *shape: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.get_text_config().vocab_size, shape, generator=generator, device="cpu")
    return ids.to(model.device)


def _has_gradient_outside(model: Any, logits: Callable[[], torch.Tensor]) -> bool:
    """Whether any reaches the other documents' embeddings. Unlike a difference, that is exactly zero behind a mask."""
    nudge = torch.zeros(_LENGTH, 1, device=model.device, requires_grad=True)
    embedding = model.get_input_embeddings()
    with embedding.register_forward_hook(lambda *call: call[-1] * (1 + nudge).to(call[-1])), torch.enable_grad():
        (gradient,) = torch.autograd.grad(logits().square().sum(), nudge)
    gradient[_WATCHED] = 0
    return bool(gradient.any())


def _compare_joined(model: Any, longest: int) -> str | None:
    # Two rows, so that the indices of a row differ from those of all tokens, which a mixture of experts sorts.
    ids, changed = _draw_tokens(model, 2, 2, _LENGTH)
    changed[:, _WATCHED] = ids[:, _WATCHED]
    positions = torch.cat([torch.arange(length) for length in (_OUTER, _MIDDLE, _OUTER)]).to(ids.device).repeat(2, 1)

    def logits(ids: torch.Tensor, watched: slice = _WATCHED, **more: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = model(input_ids=ids, use_cache=False, **more).logits[:, watched]
        return result.flatten(0, 1).float()

    with _PlaceWatcher(longest) as watcher:
        joined = logits(ids, position_ids=positions)
    if not joined.isfinite().all():
        return "its logits are not finite"
    if leak := (joined - logits(changed, position_ids=positions)).abs().mean():
        may_be_rounding = leak < _MOST_ROUNDING_IN_LOGITS * (logits(ids) - logits(changed)).abs().mean()
        if not may_be_rounding or _has_gradient_outside(model, lambda: logits(ids, position_ids=positions)):
            return SEE_EACH_OTHER
    # As in a padded row. The median passes over the few tokens that rounding sends to another expert.
    alone = logits(ids.roll(-_OUTER, 1), slice(_MIDDLE))
    error, variation = ((alone - other).norm(dim=1).median() for other in (joined, alone.mean(0)))
    is_alike = error <= math.sqrt(watcher.roundoff) * variation
    return None if is_alike and not watcher.does_place_matter else _DO_NOT_RESTART


def find_obstacle(model: Any, longest: int) -> str | None:
    """Why a document in a row of `longest` tokens would not get the logits that it gets alone. None if it would."""
    try:
        with Recurrences(model).by_document(), as_if_exported(), in_modes(model, None), _as_if_trained(model):
            return _compare_joined(model, longest)
    except Exception as error:  # models raise anything
        return f"it fails on a row with position_ids ({type(error).__name__}: {error!s:.200})"


def keep_apart(model: Any, longest: int) -> str | None:
    """`find_obstacle`, but a model that only lacks arguments for joined rows keeps getting them from now on."""
    obstacle = find_obstacle(model, longest)
    if obstacle != SEE_EACH_OTHER:
        return obstacle
    with contextlib.ExitStack() as hooks:
        for hook in filter(None, (add(model) for add in (number_documents, mask_documents))):
            hooks.callback(hook.remove)
            if not find_obstacle(model, longest):
                hooks.pop_all()
                return None
    return obstacle


def leaks_when_compiled(loss_of: Callable[[Tensors], float], arrangement: Arrangement, vocabulary: int) -> bool:
    """Fills the largest shape with documents, and labels every other one. The rest must not matter to the loss."""
    shape = arrangement.largest
    # Two of them are no longer than a row of the data, for which the model has positions.
    rows = arrangement.order.rows
    size = max(min(int(rows.lengths.max()) // rows.sides, shape.length) // 2, 1)
    places = np.broadcast_to(np.arange(shape.length), shape)
    is_labelled = places // size % 2 == 1

    def effect(trial: int, period: int) -> float:
        ids, others, targets = np.random.default_rng(trial).integers(vocabulary, size=(3, *shape))
        rest = {"targets": np.where(is_labelled, targets, IGNORED), "position_ids": places % period}
        batches = ({"input_ids": tokens, **rest} for tokens in (ids, np.where(is_labelled, ids, others)))
        first, second = (loss_of({name: torch.from_numpy(array) for name, array in b.items()}) for b in batches)
        return abs(first - second)

    if (first := effect(0, size)) == 0:
        return False
    leak = first + sum(effect(trial, size) for trial in range(1, _TRIALS))
    return not leak < _MOST_ROUNDING_IN_A_LOSS * sum(effect(trial, 2 * size) for trial in range(_TRIALS))


class _DeviationError(Exception):
    pass


class _OpList(TorchDispatchMode):
    """Lists the ops that run. Given a list, it stops before the first op that is not on it, which may change state."""

    def __init__(self, expected: list[object] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[object] = []
        self._expected = expected

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops.append((op, _map(lambda t: (t.shape, t.dtype), (args, kwargs))))
        if self._expected is not None and self._expected[len(self.ops) - 1 : len(self.ops)] != self.ops[-1:]:
            raise _DeviationError
        return op(*args, **(kwargs or {}))


def evaluates_as_it_trains(
    root: nn.Module, loss_fn: Callable[[Any, Tensors], Any], model: Any, *, has_positions: bool
) -> bool:
    """Whether the loss runs the same ops in eval mode, so that one trace serves both. `root` holds the `model`."""
    batch = dict(zip(("input_ids", "targets"), _draw_tokens(model, 2, 1, _MIDDLE), strict=True))
    if has_positions:
        batch["position_ids"] = torch.arange(_MIDDLE, device=model.device)[None] % _OUTER
    with contextlib.suppress(Exception), Recurrences(model).by_document(), as_if_exported():
        with in_modes(root, None), _OpList() as evaluation:
            expected = _tensors_in(loss_fn(root, batch))
        with _OpList(evaluation.ops) as training:
            results = _tensors_in(loss_fn(root, batch))
        return len(training.ops) == len(evaluation.ops) and all(map(torch.equal, results, expected))
    return False
