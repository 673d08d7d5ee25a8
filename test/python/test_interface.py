"""Options, the plan, exported archives and the `quipc` command."""

import json
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn

import eager
import quipc
import tiny_models as tiny


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": []}, "devices must be a list"),
        ({"devices": "cpu"}, "devices must be a list"),
        ({"devices": ["gpu"]}, "'gpu' is not a device"),
        ({"devices": ["cuda:99"]}, "there is no device cuda:99"),
        ({"devices": ["meta"]}, "the device meta is not supported"),
        ({"precision": "float32"}, "precision must be 'bf16' or 'fp16' or 'fp32'"),
        *(
            ({"memory_budget": budget}, "memory_budget must be a positive number of bytes, or a size such as")
            for budget in ("20", "20G", "lots", "-1GiB", "1,5GB", "99999999TiB", 0, 0.9, True, float("nan"), {})
        ),
        ({"memory_budget": ["1GiB", "1GiB"]}, "memory_budget lists 2 budgets for 1 device"),
        ({"placement": ["0"]}, "placement must be a dict"),
        ({"placement": {"layers.0": 0}}, "placement names 'layers.0', which is not a module"),
        ({"placement": {"4": 1}}, "the placement of 4 must be an integer from 0 to 0"),
        ({"buckets": 8}, "buckets must be a list of lengths"),
        ({"buckets": [8, 0]}, "each bucket must be an integer from 1"),
        ({"micro_batches": 0}, "micro_batches must be an integer from 1"),
        ({"accumulate": "max"}, "accumulate must be 'mean' or 'average' or 'sum'"),
        ({"clip_grad_norm": 0}, "clip_grad_norm must be a positive number"),
        ({"clip_grad_norm": float("nan")}, "clip_grad_norm must be a positive number"),
        ({"seed": 1.5}, "seed must be an integer"),
        ({"deterministic": "no"}, "deterministic must be True or False"),
    ],
)
def test_a_bad_option_is_named(options, message):
    model = tiny.mlp()
    with pytest.raises(quipc.CompileError, match=message):
        quipc.compile(model, tiny.class_loss, tiny.samples(), eager.sgd(model), **options)


def test_a_lazy_model_is_refused():
    with pytest.raises(quipc.CompileError, match="initialized"):
        eager.compile_step(nn.LazyLinear(4), lambda model, x: model(x).sum(), torch.ones(4), "cpu")


def test_the_plan_accounts_for_the_model(device):
    model = tiny.mlp()
    model[4].requires_grad_(False)
    plan = quipc.compile(model, tiny.class_loss, tiny.samples(), eager.adamw(model), devices=[device]).plan
    assert plan.precision == {"cpu": "fp32", "cuda": "bf16"}[device]
    (part,) = plan.devices
    trainable = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    assert part.target == device
    assert trainable <= part.gradient_bytes < 1.2 * trainable
    assert 2 * trainable <= part.optimizer_bytes < 2.4 * trainable
    assert part.frozen_bytes >= model[4].weight.nbytes
    assert part.total_bytes >= part.parameter_bytes + part.gradient_bytes + part.optimizer_bytes + part.arena_bytes
    # Three forward, two for the inputs of the later layers, and none for the frozen weight.
    assert part.matmuls == 3 + 2 + 2
    assert f"{part.kernels} kernels" in str(plan)


def test_an_exported_archive_opens_in_pytorch_and_compiles_with_the_command(tmp_path):
    model, batch, archive = tiny.mlp(dropout=0.5), tiny.samples(), tmp_path / "my model.pt2"
    model[6].weight = model[4].weight
    model[3].eval()
    quipc.export(model, tiny.class_loss, batch, archive, precision="fp32", micro_batches=2)
    half = [tensor[:8] for tensor in batch]
    eager.assert_close(torch.export.load(archive).module()(*half), tiny.class_loss(model, half))
    with zipfile.ZipFile(archive) as files:
        manifest = json.loads(files.read("model/extra/quipc.json"))
    assert manifest["graphs"]["eval"]["tensors"]["model.6.weight"] == {"name": "4.weight", "trainable": True}

    command = [sys.executable, "-m", "quipc"]
    subprocess.run([*command, "compile", archive, "-o", tmp_path / "model.quip", "--target=cpu"], check=True)
    assert (tmp_path / "model.quip").read_bytes()[4:8] == b"QUIP"


def test_a_failed_export_keeps_the_earlier_file(tmp_path):
    archive = tmp_path / "model.pt2"
    archive.write_text("earlier")
    with pytest.raises(quipc.CompileError):
        quipc.export(tiny.mlp(), lambda model, batch: model(batch[0]).sum().item(), tiny.samples(), archive)
    (tmp_path / "folder").mkdir()
    for path in (tmp_path / "missing" / "model.pt2", tmp_path / "folder"):
        with pytest.raises(quipc.Error, match=f"cannot write {path}"):
            quipc.export(tiny.mlp(), tiny.class_loss, tiny.samples(), path)
    assert archive.read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder", "model.pt2"]


def test_the_rate_seed_data_and_weights_are_in_no_kernel(device, tmp_path, monkeypatch):
    monkeypatch.setenv("QUIPC_CACHE_DIR", str(tmp_path))
    cached = []
    for seed in (1, 2):
        model, batch = nn.Sequential(nn.Linear(24, 64), nn.Dropout()), tiny.samples()
        optimizer = eager.adamw(model, lr=0.1 * seed, weight_decay=0.2 * seed, betas=(0.3 * seed, 0.4 * seed))
        eager.compile_step(model, tiny.class_loss, batch, device, optimizer, seed=seed, clip_grad_norm=seed).step(batch)
        cached.append(set(tmp_path.rglob("*")))
    assert cached[0] == cached[1] != set()
