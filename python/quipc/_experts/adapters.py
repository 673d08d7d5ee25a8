"""PEFT's LoRA on a module's parameter, without the parametrization that PEFT registers for each call."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

_ADAPTED = "quipc_adapted"
# Tensor cores read rows in multiples of this.
_RANK_MULTIPLE = 8


class Update(NamedTuple):
    """Adds `rows @ down @ up` to a product, with a pair of matrices for each expert."""

    down: torch.Tensor
    up: torch.Tensor


def _factor(wrapper: Any, adapter: str) -> Update:
    """PEFT's A is [experts * rank, inputs], and its B [outputs, rank * experts]."""
    experts, missing = wrapper.num_experts, -wrapper.r[adapter] % _RANK_MULTIPLE
    down = wrapper.lora_A[adapter].weight.unflatten(0, (experts, -1))
    up = wrapper.lora_B[adapter].weight.unflatten(1, (-1, experts)).permute(2, 1, 0) * wrapper.scaling[adapter]
    if missing:
        down, up = (functional.pad(factor, (0, 0, 0, missing)) for factor in (down, up))
    return Update(down.mT, up.contiguous())


def take_apart(weight: torch.Tensor) -> tuple[torch.Tensor, list[Update]]:
    """A weight as it is without the adapters that `adapting` has given it, and those."""
    parts: tuple[torch.Tensor, list[Update]] = vars(weight).get(_ADAPTED, (weight, []))
    return parts


def is_quantized(wrapper: Any) -> bool:
    return wrapper.parameter_name in getattr(wrapper.get_base_layer(), "encodings", ())


@contextlib.contextmanager
def adapting(wrapper: Any, adapters: list[str]) -> Iterator[None]:
    """Gives the module in a `ParamWrapper` its adapted weight.

    The compiler drops a merged weight that is only taken apart. A quantized one always is, so none is formed.
    """
    module, name, weight = wrapper.get_base_layer(), wrapper.parameter_name, wrapper.get_param()
    adapters = [adapter for adapter in adapters if adapter in wrapper.lora_A]
    if not adapters:
        yield
        return
    adapted = torch.empty(0) if is_quantized(wrapper) else sum(map(wrapper.get_delta_weight, adapters), weight)
    if weight.dim() == 3:
        vars(adapted)[_ADAPTED] = weight, [_factor(wrapper, adapter) for adapter in adapters]
    vars(module)[name] = adapted
    try:
        yield
    finally:
        del vars(module)[name]
