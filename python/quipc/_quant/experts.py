"""transformers' experts with frozen weights that are codes, which PEFT takes for ordinary ones."""

import contextlib
import dataclasses
import functools
import importlib.util
from typing import Any
from unittest import mock

import torch
from torch import nn

from quipc._experts.adapters import adapting, is_quantized
from quipc._experts.layer import run_experts, weight_names
from quipc._experts.product import product_dtype, routed_product
from quipc._quant.encoded_layer import PART_NAMES, EncodedLayer
from quipc._quant.ops import EncodedMatrix
from quipc._support import private


@dataclasses.dataclass(frozen=True)
class EncodedStack:
    """The matrices of all experts, one below the other."""

    matrix: EncodedMatrix
    # Of the dense weight.
    shape: tuple[int, ...]
    # Whether the codes hold each of its matrices transposed.
    is_flipped: bool = False

    def unstack(self, matrix: torch.Tensor) -> torch.Tensor:
        stack = matrix.view(self.shape[0], -1, matrix.shape[1])
        return stack.mT if self.is_flipped else stack


class QuantizedExperts(EncodedLayer):
    """What dense experts are given by `encode`, and lose again by `dequantize`."""

    dense_class: type[nn.Module]
    is_transposed: bool
    # By the weight's name, and without their parts, which are buffers.
    encodings: dict[str, EncodedStack]

    def buffer_names(self, name: str) -> list[str]:
        return [f"{name}_{part}" for part in PART_NAMES[self.encodings[name].matrix.codec]]

    def matrix(self, name: str) -> EncodedMatrix:
        parts = [getattr(self, buffer) for buffer in self.buffer_names(name)]
        return dataclasses.replace(self.encodings[name].matrix, parts=parts)

    def decoded(self, name: str) -> torch.Tensor:
        return self.encodings[name].unstack(self.matrix(name).decode(self.weight_type.dtype))

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        return run_experts(self, hidden_states, top_k_index, top_k_weights, self._multiply)

    def _multiply(self, rows: torch.Tensor, name: str, choices: torch.Tensor) -> torch.Tensor:
        def multiply(rows: torch.Tensor) -> torch.Tensor:
            stack = self.encodings[name].unstack(self.matrix(name).decode(dtype))
            return routed_product(rows, stack if self.is_transposed else stack.mT, choices)

        def multiply_back(gradient: torch.Tensor) -> torch.Tensor:
            stack = self.encodings[name].unstack(self.matrix(name).decode(dtype))
            return routed_product(gradient, stack.mT if self.is_transposed else stack, choices)

        dtype = product_dtype(self.weight_type)
        # A compiler decides for itself what to keep.
        if torch.compiler.is_compiling():
            return multiply(rows)
        result: torch.Tensor = _FrozenProduct.apply(rows.expand(*choices.shape, -1), multiply, multiply_back)  # type: ignore[no-untyped-call]
        return result

    def __getattr__(self, name: str) -> Any:
        stack = vars(self).get("encodings", {}).get(name)
        return self.stand_in(name, stack.shape) if stack else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("encodings", ()):
            self.dequantize()
            setattr(self, name, value)
        else:
            super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """No module has a name for the class."""
        return _new_experts, (self.dense_class,), vars(self)

    def dequantize(self) -> None:
        weights = {name: self.decoded(name).contiguous() for name in self.encodings}
        for name in weights:
            for buffer in self.buffer_names(name):
                delattr(self, buffer)
        del self.weight_type, self.encodings
        self.__class__ = self.dense_class  # type: ignore[assignment]
        for name, weight in weights.items():
            self.register_parameter(name, nn.Parameter(weight, requires_grad=False))


class _FrozenProduct(torch.autograd.Function):
    """Its backward pass decodes the matrices again."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, multiply: Any, multiply_back: Any) -> Any:
        context.multiply_back = multiply_back
        return multiply(rows)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return context.multiply_back(gradient), None, None


@functools.cache
def _quantized_class(dense_class: Any) -> type[QuantizedExperts]:
    _extend_peft()
    return type(f"Quantized{dense_class.__name__}", (QuantizedExperts, dense_class), {"dense_class": dense_class})


def _new_experts(dense_class: Any) -> object:
    return object.__new__(_quantized_class(dense_class))


def encode(experts: Any, stacks: dict[str, EncodedStack], dtype: torch.dtype) -> None:
    """Puts `stacks` in the place of dense experts' weights, for which they stand in `dtype`."""
    # PEFT nests its wrappers, and so names their tensors, in the order of the parameters.
    stacks = {name: stacks[name] for name in weight_names(experts)}
    for name in stacks:
        delattr(experts, name)
    experts.__class__ = _quantized_class(experts.__class__)
    experts.encodings = {
        name: dataclasses.replace(stack, matrix=dataclasses.replace(stack.matrix, parts=[]))
        for name, stack in stacks.items()
    }
    for name, stack in stacks.items():
        for buffer, part in zip(experts.buffer_names(name), stack.matrix.parts, strict=True):
            experts.register_buffer(buffer, part)
    experts.weight_type = nn.Parameter(part.new_empty(0, dtype=dtype), requires_grad=False)


def dense_state(model: nn.Module, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The model's `state`, with its experts decoded on the host."""
    for path, experts in model.named_modules():
        if isinstance(experts, QuantizedExperts):
            for name in experts.encodings:
                for buffer in (*experts.buffer_names(name), "weight_type"):
                    state.pop(f"{path}.{buffer}", None)
                state[f"{path}.{name}"] = experts.decoded(name).contiguous().cpu()
    return state


@functools.cache
def _extend_peft() -> None:
    """PEFT adapts only parameters, and would add each adapter to decoded weights. Dense modules are left to it."""
    if not importlib.util.find_spec("peft"):
        return
    from peft.tuners.tuners_utils import BaseTuner

    inject_adapter: Any = BaseTuner.inject_adapter
    activate = private.parameter_adapter_activation()

    @functools.wraps(inject_adapter)
    def inject_with_placeholders(tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for experts in (layer for layer in model.modules() if isinstance(layer, QuantizedExperts)):
                for name, encoded in experts.encodings.items():
                    blank = nn.Parameter(experts.weight_type.new_zeros(()).expand(encoded.shape), requires_grad=False)
                    stack.enter_context(mock.patch.dict(private.parameters_of(experts), {name: blank}))
            return inject_adapter(tuner, model, *args, **kwargs)

    def activate_unmerged(wrapper: Any, adapters: list[str]) -> contextlib.AbstractContextManager[object]:
        return adapting(wrapper, adapters) if is_quantized(wrapper) else activate(wrapper, adapters)

    BaseTuner.inject_adapter = inject_with_placeholders
    private.activating_parameter_adapters(activate_unmerged).__enter__()
