"""`quipc compile` replaces only its own files."""

import safetensors.torch
import torch
from torch import nn

import native
import quipc


def export(path, width):
    model = nn.Linear(4, width)
    quipc.export(model, lambda model, x: model(x).sum(), torch.ones(2, 4), path, precision="fp32")
    return model


def test_weights_beside_an_artifact_are_replaced_only_if_they_are_its_own(tmp_path):
    archive, artifact, weights = tmp_path / "step.pt2", tmp_path / "model", tmp_path / "model.safetensors"
    command = native.QUIPC, "compile", archive, "--target=cpu", "-o", artifact
    model = export(archive, 2)
    for foreign in (b"", b"mine", safetensors.torch.save(model.state_dict(), {"format": "pt"})):
        weights.write_bytes(foreign)
        assert "already exists" in native.refusal(*command)
        assert weights.read_bytes() == foreign
        assert not artifact.exists()

    weights.unlink()
    native.run(*command)
    for removes_artifact in (False, True):
        model = export(archive, 3)
        if removes_artifact:
            artifact.unlink()
        native.run(*command)
        assert torch.equal(safetensors.torch.load_file(weights)["weight"], model.weight)
