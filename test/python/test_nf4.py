"""NF4 layers hold what bitsandbytes' would, and stock PEFT trains, saves and merges adapters on them."""

import copy
import json
import re

import peft
import pytest
import torch
import transformers
from torch import nn

import eager
import quipc
import tiny_models as tiny
from checkpoints import edit_config, edit_weights, read_config, read_weights
from quipc._quant import nf4, nf4_format
from quipc._quant.encoded_linear import EncodedLinear

UP = "model.layers.1.mlp.up_proj"
STATE = f"{UP}.weight.quant_state.bitsandbytes__nf4"


@pytest.fixture
def bnb():
    with torch.compiler.set_stance("force_eager"):  # it compiles some of its CPU kernels otherwise
        yield pytest.importorskip("bitsandbytes").functional


def encoded_layers(model):
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, EncodedLinear)}


def load_nf4(folder, device, original=None, **options):
    (original or tiny.llama()).save_pretrained(folder)
    return quipc.load_model(folder, device=device, quantize="nf4", **options)


def dense_twin(model):
    return copy.deepcopy(model).dequantize()


def load_with_bitsandbytes(folder, dtype=torch.float32, **options):
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype} | options
    config = transformers.BitsAndBytesConfig(**settings)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=dtype, device_map="cpu"
    )


def dequantize(bnb, packed, state):
    """By way of fp32: the CPU kernel in its CUDA builds rounds fp16's ties away from zero, unlike its other kernels."""
    wide = copy.copy(state)
    wide.dtype = torch.float32
    return bnb.dequantize_4bit(packed, wide).to(state.dtype)


def weights_of_bitsandbytes(bnb, model):
    weights = {name: weight for name, weight in model.named_parameters() if hasattr(weight, "quant_state")}
    return {name.removesuffix(".weight"): dequantize(bnb, w.data, w.quant_state) for name, w in weights.items()}


def decoded_weights(model):
    return {path: layer.matrix().decode(layer.weight.dtype) for path, layer in encoded_layers(model).items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("shape", "block_size"), [((256, 320), 64), ((33, 47), 64), ((40, 96), 128)])
def test_the_codec_equals_bitsandbytes(device, bnb, dtype, shape, block_size):
    weight = torch.randn(shape).index_fill(0, torch.arange(4), 0).to(dtype)
    packed, state = bnb.quantize_4bit(weight, quant_type="nf4")
    eager.assert_identical(dict(enumerate(nf4.quantize(weight.to(device)))), {0: packed, 1: state.absmax})
    for nested in (False, True):
        packed, state = bnb.quantize_4bit(weight, blocksize=block_size, compress_statistics=nested, quant_type="nf4")
        stored = {"weight": packed} | {f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}
        matrix = nf4_format.read("layer", eager.to_device(stored, device), *shape)
        # Its kernel for matrices needs rows of whole blocks; one long row takes its general path.
        state.shape = torch.Size([weight.numel()]) if shape[1] % block_size else state.shape
        assert torch.equal(matrix.decode(dtype).cpu(), dequantize(bnb, packed, state).view(shape))


@pytest.mark.parametrize(
    ("build", "dtype", "options"),
    [
        (tiny.gpt2, torch.float32, {}),
        (tiny.llama, torch.bfloat16, {"bnb_4bit_use_double_quant": True}),
        (tiny.llama, torch.float16, {"bnb_4bit_quant_storage": "bfloat16", "llm_int8_skip_modules": ["lm_head", UP]}),
    ],
)
def test_checkpoints_pass_to_and_from_bitsandbytes(device, bnb, tmp_path, build, dtype, options):
    sizes = {"intermediate_size": 128} if build is tiny.llama else {}
    build(**sizes).save_pretrained(tmp_path / "plain")
    theirs = load_with_bitsandbytes(tmp_path / "plain", dtype, **options)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    expected = weights_of_bitsandbytes(bnb, theirs)

    model = quipc.load_model(tmp_path / "theirs", device=device)
    eager.assert_identical(decoded_weights(model), expected)
    tokens = tiny.tokens()["input_ids"]
    eager.assert_close(
        model(tokens.to(device)).logits,
        theirs.dequantize(dtype)(tokens).logits,
        1e-5 if dtype == torch.float32 else 2e-2,
    )
    on_meta = quipc.load_model(tmp_path / "theirs", device="meta").state_dict()
    assert {name: (t.shape, t.dtype) for name, t in on_meta.items()} == {
        name: (t.shape, t.dtype) for name, t in model.state_dict().items()
    }
    if not options:
        quantized = quipc.load_model(tmp_path / "plain", device=device, quantize="nf4")
        eager.assert_identical(eager.snapshot(quantized), eager.snapshot(model))

    model.save_pretrained(tmp_path / "ours")
    assert read_weights(tmp_path / "ours").keys() == read_weights(tmp_path / "theirs").keys()
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours", device_map="cpu")
    eager.assert_identical(weights_of_bitsandbytes(bnb, again), expected)


