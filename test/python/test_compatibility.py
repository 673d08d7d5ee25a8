"""What the first version of each format wrote must open for ever.

Run as a script, this file freezes a set of files in the folder that it is given. Never remake an existing set.
"""

import json
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import eager
import native
import quipc
from native import QUIPC, pick

FROZEN = sorted(Path(__file__).parent.glob("version_*"))
SAVED_STEPS, ALL_STEPS = 3, 6


def train(artifact, frozen, out, *flags):
    inputs = "--weights", frozen / "weights.safetensors", "--data", frozen / "batches.safetensors"
    return native.losses_in(native.run(QUIPC, "train", artifact, *inputs, "--out", out, *flags))


def freeze(folder):
    folder.mkdir()
    native.export_tagger(folder)
    with tempfile.TemporaryDirectory() as temporary:
        work, checkout = Path(temporary), bytes(Path(__file__).resolve().parents[2]) + b"/"
        archive = native.rewrite(folder / "tagger.pt2", work / "a.pt2", lambda _, data: data.replace(checkout, b""))
        for device in ("cpu", "cuda"):
            artifact = native.compile_archive(archive, work / f"{device}.quip", device=device)
            shutil.copy(artifact, folder)
        shutil.copy(work / "cpu.quip.safetensors", folder / "weights.safetensors")
        settings = "--lr=0.1", "--seed=9"
        train(folder / "cpu.quip", folder, folder / "checkpoint", *settings, f"--steps={SAVED_STEPS}")
        losses = train(folder / "cpu.quip", folder, work / "whole", *settings, f"--steps={ALL_STEPS}")
    (folder / "tagger.pt2").unlink()
    (folder / "checkpoint/metrics.jsonl").unlink()
    (folder / "losses.json").write_text(json.dumps(losses) + "\n")


def test_there_is_a_frozen_set():
    assert FROZEN[0].name == "version_1"


@pytest.mark.parametrize("frozen", FROZEN, ids=lambda path: path.name)
def test_an_old_artifact_resumes_an_old_checkpoint(device, frozen, tmp_path):
    artifact = frozen / f"{device}.quip"
    assert "trains 2 tensors" in native.run(QUIPC, "inspect", artifact)
    if device == "cpu" and platform.machine() != "x86_64":
        pytest.skip("its kernels are for x86-64")
    out = shutil.copytree(frozen / "checkpoint", tmp_path / "out")
    expected = json.loads((frozen / "losses.json").read_text())[SAVED_STEPS:]
    assert train(artifact, frozen, out, "--resume", f"--steps={ALL_STEPS}") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("frozen", FROZEN, ids=lambda path: path.name)
def test_a_new_trainer_opens_an_old_checkpoint(frozen):
    model = native.Tagger()
    model.load_state_dict(safetensors.torch.load_file(frozen / "weights.safetensors"))
    optimizer = torch.optim.AdamW(model.head.parameters())
    trainer = eager.compile_step(model, native.tagger_loss, pick(native.tagger_batches(), 0), "cpu", optimizer)
    trainer.load_checkpoint(frozen / "checkpoint")
    weights = safetensors.torch.load_file(frozen / "checkpoint/weights.safetensors")
    state = safetensors.torch.load_file(frozen / "checkpoint/optimizer.safetensors")
    eager.assert_identical({name: model.state_dict()[name] for name in weights}, weights)
    assert torch.equal(optimizer.state[model.head.bias]["exp_avg_sq"], state["second_moment/head.bias"])
    assert optimizer.state[model.head.bias]["step"] == SAVED_STEPS
    assert optimizer.param_groups[0]["lr"] == 0.1
    model.embed.weight.data.mul_(1.001)
    with pytest.raises(quipc.Error, match=r"frozen 'embed\.weight' has other values"):
        trainer.load_checkpoint(frozen / "checkpoint")


if __name__ == "__main__":
    freeze(Path(sys.argv[1]))
