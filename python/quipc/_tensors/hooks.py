"""Refuses the hooks that a compiled step would not run, and keeps the others off what is not the user's."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from quipc._errors import CompileError
from quipc._support import private
from quipc._tensors.model import ModelTensors

HOOK_ADVICE = (
    "would not run in a compiled step. Remove it; to scale a gradient by s, write x * s + (x * (1 - s)).detach()"
)


def name_and_place(function: Any) -> str:
    function = inspect.unwrap(getattr(function, "hook", function))
    code = getattr(function, "__code__", None)
    return f"{function.__name__} ({code.co_filename}:{code.co_firstlineno})" if code else repr(function)


def refuse_hooks(owner: str, *tables: dict[Any, Any] | None, advice: str = HOOK_ADVICE) -> None:
    for table in tables:
        for hook in (table or {}).values():
            raise CompileError(f"the hook {name_and_place(hook)} on {owner} {advice}")


def saving_hook() -> str | None:
    """What is wrong with the active hooks on saved tensors. Those of `save_on_cpu` change no value."""
    hooks = private.saved_tensor_hooks()
    if not hooks or getattr(hooks[0], "__qualname__", "").startswith(f"{torch.autograd.graph.save_on_cpu.__name__}."):
        return None
    return (
        f"the hook {name_and_place(hooks[0])} on saved tensors would not run in a compiled step, which saves them "
        "itself. Remove it; memory_budget= bounds their memory"
    )


@contextlib.contextmanager
def _holding(tables: tuple[dict[Any, Any], ...], contents: list[dict[Any, Any]]) -> Iterator[None]:
    before = list(map(dict, tables))

    def fill(contents: list[dict[Any, Any]]) -> None:
        for table, hooks in zip(tables, contents, strict=True):
            table.clear()
            table.update(hooks)

    fill(contents)
    try:
        yield
    finally:
        fill(before)


@contextlib.contextmanager
def without_global_hooks() -> Iterator[Callable[[], contextlib.AbstractContextManager[None]]]:
    """They would also run on the modules that wrap the loss for export. What it yields brings them back for a while."""
    tables = *private.global_forward_hooks(), *private.global_backward_hooks()
    hooks = list(map(dict, tables))
    with _holding(tables, [{} for _ in tables]):
        yield lambda: _holding(tables, hooks)


def _table_of(register: Any) -> dict[Any, Any]:
    """PyTorch makes a table for the first hook, and keeps it for all later ones."""
    with register(lambda *_: None) as handle:
        return handle.hooks_dict_ref()  # type: ignore[no-any-return]


class GradientHooks:
    """The hooks on the trainable tensors, and on the autograd nodes that add up their gradients."""

    def __init__(self, tensors: ModelTensors) -> None:
        # A tensor keeps its node only while something else does.
        self._nodes = []
        self._owners: list[str] = []
        self._tables: list[dict[Any, Any]] = []
        for name in sorted(tensors.trainable):
            tensor = tensors.by_name[name]
            if not tensor.requires_grad:
                continue
            node = torch.autograd.graph.get_gradient_edge(tensor).node
            self._nodes.append(node)
            registrars = tensor.register_hook, tensor.register_post_accumulate_grad_hook
            for register in (*registrars, node.register_hook, node.register_prehook):
                self._owners.append(name)
                self._tables.append(_table_of(register))

    def refuse_any(self) -> None:
        """Runs before every step."""
        if any(self._tables):
            for owner, table in zip(self._owners, self._tables, strict=True):
                refuse_hooks(owner, table)
        if problem := saving_hook():
            raise CompileError(problem)


def refuse_backward_hooks(tensors: ModelTensors) -> None:
    refuse_hooks("all modules", *private.global_backward_hooks())
    for path, module in tensors.model.named_modules():
        refuse_hooks(path or "the model", *private.backward_hooks(module))
    with torch.inference_mode(False):
        GradientHooks(tensors).refuse_any()
