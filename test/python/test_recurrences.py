"""The op `quip.recurrence` has the results and gradients of a loop over the tokens in float64."""

import math
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import quipc
from quipc._recurrences.op import Tokens

NAMES = ("query", "key", "value", "decay", "rate")


class Case(NamedTuple):
    rows: int = 2
    length: int = 75
    groups: int = 2
    heads: int = 2
    key: int = 16
    value: int = 16
    is_delta: bool = True
    decays_by_key: bool = False
    decay: float = 0.05


class Operands(nn.Module):
    """All of them train."""

    def __init__(self, case, dtype):
        super().__init__()
        self.dtype, tokens = dtype, (case.rows, case.length)
        # Keys that are alike make the delta rule's corrections large.
        query, key = (F.normalize(torch.randn(*tokens, case.groups, case.key) + 0.5, dim=-1) for _ in range(2))
        value = torch.randn(*tokens, case.heads, case.value)
        decay = -case.decay * (0.3 + torch.rand(*tokens, case.heads, case.key if case.decays_by_key else 1))
        rate = [2 * torch.rand(*tokens, case.heads, 1)] * case.is_delta
        rounded = [rows.to(dtype).float() for rows in (query, key, value)]
        self.tensors = nn.ParameterDict(dict(zip(NAMES, [*rounded, decay, *rate], strict=False)))
        self.to(torch.promote_types(dtype, torch.float32))

    def tokens(self):
        return Tokens(**{name: own.to(self.dtype) if name in NAMES[:3] else own for name, own in self.tensors.items()})


def loss_of(model, batch):
    tokens = model.tokens()
    outputs, _ = tokens.run(tokens.value, batch["starts"], None, wants_state=False)
    return (outputs * batch["weights"]).square().sum() / 64


def by_definition(tensors, starts, state=None):
    """Shares no code with the package."""
    query, key, value, decay = (tensors[name] for name in NAMES[:4])
    query, key = (rows.repeat_interleave(value.shape[2] // key.shape[2], 2) for rows in (query, key))
    outputs = []
    state = value.new_zeros(*key[:, 0].shape, value.shape[-1]) if state is None else state
    for at in range(value.shape[1]):
        state, update = state * decay[:, at, ..., None].exp() * ~starts[:, at, None, None, None], value[:, at]
        if "rate" in tensors:
            update = tensors["rate"][:, at] * (update - torch.einsum("bhkv,bhk->bhv", state, key[:, at]))
        state = state + torch.einsum("bhk,bhv->bhkv", key[:, at], update)
        outputs.append(torch.einsum("bhkv,bhk->bhv", state, query[:, at]))
    return torch.stack(outputs, 1), state


def draw_batch(case):
    starts = torch.zeros(case.rows, case.length, dtype=torch.bool)
    # At both ends of a chunk, twice in one, and in no chunk of the last row.
    starts[0, [at for at in (3, 63, 64, 70, 190) if at < case.length]] = case.rows > 1
    return {"starts": starts, "weights": torch.randn(case.rows, case.length, case.heads, case.value)}


def check(case, dtype, device, tolerance):
    model, batch = Operands(case, dtype), draw_batch(case)
    exact = eager.twin(model, "cpu").double()
    loss, expected = eager.gradients(
        exact, lambda m, b: (by_definition(m.tensors, b["starts"])[0] * b["weights"]).square().sum() / 64, batch
    )
    trainer = eager.compile_step(model, loss_of, batch, device)
    eager.assert_close(trainer.gradients(batch), expected, tolerance)
    assert math.isclose(trainer.evaluate(batch), loss, rel_tol=tolerance)
    return trainer


PLAIN = {
    "delta rule": Case(heads=4, key=12, value=7),
    "scan": Case(groups=1, heads=3, is_delta=False),
    "Kimi": Case(decays_by_key=True, key=5, value=130, length=17),
    "Mamba-1": Case(groups=1, heads=37, value=1, is_delta=False, decays_by_key=True),
}


@pytest.mark.parametrize("name", PLAIN)
def test_any_sizes_in_fp32(name, device):
    check(PLAIN[name], torch.float32, device, 2e-5)


def test_fp64(device):
    check(Case(length=9), torch.float64, device, 1e-12)


CHUNKED = {
    "Qwen": Case(length=200, key=128, value=128, heads=4),
    "Mamba-2": Case(length=200, groups=1, key=128, value=64, is_delta=False),
    "parts of panels": Case(length=131, key=96, value=200),
    "one stage": Case(length=131, key=256, value=8),
    "less than a chunk": Case(length=5, key=8, value=8),
    # The decays' gradients are then far smaller than the terms that cancel in a careless formula.
    "strong decay": Case(decay=12),
    "no decay": Case(rows=1, length=700, decay=0, key=32, value=32),
}


@pytest.mark.parametrize(
    ("name", "dtype", "device"),
    [
        ("strong decay", torch.bfloat16, "cpu"),
        ("less than a chunk", torch.float16, "cpu"),
        *(pytest.param(name, torch.bfloat16, "cuda", marks=pytest.mark.cuda) for name in CHUNKED),
        *(pytest.param(name, torch.float16, "cuda", marks=pytest.mark.cuda) for name in ("Qwen", "Mamba-2")),
    ],
)
def test_16_bits(name, dtype, device):
    check(CHUNKED[name], dtype, device, 1.5 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("is_delta", [True, False])
def test_a_state_goes_in_and_comes_out(is_delta, device):
    case = Case(length=6, groups=1, key=3, value=5, is_delta=is_delta)
    model, batch = Operands(case, torch.float32), draw_batch(case)
    model.initial = nn.Parameter(torch.randn(case.rows, case.heads, case.key, case.value))

    def total(outputs, state):
        return outputs.sin().sum() + state.cos().sum()

    def loss_fn(model, batch):
        tokens = model.tokens()
        return total(*tokens.run(tokens.value, batch["starts"], model.initial, wants_state=True))

    _, expected = eager.gradients(model, lambda m, b: total(*by_definition(m.tensors, b["starts"], m.initial)), batch)
    eager.assert_close(eager.compile_step(model, loss_fn, batch, device).gradients(batch), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": 513}, "heads of more than 512 elements"),
        ({"groups": 2, "heads": 3}, "queries, keys and values that do not fit"),
    ],
)
def test_what_is_no_recurrence_is_refused(change, message):
    case = Case(length=2, **change)
    with pytest.raises(quipc.CompileError, match=message):
        eager.compile_step(Operands(case, torch.float32), loss_of, draw_batch(case), "cpu")
