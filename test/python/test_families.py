"""Unmodified models verify. The CPU takes the named families in fp32, and a GPU all of them in bf16.

QUIPC_TEST_ALL=1 adds the rest on the CPU, and pretrained weights from the Hugging Face hub.
"""

import os

import pytest
import torch

import eager
import families
import tiny_models as tiny

on_demand = pytest.mark.skipif(not os.environ.get("QUIPC_TEST_ALL"), reason="set QUIPC_TEST_ALL=1")
FAMILIES = families.NAMED | families.OTHERS | families.HYBRIDS
WITHOUT_ATTENTION = {"mamba", "mamba-2", "lstm", "gru", "resnet", "convnext", "mobilenet", "unet"}
RUNS = [
    *(pytest.param(name, "cpu", "fp32", marks=() if name in families.NAMED else on_demand) for name in FAMILIES),
    *(pytest.param(name, "cpu", "bf16", marks=() if name in ("mistral", "lstm") else on_demand) for name in FAMILIES),
    *(pytest.param(name, "cuda", "bf16", marks=pytest.mark.cuda) for name in FAMILIES),
]


def assert_verifies(model, loss_fn, batch, device, precision):
    trainer = eager.compile_step(model, loss_fn, batch, device, precision=precision)
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert trainer.verify(batch).gradients.keys() == trainable
    return trainer.plan.devices[0]


@pytest.mark.parametrize(("name", "device", "precision"), RUNS)
def test_the_family_verifies(name, device, precision):
    plan = assert_verifies(*FAMILIES[name](), device, precision)
    if precision == "bf16" and name not in WITHOUT_ATTENTION:
        assert plan.fused_attentions > 0
        assert plan.general_attentions == ()


@pytest.mark.parametrize("use_reentrant", [True, pytest.param(False, marks=on_demand)])
def test_a_model_with_gradient_checkpointing_keeps_its_gradients(device, use_reentrant):
    model, loss_fn, batch = families.NAMED["llama"]()
    _, expected = eager.gradients(eager.twin(model, device), loss_fn, batch)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    eager.assert_close(eager.compile_step(model, loss_fn, batch, device).gradients(batch), expected)


def test_a_loss_on_hidden_states_leaves_no_hooks_behind(device):
    def loss_fn(model, batch):
        output = model(**batch, output_hidden_states=True)
        return output.loss + sum(states.square().mean() for states in output.hidden_states)

    model, _, batch = families.NAMED["llama"]()
    _, expected = eager.gradients(eager.twin(model, device), loss_fn, batch)
    eager.assert_close(eager.compile_step(model, loss_fn, batch, device).gradients(batch), expected)
    assert not any(module._forward_hooks for module in model.modules())
    eager.assert_close(eager.gradients(model, loss_fn, batch)[1], expected)


def test_a_recurrent_layer_keeps_its_precision_under_autocast(device):
    model, loss_fn, batch = families.recurrent(torch.nn.RNN)()
    _, expected = eager.gradients(model, loss_fn, batch)
    eager.assert_close(eager.compile_step(model, loss_fn, batch, device, precision="bf16").gradients(batch), expected)


PRETRAINED = {
    "openai-community/gpt2": ("ForCausalLM", tiny.tokens),
    "distilbert/distilbert-base-uncased": ("ForMaskedLM", families.padded),
    "google-t5/t5-small": ("ForSeq2SeqLM", families.padded),
}


@on_demand
@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_weights_verify(name):
    import transformers

    head, make_batch = PRETRAINED[name]
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(name, dtype=torch.float32).train()
    assert_verifies(model, tiny.lm_loss, make_batch(), "cpu", "fp32")


@on_demand
def test_pretrained_resnet18_verifies():
    model = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True).train()
    assert_verifies(model, tiny.class_loss, tuple(families.images(64, 1000).values()), "cpu", "fp32")
