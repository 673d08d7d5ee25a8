"""A batch is padded only where that provably changes nothing."""

import logging
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import families
import tiny_models as tiny
from quipc._tensors.model import ModelTensors
from quipc._tracing.batch import BatchLayout
from quipc._tracing.modes import training_modes
from quipc._tracing.padding.judge import Padding
from quipc._tracing.trace import Objective
from quipc._training import variants

BUCKET, WIDTH = 12, 4


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.table = nn.Embedding(WIDTH, WIDTH), nn.Parameter(torch.randn(32, WIDTH))
        self.convolution, self.lstm = nn.Conv1d(WIDTH, WIDTH, 3, padding=2), nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.gate = nn.Parameter(torch.zeros(()))


def sequences(length):
    lengths = torch.tensor([length, max(1, length - 2)])
    ids, labels = torch.randint(WIDTH, (2, 2, length))
    return {"ids": ids, "labels": labels, "mask": (torch.arange(length) < lengths[:, None]).long(), "lengths": lengths}


def positions(h):
    return torch.arange(h.shape[1])


def attend(h, hidden, filler):
    return (h @ h.mT).masked_fill(hidden, filler).softmax(-1) @ h


def scale_in_place(h, where):
    h = h.clone()
    h[:, where].mul_(2)
    return h


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Decay(Reverse):
    backward = staticmethod(lambda ctx, gradient: gradient + 0.1)


