"""`quipc.load_model` gives the checkpoint's model or an error, in little host memory."""

import contextlib
import ctypes
import multiprocessing
import os
import re
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

import eager
import quipc
import tiny_models as tiny
from checkpoints import edit_config, edit_weights

NORM = "model.norm.weight"


@pytest.mark.parametrize("build", [tiny.llama, lambda: tiny.llama(tie_word_embeddings=False), tiny.gpt2])
@pytest.mark.parametrize(("dtype", "shard_size"), [(None, "1GB"), (torch.bfloat16, "50KB")])
def test_the_model_is_the_one_that_transformers_loads(device, tmp_path, build, dtype, shard_size):
    original = build()
    original.save_pretrained(tmp_path, max_shard_size=shard_size)
    model = quipc.load_model(tmp_path, device=device, dtype=dtype)
    expected = type(original).from_pretrained(tmp_path, dtype=dtype).to(device)
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {(device, dtype or torch.float32)}
    eager.assert_identical(eager.snapshot(model), eager.snapshot(expected))
    tokens = tiny.tokens()["input_ids"].to(device)
    assert torch.equal(model(input_ids=tokens).logits, expected(input_ids=tokens).logits)


def test_a_model_is_planned_from_its_configuration_and_then_trained(device, tmp_path):
    def compile_adapter(place):
        model = tiny.lora(quipc.load_model(str(tmp_path), device=place)).train()
        return eager.compile_step(model, tiny.lm_loss, batch, device, precision="bf16", memory_budget="1GiB")

    original, batch = tiny.llama(num_hidden_layers=1).bfloat16(), tiny.tokens()
    original.save_pretrained(tmp_path)
    trainer = compile_adapter(device)
    (tmp_path / "model.safetensors").unlink()
    assert compile_adapter("meta").plan == trainer.plan
    trainer.verify(batch)


def add_remote_code(folder):
    (folder / "custom.py").write_text("raise SystemExit('remote code ran')")
    edit_config(folder, model_type="custom", auto_map={"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"})


def lose_a_shard(folder):
    (folder / "model.safetensors").unlink()
    tiny.llama().save_pretrained(folder, max_shard_size="100KB")
    next(folder.glob("model-00002-*")).unlink()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: folder.rename(folder.with_name("moved")), "there is no such folder"),
        (lambda folder: (folder / "config.json").unlink(), "it has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "not a valid JSON"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "it holds a PEFT adapter"),
        (lambda folder: (folder / "model.safetensors").unlink(), "it has no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "only in a pickle"),
        (lambda folder: os.truncate(folder / "model.safetensors", 9999), "header"),
        (lose_a_shard, "model-00002-"),
        (lambda folder: edit_weights(folder, **{NORM: None}), f"{NORM} is missing"),
        (lambda folder: edit_weights(folder, **{NORM: torch.ones(3)}), rf"{NORM} has the shape \[3\], .* \[64\]"),
        (lambda folder: edit_weights(folder, **{"model.embed_tokens.weight": None}), "embed_tokens.weight is missing"),
        (lambda folder: edit_config(folder, tie_word_embeddings=False), "lm_head.weight is missing"),
        (lambda folder: edit_config(folder, num_hidden_layers=3), "layers.2.* is missing; and 4 more"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "gptq"}), 'the quant_method "gptq"'),
        (lambda folder: edit_config(folder, model_type="vit"), "a vit model is not a causal language model"),
        (add_remote_code, "it needs remote code"),
    ],
)
def test_a_bad_checkpoint_is_named(tmp_path, damage, message):
    folder = tmp_path / "model"
    tiny.llama().save_pretrained(folder)
    damage(folder)
    with pytest.raises(quipc.Error, match=f"cannot load {re.escape(str(folder))}: .*{message}"):
        quipc.load_model(str(folder), device="cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "there is no device cuda:99"),
        ({"dtype": torch.int8}, "dtype must be one of"),
        ({"quantize": "int8"}, "quantize must be"),
    ],
)
def test_a_bad_option_is_named(tmp_path, options, message):
    with pytest.raises(quipc.Error, match=message):
        quipc.load_model(tmp_path, **options)


M_MMAP_THRESHOLD = -3


@contextlib.contextmanager
def resident_growth():
    """Samples the resident bytes, mapped files included, less those at the start."""

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def sample():
        while not done.wait(0.001):
            samples.append(resident() - start)

    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would hide the growth
    start, samples, done = resident(), [], threading.Event()
    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def measure_loading(device, tmp_path, quantize):
    """The host's most growth, what the loaded model holds there, and the checkpoint's size."""
    # glibc gives a real model's tensors back when they are freed, but would keep the holes of these small ones.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 << 10)
    on_gpu = device == "cuda"
    width = 2048 if on_gpu else 512

    def save(name, layers):
        with torch.device(device):
            model = tiny.llama(hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers, head_dim=64)
        model.save_pretrained(tmp_path / name, max_shard_size="100MB")
        return sum(parameter.nbytes for parameter in model.parameters())

    def load(name):
        model = quipc.load_model(tmp_path / name, device=device, dtype=torch.bfloat16, quantize=quantize)
        if on_gpu and not quantize:
            eager.compile_step(model, tiny.lm_loss, tiny.tokens(), device, precision="bf16")
        return model

    save("small", 1)
    load("small")  # brings in the libraries' code
    stored = save("large", 16)
    with resident_growth() as growth:
        model = load("large")
    held = 0 if on_gpu else sum(tensor.nbytes for tensor in model.state_dict().values())
    return max(growth), held, stored


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_the_host_never_holds_the_checkpoint(device, tmp_path, quantize):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        growth, held, stored = process.submit(measure_loading, device, tmp_path, quantize).result()
    assert held / 2 <= growth < held + stored / 6


def test_a_hub_that_is_out_of_reach_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(quipc.Error, match=r"cannot load nobody/model: .*couldn't connect"):
        quipc.load_model("nobody/model")
