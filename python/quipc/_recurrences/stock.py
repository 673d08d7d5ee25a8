"""Finds the functions for recurrences that a model calls, and replaces those that their stand-ins agree with."""

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

from quipc._errors import warn
from quipc._recurrences.catalog import KINDS, Arguments
from quipc._recurrences.op import LARGEST_HEAD
from quipc._tensors.trees import tensors_in

# Of a result's largest element. Both sides compute in fp32.
_TOLERANCE = 2e-4
# The arguments that give each token's document, and where the documents of the joined rows end.
_NUMBERS, _ENDS = "seq_idx", ("cu_seqlens", "cu_seq_lens_q")
# Each computes a whole layer.
_SHORTCUTS = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")


def _find_starts(keywords: Arguments, rows: int, length: int) -> torch.Tensor | None:
    """From either of the ways in which transformers tells fused kernels of documents."""
    documents = keywords.get(_NUMBERS)
    if documents is None:
        given = (keywords.get(name) for name in _ENDS)
        if (ends := next((tensor for tensor in given if tensor is not None), None)) is None:
            return None
        documents = (torch.arange(rows * length, device=ends.device).view(rows, length, 1) >= ends).sum(-1)
    starts: torch.Tensor = documents.diff(dim=1, prepend=documents[:, :1]).expand(rows, length) != 0
    return starts


class _Call(NamedTuple):
    arguments: Arguments
    starts: torch.Tensor | None


class Stock:
    """One of transformers' functions, with two ways to call it that begin anew with each document."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name, self._kind = function, name, KINDS[name]
        # Where the package `kernels` is installed, it makes a module of each.
        self._signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
        self._known = list(inspect.signature(self._kind.stand_in).parameters)[1:]

    def _bind(self, args: Any, kwargs: Arguments) -> _Call | str:
        """Or why the stand-in cannot take this call."""
        kind, bound = self._kind, self._signature.bind(*args, **kwargs)
        understood = (*self._known, *kind.hints)
        for name in bound.arguments:
            if name not in understood and self._signature.parameters[name].kind != inspect.Parameter.VAR_KEYWORD:
                return f"its argument {name} is new to quipc"
        bound.apply_defaults()
        arguments = {name: value for name, value in bound.arguments.items() if name in understood}
        if any(arguments[name].shape[dim] > LARGEST_HEAD for name, dim in kind.head_sizes.items()):
            return f"its heads have more than {LARGEST_HEAD} elements"
        shape = arguments[kind.by_token[0]].shape
        return _Call(arguments, _find_starts(kwargs, shape[0], shape[kind.token_dim]))

    def stand_in(self, *args: Any, **kwargs: Any) -> Any:
        call = self._bind(args, kwargs)
        if isinstance(call, str):
            _warn_of_unrolling(self._name, call)
            return self._function(*args, **kwargs)
        known = {name: value for name, value in call.arguments.items() if name in self._known}
        return self._kind.stand_in(call.starts, **known)

    def by_document(self, *args: Any, **kwargs: Any) -> Any:
        """In eager PyTorch, and with no code of the stand-in's."""
        call = self._bind(args, kwargs)
        if isinstance(call, str) or call.starts is None:
            return self._function(*args, **kwargs)
        outputs, states = [], []
        for row, starts in enumerate(call.starts):
            edges = [0, *starts.nonzero().flatten().tolist(), len(starts)]
            results = [self._run_document(call.arguments, row, *span) for span in itertools.pairwise(edges)]
            outputs.append(torch.cat([tensors_in(result)[0] for result in results], self._kind.token_dim))
            states += tensors_in(results[-1])[1:]
        if isinstance(results[-1], torch.Tensor):
            return torch.cat(outputs)
        return torch.cat(outputs), torch.cat(states) if states else None

    def _run_document(self, arguments: Arguments, row: int, first: int, end: int) -> Any:
        kind, own = self._kind, dict(arguments)
        for name in kind.by_token:
            if own[name] is not None:
                own[name] = own[name][row : row + 1].narrow(kind.token_dim, first, end - first)
        if kind.initial_state and own[kind.initial_state] is not None:
            own[kind.initial_state] = None if first else own[kind.initial_state][row : row + 1]
        return self._function(**own)

    def agrees(self) -> bool:
        """On its results and their gradients, with no option and with all of them."""
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

        needed, others = self._kind.draw(draw)
        for arguments in (needed, needed | others):
            inputs = [tensor.requires_grad_() for tensor in tensors_in(arguments)]
            theirs, ours = (tensors_in(call(**arguments)) for call in (self._function, self.stand_in))
            if [(own.shape, own.dtype) for own in ours] != [(own.shape, own.dtype) for own in theirs]:
                return False
            weights = [draw(*result.shape) for result in theirs]
            for results in (theirs, ours):
                total = sum((result * weight).sum() for result, weight in zip(results, weights, strict=True))
                results += torch.autograd.grad(total, inputs)  # type: ignore[arg-type]
            pairs = zip(ours, theirs, strict=True)
            if not all((own - other).abs().max() <= _TOLERANCE * other.abs().max() for own, other in pairs):
                return False
        return True