@pytest.mark.parametrize("build", [tiny.llama, tiny.gpt2])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_peft_adapts_saves_and_merges(device, tmp_path, build, safe_merge):
    base = peft.prepare_model_for_kbit_training(load_nf4(tmp_path / "base", device, build(), dtype=torch.bfloat16))
    assert base.is_gradient_checkpointing
    twin, batch = dense_twin(base), eager.to_device(tiny.tokens(), device)
    model = tiny.lora(base).train()
    model.save_pretrained(tmp_path / "adapter")
    twin = peft.PeftModel.from_pretrained(twin, tmp_path / "adapter", is_trainable=True).train()
    for each in (model, twin):
        # Some versions of PEFT choose reentrant checkpointing, which torch.autograd.grad does not see through.
        tiny.uncached_lm_loss(each, batch).backward()
    eager.assert_close(*({n: p.grad for n, p in each.named_parameters() if p.requires_grad} for each in (model, twin)))
    assert len(encoded_layers(model)) == {tiny.llama: 14, tiny.gpt2: 8}[build]

    expected = model.eval()(**batch).logits
    model.merge_and_unload(safe_merge=safe_merge).save_pretrained(tmp_path / "merged")
    assert "quantization_config" not in read_config(tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(device)
    eager.assert_close(merged(**batch).logits, expected)


def test_an_adapter_means_the_same_on_bitsandbytes_layers(device, bnb, tmp_path):
    model, tokens = tiny.lora(load_nf4(tmp_path, device, tiny.llama(intermediate_size=128))), tiny.tokens()["input_ids"]
    model.save_pretrained(tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(load_with_bitsandbytes(tmp_path), tmp_path / "adapter", torch_device="cpu")
    # In training mode it multiplies in fp32 on any CPU.
    eager.assert_close(model(tokens.to(device)).logits, theirs.train()(tokens).logits)


def test_layers_without_an_adapter_stay_quantized(device, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, use_dora=True)
    model, batch = (
        peft.get_peft_model(load_nf4(tmp_path / "base", device), config),
        eager.to_device(tiny.tokens(), device),
    )
    expected = model.eval()(**batch).logits
    assert len(encoded_layers(copy.deepcopy(model).unload())) == 14
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = quipc.load_model(tmp_path / "merged", device=device)
    assert len(encoded_layers(merged)) == 12
    eager.assert_close(merged(**batch).logits, expected)


def test_a_weight_is_decoded_when_read_and_dense_once_written(device, tmp_path):
    model = load_nf4(tmp_path, device)
    layer = model.get_submodule(UP)
    weight = layer.weight.clone()
    assert 0.05 < eager.relative_error(weight, read_weights(tmp_path)[f"{UP}.weight"]) < 0.12
    assert torch.equal(model.to(torch.bfloat16).to(torch.float32).get_submodule(UP).weight.data, weight)
    assert isinstance(layer, EncodedLinear)
    layer.weight.data *= 2
    assert type(layer) is nn.Linear
    assert torch.equal(layer.weight, weight * 2)
    other = model.model.layers[0].mlp.up_proj
    other.weight.data = weight
    assert torch.equal(other.weight, weight)


def with_settings(**settings):
    return lambda folder: edit_config(folder, quantization_config=read_config(folder)["quantization_config"] | settings)


def with_tensor(name, tensor):
    return lambda folder: edit_weights(folder, **{name: tensor})


def with_state(**fields):
    def edit(folder):
        state = json.loads(bytes(read_weights(folder)[STATE].tolist())) | fields
        edit_weights(folder, **{STATE: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)})

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_settings(bnb_4bit_quant_type="fp4"), "bitsandbytes' fp4"),
        (with_settings(load_in_4bit=False, load_in_8bit=True), "bitsandbytes' 8-bit"),
        (with_tensor(f"{UP}.weight", None), f"{UP}.weight is missing"),
        (with_tensor(f"{UP}.weight.absmax", None), f"{UP}.weight.absmax is missing"),
        (with_tensor(f"{UP}.weight.absmax", torch.ones(5)), f"{UP}.weight.absmax has 5 elements"),
        (with_tensor(f"{UP}.weight.absmax", torch.full((96,), torch.inf)), f"{UP}.weight.absmax is not finite"),
        (with_tensor(f"{UP}.weight.quant_map", torch.ones(16)), "does not hold NF4's levels"),
        (with_tensor(STATE, None), f"{STATE} is missing"),
        (with_tensor(STATE, torch.ones(3, dtype=torch.uint8)), f"{STATE} is damaged"),
        (with_state(shape=[64, 96]), r"gives the shape \[64, 96\]"),
        (with_state(blocksize=0), "block sizes"),
        (with_tensor("model.norm.weight", torch.ones(3)), r"model.norm.weight has the shape \[3\]"),
        (with_tensor("model.norm.weight", None), "model.norm.weight is missing"),
        (lambda folder: edit_config(folder, num_hidden_layers=3), "layers.2.* is missing"),
    ],
)
def test_a_variant_or_a_damaged_folder_is_refused_by_name(tmp_path, damage, message):
    folder = tmp_path / "nf4"
    load_nf4(tmp_path / "plain", "cpu").save_pretrained(folder)
    damage(folder)
    with pytest.raises(quipc.Error, match=f"cannot load {re.escape(str(folder))}: .*{message}"):
        quipc.load_model(folder, device="cpu")


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (None, "is missing"),
        (torch.ones(64, 96), r"has the shape \[64, 96\]"),
        (torch.ones(96, 64) / 0, "is not finite"),
    ],
)
def test_a_bad_weight_is_not_quantized(tmp_path, weight, message):
    tiny.llama().save_pretrained(tmp_path)
    edit_weights(tmp_path, **{f"{UP}.weight": weight})
    with pytest.raises(quipc.Error, match=f"{UP}.weight {message}"):
        quipc.load_model(tmp_path, device="cpu", quantize="nf4")
