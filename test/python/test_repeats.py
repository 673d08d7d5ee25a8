"""A layer that is copied instead of traced gives the graph that its own trace would."""

import contextlib
import contextvars
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from trl.trainer.utils import use_adapter

import eager
import finetuning
import twins
from quipc._command.losses import next_token_loss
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

    def compiled(model, loss_fn, batch):
        foresight = Foresight([(1, 24), (1, 16)])
        objective = api._objective(ModelTensors(model), loss_fn, batch, "bf16", 1, foresight, "mean", 1)
        entries = compiler.add_graphs({}, objective, training_modes(model), objective.layout.declared_variants())
        with temporary_archive(objective, entries, None) as path:
            text = run_compiler(path, ["--emit=mlir", "--stop-after=import", "--mlir-print-debuginfo"])[0].decode()
        assert "layers.2" in text.rpartition("return")[2]
        return text.replace("'", "").replace('"', "")  # a later trace's literals have names with a prime

    def count(model, loss_fn, batch, layers):
        with monkeypatch.context() as patch:
            patch.setattr(repeats.Repeats, "copying", lambda _: contextlib.nullcontext())
            wanted, copied = compiled(model, loss_fn, batch), []
        finetuning.after_call(monkeypatch, repeats.Repeats, "_copy_nodes", lambda *args: copied.append(args[2]))
        assert compiled(model, loss_fn, batch) == wanted
        return [index for index, layer in enumerate(layers) if layer not in copied]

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
    assert count_traced(model.train(), next_token_loss, batch, layers) == traced


@pytest.mark.parametrize("other", [None, "ref"])
def test_a_reference_pass_is_copied_too(count_traced, monkeypatch, other):
    def loss_fn(model, batch):
        own = next_token_loss(model, batch)
        with torch.no_grad(), use_adapter(model, other):
            reference = next_token_loss(model, batch)
        return own * reference

    model = transformers.AutoModelForCausalLM.from_config(finetuning.config(num_hidden_layers=3))
    layers, batch = model.model.layers, dict.fromkeys(("input_ids", "targets", "position_ids"), IDS)
    model, copied = adapters.with_lora(model, ["q_proj"], 4), []
    model.add_adapter("ref", model.active_peft_config)
    model.set_adapter("default")
    finetuning.after_call(
        monkeypatch, repeats.Repeats, "_copy_nodes", lambda *_: copied.append(torch.is_grad_enabled())
    )
    count_traced(model.train(), loss_fn, batch, layers)
    assert False in copied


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


def keeping(**makers):
    return lambda layers: STATE.update({name: make(layers) for name, make in makers.items()})


def doubling_if(condition):
    return lambda layer, x, _: x * 2 if condition(layer) else x


def scale_weights(layers):
    for index, layer in enumerate(layers):
        layer.linear.weight.scale = 1 + (index == 2)


