"""Signals at random moments of `quipc finetune` lose no file and no saved step. QUIPC_KILLS sets their number.

One process compiles, and each run is a fork of it that goes on from there.
"""

import collections
import contextlib
import dataclasses
import itertools
import json
import os
import random
import select
import shutil
import signal
import sys
import time

import finetuning
from finetuning import finetune

KILLS = int(os.environ.get("QUIPC_KILLS", "9"))
STEPS = 12
OPTIONS = (
    f"--steps {STEPS} --batch-size 2 --lr 1e-2 --validation 2 --validate-every 2 --keep-best --save-every 3 "
    "--lora 2 --merge --overwrite"
)
MINE = ("notes.txt", "README.md", "checkpoint/epoch9.pt", "best/notes.txt", "adapter/db.py")
# Where the time before a signal is counted from. The later ones are short, and would otherwise hardly be hit.
PHASES = ("starting", "stepping", "checkpoint", "staging", "installing")


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def model_in(folder):
    names = ("config.json", "model.safetensors", "generation_config.json", "tokenizer.json", "chat_template.jinja")
    return {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}


def saved_step(out):
    from quipc._engine.runtime import checkpoint_text

    if not any((out / "checkpoint" / folder / "quipc-checkpoint.json").exists() for folder in ("", ".quipc-committed")):
        return 0
    return json.loads(checkpoint_text(os.fsencode(out / "checkpoint")))["quipc.python"]["extra"]["finetune"]["step"]


class Forks:
    def __init__(self, job, train, arguments):
        self.job, self.train, self.arguments = job, train, arguments

    def _run_in_child(self, out, resume, pipe):
        import quipc
        from quipc._command.output import OutputFolder

        def tell_around(owner, name, phase):
            method = getattr(owner, name)

            def telling(*given, **keywords):
                os.write(pipe, f"{phase}\n".encode())
                result = method(*given, **keywords)
                os.write(pipe, f"{phase} done {saved_step(out) if phase == 'checkpoint' else ''}\n".encode())
                return result

            setattr(owner, name, telling)

        tell_around(OutputFolder, "begin", "starting")
        tell_around(quipc.Trainer, "step", "stepping")
        tell_around(quipc.Trainer, "_save_checkpoint", "checkpoint")
        tell_around(OutputFolder, "_stage_model", "staging")
        tell_around(OutputFolder, "_install_new_model", "installing")
        job = self.job
        job._settings = dataclasses.replace(job._settings, out=out, resume=resume, overwrite=not resume)
        job._folder = OutputFolder(job._settings)
        with job._folder.claimed():
            return self.train(job, *self.arguments)

    def run(self, out, *, resume=False, kill=None):
        """`kill` is a phase, which occurrence of it, the seconds to wait then, and signals. Returns what it told."""
        reader, writer = os.pipe()
        if not (child := os.fork()):
            status = 99
            try:
                status = self._run_in_child(out, resume, writer)
            except KeyboardInterrupt:
                status = signal.SIGINT
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(status)
        os.close(writer)
        told, counts = [], collections.Counter()
        with os.fdopen(reader, "rb", buffering=0) as pipe:
            while select.select([pipe], [], [], 300)[0] and (line := pipe.readline().decode().strip()):
                told.append((line, time.monotonic()))
                counts[line] += 1
                if kill and (line, counts[line]) == kill[:2]:
                    for number in kill[3]:
                        time.sleep(kill[2] / len(kill[3]))
                        os.kill(child, number)
            if line:  # it hangs
                os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in ({0, *kill[3], *(-number for number in kill[3])} if kill else {0}), (status, kill)
        return status, told


def try_kills(forks, scratch):
    from quipc._command.output import NEW_MODEL_FOLDER, OutputFolder

    # The earlier run is finished, and its model differs from the new one in two files.
    earlier, whole, out = scratch / "earlier", scratch / "whole", scratch / "killed"
    for name in MINE:
        (earlier / name).parent.mkdir(parents=True, exist_ok=True)
        (earlier / name).write_text("mine")
    folder = OutputFolder(dataclasses.replace(forks.job._settings, out=earlier))
    with folder.claimed():
        folder.begin(forks.job._run.record)
        folder.publish(lambda to: [(to / name).write_text("earlier") for name in ("config.json", "model.safetensors")])
    _, told = forks.run(shutil.copytree(earlier, whole))
    counts = collections.Counter(line for line, _ in told)
    seconds = dict.fromkeys(PHASES, 0)
    for (line, start), (_, end) in itertools.pairwise(told):
        if line in PHASES:
            seconds[line] += (end - start) / counts[line]

    generator, outcomes = random.Random(0), collections.Counter()
    signals = [
        [signal.SIGKILL],
        [signal.SIGINT],
        [signal.SIGHUP],
        [signal.SIGKILL],
        [signal.SIGINT] * 2,
        [signal.SIGKILL],
    ]
    for trial in range(KILLS):
        phase, numbers = PHASES[trial % len(PHASES)], signals[trial % len(signals)]
        kill = phase, generator.randint(1, counts[phase]), generator.uniform(0, 1.2 * seconds[phase]), numbers
        shutil.rmtree(out, ignore_errors=True)
        status, told = forks.run(shutil.copytree(earlier, out), kill=kill)
        outcomes[phase, "+".join(number.name for number in numbers), status] += 1

        lines = [line.split() for line, _ in told]
        assert saved_step(out) >= max((int(line[2]) for line in lines if line[:2] == ["checkpoint", "done"]), default=0)
        if len(numbers) == 1 and signal.SIGKILL not in numbers:
            assert saved_step(out) == lines.count(["stepping", "done"]), kill
        assert all((out / name).read_text() == "mine" for name in MINE), kill
        found = model_in(out if (out / "config.json").exists() else out / NEW_MODEL_FOLDER)
        assert found in (model_in(earlier), model_in(whole)), kill

        forks.run(out, resume=saved_step(out) > 0)
        files, wanted = files_in(out), files_in(whole)
        assert files.keys() == wanted.keys(), kill
        assert all(files[name] == wanted[name] for name in files if name.endswith(".safetensors")), kill
        assert finetuning.logged(out, "loss") == finetuning.logged(whole, "loss"), kill
    return outcomes


def compile_and_try_kills(scratch):
    """Threads would not survive a fork."""
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import matplotlib.backends.backend_agg
    import matplotlib.figure  # noqa: F401
    import torch

    from quipc._command.job import _Job

    torch.set_num_threads(1)
    train, outcomes = _Job._train, []
    _Job._train = lambda job, *arguments: outcomes.append(try_kills(Forks(job, train, arguments), scratch)) or 0
    base, texts = finetuning.save_model(scratch / "base"), finetuning.write_texts(scratch / "texts.jsonl", 10)
    with contextlib.redirect_stdout(None):
        assert finetune(base, texts, scratch / "unused", OPTIONS) == 0
    return outcomes[0]


def test_signals_at_random_moments_lose_nothing(tmp_path):
    outcomes = finetuning.in_new_process(compile_and_try_kills, tmp_path)
    print(*(f"{count} in {key}" for key, count in sorted(outcomes.items())), sep="\n")
    assert sum(outcomes.values()) == KILLS
    assert any(status == -signal.SIGKILL for *_, status in outcomes)
