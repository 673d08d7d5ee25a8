"""`quipc finetune` when it is interrupted, resumed, or run as several ranks."""

import dataclasses
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import finetuning
import quipc
from finetuning import finetune, logged
from quipc._command import loop, resuming
from quipc._command.settings import Settings

# 9 steps an epoch, with dropout, shuffling and a schedule.
OPTIONS = "--steps 20 --batch-size 4 --lr 3e-3 --warmup 3 --validation 4 --validate-every 5 --keep-best --deterministic"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return finetuning.save_model(tmp_path_factory.mktemp("base"), attention_dropout=0.2)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return finetuning.write_texts(tmp_path_factory.mktemp("data") / "texts.jsonl", 38)


def signal_after_steps(patch, steps, number):
    count = itertools.count(1)
    finetuning.after_call(
        patch, quipc.Trainer, "step", lambda *_: next(count) == steps and os.kill(os.getpid(), number)
    )


def kill_during_second_save(patch):
    save, count = quipc.Trainer._save_checkpoint, itertools.count(1)

    def kill_at_first_change(folder):
        before = set(folder.iterdir())
        while set(folder.iterdir()) == before:
            pass
        os.kill(os.getpid(), signal.SIGKILL)

    def watched_save(trainer, folder, extra):
        if next(count) == 2:
            threading.Thread(target=kill_at_first_change, args=[folder], daemon=True).start()
        save(trainer, folder, extra)

    patch.setattr(quipc.Trainer, "_save_checkpoint", watched_save)


def fill_the_disk(patch):
    def limit_files(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    finetuning.after_call(patch, quipc.Trainer, "step", limit_files)


def run_with(arguments, mishap, *details):
    mishap(pytest.MonkeyPatch(), *details)
    sys.exit(finetune(*arguments))


def exit_status(*given):
    process = finetuning.PROCESSES.Process(target=run_with, args=given)
    process.start()
    process.join()
    return process.exitcode


def test_a_run_that_was_stopped_in_every_way_ends_with_the_same_bits(base, texts, tmp_path, device, monkeypatch):
    whole, out = tmp_path / "whole", tmp_path / "out"
    assert finetune(base, texts, whole, OPTIONS, device) == 0

    assert exit_status((base, texts, out, OPTIONS, device), signal_after_steps, 7, signal.SIGTERM) == 143
    assert max(logged(out, "loss")) == 7
    assert not (out / "model.safetensors").exists()
    resumed = base, texts, out, f"{OPTIONS} --resume --save-every 4", device
    assert exit_status(resumed, kill_during_second_save) == -signal.SIGKILL
    assert exit_status(resumed, fill_the_disk) == 1
    with monkeypatch.context() as patch:
        patch.setitem(loop._STEPS_AHEAD, "cpu", 2)  # as on a GPU, where results are still unread at the signal
        signal_after_steps(patch, 2, signal.SIGINT)
        assert finetune(*resumed) == 130
    assert finetune(*resumed) == 0

    for name in ("loss", "grad_norm", "lr", "validation_loss"):
        assert logged(out, name) == logged(whole, name)
    assert len((out / "metrics.jsonl").read_text().splitlines()) == 20 + 5
    assert (out / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


def test_another_run_is_refused_by_its_difference(base, texts, tmp_path, capsys):
    out, options = tmp_path / "out", "--steps 1 --lora 2 --validation 0"
    assert finetune(base, texts, out, options) == 0
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    wider = finetuning.save_model(tmp_path / "wider", attention_dropout=0.2, intermediate_size=96)
    retrained = finetuning.save_model(tmp_path / "retrained", attention_dropout=0.2, seed=1)
    for model, data, more, message in [
        (wider, texts, "", "intermediate_size was 128 and is now 96"),
        (retrained, texts, "", "the digest of the initial weights"),
        (base, finetuning.write_texts(tmp_path / "more.jsonl", 39), "", "the digest of the tokenized data"),
        (base, texts, "--optimizer muon", '--optimizer was "adamw" and is now "muon"'),
        (base, texts, "--lora 4", "--lora was 2 and is now 4"),
        (base, texts, "--batch-size 2", "--batch-size was 8 and is now 2"),
    ]:
        assert finetune(model, data, out, f"{options} --resume {more}") == 1
        assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before


def test_every_option_is_accounted_for_when_resuming():
    groups = resuming.FIXED, resuming.FIXED_IN_EFFECT, resuming.NOTICED, resuming.NOTICED_IN_EFFECT, resuming.FREE
    assert sorted(itertools.chain(*groups)) == sorted(field.name for field in dataclasses.fields(Settings))


def test_a_run_resumes_on_another_day_and_tells_what_changes(base, tmp_path, capsys):
    out, template = tmp_path / "out", tmp_path / "dated.jinja"
    template.write_text("{{ strftime_now('%d %B %Y') }}" + finetuning.CHAT_TEMPLATE)
    chats = [{"instruction": text, "output": text} for text in finetuning.sentences(8, 4)]
    data, options = finetuning.write_rows(tmp_path / "a.jsonl", chats), f"--chat-template {template} --validation 2"
    assert finetune(base, data, out, f"{options} --date 2001-02-03 --steps 2 --lr 10 --keep-best") == 0
    capsys.readouterr()

    options += " --steps 3 --resume --clip-grad-norm 2"
    assert finetune(base, data, out, f"{options} --date 2001-02-04") == 1
    assert "the digest of the tokenized data" in capsys.readouterr().err
    shutil.rmtree(out / "best")
    assert finetune(base, data, out, f"{options} --keep-best") == 1
    printed = capsys.readouterr()
    assert "best weights" in printed.err
    assert max(logged(out, "loss")) == 2
    for text in ("03 February 2001", "--clip-grad-norm was 1.0 and is now 2.0", "--steps was 2 and is now 3"):
        assert text in printed.out


def close_the_output(patch, number):
    reader, writer = os.pipe()
    os.close(reader)
    sys.stdout, sys.stderr = (os.fdopen(os.dup(writer), "w") for _ in range(2))
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal_after_steps(patch, 2, number)


def test_a_hangup_saves_though_nothing_can_be_printed(base, texts, tmp_path):
    arguments = base, texts, tmp_path / "out", "--steps 9 --validate-every 1 --save-every 0"
    assert exit_status(arguments, close_the_output, signal.SIGHUP) == 129
    assert (tmp_path / "out/checkpoint/quipc-checkpoint.json").exists()
    assert max(logged(tmp_path / "out", "loss")) == 2


def test_two_ranks_under_torchrun_continue_as_one_process_would(tmp_path, texts, monkeypatch):
    """The run crosses a short batch in which one rank has no row."""
    base, whole, out = finetuning.save_model(tmp_path / "base"), tmp_path / "whole", tmp_path / "out"
    options = "--steps 12 --batch-size 4 --lr 3e-3 --validation 5 --validate-every 6"
    assert finetune(base, texts, whole, options) == 0
    signal_after_steps(monkeypatch, 3, signal.SIGTERM)
    assert finetune(base, texts, out, options) == 143

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["-m", "quipc", "finetune", *finetuning.arguments(base, texts, out, f"{options} --resume")]
    process = subprocess.run([*torchrun, "--nproc-per-node=2", *command], capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Saved the model") == 1
    for name in ("loss", "grad_norm", "validation_loss"):
        assert logged(out, name).keys() == logged(whole, name).keys()
        np.testing.assert_allclose(list(logged(out, name).values()), list(logged(whole, name).values()), rtol=1e-4)
