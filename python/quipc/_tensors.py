"""Names the tensors that a loss depends on, and knows where the model keeps them."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn

from quipc._batch import check_representable
from quipc._errors import CompileError, Error


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Maps over the arguments or results of a PyTorch function; far cheaper than a pytree."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def address(tensor: torch.Tensor) -> int:
    """Like `data_ptr`, but each meta storage, which would start at 0, has a range of its own."""
    return tensor.data_ptr() + (tensor.untyped_storage()._cdata << 64 if tensor.is_meta else 0)


class EntryWatch:
    """Notices, in nanoseconds for each, that entries of dictionaries were replaced, added or removed."""

    def __init__(self, dictionaries: Iterable[dict[Any, Any]]) -> None:
        # Live views need no hashing. The last item shows any change in the number of entries.
        self._views: list[Iterable[object]] = [*(dictionary.values() for dictionary in dictionaries), [object()]]
        self._values = list(chain.from_iterable(self._views))

    def changed(self) -> bool:
        return any(map(operator.is_not, chain.from_iterable(self._views), self._values))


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
        # The name of each place that holds a parameter or buffer; a tied tensor has several.
        self.slots: list[tuple[str, dict[str, Any], str]] = [
            (self._names[id(tensor)], table, key)
            for module in model.modules()
            for table in (module._parameters, module._buffers)
            for key, tensor in table.items()
            if tensor is not None
        ]
        self._submodules = [
            (f"{path}.{key}".lstrip("."), module._modules, key, child)
            for path, module in model.named_modules()
            for key, child in module._modules.items()
        ]
        for name, tensor in self.by_name.items():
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
        return next((tensor.device for tensor in self.by_name.values()), torch.device("cpu"))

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

    def check_usable(self) -> None:
        for name, tensor in self.by_name.items():
            if problem := check_representable(tensor, needs_values=not self.first_on_meta):
                raise CompileError(f"{name} {problem}")

    def check_no_shared_memory(self) -> None:
        """A trainable tensor moves into the runtime, which would silently part it from an alias."""
        spans = []
        for name, tensor in self.by_name.items():
            if tensor.numel():
                last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
                start = address(tensor)
                spans.append((start, start + (last + 1) * tensor.element_size(), name))
        reaching: list[tuple[int, str]] = []
        for start, end, name in sorted(spans):
            reaching = [span for span in reaching if span[0] > start]
            for _, other in reaching:
                if name in self.trainable or other in self.trainable:
                    raise CompileError(
                        f"{other} and {name} are different tensors that share memory. To tie them, use one "
                        "Parameter in both places and take views of it inside forward; otherwise clone one."
                    )
            reaching.append((end, name))

    def watch(self) -> EntryWatch:
        tables = [slot[1] for slot in self.slots] + [submodule[1] for submodule in self._submodules]
        return EntryWatch({id(table): table for table in tables}.values())

    def follow_replacements(self) -> None:
        """Takes up frozen tensors that were assigned anew, and refuses other changes of structure."""
        for path, table, key, child in self._submodules:
            if table.get(key) is not child:
                raise Error(f"the module {path} was replaced after compiling: compile again")
        current: dict[str, torch.Tensor] = {}
        for name, table, key in self.slots:
            tensor = table.get(key)
            if tensor is None or current.setdefault(name, tensor) is not tensor:
                raise Error(f"{name} was removed or untied after compiling: compile again")
            if name in self.trainable and tensor is not self.by_name[name]:
                raise Error(f"{name} was replaced after compiling: write into it with copy_(), or compile again")
        for name in self.parameters:
            if current[name].requires_grad != (name in self.trainable):
                raise Error(f"requires_grad of {name} changed after compiling: compile again")
        self.by_name.update(current)
        self._names = {id(tensor): name for name, tensor in self.by_name.items()}

    @contextlib.contextmanager
    def replaced_by(self, stand_ins: dict[str, torch.Tensor]) -> Iterator[None]:
        try:
            for name, table, key in self.slots:
                table[key] = stand_ins.get(name, table[key])
            yield
        finally:
            for name, table, key in self.slots:
                table[key] = self.by_name[name]
