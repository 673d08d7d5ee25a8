"""A version of torch on which an interception would do nothing is refused by name."""

import contextlib
import json
import math
import re
import sys

import pytest
import torch
from torch import nn
from torch._export.serde import serialize

import eager
import quipc
from quipc._support import private
from quipc._tracing import guard, interceptions


def nothing(*args):
    return contextlib.nullcontext()


def only_one_kind(is_reentrant):
    """Leaves the other kind of checkpointing as PyTorch has it."""

    intercepting = private.intercepting_checkpoints

    @contextlib.contextmanager
    def intercept(*replacements):
        before = dict(vars(torch.utils.checkpoint))
        with intercepting(*replacements), pytest.MonkeyPatch.context() as patch:
            if is_reentrant:
                for name, value in before.items():
                    patch.setattr(torch.utils.checkpoint, name, value)
            else:
                patch.delattr(torch.utils.checkpoint.CheckpointFunction, "apply")
            yield

    return intercept


BROKEN = {
    "the backward of an autograd.Function": (private, "intercepting_functions", nothing),
    "the ops that PyTorch spells out": (private, "intercepting_ops", nothing),
    "checkpointing": (private, "intercepting_checkpoints", only_one_kind(is_reentrant=True)),
    "reentrant checkpointing": (private, "intercepting_checkpoints", only_one_kind(is_reentrant=False)),
    "hooks on saved tensors": (private, "saved_tensor_hooks", lambda: None),
    "hooks on autograd's nodes": (guard.TraceGuard, "_asks_for_users", lambda self: False),
    "gradient hooks": (torch.Tensor, "register_hook", lambda tensor, hook: None),
    "writes to tensors outside the model": (guard, "sparing_real_tensors", nothing),
    "reads of .data": (torch.Tensor, "data", property(lambda tensor: tensor, lambda tensor, value: None)),
    "assignments to buffers": (guard, "register_module_buffer_registration_hook", nothing),
    "the checks of torch.distributions": (private, "without_distribution_checks", nothing),
    "a trace": (private, "active_tracer", lambda: torch.renamed),
}


@pytest.mark.parametrize("name", BROKEN)
def test_an_interception_that_does_not_fire_refuses_the_version(name, monkeypatch):
    interceptions.prove_interceptions.cache_clear()
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # torch.compile switches it off
    monkeypatch.setattr(*BROKEN[name])
    message = f"torch {torch.__version__} is not supported: quipc cannot intercept {name}"
    with pytest.raises(quipc.CompileError, match=re.escape(message)):
        eager.compile_step(nn.Linear(2, 2), lambda model, x: model(x).sum(), torch.ones(2), "cpu")


def test_a_missing_private_name_refuses_the_version(monkeypatch):
    monkeypatch.delattr(torch._C, "_increment_version")
    monkeypatch.delitem(sys.modules, "quipc._support.private")
    with pytest.raises(quipc.CompileError, match=rf"torch {re.escape(torch.__version__)} is not .*_increment_version"):
        quipc.compile  # noqa: B018


def test_a_program_is_serialized_as_torch_does_it_but_for_the_outer_modules():
    class Odd(nn.Sequential):
        def forward(self, x):
            with torch.no_grad():
                bounds = x.clamp(-math.inf, 0.5).masked_fill(x > 1, math.nan)
            return torch.cat([super().forward(x)[1:], bounds * (x.shape[0] / 2), (x * 1j).imag]).split([1, 2], 1)

    def read(text):
        def trim(fields):
            if "target" in fields:
                stack = fields["metadata"].get("nn_module_stack", "").rpartition(";")[2]
                fields["metadata"] = [stack, *map(fields["metadata"].get, ("stack_trace", "torch_fn"))]
            return fields

        return json.loads(text, object_hook=trim)["graph_module"]

    model, shapes = Odd(nn.Sequential(nn.Linear(3, 3))), ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(model, (torch.ones(4, 3),), dynamic_shapes=shapes, strict=False)
    ours = private.serialize_program(program)
    assert b'"-Infinity"' in ours
    assert read(ours) == read(serialize.serialize(program).exported_program)
