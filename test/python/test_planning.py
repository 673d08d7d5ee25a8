"""Models on the meta device, which have a plan but no values."""

import dataclasses
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import eager
import quipc
import tiny_models as tiny


def compile_lm(model, batch, device, **options):
    return eager.compile_step(model, tiny.lm_loss, batch, device, eager.adamw(model), "bf16", **options)


@pytest.mark.parametrize("adapt", [lambda model: model, tiny.lora], ids=["full", "lora"])
def test_a_meta_model_has_the_plan_of_the_real_one(device, adapt):
    def build():
        return adapt(tiny.llama(num_hidden_layers=1).bfloat16())

    with torch.device("meta"):
        model = build()
    batch = tiny.tokens()
    planned = compile_lm(model, eager.to_device(batch, "meta"), device, memory_budget="1GiB").plan
    assert planned == compile_lm(build().to(device), batch, device, memory_budget="1GiB").plan
    assert all(parameter.is_meta for parameter in model.parameters())
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert not any("lm_head" in name for name in planned.trainable)


def test_a_terabyte_is_planned_and_refused_for_a_gpu_that_is_not_there():
    def loss_fn(model, x):
        return model(x).square().mean()

    model, batch = nn.Linear(2**19, 2**19, bias=False, device="meta"), torch.ones(2, 2**19)
    (plan,) = eager.compile_step(model, loss_fn, batch, "cuda:99").plan.devices
    assert (plan.target, plan.memory_budget, plan.parameter_bytes) == ("cuda", None, 2**40)
    for device, budget in (("cuda:99", "80GiB"), ("cpu", None)):
        with pytest.raises(quipc.MemoryBudgetError) as refusal:
            eager.compile_step(model, loss_fn, batch, device, memory_budget=budget)
        assert 2**41 <= refusal.value.least_bytes < 1.01 * 2**41


def test_a_trainer_without_weights_has_only_its_plan():
    model, batch = tiny.mlp(), tiny.samples()
    model[4].to("meta")
    values = eager.snapshot(model[:4])
    trainer = eager.compile_step(model, tiny.class_loss, batch, "cuda:0")
    assert isinstance(trainer, quipc.Trainer)
    assert trainer.plan.trainable.keys() == dict(model.named_parameters()).keys()
    for name in (name for name in dir(trainer) if not name.startswith("_") and "plan" not in name):
        with pytest.raises(quipc.Error, match=r"only a plan, because 4\.weight was on the meta device"):
            getattr(trainer, name)(*([] if name == "refresh" else [batch]))
    eager.assert_identical(eager.snapshot(model[:4]), values)


def test_tensors_outside_the_model_may_be_on_meta_only_if_it_is():
    scale, shift = torch.ones(2, 64, device="meta").clone(), torch.ones(2, 64, device="meta")

    def loss_fn(model, batch):
        return (model(batch[0]) * scale + shift).square().mean()

    with torch.device("meta"):
        model = tiny.mlp()
    assert eager.compile_step(model, loss_fn, tiny.samples(2), "cpu").plan.devices[0].frozen_bytes == 2 * scale.nbytes
    with pytest.raises(quipc.CompileError, match="is on the meta device"):
        eager.compile_step(tiny.mlp(), loss_fn, tiny.samples(2), "cpu")


def test_meta_tensors_that_share_memory_are_refused_too():
    with torch.device("meta"):
        model = tiny.mlp()
    model[6].weight = nn.Parameter(model[4].weight.T)
    with pytest.raises(quipc.CompileError, match=r"4\.weight and 6\.weight are different tensors that share memory"):
        eager.compile_step(model, tiny.class_loss, tiny.samples(), "cpu")


def test_the_command_compiles_a_meta_models_archive(tmp_path):
    with torch.device("meta"):
        model = tiny.mlp()
    model[6].weight = model[4].weight
    quipc.export(model, tiny.class_loss, tiny.samples(), tmp_path / "model.pt2", precision="fp32")
    command = [sys.executable, "-m", "quipc", "compile", tmp_path / "model.pt2"]
    subprocess.run([*command, "--target=cpu", "-o", tmp_path / "model.quip"], check=True)
    plan = json.loads(subprocess.check_output([*command, "--target=cpu", "--emit=plan"]))
    assert {tensor["name"] for tensor in plan["trainable"]} == dict(model.named_parameters()).keys()
    assert plan["devices"][0].keys() >= {field.name for field in dataclasses.fields(quipc.DevicePlan)}
