"""Checkpoints, through a generated library and `quipc train`."""

import itertools
import json
import os
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

import native
from native import CHECKPOINT_FILES, GeneratedTrainer, NativeError, checkpoint_bytes, pick

BATCHES = native.tagger_batches()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    native.export_tagger(folder)
    native.compile_archive(folder / "tagger.pt2", folder / "lib", "--emit=lib")
    native.compile_archive(folder / "tagger.pt2", folder / "tagger.quip")
    return folder


def trained(folder, steps):
    trainer = GeneratedTrainer(folder / "lib")
    for step in range(steps):
        trainer.run(pick(BATCHES, step))
    return trainer


def assert_refused(trainer, checkpoint, message):
    before = trainer.save(checkpoint.parent / "before")
    with pytest.raises(NativeError, match=message):
        trainer.load(checkpoint)
    assert trainer.save(checkpoint.parent / "after") == before


def test_a_resumed_run_is_the_same_run(folder, tmp_path):
    first = GeneratedTrainer(folder / "lib")
    first.call("set_seed", 5)
    first.set_lr(0.125)
    for step in range(4):
        first.run(pick(BATCHES, step))
    first.save(tmp_path / "new/parents")
    second = trained(folder, 1)
    second.load(tmp_path / "new/parents")
    for step in range(5):
        assert second.run(pick(BATCHES, step)) == first.run(pick(BATCHES, step))
    assert second.save(tmp_path / "second") == first.save(tmp_path / "first")


def test_stock_safetensors_reads_it(folder, tmp_path):
    trainer = trained(folder, 2)
    text = '{"best": Infinity, "name": "é"}'.encode()
    trainer.save(tmp_path, text)
    assert {path.name for path in tmp_path.iterdir()} == set(CHECKPOINT_FILES)
    assert trainer.read_extra(tmp_path) == text
    weights, state = (safetensors.torch.load_file(tmp_path / name) for name in CHECKPOINT_FILES[1:3])
    embed = safetensors.torch.load_file(folder / "tagger.quip.safetensors")["embed.weight"]
    assert weights.keys() == {"head.weight", "head.bias", "total"}
    torch.testing.assert_close(weights["total"], embed[BATCHES["ids"][:2]].mean((1, 2)).sum())
    assert state["second_moment/head.weight"].shape == (3, 8)
    assert state["step_count/head.bias"] == 2
    assert state["random_state"].tolist() == [0, 2]
    numbers = {name.split("/")[1]: state[name].tolist() for name in state if name.startswith("hyperparameter/")}
    assert numbers == {"lr": [1e-3], "weight_decay": [0.01], "beta1": [0.9], "beta2": [0.999], "eps": [1e-8]}


def test_a_tensor_larger_than_the_buffer_makes_the_round_trip(device, tmp_path):
    model = native.export_tagger(tmp_path, width=750_001)
    library = native.compile_archive(tmp_path / "tagger.pt2", tmp_path / "lib", "--emit=lib", device=device)
    first, second = GeneratedTrainer(library), GeneratedTrainer(library)
    first.save(tmp_path / "initial")
    assert torch.equal(
        safetensors.torch.load_file(tmp_path / "initial/weights.safetensors")["head.weight"], model.head.weight
    )
    first.run(pick(BATCHES, 0))
    saved = first.save(tmp_path / "first")
    second.load(tmp_path / "first")
    assert [name for name, data in second.save(tmp_path / "second").items() if data != saved[name]] == []


