"""Computes during the trace with the inputs whose values choose a variant, so that those may decide shapes."""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from quipc._support import private
from quipc._tensors.trees import flatten, map_leaves, map_tensors, tensors_in
from quipc._tracing.batch import Values
from quipc._tracing.checks import require
from quipc._tracing.functions import Refuse

# These mix tensors of their own making with the grids, and read the results.
_GRID_UTILITIES = "transformers.vision_utils"
_GRID_FUNCTIONS = (
    "Lfm2VlModel.get_image_features",
    "LlavaOnevision15VisionModel.forward",
    "get_vision_temporal_merge_index",
)
# Pixtral's, which makes tensors of the images' lengths only to slice with them.
_SLICING_FUNCTION = "generate_block_attention_mask"


class _DrawsError(Exception):
    pass


class _WithoutDraws(private.TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise _DrawsError
        with private.without_torch_function():
            return op(*args, **kwargs or {})


class KnownValues:
    """These are real tensors. They enter the graph as constants, where they meet any other."""

    def __init__(self, caller: Callable[[], FrameType], refuse: Refuse) -> None:
        self._caller, self._refuse, self._is_busy = caller, refuse, False
        # By identity, which holding the tensor keeps unique.
        self._known: dict[int, torch.Tensor] = {}
        self._inputs: list[torch.Tensor] = []

    def __contains__(self, value: object) -> bool:
        return id(value) in self._known

    def has_any(self) -> bool:
        return bool(self._known)

    def substitute(self, inputs: Sequence[torch.Tensor], values: Values, names: Sequence[str]) -> list[torch.Tensor]:
        """Gives the inputs for the loss. An exported step has no trainer to choose its variant, so it checks them."""
        inputs = list(inputs)
        for position, numbers in values:
            given = inputs[position]
            shape, dtype, device = given.shape, given.dtype, given.device
            with private.outside_trace():
                known = torch.tensor(numbers, dtype=dtype, device=device).reshape(shape)
            require(given == _as_constant(known), f"{names[position]} differs from what the step was compiled for")
            inputs[position] = self._known[id(known)] = known
            self._inputs.append(known)
        return inputs

    def takes(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
        if not self._known or self._is_busy:
            return False
        operands = tensors_in((args, kwargs, [(own.start, own.stop) for own in _slices_in(args)]))
        if operands:
            return any(operand in self for operand in operands)
        caller = self._caller()
        makes_bounds = func is torch.tensor and caller.f_code.co_name == _SLICING_FUNCTION
        is_for_grids = (
            caller.f_globals.get("__name__") == _GRID_UTILITIES or caller.f_code.co_qualname in _GRID_FUNCTIONS
        )
        return makes_bounds or is_for_grids

    def _with_numbers(self, value: Any) -> Any:
        """In a slice."""
        if not isinstance(value, slice):
            return value
        with private.outside_trace():
            start, stop = (int(end) if end in self else end for end in (value.start, value.stop))
        return slice(start, stop, value.step)

    def _without_mask(self, tensor: torch.Tensor, index: torch.Tensor) -> Any:
        """As a constant, a mask would select an unknown number of elements."""
        with private.outside_trace():
            if index.dtype != torch.bool or not index.dim() or index.shape != tensor.shape[: index.dim()]:
                return index
            places = index.nonzero(as_tuple=True)
        self._known.update((id(own), own) for own in places)
        return places

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        args = map_leaves(self._with_numbers, args) if _slices_in(args) else args
        if all(operand in self for operand in tensors_in((args, kwargs))):
            try:
                with private.outside_trace(), _WithoutDraws():  # type: ignore[no-untyped-call]
                    result = func(*args, **kwargs)
                    is_written = any(map(private.version, self._inputs))
            except _DrawsError:
                pass
            else:
                self._known.update((id(tensor), tensor) for tensor in tensors_in(result))
                if is_written:
                    self._refuse("this writes to an input that decides shapes. clone() it first")
                return result
        if func is torch.Tensor.__getitem__ and args[1] in self:
            args = args[0], self._without_mask(args[0], args[1])
        constants: list[tuple[torch.Tensor, int]] = []

        def lift(tensor: torch.Tensor) -> torch.Tensor:
            if tensor in self:
                tensor = _as_constant(tensor)
                constants.append((tensor, private.version(tensor)))
            return tensor

        self._is_busy = True
        try:
            args, kwargs = map_tensors(lift, (args, kwargs))
            result = func(*args, **kwargs)
        finally:
            self._is_busy = False
        if any(private.version(tensor) != version for tensor, version in constants):
            self._refuse("this writes a run-time value to a tensor that decides shapes. Compute a new tensor")
        return result


def _slices_in(args: Any) -> list[slice]:
    return [leaf for leaf in flatten(args)[0] if isinstance(leaf, slice)]


def _as_constant(known: torch.Tensor) -> torch.Tensor:
    with private.outside_trace():
        numbers, shape, dtype, device = known.tolist(), known.shape, known.dtype, known.device
    return torch.tensor(numbers, dtype=dtype, device=device).reshape(shape)