def _warn_of_unrolling(name: str, reason: str) -> None:
    warn(f"transformers' {name} is compiled as it is written, which is slow and suits only short rows: {reason}")


def _without_fused_kernels() -> contextlib.AbstractContextManager[object]:
    """flash-linear-attention and its like take neither fp32 nor the CPU. transformers leaves them out of an export."""
    if not (module := sys.modules.get("transformers.integrations.hub_kernels")):
        return contextlib.nullcontext()
    answers: Any = dict.fromkeys(("is_torchdynamo_compiling", "is_torchdynamo_exporting"), lambda: True)
    return mock.patch.multiple(module, create=True, **answers)  # type: ignore[no-any-return]


@functools.cache
def _prove(function: Callable[..., Any], name: str) -> Stock | str:
    """Or why its stand-in may not be used."""
    try:
        with (
            _without_fused_kernels(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            stock = Stock(function, name)
            return stock if stock.agrees() else "it does not compute what quipc's kernels do"
    except Exception as error:  # a function of that name may do anything
        return f"it fails on a small input ({type(error).__name__}: {error!s:.200})"


def _declining(shortcut: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Without a fused kernel it gives None, and the layer goes on. But first it may refuse documents."""
    others = {name: value for name, value in kwargs.items() if name not in (_NUMBERS, *_ENDS)}
    result = shortcut(*args, **others)
    return result if result is None or len(others) == len(kwargs) else shortcut(*args, **kwargs)


class Recurrences:
    """Those in the files of a model's classes. Make this outside any trace."""

    def __init__(self, model: nn.Module) -> None:
        files = {kind.__module__ for own in set(map(type, model.modules())) for kind in own.__mro__}
        self._modules = [sys.modules[name] for name in sorted(files) if name.startswith("transformers.models.")]
        self._found = [(module, name, _prove(function, name)) for module, name, function in self._find(KINDS)]

    def __bool__(self) -> bool:
        return bool(self._found)

    def _find(self, names: Iterable[str]) -> list[tuple[ModuleType, str, Callable[..., Any]]]:
        pairs = itertools.product(self._modules, names)
        return [(module, name, vars(module)[name]) for module, name in pairs if name in vars(module)]

    @contextlib.contextmanager
    def _replacing(self, method: Callable[..., Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module, name, shortcut in self._find(_SHORTCUTS):
                stack.enter_context(mock.patch.object(module, name, functools.partial(_declining, shortcut)))
            for module, name, stock in self._found:
                if isinstance(stock, Stock):
                    stack.enter_context(mock.patch.object(module, name, functools.partial(method, stock)))
            yield

    def standing_in(self) -> contextlib.AbstractContextManager[None]:
        """For a trace."""
        for _, name, stock in self._found:
            if isinstance(stock, str):
                _warn_of_unrolling(name, stock)
        return self._replacing(Stock.stand_in)

    @contextlib.contextmanager
    def by_document(self) -> Iterator[None]:
        """Has eager PyTorch compute what a trace does, through transformers' own code."""
        with _without_fused_kernels() if self else contextlib.nullcontext(), self._replacing(Stock.by_document):
            yield
