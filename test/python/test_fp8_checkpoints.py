"""Checkpoints that are published with FP8 weights and block scales, as frozen bases."""

import copy
import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import eager
import families
import quipc
import tiny_models as tiny
from quipc._models import adapters
from quipc._quant.ops import decode
from test_expert_weights import adapted, logits, saved

FP8 = torch.float8_e4m3fn
QUERY = "model.layers.0.self_attn.q_proj.weight"


def quantized(weight, block):
    """The codes, the scales and what they stand for, a block at a time."""
    rows, columns = block or weight.shape
    tiles = [band.split(columns, 1) for band in weight.split(rows)]
    scales = torch.tensor([[tile.abs().max() / 448 for tile in band] for band in tiles])
    spread = torch.cat(
        [torch.cat([scales[i, j].expand_as(tile) for j, tile in enumerate(band)], 1) for i, band in enumerate(tiles)]
    )
    codes = (weight / spread).clamp(-448, 448).to(FP8)
    return codes, scales if block else scales.squeeze(), codes.float() * spread


def publish(folder, block, chosen=r"_proj\.weight$", **settings):
    """Writes a mixture into `fp8`, and the values that it stands for into `dense`."""
    torch.manual_seed(0)
    dense, target = (saved(folder / name, "qwen3-moe") for name in ("dense", "fp8"))
    values = load_file(dense / "model.safetensors")
    stored = dict(values)
    for name in filter(re.compile(chosen).search, list(values)):
        stored[name], stored[f"{name}_scale_inv"], values[name] = quantized(values[name], block)
    save_file(stored, target / "model.safetensors", {"format": "pt"})
    save_file({name: value.clone() for name, value in values.items()}, folder / "values", {"format": "pt"})
    (folder / "values").replace(dense / "model.safetensors")
    method = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block, **settings}
    config = json.loads((target / "config.json").read_text()) | {"quantization_config": method}
    (target / "config.json").write_text(json.dumps(config))
    return target


def load(folder, device="cpu"):
    return quipc.load_model(folder, device=device, dtype=torch.float32)


def count_codes(model):
    return sum(name.endswith("codes") for name in model.state_dict())


def test_it_trains_as_its_values_do(device, tmp_path):
    model = load(publish(tmp_path, [12, 24]))
    assert count_codes(model) == 6 * model.config.num_hidden_layers
    twin = adapted(load(tmp_path / "dense"))
    model, batch = adapted(model), families.padded()
    expected = eager.gradients(twin, tiny.uncached_lm_loss, batch)[1]
    eager.assert_close(eager.gradients(model, tiny.uncached_lm_loss, batch)[1], expected)
    eager.assert_close(eager.compile_step(model, tiny.uncached_lm_loss, batch, device).gradients(batch), expected)
    model.cpu().save_pretrained(tmp_path / "adapter")
    merged = adapters.merge(model, str(tmp_path / "fp8"), tmp_path / "adapter", torch.float32)
    eager.assert_close(logits(merged), logits(twin))
    # Some of its layers are dense now.
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    eager.assert_close(logits(load(tmp_path / "merged")), logits(twin))


def test_every_code_has_its_value(device):
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(16, 16))
            self.codes = torch.nn.Buffer(torch.arange(256, dtype=torch.uint8))
            self.scales = torch.nn.Buffer(torch.tensor([3.0, 1e-30]))

    def loss_fn(model, batch):
        values = decode([model.codes, model.scales], "fp8_blocks", 16, 16, [8, 16, 16], torch.float32)
        return (model.weight * values.nan_to_num(7.0) * batch).sum()

    values = torch.arange(256, dtype=torch.uint8).view(FP8).float().view(2, -1) * torch.tensor([[3.0], [1e-30]])
    gradients = eager.compile_step(Scaled(), loss_fn, torch.ones(1), device).gradients(torch.ones(1))
    assert torch.equal(gradients["weight"].cpu(), values.nan_to_num(7.0).view(16, 16))


def test_it_is_read_as_transformers_reads_it_and_saved_as_it_was(tmp_path):
    folder = publish(tmp_path, [8, 16])
    model = load(folder)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    eager.assert_identical(copy.deepcopy(model).dequantize().state_dict(), theirs.state_dict())
    shapes = [{name: part.shape for name, part in each.state_dict().items()} for each in (model, load(folder, "meta"))]
    assert shapes[0] == shapes[1]
    model.save_pretrained(tmp_path / "again")
    ours, published = (load_file(each / "model.safetensors") for each in (tmp_path / "again", folder))
    assert {name: part.dtype for name, part in ours.items()} == {name: part.dtype for name, part in published.items()}
    assert all(torch.equal(part.float(), published[name].float()) for name, part in ours.items())
    assert json.loads((tmp_path / "again/config.json").read_text())["quantization_config"]["quant_method"] == "fp8"


@pytest.mark.parametrize(
    ("block", "chosen", "codes"),
    [(None, r"[qo]_proj\.weight", 2), ([128, 128], r"_proj\.weight", 6), ([4, 4], r"_proj\.weight", 0)],
)
def test_other_blocks_and_dense_layers_keep_their_values(tmp_path, block, chosen, codes):
    model = load(publish(tmp_path, block, chosen))
    assert count_codes(model) == codes * model.config.num_hidden_layers
    eager.assert_identical(model.dequantize().state_dict(), load(tmp_path / "dense").state_dict())


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        (f"{QUERY}_scale_inv", lambda _: None, "q_proj.weight_scale_inv is missing"),
        (f"{QUERY}_scale_inv", lambda scales: scales[1:], "weight_scale_inv has the shape"),
        (f"{QUERY}_scale_inv", lambda scales: scales / 0, "q_proj.weight is not finite"),
        (f"{QUERY}_scale_inv", lambda scales: scales.byte(), "does not hold floats"),
        (QUERY, lambda codes: torch.full_like(codes, torch.nan), "q_proj.weight is not finite"),
        (QUERY, lambda codes: codes[1:], "q_proj.weight has the shape"),
        (QUERY, lambda codes: codes.float(), "a quantized weight must be"),
        (QUERY, lambda codes: codes.to(torch.float8_e5m2), "is torch.float8_e5m2"),
        ("model.embed_tokens.weight", lambda weight: weight.to(FP8), "only linear layers and experts"),
    ],
)
def test_damaged_tensors_are_refused(tmp_path, name, damage, words):
    path = publish(tmp_path, [8, 16]) / "model.safetensors"
    tensors = load_file(path)
    tensors[name] = damage(tensors[name].clone())
    save_file({key: value.clone() for key, value in tensors.items() if value is not None}, path, {"format": "pt"})
    with pytest.raises(quipc.Error, match=words):
        load(path.parent)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"fmt": "e5m2"}, "only e4m3"),
        ({"weight_block_size": [0, 8]}, "two positive integers"),
        ({"chosen": "nothing"}, "none of its weights"),
    ],
)
def test_wrong_settings_are_refused(tmp_path, settings, words):
    with pytest.raises(quipc.Error, match=words):
        load(publish(tmp_path, [8, 16], **settings))