@pytest.mark.parametrize("name", CHECKPOINT_FILES)
def test_damage_is_refused_and_changes_nothing(folder, tmp_path, name):
    checkpoint = tmp_path / "checkpoint"
    sound, trainer = trained(folder, 2).save(checkpoint)[name], trained(folder, 1)
    positions = sorted({*range(0, len(sound), len(sound) // 12 + 1), len(sound) - 2})
    flipped = [sound[:at] + bytes([sound[at] ^ 0x80]) + sound[at + 1 :] for at in positions]
    for contents in [b"", sound[: len(sound) // 2], sound + b"x", *flipped]:
        (checkpoint / name).write_bytes(contents)
        assert_refused(trainer, checkpoint, f"{name}' is damaged")
    (checkpoint / name).unlink()
    assert_refused(trainer, checkpoint, f"{name}': No such file|is not a checkpoint: it has no {name}")
    os.mkfifo(checkpoint / name)
    assert_refused(trainer, checkpoint, "not a regular file")


def test_other_manifests_are_refused(folder, tmp_path):
    trainer, checkpoint = trained(folder, 1), tmp_path / "checkpoint"
    assert_refused(trainer, checkpoint, "cannot read the checkpoint .* No such file")
    manifest = json.loads(trainer.save(checkpoint)[CHECKPOINT_FILES[0]])
    for text, message in {
        json.dumps({"version": 3}): "version 3, and this quipc reads up to version 2: use a newer",
        json.dumps(manifest | {"version": -1}): "is damaged",
        json.dumps(manifest | {"frozen": {}}): "another model: its model has no frozen 'embed.weight'",
        json.dumps(manifest | {"frozen": manifest["frozen"] | {"more": {"type": "", "sample": []}}}): "frozen 'more'",
        "[" * 500_000 + "]" * 500_000: "not a JSON object",
        "[" * 5_000_000: "over a million arrays",
    }.items():
        (checkpoint / CHECKPOINT_FILES[0]).write_text(text)
        assert_refused(trainer, checkpoint, message)


def test_a_base_model_that_differs_in_one_bit_is_refused(folder, tmp_path):
    trained(folder, 1).save(tmp_path / "checkpoint")
    weights = safetensors.torch.load_file(folder / "tagger.quip.safetensors")

    def with_embedding(embed):
        safetensors.torch.save_file(weights | {"embed.weight": embed}, tmp_path / "other.safetensors")
        return GeneratedTrainer(folder / "lib", weights=tmp_path / "other.safetensors")

    embed = weights["embed.weight"]
    with_embedding(embed).load(tmp_path / "checkpoint")
    embed.view(torch.int32)[1, 5] ^= 1
    assert_refused(with_embedding(embed), tmp_path / "checkpoint", "frozen 'embed.weight' has other values")


def test_another_model_or_optimizer_is_refused_by_name(folder, tmp_path):
    native.export_tagger(tmp_path, width=4)
    ours = trained(folder, 1)
    ours.save(tmp_path / "ours")
    for archive, flag, theirs, reverse in (
        (tmp_path, "--lr=1", r"model: its 'head.weight' is F32\[3, 4\], but the trainer's is F32\[3, 8\]", "model"),
        (folder, "--trainable=*.bias", "model: it has no 'head.weight'", "'head.weight', which the trainer lacks"),
        (folder, "--optimizer=sgd", "optimizer: it has no 'first_moment/head.bias'", "optimizer: it has 'first_m"),
    ):
        library = native.compile_archive(archive / "tagger.pt2", tmp_path / flag[2:4], "--emit=lib", flag)
        other = GeneratedTrainer(library)
        other.save(tmp_path / "theirs")
        assert_refused(ours, tmp_path / "theirs", theirs)
        assert_refused(other, tmp_path / "ours", reverse)


def test_a_trainer_that_clips_keeps_its_limit(folder, tmp_path):
    plain = trained(folder, 1)
    plain.save(tmp_path / "checkpoint")
    flags = "--emit=lib", "--clip-grad-norm=1000", "--name=clipping"
    clipping = GeneratedTrainer(native.compile_archive(folder / "tagger.pt2", tmp_path / "lib", *flags), "clipping")
    clipping.load(tmp_path / "checkpoint")
    for step in range(3):
        assert clipping.run(pick(BATCHES, step)) == plain.run(pick(BATCHES, step))


def test_what_is_not_a_checkpoint_is_never_lost(folder, tmp_path):
    trainer = trained(folder, 1)
    for name in ("notes.txt", "weights.safetensors"):
        (tmp_path / name).write_text("precious")
    with pytest.raises(NativeError, match=r"weights\.safetensors is not part of a checkpoint"):
        trainer.save(tmp_path)
    with pytest.raises(NativeError, match="cannot create the folder"):
        trainer.save(tmp_path / "notes.txt")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"] * 2
    (tmp_path / "weights.safetensors").unlink()
    trainer.save(tmp_path)
    trainer.save(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "precious"


def test_savers_and_loaders_take_turns(folder, tmp_path):
    trainers = [trained(folder, steps) for steps in (1, 2, 3)]
    states = [trainer.save(tmp_path / "shared") for trainer in trainers]

    def churn(number):
        for _ in range(10):
            trainers[number].call("save_checkpoint", bytes(tmp_path / "shared"), None)
            trainers[number].load(tmp_path / "shared")
        return trainers[number].save(tmp_path / str(number))

    with ThreadPoolExecutor(3) as pool:
        assert all(state in states for state in pool.map(churn, range(3)))


@pytest.mark.parametrize("failure", ["kill", "full disk"])
def test_a_failure_at_any_moment_of_a_save_leaves_a_checkpoint(folder, tmp_path, failure):
    native.run("cc", "-shared", "-fPIC", native.PROGRAMS / "fail_call.c", "-o", tmp_path / "fail.so", "-ldl")
    states = [trained(folder, steps).save(tmp_path / f"step{steps}") for steps in (1, 2)]
    reader, out, found = GeneratedTrainer(folder / "lib"), tmp_path / "out", []
    for moment in itertools.count(1):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "step1", out)
        process = native.attempt(
            *(native.BUILD / "bin/quipc-train", folder / "tagger.quip", "--data", folder / "batches.safetensors"),
            *("--steps=2", "--resume", "--out", out),
            env=os.environ | {"LD_PRELOAD": str(tmp_path / "fail.so"), "FAIL_AT": str(moment), "FAIL_BY": failure},
        )
        reader.load(out)
        found.append(states.index(reader.save(tmp_path / "loaded")))
        if process.returncode == 0:
            break
        assert process.returncode == -9 if failure == "kill" else "No space left on device" in process.stderr
        assert failure == "kill" or not (out / ".quipc-partial").exists()
        assert reader.save(out) == states[found[-1]]
        assert not list(out.glob(".*"))
    assert found == sorted(found)
    assert found.count(0) > 15
    assert found.count(1) > 5
    assert checkpoint_bytes(out) == states[1]


def pack(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape, first, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [first, end]}


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "does not start with a header"),
        (b"version https://git-lfs.github.com/spec/v1\n", "does not start with a header"),
        (pack({})[:-1], "cut short within its header"),
        (pack(b"{"), "parse error"),
        (pack(b'{"\xff": 1}'), "ill-formed UTF-8"),
        (pack({"w": 1}), "not a valid safetensors file"),
        (pack({"w": entry([2], 0, 8)}, bytes(7)), "cut short: its tensors need 8 bytes, and it has 7"),
        (pack({"w": entry([2], 0, 8)}, bytes(9)), "bytes after its last tensor"),
        (pack({"w": entry([3], 0, 8)}, bytes(8)), r"'w' is F32\[3\], but has 8 bytes"),
        (pack({"w": entry([2**62], 0, 0)}), "'w' is too large"),
        (pack({"w": entry([-1], 0, 0)}), "not a whole one"),
        (pack({"w": entry([1] * 65, 0, 4)}, bytes(4)), "at most 64 sizes"),
        (pack({"w": entry([1], 4, 0)}, bytes(4)), "no valid range"),
        (pack({"v": entry([2], 0, 8), "w": entry([1], 4, 8)}, bytes(8)), "overlap"),
        (pack({"w": entry([2], 0, 2, "F8_E5M2")}, bytes(2)), "another model: it has no 'embed.weight'"),
        (pack({"embed.weight": entry([1], 0, 2, "BF16")}, bytes(2)), r"is BF16\[1\], but the trainer's is F32\[10, 8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_weights_are_refused(folder, tmp_path, contents, message):
    (tmp_path / "bad").write_bytes(contents)
    with pytest.raises(NativeError, match=message):
        GeneratedTrainer(folder / "lib", weights=tmp_path / "bad")
