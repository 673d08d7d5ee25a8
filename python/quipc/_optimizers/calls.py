"""Sees each PyTorch call of an optimizer's step, and puts stand-ins in place of its parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from quipc._optimizers.numbers import Arithmetic, Number
from quipc._optimizers.refusal import refuse
from quipc._optimizers.tensors import HOST_READ, Recorder, StandIn, type_of
from quipc._support import private
from quipc._tensors import trees

# The step asks these of the parameter itself.
_OWN_PROPERTIES = {"requires_grad", "is_leaf"}
_HOST_READS = {"__float__", "__int__", "__index__", "tolist", "numpy", "__array__", "data_ptr"}
_SCALAR_KEYWORDS = ("alpha", "beta", "value")


class Calls(TorchFunctionMode):
    def __init__(self, recorder: Recorder, arithmetic: Arithmetic) -> None:
        super().__init__()
        self._recorder, self._arithmetic = recorder, arithmetic
        # By the id of a parameter, and by that of its stand-in.
        self.stand_ins: dict[int, StandIn] = {}
        self.gradients: dict[int, torch.Tensor | None] = {}

    def _access(self, function: Any, tensor: torch.Tensor, *value: Any) -> Any:
        name, stand_in = getattr(function.__self__, "__name__", ""), self.stand_ins.get(id(tensor), tensor)
        if not value:
            if name == "grad":
                return self.gradients.get(id(stand_in))
            return stand_in.detach() if name == "data" else function(tensor if name in _OWN_PROPERTIES else stand_in)
        new = self.stand_ins.get(id(value[0]), value[0])
        if name == "grad" and id(stand_in) in self.gradients:
            self.gradients[id(stand_in)] = new
        elif name == "data" and type(stand_in) is type(new) is StandIn and type_of(new) == type_of(stand_in):
            stand_in.memory, stand_in.views = new.memory, new.views
        else:
            refuse(f"sets the {name} of a tensor in a way that is not supported")
        return None

    def _for_each(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """PyTorch's functions on lists of tensors."""
        count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
        results = []
        for position in range(count):
            own = [arg[position] if isinstance(arg, list | tuple) else arg for arg in args]
            base, keywords = name.removesuffix("_"), dict(kwargs)
            if base in ("addcmul", "addcdiv") and len(own) == 4:
                keywords["value"] = own.pop()
            base = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(base, base)
            function = getattr(torch.Tensor, f"{base}_") if name.endswith("_") else getattr(torch, base)
            results.append(self.__torch_function__(function, (), own, keywords))
        return results

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, arithmetic = getattr(func, "__name__", ""), self._arithmetic
        if name in ("__get__", "__set__"):
            return self._access(func, *args)
        if name.startswith(private.FOREACH_PREFIX):
            return self._for_each(name.removeprefix(private.FOREACH_PREFIX), args, kwargs or {})
        leaves, structure = trees.flatten((tuple(args), kwargs or {}))
        replaced: Any = structure.unflatten([self.stand_ins.get(id(leaf), leaf) for leaf in leaves])
        args, keywords = replaced
        if name == "item":
            return arithmetic.item(args[0])
        if name in ("__bool__", "is_nonzero"):
            return bool(arithmetic.item(args[0]))
        if name in _HOST_READS:
            refuse(HOST_READ)
        scalars = {key: arithmetic.item(keywords[key]) for key in _SCALAR_KEYWORDS if _is_scalar(keywords.get(key))}
        if scalars or any(type(leaf) is Number for leaf in leaves):
            return arithmetic.call_torch(func, args, keywords | scalars)
        return func(*args, **keywords)


def _is_scalar(value: object) -> bool:
    return type(value) is StandIn and value.dim() == 0
