"""Large tensors of a checkpoint are read through mappings of their own, or through pinned memory."""

import pytest
import torch

import quipc
import tiny_models as tiny
from quipc._models import shards


@pytest.mark.parametrize("is_uploaded", [False, True])
def test_a_loaded_model_has_the_stored_values_and_is_apart_from_its_files(device, is_uploaded, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_UPLOADED_TO", [device] * is_uploaded)
    monkeypatch.setattr(shards, "_STAGING_BYTES", 1_500_000)
    monkeypatch.setattr(shards, "_PART_BYTES", 400_001)
    stored = tiny.llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=1, head_dim=64)
    stored.save_pretrained(tmp_path)
    model = quipc.load_model(tmp_path, device=device)
    path = tmp_path / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    torch.testing.assert_close(model.state_dict(), stored.state_dict(), atol=0, rtol=0, check_device=False)
