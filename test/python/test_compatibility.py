"""What each released version of a format wrote must open for ever. freezing.py writes the files."""

import datetime
import json
import os
import platform
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import eager
import finetuning
import freezing
import native
import quipc
from finetuning import finetune, logged
from freezing import ALL_STEPS, BASE, CHATS, SAVED_STEPS, train
from native import QUIPC, pick
from quipc._command import record

each_version = pytest.mark.parametrize("frozen", freezing.list_sets(), ids=lambda path: path.name)


def test_each_version_has_its_files():
    assert [path.name for path in freezing.list_sets()] == [f"version_{n + 1}" for n in range(record.VERSION)]


@each_version
def test_an_old_archive_compiles_to_the_same_step(frozen, tmp_path):
    expected = json.loads((frozen / "archive-losses.json").read_text())
    assert freezing.train_archive(frozen, tmp_path) == pytest.approx(expected, rel=1e-5)


@each_version
def test_an_old_artifact_resumes_an_old_checkpoint(device, frozen, tmp_path):
    artifact = frozen / f"{device}.quip"
    assert "trains 2 tensors" in native.run(QUIPC, "inspect", artifact)
    if device == "cpu" and platform.machine() != "x86_64":
        pytest.skip("its kernels are for x86-64")
    out = shutil.copytree(frozen / "checkpoint", tmp_path / "out")
    expected = json.loads((frozen / "losses.json").read_text())[SAVED_STEPS:]
    assert train(artifact, frozen, out, "--resume", f"--steps={ALL_STEPS}") == pytest.approx(expected, rel=1e-5)


@each_version
def test_a_new_trainer_opens_an_old_checkpoint(frozen):
    model = native.Tagger()
    model.load_state_dict(load_file(frozen / "weights.safetensors"))
    optimizer = torch.optim.AdamW(model.head.parameters())
    trainer = eager.compile_step(model, native.tagger_loss, pick(native.tagger_batches(), 0), "cpu", optimizer)
    trainer.load_checkpoint(frozen / "checkpoint")
    weights = load_file(frozen / "checkpoint/weights.safetensors")
    state = load_file(frozen / "checkpoint/optimizer.safetensors")
    eager.assert_identical({name: model.state_dict()[name] for name in weights}, weights)
    assert torch.equal(optimizer.state[model.head.bias]["exp_avg_sq"], state["second_moment/head.bias"])
    assert optimizer.state[model.head.bias]["step"] == SAVED_STEPS
    assert optimizer.param_groups[0]["lr"] == 0.1
    model.embed.weight.data.mul_(1.001)
    with pytest.raises(quipc.Error, match=r"frozen 'embed\.weight' has other values"):
        trainer.load_checkpoint(frozen / "checkpoint")


@each_version
def test_an_old_run_goes_on_as_it_would_have(frozen, tmp_path, capsys):
    """The template writes the date and no stop token, and a chat has a null argument. Versions differ in all three."""
    stored = shutil.copytree(frozen / "finetune", tmp_path / "stored")
    out = stored / "run"
    unbroken = json.loads((stored / "unbroken.json").read_text())
    day = datetime.datetime.fromisoformat(unbroken["date"]).timestamp()
    os.utime(out / "finetune.json", (day, day))
    options = unbroken["options"]

    other = finetuning.write_rows(tmp_path / "other.jsonl", list(map(json.loads, CHATS.read_text().splitlines()[::-1])))
    assert finetune(BASE, other, out, f"{options} --steps 6 --resume") == 1
    assert "the digest of the tokenized data" in capsys.readouterr().err
    for steps in (5, 6):  # the second finds a record of today's version
        assert finetune(BASE, CHATS, out, f"{options} --steps {steps} --resume") == 0
    np.testing.assert_allclose(list(logged(out, "loss").values()), unbroken["losses"], rtol=1e-5)
    found, wanted = (
        load_file(path) for path in (out / "adapter/adapter_model.safetensors", stored / "unbroken.safetensors")
    )
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-4)
