"""Stock transformers models with recurrences reach `quip.recurrence`, and have the gradients of their own code."""

import functools
import inspect
import sys

import pytest
import torch
from torch.nn import functional as F

import eager
import families
import quipc
import tiny_models as tiny
from quipc._recurrences import catalog, stock

LENGTH = 70


def build(name):
    return families.HYBRIDS[name]()[0]


def file_of(model):
    return sys.modules[type(model).__module__]


def unwrap(function):
    if isinstance(function, torch.nn.Module):  # as the package `kernels` makes it
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def count_recurrences(trainer, batch):
    return sum(kernel.kind == "recurrence" for kernel in trainer.profile(batch).kernels)


def test_every_function_in_transformers_agrees_with_its_stand_in():
    found = {}
    for name in families.HYBRIDS:
        module = file_of(build(name))
        found |= {(name, own): stock._prove(getattr(module, own), own) for own in catalog.KINDS if hasattr(module, own)}
    assert {own for _, own in found} == catalog.KINDS.keys()
    assert not {key: reason for key, reason in found.items() if isinstance(reason, str)}


@pytest.mark.parametrize("name", ["qwen3.5", "bamba", "jamba", "kimi-linear"])
def test_gradients_with_default_settings(name, device):
    """Those fill a cache with the last states."""
    model, batch = build(name), tiny.tokens(2, LENGTH, "right")
    _, expected = eager.gradients(model, tiny.lm_loss, batch)
    eager.assert_close(eager.compile_step(model, tiny.lm_loss, batch, device).gradients(batch), expected, 5e-4)


@pytest.mark.parametrize("name", ["qwen3.5", "jamba"])
def test_the_kernels_do_not_grow_with_the_length(name):
    def count_kernels(length):
        with torch.device("meta"):
            model = build(name)
        batch = tiny.tokens(1, length)
        return quipc.compile(model, tiny.uncached_lm_loss, batch, eager.sgd(model), gpu="H100").plan.devices[0].kernels

    # A few sums take two kernels once they are long.
    assert count_kernels(32768) <= count_kernels(1024) + 12


def test_verify_takes_a_strong_decay_whose_gradient_pytorch_rounds_away():
    model, batch = build("qwen3.5"), tiny.tokens(2, 40)
    with torch.no_grad():
        model.model.layers[0].linear_attn.A_log.fill_(2.4)
        model.model.layers[0].linear_attn.dt_bias.fill_(2.5)
    trainer, name = eager.compile_step(model, tiny.uncached_lm_loss, batch, "cpu"), "model.layers.0.linear_attn.A_log"
    ours, theirs = trainer.gradients(batch)[name], eager.gradients(model, tiny.uncached_lm_loss, batch)[1][name]
    assert (ours - theirs).norm() > 1e-2 * theirs.norm()
    assert trainer.verify(batch).gradients[name].tolerance == 1e-4


def documents_alone(model, batch):
    lengths = batch["cu_seq_lens_q"].diff().tolist()
    logits = [model(input_ids=ids, use_cache=False).logits for ids in batch["input_ids"].split(lengths, 1)]
    return F.cross_entropy(torch.cat(logits, 1)[0], batch["labels"][0])


@pytest.mark.parametrize(("name", "given"), [("qwen3.5", "cu_seq_lens_q"), ("bamba", "seq_idx"), ("lfm2", "seq_idx")])
def test_documents_begin_anew(name, given, device):
    def loss_fn(model, batch):
        inputs = {key: batch[key] for key in ("input_ids", "position_ids", given)}
        return F.cross_entropy(model(**inputs, use_cache=False).logits[0], batch["labels"][0])

    def pack(*lengths):
        sizes, (ids, labels) = torch.tensor(lengths), torch.randint(tiny.VOCABULARY, (2, 1, sum(lengths)))
        return {
            "input_ids": ids,
            "labels": labels,
            "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
            "seq_idx": torch.arange(len(lengths)).repeat_interleave(sizes)[None].int(),
            "cu_seq_lens_q": F.pad(sizes.cumsum(0), (1, 0)).int(),
        }

    model, batch = build(name), pack(9, 1, 2, 28)
    _, expected = eager.gradients(model, documents_alone, batch)
    trainer = eager.compile_step(model, loss_fn, pack(10, 10, 10, 10), device)
    eager.assert_close(trainer.gradients(batch), expected, 5e-4)
    trainer.verify(batch)