VARIABLE = contextvars.ContextVar("notes")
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
    "context variable": (
        lambda _, x, notes: keep_first(VARIABLE.get(), x),
        lambda _: VARIABLE.set({0: 0}) and 0,
        None,
        ALL,
    ),
    "attribute of a weight": (lambda layer, x, _: x * layer.linear.weight.scale, None, scale_weights, [0, 2]),
    "is another": (doubling_if(lambda own: own is STATE["one"]), None, keeping(one=lambda layers: layers[2]), [0, 2]),
    "is the first": (doubling_if(lambda own: own is STATE["one"]), None, keeping(one=lambda layers: layers[0]), [0, 1]),
    "in a set": (
        doubling_if(lambda own: own.other in STATE["set"]),
        None,
        keeping(set=lambda layers: {layers[2].other}),
        [0, 2],
    ),
    "as a key": (doubling_if(lambda own: own in STATE["keys"]), None, keeping(keys=lambda layers: {layers[2]: 0}), ALL),
    "as a weak key": (
        doubling_if(lambda own: own in STATE["weak"]),
        None,
        keeping(weak=lambda layers: weakref.WeakSet([layers[2]])),
        [0, 2],
    ),
    "by address": (
        doubling_if(lambda own: id(own) == STATE["id"]),
        None,
        keeping(id=lambda layers: id(layers[2])),
        ALL,
    ),
    "by its parent": (
        doubling_if(lambda own: own is STATE["layers"][2]),
        None,
        keeping(layers=lambda layers: layers),
        ALL,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_only_a_layer_that_must_give_the_same_is_copied(count_traced, name):
    change, make_notes, edit, traced = CASES[name]
    model = Stack(change, make_notes or (lambda _: None))
    if edit:
        edit(model.layers)
    assert count_traced(model, lambda model, ids: model(ids), IDS, model.layers) == traced


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.options, self.factors = nn.Linear(3, 3), {"shift": 0.0}, [1.0]
        self.linear.weight.scale = 1.0

    def forward(self, x):
        x = self.linear(x).tanh() * self.linear.weight.scale + self.options["shift"] + getattr(self, "extra", 0)
        return x * sum(self.factors) if self.training else -x


class Blocks(nn.Module):
    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        self.first, self.blocks, self.call = nn.Linear(6, 3), nn.ModuleList(Block() for _ in range(4)), call

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = self.call(block, x)
        return x


@pytest.fixture
def copied(monkeypatch):
    layers = []
    finetuning.after_call(monkeypatch, repeats.Repeats, "_copy_nodes", lambda *args: layers.append(args[2]))
    return layers


EDITS = {
    "item": lambda block: block.options.update(shift=0.5),
    "length": lambda block: block.factors.append(2.0),
    "new attribute": lambda block: setattr(block, "extra", 1),
    "attribute of a weight": lambda block: setattr(block.linear.weight, "scale", 3.0),
    "mode": lambda block: block.eval(),
    "hook": lambda block: block.linear.register_forward_hook(lambda *io: -io[2]),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_change_of_a_copied_layer_is_followed(copied, name):
    def run(loop):
        block = loop.start(Blocks()).blocks[2]
        assert not loop.trainer or block in copied
        loop.step()
        EDITS[name](block)
        loop.step(2)

    twins.assert_same_loop(run)


def test_a_flag_that_the_loss_sets_on_the_first_layer_alone_is_guarded_in_the_others():
    def loss_fn(model, batch):
        model.blocks[0].options["shift"] = 0.0
        return twins.mse(model, batch)

    def run(loop):
        model = loop.start(Blocks(), loss_fn)
        loop.step()
        model.blocks[2].options["shift"] = 0.5
        loop.step()

    twins.assert_same_loop(run)


def test_a_layer_that_the_loss_freezes_gets_no_gradient_from_that_call():
    def loss_fn(model, batch):
        model.blocks[2].requires_grad_(False)
        frozen = twins.mse(model, batch)
        model.blocks[2].requires_grad_(True)
        return frozen + twins.mse(model, batch)

    def run(loop):
        loop.start(Blocks(), loss_fn)
        loop.step(3)

    twins.assert_same_loop(run)


def test_a_tensor_outside_the_model_gets_its_gradient_through_copies(copied):
    shift = torch.ones(3, requires_grad=True)
    model, batch = Blocks(), twins.rows()

    def loss_fn(model, batch):
        first, second, third, _ = model.blocks
        return third(second(first(model.first(batch[0]))) + shift).sum()

    (wanted,) = torch.autograd.grad(loss_fn(model, batch), shift)
    eager.compile_step(model, loss_fn, batch, "cpu", allow_unused=True).step(batch)
    assert model.blocks[2] in copied
    eager.assert_close({"shift": shift.grad}, {"shift": wanted})


def test_checkpointed_layers_are_copied_unless_a_region_writes(copied):
    def with_norm(model, batch):
        return checkpoint(lambda x: model["norm"](model["blocks"](x)), batch[0], use_reentrant=True).pow(3).mean()

    def run(loop):
        loop.start(Blocks(lambda block, x: checkpoint(block, x, use_reentrant=False)))
        loop.step(2)
        assert not loop.trainer or len(copied) == 3
        model = nn.ModuleDict({"blocks": Blocks(), "norm": nn.BatchNorm1d(3), "input": nn.Linear(6, 6)})
        loop.start(model, lambda model, batch: with_norm(model, [model["input"](batch[0])]))
        loop.step(2)

    twins.assert_same_loop(run)
