"""A layer that is copied instead of traced gives the graph that its own trace would."""

import pytest
import torch
import transformers
from torch import nn

import finetuning
from quipc._command.learner import _next_token_loss
from quipc._engine.compiler import run_compiler
from quipc._models import adapters
from quipc._tensors.model import ModelTensors
from quipc._tracing import repeats
from quipc._tracing.archive import temporary_archive
from quipc._tracing.lengths import Foresight
from quipc._tracing.modes import training_modes
from quipc._training import api, compiler

IDS = torch.zeros(1, 24, dtype=torch.int64)


@pytest.fixture
def count_traced(monkeypatch):
    """Checks that copying changes nothing in any variant's IR or module paths. Returns the layers that ran."""

    def compiled(model, loss_fn, batch, *, keeps_state):
        foresight = Foresight([(1, 24), (1, 16)], keeps_state=keeps_state)
        objective = api._objective(ModelTensors(model), loss_fn, batch, "bf16", 1, foresight, "mean", 1)
        entries = compiler.add_graphs({}, objective, training_modes(model), objective.layout.declared_variants())
        with temporary_archive(objective, entries, None) as path:
            text = run_compiler(path, ["--emit=mlir", "--stop-after=import", "--mlir-print-debuginfo"])[0].decode()
        assert "layers.2" in text.rpartition("return")[2]
        return text.replace("'", "").replace('"', "")  # a later trace's literals have names with a prime

    def count(model, loss_fn, batch, layers):
        wanted, seen = compiled(model, loss_fn, batch, keeps_state=False), []
        finetuning.after_call(
            monkeypatch, repeats._Repeats, "_remember", lambda _, call, *more: seen.append(call.layer)
        )
        assert compiled(model, loss_fn, batch, keeps_state=True) == wanted
        return [index for index, layer in enumerate(layers) if layer in seen]

    return count


@pytest.mark.parametrize(
    ("kind", "options", "rank", "traced"),
    [
        ("llama", {}, 4, [0, 1]),  # the first layer's input needs no gradient
        ("gemma3_text", {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"] * 2}, 0, [0, 1]),
        ("mixtral", {"num_local_experts": 4, "attention_dropout": 0.1}, 0, [0, 1]),
    ],
)
def test_stock_models(count_traced, kind, options, rank, traced):
    model = transformers.AutoModelForCausalLM.from_config(finetuning.config(kind, num_hidden_layers=4, **options))
    layers, batch = model.model.layers, dict.fromkeys(("input_ids", "targets", "position_ids"), IDS)
    model = adapters.with_lora(model, adapters.ALL_LINEAR, rank) if rank else model
    assert count_traced(model.train(), _next_token_loss, batch, layers) == traced


class Layer(nn.Module):
    def __init__(self, index, change):
        super().__init__()
        self.index, self.change, self.linear, self.other = index, change, nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, first, notes):
        return self.change(self, self.other(self.linear(x)) + first, notes)


class Stack(nn.Module):
    def __init__(self, change, make_notes):
        super().__init__()
        self.embedding, self.make_notes = nn.Embedding(2, 4), make_notes
        self.layers = nn.ModuleList(Layer(index, change) for index in range(4))

    def forward(self, ids):
        first = self.embedding(ids).float()
        x, notes, STATE["kept"] = first * 2, self.make_notes(first), None
        for layer in self.layers:
            x = layer(x, first, notes).float()
        return x.sum()


STATE = {}


def keep_first(notes, x):
    if notes.get("kept") is None:
        notes["kept"] = x
    return x * notes["kept"]


def count_and_scale(layer, x, _):
    return x * layer.total.add_(1)


def tie(layers):
    layers[2].other.weight = layers[2].linear.weight


ALL = [0, 1, 2, 3]
# What a layer does with its result, what all layers get, an edit of them, and the layers that must then be traced.
CASES = {
    "alike": (lambda _, x, notes: x / x.shape[1] * notes, lambda first: first.shape[1] * first, None, [0]),
    "index": (lambda layer, x, _: x * 2 if layer.index == 2 else x, None, None, ALL),
    "all attributes": (lambda layer, x, _: x * dict(vars(layer))["index"], None, None, ALL),
    "shared argument": (lambda _, x, notes: keep_first(notes, x), lambda _: {}, None, ALL),
    "shared global": (lambda _, x, notes: keep_first(STATE, x), None, None, ALL),
    "new global": (lambda _, x, notes: keep_first(STATE["new"], x), lambda _: STATE.update(new={}), None, ALL),
    "written buffer": (count_and_scale, None, None, ALL),
    "written argument": (lambda _, x, notes: x + notes.add_(1), torch.ones_like, None, ALL),
    "tied weight": (lambda _, x, notes: x, None, tie, [0, 2]),
    "frozen weight": (lambda _, x, notes: x, None, lambda layers: layers[1].other.requires_grad_(False), [0, 1]),
    "mode": (lambda layer, x, _: x * layer.training, None, lambda layers: layers[3].eval(), [0, 3]),
    "hook": (lambda _, x, notes: x, None, lambda layers: layers[2].register_forward_hook(lambda *io: -io[2]), [0, 2]),
}


@pytest.mark.parametrize("name", CASES)
def test_only_a_layer_that_must_give_the_same_is_copied(count_traced, name):
    change, make_notes, edit, traced = CASES[name]
    model = Stack(change, make_notes or (lambda _: None))
    if edit:
        edit(model.layers)
    assert count_traced(model, lambda model, ids: model(ids), IDS, model.layers) == traced
