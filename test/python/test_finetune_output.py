"""The folder of a run: what may be replaced in it, and what is left when publishing is cut short. Nothing compiles."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path

import pytest

import quipc
from quipc._command.output import NEW_MODEL_FOLDER, OutputFolder
from quipc._command.record import Record
from quipc._command.settings import parse_settings

TOKENIZER = {"tokenizer.json": "tokens"}
MODEL = {"config.json": "small", "model.safetensors": "old", **TOKENIZER}
ADAPTER = {"adapter_config.json": "rank", "adapter_model.safetensors": "new", "README.md": "card"}
SUCCESSORS = {
    "other weights": MODEL | {"model.safetensors": "new"},
    "shards": {"config.json": "large", "model-1-of-2.safetensors": "a", "model-2-of-2.safetensors": "b", **TOKENIZER},
    "an adapter": ADAPTER | TOKENIZER,
    "a merged model": MODEL
    | {"model.safetensors": "new"}
    | {f"adapter/{name}": text for name, text in ADAPTER.items()},
}
RUN = {"checkpoint/quipc-checkpoint.json": "{}", "checkpoint/weights.safetensors": "w", "metrics.jsonl": ""}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in files.items() if "finetune.json" not in name}


@contextlib.contextmanager
def started(out, *options, inputs=()):
    folder = OutputFolder(parse_settings(["model", "--data", "a.txt", "--out", str(out), *options]))
    folder.check(inputs)
    with folder.claimed():
        folder.begin(Record())
        yield folder


def run(out, model, *options, **keywords):
    with started(out, *options, **keywords) as folder:
        write(out, RUN)
        folder.write_run_file(folder.best_file(3), lambda path: path.write_text("best"))
        folder.publish(lambda staging: write(staging, model))


@pytest.fixture
def out(out):
    """It holds an earlier run."""
    run(out, MODEL)
    return out


def test_overwriting_removes_the_earlier_run_and_nothing_else(out):
    mine = dict.fromkeys(
        ["README.md", "checkpoint/epoch9.pt", "best/step-3-copy.safetensors", "adapter/db.py", "tensorboard/events"],
        "mine",
    )
    write(out, mine)
    with pytest.raises(quipc.Error, match="--resume to go on with its run, or --overwrite"):
        run(out, ADAPTER)
    with started(out, "--overwrite") as folder:
        assert contents(out) == MODEL | mine
        folder.publish(lambda staging: write(staging, ADAPTER))
    assert contents(out) == ADAPTER | mine


@pytest.mark.parametrize("option", ["--overwrite", "--resume"])
@pytest.mark.parametrize(
    "name", ["config.json", "adapter_config.json", "model-7-of-9.safetensors", "best/step-9.safetensors", "tensorboard"]
)
def test_a_file_that_the_user_wrote_or_changed_is_in_the_way(out, name, option):
    write(out, {name: "mine"})
    before = contents(out)
    with pytest.raises(quipc.Error, match=f"holds {name}, which no run"):
        run(out, MODEL, option)
    assert contents(out) == before


@pytest.mark.parametrize(
    "files", [MODEL, RUN, {"finetune.json": '{"version": 1}'}, {f"{NEW_MODEL_FOLDER}/a": ""}], ids=str
)
def test_files_of_our_names_are_not_ours_without_a_record(tmp_path, files):
    write(tmp_path, files)
    with pytest.raises(quipc.Error, match="which no run"):
        run(tmp_path, MODEL, "--overwrite")
    assert all((tmp_path / name).read_text() == text for name, text in files.items())


def test_a_record_cannot_name_files_outside_its_folder(out, tmp_path):
    write(tmp_path, {"notes": "mine"})
    Record(run_files=["../notes"]).write(out)
    with pytest.raises(quipc.Error, match=r"finetune\.json"):
        run(out, MODEL, "--overwrite")
    assert (tmp_path / "notes").exists()


def test_an_input_is_never_replaced_however_it_is_reached(out, tmp_path):
    (tmp_path / "alias").symlink_to(out)
    (tmp_path / "data.jsonl").symlink_to(out / "metrics.jsonl")
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/model.safetensors").symlink_to(out / "model.safetensors")
    before = contents(out)
    for name in ["out", "alias", "data.jsonl", "linked", "alias/checkpoint", "out/tokenizer.json"]:
        with pytest.raises(quipc.Error, match="which this run reads"):
            run(out, MODEL, "--overwrite", inputs=[tmp_path / name])
        assert contents(out) == before
    write(out, {"data.jsonl": "mine"})
    run(out, MODEL, "--overwrite", inputs=[out / "data.jsonl"])
    assert contents(out) == before | {"data.jsonl": "mine"}


def test_another_runs_files_behind_a_link_are_not_ours(out, tmp_path):
    run(tmp_path / "other", MODEL)
    shutil.rmtree(out / "checkpoint")
    (out / "checkpoint").symlink_to(tmp_path / "other/checkpoint")
    with pytest.raises(quipc.Error, match="holds checkpoint/"):
        run(out, MODEL, "--overwrite")
    assert contents(tmp_path / "other").keys() >= RUN.keys()


def test_a_file_that_came_during_the_run_is_kept_beside_the_model(tmp_path):
    with started(tmp_path) as folder:
        write(tmp_path, {"config.json": "mine", "adapter_config.json": "mine too"})
        assert len(folder.publish(lambda staging: write(staging, MODEL))) == 2
    assert contents(tmp_path) == MODEL | {"config.json.kept": "mine", "adapter_config.json.kept": "mine too"}


def model_in(folder):
    """None unless a loader would take the folder for a model."""
    files = {
        n: text for n, text in contents(folder).items() if "/" not in n and n not in ("metrics.jsonl", "README.md")
    }
    return files if files.keys() & {"config.json", "adapter_config.json"} else None


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("name", SUCCESSORS)
def test_a_whole_model_exists_after_each_step_of_publishing(out, tmp_path, monkeypatch, name, has_links):
    """A copy of the folder before a change to it is what a kill would leave."""
    new, copies, numbers = SUCCESSORS[name], [], itertools.count()
    write(tmp_path / "new", new)
    whole = [MODEL, model_in(tmp_path / "new")]

    def copying_first(change):
        def changed(*given, **keywords):
            if len(copies) == next(numbers):
                copies.append(shutil.copytree(out, tmp_path / f"copy{len(copies)}"))
            return change(*given, **keywords)

        return changed

    def refuse(*_):
        raise PermissionError

    with started(out, "--overwrite") as folder, monkeypatch.context() as patch:
        for change in ("rename", "replace", "unlink", "rmdir", "link"):
            patch.setattr(os, change, copying_first(getattr(os, change)))
        if not has_links:
            patch.setattr(Path, "hardlink_to", refuse)
        folder.publish(lambda staging: write(staging, new))
    assert contents(out) == new
    assert len(copies) > 5
    for copy in copies:
        assert model_in(copy) in whole or (not model_in(copy) and contents(copy / NEW_MODEL_FOLDER) == new)
        assert model_in(copy) or name != "other weights"
        with started(copy, "--overwrite") as folder:
            assert model_in(copy) in whole
            folder.publish(lambda staging: write(staging, MODEL))
        assert contents(copy) == MODEL
