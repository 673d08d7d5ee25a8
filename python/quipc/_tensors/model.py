"""Names the tensors that a loss depends on, and knows where the model keeps them."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from quipc._engine.library import DTYPES
from quipc._errors import CompileError, Restructured
from quipc._support import private
from quipc._tensors.aliases import overlapping
from quipc._tensors.tripwire import trip_all
from quipc._tensors.watch import EntryWatch

_DTYPES = {getattr(torch, name) for name in DTYPES}
_requires_grad = vars(torch.Tensor.__base__)["requires_grad"].__get__


def check_representable(tensor: torch.Tensor, *, needs_values: bool = True) -> str | None:
    """Why the runtime cannot hold this tensor, if it cannot."""
    if needs_values and tensor.is_meta:
        return "is on the meta device, so it has no values"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is not a dense tensor"
    if tensor.dtype not in _DTYPES:
        return f"has the unsupported type {tensor.dtype}"
    return None


def which_require_grad(tensors: Iterable[torch.Tensor]) -> list[bool]:
    """Faster than the attribute of a tensor with a tripwire."""
    with private.without_subclass_torch_function():
        return list(map(_requires_grad, tensors))


def autograd_nodes(loss: torch.Tensor, ends: Collection[Any] = ()) -> set[Any]:
    """Those that a backward pass would run, if it stopped at `ends`."""
    with private.without_torch_function():
        pending, seen = [loss.grad_fn], set[Any]()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions if node not in ends]
    return seen


def gradient_leaves(loss: torch.Tensor) -> list[torch.Tensor]:
    """Those whose `.grad` a backward pass would set."""
    return [node.variable for node in autograd_nodes(loss) if hasattr(node, "variable")]


def _entries(table: dict[str, Any]) -> list[str]:
    return [key for key, value in table.items() if value is not None]


class ModelTensors:
    """Each tensor once, under its first name in `named_parameters()` or `named_buffers()`."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise CompileError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
            raise CompileError(
                "quipc combines the ranks' gradients itself: leave out DistributedDataParallel, and pass the module "
                "that it wraps"
            )
        trip_all()
        self.model = model
        self.by_name: dict[str, torch.Tensor] = dict(model.named_parameters())
        self.parameters = list(self.by_name)
        self.trainable = {name for name, parameter in self.by_name.items() if parameter.requires_grad}
        self._names = {id(tensor): name for name, tensor in self.by_name.items()}
        for name, buffer in model.named_buffers():
            if self._names.setdefault(id(buffer), name) == name:
                self.by_name[name] = buffer
        # Tensors that the model does not register: plain attributes, closures and literals.
        self.captured: set[str] = set()
        # Whether those that require a gradient are to get it. Outside Python nothing could use it.
        self.serves_outsiders = False
        # The name of each place that holds a parameter or buffer; a tied tensor has several.
        self.slots: list[tuple[str, dict[str, Any], str]] = [
            (self._names[id(tensor)], table, key)
            for module in model.modules()
            for table in (private.parameters_of(module), private.buffers_of(module))
            for key, tensor in table.items()
            if tensor is not None
        ]
        self._submodules = [
            (f"{path}.{key}".lstrip("."), private.children_of(module), key, child)
            for path, module in model.named_modules()
            for key, child in private.children_of(module).items()
        ]
        self._tables = [
            (path, table, _entries(table))
            for path, module in model.named_modules()
            for table in (private.parameters_of(module), private.buffers_of(module), private.children_of(module))
        ]
        self._remember()
        for name, tensor in self.by_name.items():
            if "\0" in name or name.encode(errors="ignore").decode() != name:
                raise CompileError(f"the name {name!r} holds a NUL character or a lone surrogate: rename it")
            if nn.parameter.is_lazy(tensor):
                raise CompileError(f"{name} is not initialized: call the model once before compiling it")
        # With such a tensor the model can be planned and exported, but not run.
        self.first_on_meta = next((name for name, tensor in self.by_name.items() if tensor.is_meta), None)
        self._was_spread = not self.first_on_meta and self._count_devices() > 1

    @property
    def device(self) -> torch.device:
        """Where the loss is traced."""
        if self.first_on_meta:
            return torch.device("cpu")
        gpus = (device for name, _, _ in self.slots if (device := self.by_name[name].device).type == "cuda")
        return next(gpus, None) or next((tensor.device for tensor in self.by_name.values()), torch.device("cpu"))

    @property
    def is_spread(self) -> bool:
        """Whether the model lies on several devices, or once did: its code may still send values to them."""
        return self._was_spread or self._count_devices() > 1

    def _count_devices(self) -> int:
        return len({self.by_name[name].device for name, _, _ in self.slots})

    def name_of(self, tensor: torch.Tensor) -> str | None:
        return self._names.get(id(tensor))

    def capture(self, tensor: torch.Tensor, hint: str) -> str:
        """Returns the tensor's name, and gives it one if it has none."""
        if name := self.name_of(tensor):
            return name
        name = hint
        while name in self.by_name:
            name += "'"
        self.by_name[name], self._names[id(tensor)] = tensor, name
        self.captured.add(name)
        return name

    def find_outsiders(self, leaves: list[torch.Tensor]) -> frozenset[str]:
        """The tensors outside the model that are to get a gradient, of a traced loss's `gradient_leaves`."""
        names = (self.name_of(leaf) for leaf in leaves if self.serves_outsiders)
        return frozenset(name for name in names if name is not None and name in self.captured)

    def recapture(self, name: str, tensor: torch.Tensor) -> None:
        """The loss now reads this tensor under that name. The one that it replaces is left alone."""
        if (old := self.by_name.get(name)) is tensor:
            return
        if self._names.get(id(old)) == name:
            del self._names[id(old)]
        self.by_name[name] = tensor
        self._names.setdefault(id(tensor), name)
        self.captured.add(name)
        self.is_recaptured = True

    def release(self, kept: set[str]) -> None:
        """Lets go of the other captured tensors."""
        for name in self.captured - kept:
            del self.by_name[name]
        self.captured &= kept
        self._names = {id(tensor): name for name, tensor in reversed(self.by_name.items())}

    def check_usable(self) -> None:
        """Also readies them for a trace."""
        trip_all()
        for name, tensor in self.by_name.items():
            if problem := check_representable(tensor, needs_values=not self.first_on_meta):
                raise CompileError(f"{name} {problem}")

    def check_no_shared_memory(self) -> None:
        """A trainable tensor moves into the runtime, which would silently part it from an alias."""
        for first, second in overlapping(self.by_name):
            if first in self.trainable or second in self.trainable:
                raise CompileError(
                    f"{first} and {second} are different tensors that share memory. To tie them, use one "
                    "Parameter in both places and take views of it inside forward; otherwise clone one."
                )

    def _remember(self) -> None:
        self._watch = EntryWatch(table for _, table, _ in self._tables)
        self.is_recaptured = False

    def check_same_trainable(self) -> None:
        for name in self.parameters:
            if private.requires_grad(self.by_name[name]) != (name in self.trainable):
                raise Restructured(f"requires_grad of {name} changed after compiling: compile again")

    def any_replaced(self) -> bool:
        return self.is_recaptured or self._watch.changed()

    def follow_replacements(self) -> None:
        """Takes up frozen tensors that were assigned anew. Any other change of structure is `Restructured`."""
        if not self.any_replaced():
            return
        for path, table, key, child in self._submodules:
            if table.get(key) is not child:
                raise Restructured(f"the module {path} was replaced after compiling: compile again")
        current: dict[str, torch.Tensor] = {}
        for name, table, key in self.slots:
            tensor = table.get(key)
            if tensor is None or current.setdefault(name, tensor) is not tensor:
                raise Restructured(f"{name} was removed or untied after compiling: compile again")
            if name in self.trainable and tensor is not self.by_name[name]:
                raise Restructured(f"{name} was replaced after compiling: compile again")
        for path, table, keys in self._tables:
            if _entries(table) != keys:
                name = f"{path}.{next((key for key in _entries(table) if key not in keys), keys[0] if keys else '')}"
                raise Restructured(f"{name.lstrip('.')} was added or moved after compiling: compile again")
        if len(set(map(id, current.values()))) < len(current):
            raise Restructured("tensors of the model were tied after compiling: compile again")
        self.by_name.update(current)
        self._names = {id(tensor): name for name, tensor in reversed(self.by_name.items())}
        self._remember()

    @contextlib.contextmanager
    def replaced_by(self, stand_ins: dict[str, torch.Tensor]) -> Iterator[None]:
        try:
            for name, table, key in self.slots:
                table[key] = stand_ins.get(name, table[key])
            yield
        finally:
            for name, table, key in self.slots:
                table[key] = self.by_name[name]
