"""`quipc train`, and its agreement with generated libraries and with Python."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest
import safetensors.torch
import torch

import eager
import native
import quipc
import tiny_models
from native import QUIPC, checkpoint_bytes, losses_in, pick

BATCHES = native.tagger_batches()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    native.export_tagger(folder)
    native.compile_archive(folder / "tagger.pt2", folder / "tagger.quip")
    return folder


@pytest.fixture
def command(folder, tmp_path):
    """A later flag replaces an earlier one."""
    return QUIPC, "train", folder / "tagger.quip", "--data", folder / "batches.safetensors", "--out", tmp_path / "out"


def records(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def test_a_transformer_trains_alike_in_c_in_the_command_and_in_python(device, tmp_path):
    model = tiny_models.llama(hidden_size=32, num_hidden_layers=1, attention_dropout=0.1)
    ids = torch.randint(tiny_models.VOCABULARY, (6, 2, 16))
    batches, precision = {"input_ids": ids, "labels": ids.clone()}, "bf16" if device == "cuda" else "fp32"
    archive = tmp_path / "transformer.pt2"
    quipc.export(model, tiny_models.uncached_lm_loss, pick(batches, 0), archive, precision=precision)
    safetensors.torch.save_file(batches, tmp_path / "batches.safetensors")
    (tmp_path / "tokens").write_bytes(ids.numpy().tobytes())

    library = native.compile_archive(archive, tmp_path / "lib", "--emit=lib", "--deterministic", device=device)
    program = native.link_program(native.PROGRAMS / "train_transformer.c", tmp_path / "c", {"transformer": library})
    in_c = losses_in(native.run(program, tmp_path / "tokens", 6, tmp_path / "from_c"))
    artifact = native.compile_archive(archive, tmp_path / "model.quip", "--deterministic", device=device)
    train = QUIPC, "train", artifact, "--data", tmp_path / "batches.safetensors"
    native.run(*train, "--steps", 6, "--out", tmp_path / "out", "--lr", 0.01, "--seed", 7)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    trainer = eager.compile_step(
        model, tiny_models.uncached_lm_loss, pick(batches, 0), device, optimizer, precision, seed=7, deterministic=True
    )
    in_python = [trainer.step(pick(batches, step)).loss for step in range(6)]
    assert in_c == [record["loss"] for record in records(tmp_path / "out")] == in_python
    assert len(set(in_c)) == 6

    # Each opens the other's checkpoint, and takes the same next steps.
    trainer.save_checkpoint(tmp_path / "from_python")
    native.run(*train, "--steps", 8, "--out", tmp_path / "from_python", "--resume")
    trainer.step(pick(batches, 3))
    optimizer.param_groups[0]["lr"] = 1.0
    trainer.load_checkpoint(tmp_path / "from_c")
    resumed = [trainer.step(pick(batches, step)).loss for step in (6, 7)]
    assert resumed == [record["loss"] for record in records(tmp_path / "from_python")]

    for binary in (program, native.BUILD / "bin/quipc-train", library / f"libquipc_{device}.so"):
        needed = [line.split()[0] for line in native.run("ldd", binary).splitlines()]
        assert "libc.so.6" in needed
        assert not [name for name in needed if re.search("llvm|mlir|torch|c10|python", name, re.IGNORECASE)]


def test_a_resumed_run_is_the_same_run(command, tmp_path):
    settings = "--lr=0.05", "--seed=3"
    whole = native.run(*command, *settings, "--steps=8", "--out", tmp_path / "whole")
    native.run(*command, *settings, "--steps=4", "--save-every=3")
    with (tmp_path / "out/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "loss": 0}\n{"st')  # as a killed run leaves it
    assert losses_in(native.run(*command, "--steps=8", "--resume")) == losses_in(whole)[4:]
    assert checkpoint_bytes(tmp_path / "out") == checkpoint_bytes(tmp_path / "whole")
    assert records(tmp_path / "out") == records(tmp_path / "whole")
    assert "at step 8, beyond --steps" in native.refusal(*command, "--steps=7", "--resume")
    assert losses_in(native.run(*command, "--lr=0.05", "--steps=8", "--overwrite")) != losses_in(whole)
    assert len(records(tmp_path / "out")) == 8


def test_rows_serve_as_batches_and_evaluation_matches_pytorch(folder, command, tmp_path):
    rows = tmp_path / "rows.safetensors"
    flat = {name: tensor.flatten() for name, tensor in BATCHES.items()}
    safetensors.torch.save_file(flat | {"spare": torch.ones(1)}, rows)
    stacked = native.run(*command, "--steps=5", "--out", tmp_path / "stacked")
    output = native.run(*command, "--steps=5", "--save-every=2", "--data", rows, "--eval-data", rows)
    assert losses_in(output) == losses_in(stacked)
    evaluations = {record["step"]: record["eval_loss"] for record in records(tmp_path / "out") if "eval_loss" in record}
    assert list(evaluations) == [2, 4, 5]
    model = native.Tagger().eval()
    model.load_state_dict(safetensors.torch.load_file(folder / "tagger.quip.safetensors"))
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "out/weights.safetensors"), strict=False)
    assert evaluations[5] == pytest.approx(native.tagger_loss(model, flat).item(), rel=1e-6)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves(command, tmp_path, number):
    with subprocess.Popen([*command, "--steps=1000000000"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        process.communicate(timeout=60)
    assert process.returncode == 128 + number
    state = safetensors.torch.load_file(tmp_path / "out/optimizer.safetensors")
    assert state["step_count/head.bias"] == len(records(tmp_path / "out"))


def test_a_bad_index_ends_the_run_and_keeps_its_work(command, tmp_path):
    ids = BATCHES["ids"].clone()
    ids[2, 1] = 10
    safetensors.torch.save_file(BATCHES | {"ids": ids}, tmp_path / "bad")
    assert re.search(r"after step 2: .*ids\W*\[1\]", native.refusal(*command, "--steps=5", "--data", tmp_path / "bad"))
    assert safetensors.torch.load_file(tmp_path / "out/optimizer.safetensors")["step_count/head.bias"] == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": BATCHES["ids"].int()}, "its 'ids' is I32[3, 4], which is not one or more whole batches of I64[4]"),
        ({"ids": BATCHES["ids"].flatten()[:10]}, "its 'ids' is I64[10], which is not"),
        ({"ids": BATCHES["ids"][:0]}, "its 'ids' is I64[0, 4], which is not"),
        ({"labels": BATCHES["labels"][:2]}, "its 'labels' holds 2 batches, but the input before it 3"),
        ({"ids": None}, "it has no tensor 'ids'; it has 'labels'"),
    ],
)
def test_batches_that_do_not_fit_are_refused(command, tmp_path, change, message):
    tensors = {name: tensor for name, tensor in (BATCHES | change).items() if tensor is not None}
    safetensors.torch.save_file(tensors, tmp_path / "bad")
    assert message in native.refusal(*command, "--steps=1", "--data", tmp_path / "bad")
    assert not (tmp_path / "out").exists()


def test_bad_flags_are_refused(folder, command, tmp_path):
    for flags, message in {
        "": "say how long to train with --steps",
        "--steps=0": "--steps takes a whole number from 1 up, not '0'",
        "--steps=1e3": "not '1e3'",
        "--steps=1 --lr=nan": "--lr takes a number from 0 up",
        "--steps=1 --devices=0,": "--devices takes a whole number",
        "--steps=1 --devices=0,0": "device",
        "--steps=1 --epochs=2": "--epochs",
        "--steps=1 other.quip": "name one .quip file",
        "--steps=1 --resume --overwrite": "choose one of",
        "--steps=1 --resume": "cannot read the checkpoint",
        "--steps=1 --weights=absent": "cannot read 'absent': No such file",
        f"--steps=1 --data={folder / 'tagger.pt2'}": "is not a valid safetensors file",
    }.items():
        assert message in native.refusal(*command, *flags.split())
    assert not (tmp_path / "out").exists()
    native.run(*command, "--steps=1")
    kept = checkpoint_bytes(tmp_path / "out")
    assert "add --resume or --overwrite" in native.refusal(*command, "--steps=2")
    assert checkpoint_bytes(tmp_path / "out") == kept
    assert "--save-every" in native.run(QUIPC, "train", "--help")


def test_a_result_that_could_not_be_saved_is_refused_before_the_first_step(folder, command, tmp_path):
    def assert_refused(message, *flags):
        before = {path: path.read_bytes() for path in out.iterdir()}
        process = native.attempt(*command, "--steps=3", *flags)
        assert process.returncode == 1
        assert message in process.stderr
        assert not process.stdout
        assert {path: path.read_bytes() for path in out.iterdir()} == before

    out = tmp_path / "out"
    out.mkdir()
    (out / "extra.json").write_text("precious")
    assert_refused("extra.json is not part of a checkpoint")
    (out / "extra.json").unlink()
    native.run(*command, "--steps=1")
    shutil.copy(folder / "tagger.quip.safetensors", out / "weights.safetensors")
    assert_refused("would replace the input", "--overwrite", "--weights", out / "../out/weights.safetensors")


def test_damaged_artifacts_are_refused(folder, command, tmp_path):
    sound, path = (folder / "tagger.quip").read_bytes(), tmp_path / "model.quip"
    command = *command[:2], path, *command[3:], "--steps=1"
    path.write_bytes(sound)
    assert "model.quip.safetensors' is missing" in native.refusal(*command)
    shutil.copy(folder / "tagger.quip.safetensors", tmp_path / "model.quip.safetensors")
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(0, len(sound), len(sound) // 40)]
    for contents in (b"", sound[:-1], sound[:100], *flipped):
        path.write_bytes(contents)
        assert re.search("damaged|not a .quip file", native.refusal(*command))


def test_an_artifact_for_a_gpu_that_is_absent_is_refused(folder, command, tmp_path):
    artifact = native.compile_archive(folder / "tagger.pt2", tmp_path / "gpu.quip", "--ptx=false", device="cuda")
    without_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert re.search("CUDA|GPU", native.refusal(*command[:2], artifact, *command[3:], "--steps=1", env=without_gpu))


@pytest.mark.cuda
def test_an_artifact_for_another_gpu_needs_its_ptx(tmp_path):
    native.export_tagger(tmp_path)
    other = "80" if torch.cuda.get_device_capability()[0] != 8 else "90"
    compiling = QUIPC, "compile", tmp_path / "tagger.pt2", "-o", tmp_path / "a.quip", f"--gpu-arch={other}"
    training = QUIPC, "train", tmp_path / "a.quip", "--data", tmp_path / "batches.safetensors", "--steps=2"
    native.run(*compiling, *native.target_flags("cuda")[1:], "--ptx=false")
    assert f"sm_{other}" in native.refusal(*training, "--out", tmp_path / "out")
    native.run(*compiling, *native.target_flags("cuda")[1:])
    assert len(losses_in(native.run(*training, "--out", tmp_path / "out"))) == 2