# Each takes the model, hidden states of [rows, length, WIDTH] and the batch, and gives new hidden states.
HARMLESS = {
    "norms": lambda m, h, b: F.normalize(h, dim=-1) + h * (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt(),
    "position table": lambda m, h, b: h + m.table[: h.shape[1]],
    "causal": lambda m, h, b: attend(h, positions(h) > positions(h)[:, None], -1e9),
    "triangle": lambda m, h, b: attend(h, torch.ones(h.shape[1], h.shape[1]).tril() == 0, -torch.inf),
    "key mask": lambda m, h, b: attend(h, b["mask"][:, None] == 0, -1e9),
    "fused attention": lambda m, h, b: F.scaled_dot_product_attention(h, h, h, b["mask"][:, None].bool()),
    "masked mean": lambda m, h, b: h + torch.einsum("blw,bl->bw", h, b["mask"].double())[:, None] / b["mask"].sum(),
    "mask from lengths": lambda m, h, b: h + (h * (positions(h) < b["lengths"][:, None])[..., None]).sum(1, True),
    "first and last": lambda m, h, b: h + (h[:, 0] + h[torch.arange(2), b["mask"].sum(1) - 1])[:, None],
    "all from the end": lambda m, h, b: h * b["mask"][:, -h.shape[1] :, None],
    "shift right": lambda m, h, b: h + F.pad(h[:, :-1], (0, 0, 1, 0)).cumsum(1),
    "causal convolution": lambda m, h, b: m.convolution(h.mT)[..., : h.shape[1]].mT,
    "recurrence": lambda m, h, b: m.lstm(h)[0],
    "in place": lambda m, h, b: scale_in_place(h, slice(1, None)),
    "custom backward": lambda m, h, b: Reverse.apply(h),
}
HARMFUL = {
    "closed gate": lambda m, h, b: h + m.gate * h.mean(1, keepdim=True),
    "length as a number": lambda m, h, b: h / h.shape[1],
    "length as a Python number": lambda m, h, b: h / len(h[0]),
    "branch on the length": lambda m, h, b: h * 2 if h.shape[1] > 8 else h,
    "last position": lambda m, h, b: h + h[:, -1:],
    "end of a table": lambda m, h, b: h + m.table[-h.shape[1] :],
    "most from the end": lambda m, h, b: F.pad(h[:, 1 - h.shape[1] :], (0, 0, 0, 1)),
    "reversed": lambda m, h, b: h + h.flip(1),
    "shift left": lambda m, h, b: F.pad(h[:, 1:], (0, 0, 0, 1)),
    "no mask": lambda m, h, b: F.scaled_dot_product_attention(h, h, h),
    "sees one ahead": lambda m, h, b: attend(h, positions(h) > positions(h)[:, None] + 1, -1e9),
    "first sees nothing": lambda m, h, b: attend(h, positions(h) >= positions(h)[:, None], -1e30),
    "inverted mask": lambda m, h, b: h + (h * (1 - b["mask"])[..., None]).sum(1, keepdim=True),
    "centred convolution": lambda m, h, b: m.convolution(h.mT)[..., 1:-1].mT,
    "final state": lambda m, h, b: h + m.lstm(h)[1][0][0, :, None],
    "all but the last in place": lambda m, h, b: scale_in_place(h, slice(-1)),
    "division by the padding": lambda m, h, b: h / b["mask"][:1, :, None],
    "backward that adds": lambda m, h, b: Decay.apply(h),
}


def chain(layers, *, shifts=False):
    def loss_fn(model, batch):
        hidden = model.embedding(batch["ids"])
        for layer in layers:
            hidden = layer(model, hidden, batch).tanh()
        hidden, labels = (hidden[:, :-1], batch["labels"][:, 1:]) if shifts else (hidden, batch["labels"])
        return F.cross_entropy(hidden.flatten(0, 1), labels.flatten())

    return loss_fn


def padding_for(model, loss_fn, batch):
    objective = Objective(ModelTensors(model), loss_fn, BatchLayout(batch, 1, [BUCKET], "mean", 1), "fp32")
    return Padding(objective, training_modes(model), 2)


def results(model, loss_fn, batch):
    loss, gradients = eager.gradients(model, loss_fn, batch)
    return torch.cat([torch.tensor([loss]), *(gradient.flatten() for gradient in gradients.values())])


def assert_proven_and_true(model, loss_fn, batches):
    padding = padding_for(model, loss_fn, batches[0])
    for batch in batches:
        tensors = list(batch.values())
        assert padding.find_problem(tensors, tensors[0].shape[1], BUCKET) is None
        padded = dict(zip(batch, padding.pad(tensors, BUCKET), strict=True))
        eager.assert_close(results(model, loss_fn, padded), results(model, loss_fn, batch), 1e-5)
    return padding


def test_what_ignores_padding_is_proven_to_in_any_order():
    layers = random.Random(0).sample(list(HARMLESS.values()), len(HARMLESS))
    padding = assert_proven_and_true(Parts().double(), chain(layers, shifts=True), [sequences(5), sequences(11)])
    # The proof holds only for such masks and lengths, so each batch is checked.
    for name, tensor in {"mask": torch.zeros(2, 5, dtype=torch.long), "lengths": torch.tensor([5, 6])}.items():
        assert f"only if {name} holds" in padding.find_problem(
            list((sequences(5) | {name: tensor}).values()), 5, BUCKET
        )


@pytest.mark.parametrize("name", HARMFUL)
def test_what_sees_padding_is_not_padded(name):
    model, loss_fn, batch = Parts().double(), chain([HARMFUL[name]]), sequences(5)
    batch["ids"][:, -1] = 1  # unlike the padding
    fills = {"ids": 0, "labels": -100, "mask": 0}
    padded = batch | {key: F.pad(batch[key], (0, BUCKET - 5), value=fill) for key, fill in fills.items()}
    assert not eager.relative_error(results(model, loss_fn, padded), results(model, loss_fn, batch)) < 1e-6
    assert padding_for(model, loss_fn, batch).find_problem(list(batch.values()), 5, BUCKET)


def test_a_stock_model_with_eager_attention_is_proven():
    model = tiny.llama(num_hidden_layers=1, attn_implementation="eager")
    assert_proven_and_true(model, tiny.lm_loss, [tiny.tokens(2, 9, "right")])


@pytest.mark.parametrize("name", ["qwen3.5", "bamba"])
def test_a_hybrid_is_proven(name):
    assert_proven_and_true(families.HYBRIDS[name]()[0], tiny.lm_loss, [tiny.tokens(2, 9, "right")])


def test_a_mixture_of_experts_is_proven_on_both_sides_of_its_sliding_window():
    model = families.stock("ForCausalLM", "mixtral", **families.TOKENS | families.DECODER, sliding_window=8)
    assert_proven_and_true(model, tiny.lm_loss, [tiny.tokens(2, 5), tiny.tokens(2, 10)])


def test_a_weight_that_warms_up_never_lets_padding_count(device, logged):
    def loss_fn(model, batch):
        return tiny.bigram_loss(model, batch) + batch["weight"] * model(batch["input_ids"]).square().mean()

    model = tiny.bigram()
    example = tiny.tokens(2, 16) | {"weight": torch.tensor(0.0)}
    trainer = eager.compile_step(model, loss_fn, example, device, buckets=[16], micro_batches=2)
    for length, weight in [(5, 0.0), (5, 1.0), (16, 1.0), (6, 0.5)]:
        batch = tiny.tokens(2, length) | {"weight": torch.tensor(weight)}
        loss, gradients = eager.gradients(model, loss_fn, batch)
        eager.assert_close(trainer.gradients(batch), gradients)
        eager.assert_close(trainer.step(batch).loss, loss)
    line = loss_fn.__code__.co_firstlineno + 1
    assert [f"a mean over the positions at {__file__}:{line}" in record for record in logged] == [True] * 2


def test_old_unpadded_lengths_make_room_and_come_back(monkeypatch, logged):
    def loss_fn(model, x):
        return weight * model(x).square().mean()

    monkeypatch.setattr(variants, "_MOST_UNPADDED_VARIANTS", 1)
    model, weight = nn.Linear(2, 2), 1.0
    options = {"buckets": [8], "micro_batches": 2, "accumulate": "sum"}
    trainer = eager.compile_step(model, loss_fn, torch.randn(4, 8, 2), "cpu", **options)
    for step, length in enumerate([3, 4, 5, 5, 6, 4]):
        batch, weight = torch.randn(3, length, 2), 1.0 + step
        _, expected = eager.gradients(model, lambda model, x: sum(loss_fn(model, part) for part in x.split(2)), batch)
        eager.assert_close(trainer.gradients(batch), expected)
    assert len(logged) == 5


@pytest.fixture
def logged(monkeypatch):
    records = []
    monkeypatch.setattr(logging.getLogger("quipc"), "warning", lambda text, *values: records.append(text % values))
    return records