def test_a_cache_carries_the_state_on(device):
    def loss_fn(model, batch):
        first, second = batch["input_ids"].split([12, 8], 1)
        return model(second, past_key_values=model(first).past_key_values).logits.square().mean()

    model, batch = build("bamba"), tiny.tokens(2, 20)
    _, expected = eager.gradients(model, loss_fn, batch)
    eager.assert_close(eager.compile_step(model, loss_fn, batch, device).gradients(batch), expected, 5e-4)


def test_micro_batches(device):
    model, batch = build("qwen3.5"), tiny.tokens(4, 21, "left")
    _, expected = eager.gradients(model, tiny.uncached_lm_loss, batch)
    trainer = eager.compile_step(model, tiny.uncached_lm_loss, batch, device, micro_batches=2)
    eager.assert_close(trainer.gradients(batch), expected, 5e-4)


def test_an_installed_kernel_is_never_called(monkeypatch):
    from transformers.integrations import hub_kernels

    def chunk_gated_delta_rule(q, k, v, g, beta, **_):
        raise AssertionError("it needs a GPU")

    package, model, batch = type(sys)("fla"), build("qwen3.5"), tiny.tokens(1, 12)
    package.ops = package.gated_delta_rule = package
    package.chunk_gated_delta_rule = chunk_gated_delta_rule
    monkeypatch.setitem(sys.modules, "fla", package)
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    plain = unwrap(file_of(model).torch_chunk_gated_delta_rule)
    installed = hub_kernels.use_kernel_func_from_hub_with_fallback("chunk_gated_delta_rule", "fla")(plain)
    monkeypatch.setattr(file_of(model), "torch_chunk_gated_delta_rule", installed)
    with pytest.raises(AssertionError, match="it needs a GPU"):
        tiny.uncached_lm_loss(model, batch)
    trainer = eager.compile_step(model, tiny.uncached_lm_loss, batch, "cpu")
    trainer.verify(batch)
    assert count_recurrences(trainer, batch) == 2


CHANGES = {
    "result": lambda scan, x, *args, **kwargs: scan(x * 1.01, *args, **kwargs),
    "gradient": lambda scan, x, *args, **kwargs: scan((x + x.detach()) / 2, *args, **kwargs),
    "option": lambda scan, x, *args, **kwargs: scan(x, *args, **kwargs | {"dt_limit": (0, 9)}),
}


def changed(scan, change):
    @functools.wraps(unwrap(scan))
    def function(*args, **kwargs):
        return change(scan, *(args or [kwargs.pop("hidden_states")]), **kwargs)

    return function


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_function_fails_the_proof(change):
    scan = changed(file_of(build("mamba-2")).mamba2_chunk_scan, CHANGES[change])
    assert stock._prove(scan, "mamba2_chunk_scan") == "it does not compute what quipc's kernels do"


def test_a_changed_function_is_compiled_as_it_is_written(monkeypatch):
    model, batch = build("mamba-2"), tiny.tokens(1, 12)
    scan = changed(file_of(model).mamba2_chunk_scan, CHANGES["gradient"])
    monkeypatch.setattr(file_of(model), "mamba2_chunk_scan", scan)
    _, expected = eager.gradients(model, tiny.uncached_lm_loss, batch)
    with pytest.warns(quipc.CompileWarning, match="mamba2_chunk_scan is compiled as it is written"):
        trainer = eager.compile_step(model, tiny.uncached_lm_loss, batch, "cpu")
    eager.assert_close(trainer.gradients(batch), expected, 5e-4)
