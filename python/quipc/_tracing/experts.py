"""Traces transformers' mixtures of experts, and PEFT's adapters on them, as routed products."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from quipc._experts.adapters import adapting
from quipc._experts.layer import run_experts
from quipc._support import private

# These sort the tokens, which would mix the rows of a batch, or copy a matrix for each.
_STOCK_IMPLEMENTATIONS = ("grouped_mm", "batched_mm", "auto")


@contextlib.contextmanager
def routing_experts() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if module := sys.modules.get("transformers.integrations.moe"):
            original = module.ExpertsInterface.get_interface

            def get_interface(interface: Any, name: str, default: Any) -> Any:
                is_stock_loop = name == "eager" and default.__module__.startswith("transformers.")
                is_known = is_stock_loop or name in _STOCK_IMPLEMENTATIONS
                return run_experts if is_known else original(interface, name, default)

            stack.enter_context(mock.patch.object(module.ExpertsInterface, "get_interface", get_interface))
        stack.enter_context(private.activating_parameter_adapters(adapting))
        yield
