"""Writes the files of today's format version, which every later release must open.

Run it once for each released version, as `python freezing.py version_N`. Never remake an existing set.
"""

import datetime
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import finetuning
import joined_layer
import native
import quipc
from native import QUIPC
from quipc._command.record import RECORD_FILE, fingerprint

TESTS = Path(__file__).resolve().parent
# Every version's run starts from this model and these chats.
BASE, CHATS = TESTS / "version_1/finetune/base", TESTS / "version_1/finetune/chats.jsonl"
SAVED_STEPS, ALL_STEPS = 3, 6
SETTINGS = "--lr=0.1", "--seed=9"


def list_sets():
    return sorted(TESTS.glob("version_*"))


def train(artifact, frozen, out, *flags):
    inputs = "--weights", frozen / "weights.safetensors", "--data", frozen / "batches.safetensors"
    return native.losses_in(native.run(QUIPC, "train", artifact, *inputs, "--out", out, *flags))


def train_archive(frozen, work):
    artifact = native.compile_archive(frozen / "archive.pt2", work / "archive.quip")
    return train(artifact, frozen, work / "archive", "--seed=9", f"--steps={ALL_STEPS}")


def without_paths(archive, path):
    return native.rewrite(archive, path, lambda _, data: data.replace(bytes(TESTS.parents[1]) + b"/", b""))


def write_json(path, value):
    path.write_text(json.dumps(value) + "\n")


def freeze_artifacts(folder, work):
    native.export_tagger(work)
    shutil.copy(work / "batches.safetensors", folder)
    archive = without_paths(work / "tagger.pt2", work / "a.pt2")
    for device in ("cpu", "cuda"):
        shutil.copy(native.compile_archive(archive, work / f"{device}.quip", device=device), folder)
    shutil.copy(work / "cpu.quip.safetensors", folder / "weights.safetensors")
    train(folder / "cpu.quip", folder, folder / "checkpoint", *SETTINGS, f"--steps={SAVED_STEPS}")
    (folder / "checkpoint/metrics.jsonl").unlink()
    write_json(
        folder / "losses.json", train(folder / "cpu.quip", folder, work / "whole", *SETTINGS, f"--steps={ALL_STEPS}")
    )


class ScaledBackwards(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].cos()


def freeze_archive(folder, work):
    """It has quipc's own ops, micro-batches and a traced optimizer, but no dropout, whose masks may change."""
    model = native.Tagger()
    model.register_forward_hook(lambda _, __, logits: ScaledBackwards.apply(logits))
    optimizer = torch.optim.RMSprop(model.head.parameters(), 0.01)
    job = model.eval(), native.tagger_loss, native.pick(native.tagger_batches(), 0)
    quipc.export(*job, work / "archive.pt2", precision="fp32", micro_batches=2, optimizer=optimizer)
    without_paths(work / "archive.pt2", folder / "archive.pt2")
    write_json(folder / "archive-losses.json", train_archive(folder, work))


def freeze_epilogue(folder, work):
    archive = without_paths(joined_layer.export(work / "joined.pt2"), work / "b.pt2")
    flags = "--gpu=H100", *native.nvrtc_flags(), *joined_layer.OPTIMIZER
    native.run(QUIPC, "compile", archive, "-o", work / "joined.quip", *flags)
    shutil.copy(work / "joined.quip", folder)
    _, launches = joined_layer.record_each_way(folder / "joined.quip", work)
    (folder / "joined-launch.txt").write_text(joined_layer.find_joined(launches) + "\n")


def forget_base_path(run):
    name = "adapter/adapter_config.json"
    (run / name).write_text((run / name).read_text().replace(str(BASE), BASE.name))
    record = json.loads((run / RECORD_FILE).read_text())
    record["model_files"][name] = [fingerprint(run / name)]
    write_json(run / RECORD_FILE, record)


def freeze_finetune_run(folder, work):
    options = json.loads((CHATS.parent / "unbroken.json").read_text())["options"]
    (stored := folder / "finetune").mkdir()
    for out, steps in ((stored / "run", SAVED_STEPS), (work / "run", ALL_STEPS)):
        assert finetuning.finetune(BASE, CHATS, out, f"{options} --steps {steps}") == 0
    forget_base_path(stored / "run")
    for unread in ("loss.png", "adapter/README.md"):
        (stored / "run" / unread).unlink()
    shutil.copy(work / "run/adapter/adapter_model.safetensors", stored / "unbroken.safetensors")
    losses = list(finetuning.logged(work / "run", "loss").values())
    write_json(
        stored / "unbroken.json", {"date": datetime.datetime.now().isoformat(), "options": options, "losses": losses}
    )


if __name__ == "__main__":
    (destination := Path(sys.argv[1]).resolve()).mkdir()
    for freeze in (freeze_artifacts, freeze_archive, freeze_epilogue, freeze_finetune_run):
        with tempfile.TemporaryDirectory() as temporary:
            freeze(destination, Path(temporary))
