"""Takes the chance out of PyTorch's random ops, as the compiled step does while it is verified."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from quipc._support.private import OpOverload, TorchDispatchMode, schema_of

# Every uniform number is 1/2, and lib/Import/Ops/Random.cpp makes the other distributions from those.
_NORMAL = -math.sqrt(2 * math.log(2))
_DRAWS: dict[str, Callable[[dict[str, Any]], Any]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda _: 0.5),
    **dict.fromkeys(("randn", "randn_like"), lambda _: _NORMAL),
    **dict.fromkeys(("randint", "randint_like"), lambda given: (given.get("low", 0) + given["high"]) // 2),
    "uniform": lambda given: (given["from"] + given["to"]) / 2,
    "normal": lambda given: given["mean"] + given["std"] * _NORMAL,
    "exponential": lambda given: math.log(2) / given["lambd"],
    "bernoulli": lambda given: given["p"] > 0.5,
}
_CALLERS = {"gumbel_softmax", "alpha_dropout", "feature_alpha_dropout"}


class _Midpoints(TorchDispatchMode):
    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        draw = _DRAWS.get(func.overloadpacket.__name__.removesuffix("_"))
        if draw is None:
            return result
        parameters = schema_of(func).arguments
        given = {parameter.name: parameter.default_value for parameter in parameters if parameter.has_default_value()}
        given |= {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | (kwargs or {})
        return result.copy_(torch.as_tensor(draw({"p": given.get("self"), **given}), dtype=torch.float64))


class FixedDraws(TorchFunctionMode):
    """Only calls that may draw are looked into, since a dispatch mode slows every op down."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0].removesuffix("_")
        if name not in _DRAWS and name not in _CALLERS:
            return func(*args, **(kwargs or {}))
        with _Midpoints():  # type: ignore[no-untyped-call]
            return func(*args, **(kwargs or {}))
