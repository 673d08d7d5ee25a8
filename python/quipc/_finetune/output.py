"""Owns the folder that --out names. Files that quipc does not write there are never touched."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from quipc._errors import Error
from quipc._finetune.metrics import METRICS_FILE, PLOT_FILE, TENSORBOARD_FOLDER
from quipc._finetune.models import ADAPTER_FOLDER, Tensors, explained
from quipc._finetune.settings import Settings

_RUN_FILE, _RUN_VERSION = "finetune.json", 1
_CHECKPOINT_FOLDER, _CHECKPOINT_MANIFEST = "checkpoint", "quipc-checkpoint.json"
_BEST_FOLDER, _STAGING_FOLDER = "best", ".staging"
_RUN_ENTRIES = (_CHECKPOINT_FOLDER, _BEST_FOLDER, METRICS_FILE, PLOT_FILE, TENSORBOARD_FOLDER)
# A loader starts from one of these, so they are the first to go and the last to come.
_CONFIGS = ("config.json", "adapter_config.json")
# What an earlier model may have left, and a loader would mix with the new one.
_MODEL_PATTERNS = (
    *_CONFIGS,
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "generation_config.json"),
    *("adapter_model.safetensors", ADAPTER_FOLDER),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
_DIFFERENCES_SHOWN = 5


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class OutputFolder:
    def __init__(self, settings: Settings) -> None:
        assert settings.out
        self.path = settings.out
        self.checkpoint = self.path / _CHECKPOINT_FOLDER
        self._settings = settings

    def check(self) -> None:
        """Changes nothing."""
        settings, path = self._settings, self.path
        existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        if not existing.is_dir():
            raise Error(f"--out must be a folder, and {existing} is a file")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise Error(f"--out cannot be written: there is no permission for {existing}")
        replaced = [path / name for name in (*_RUN_ENTRIES, ADAPTER_FOLDER)]
        for name in filter(None, (settings.model, settings.teacher, *settings.data, *(settings.validation_data or ()))):
            source = Path(name).expanduser().resolve()
            if source == path.resolve() or any(source.is_relative_to(entry.resolve()) for entry in replaced):
                raise Error(f"writing to {path} would replace {name}, which this run reads: choose another --out")
        has_checkpoint = (self.checkpoint / _CHECKPOINT_MANIFEST).exists()
        is_used = path.exists() and any(path.iterdir())
        if settings.resume and not has_checkpoint:
            advice = "pass --overwrite instead" if is_used else "leave out --resume"
            raise Error(f"{path} has no checkpoint to resume. To start from the beginning, {advice}")
        if is_used and not settings.resume and not settings.overwrite:
            options = "--resume to go on with its run, or --overwrite" if has_checkpoint else "--overwrite"
            raise Error(f"{path} is not empty. Choose another --out, or pass {options} to replace what it holds")

    def _read_run(self) -> dict[str, Any]:
        with explained(f"read {self.path / _RUN_FILE}"):
            run = json.loads((self.path / _RUN_FILE).read_bytes())
            if run["version"] != _RUN_VERSION:
                raise Error(f"{self.path / _RUN_FILE} is of version {run['version']}: upgrade quipc to resume it")
            return {"identity": dict(run["identity"]), "schedule": dict(run["schedule"])}

    def find_changes(self, part: str, values: dict[str, Any]) -> list[str]:
        """How these differ from what the run to be resumed recorded."""
        before = self._read_run()[part]
        return [
            f"{name} was {json.dumps(before[name])} and is now {json.dumps(value)}"
            for name, value in values.items()
            if before.get(name, value) != value
        ]

    def check_same_run(self, identity: dict[str, Any]) -> None:
        if self._settings.resume and (changes := self.find_changes("identity", identity)):
            raise Error(f"the checkpoint in {self.path} is of another run: {'; '.join(changes[:_DIFFERENCES_SHOWN])}")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out."""
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Error(f"another run is writing to {self.path}") from None
            except OSError:  # network file systems cannot lock a folder
                pass
            self.check()
            yield
        finally:
            os.close(descriptor)

    def begin(self, identity: dict[str, Any], schedule: dict[str, Any]) -> None:
        """An earlier model stays until there is a new one."""
        if not self._settings.resume:
            _remove(self.path / name for name in _RUN_ENTRIES)
        text = json.dumps({"version": _RUN_VERSION, "schedule": schedule, "identity": identity}, indent=2)
        with self._staging() as folder:
            (folder / _RUN_FILE).write_text(f"{text}\n")

    @contextlib.contextmanager
    def _staging(self, outdated: Iterable[str] = ()) -> Iterator[Path]:
        """Nothing is replaced until all that replaces it is on disk."""
        folder = self.path / _STAGING_FOLDER
        _remove([folder])
        folder.mkdir()
        try:
            yield folder
            for path in folder.rglob("*"):
                _sync(path)
            _remove([path for pattern in outdated for path in self.path.glob(pattern)])
            for path in sorted(folder.iterdir(), key=lambda path: path.name in _CONFIGS):
                _remove([self.path / path.name] if path.is_dir() else [])
                path.replace(self.path / path.name)
            _sync(self.path)
        finally:
            _remove([folder])

    def publish(self, *savers: Callable[[Path], object]) -> None:
        with explained(f"save the model in {self.path}"), self._staging(_MODEL_PATTERNS) as folder:
            for save in savers:
                save(folder)

    def _best_file(self, step: int) -> Path:
        return self.path / _BEST_FOLDER / f"step-{step}.safetensors"

    def save_best(self, step: int, weights: Tensors) -> None:
        path = self._best_file(step)
        with explained(f"write {path}"):
            path.parent.mkdir(exist_ok=True)
            safetensors.torch.save_file({name: weight.detach() for name, weight in weights.items()}, path)
            _sync(path)
            _sync(path.parent)

    def keep_best_of(self, *steps: int | None) -> None:
        kept = [self._best_file(step) for step in steps if step is not None]
        _remove([path for path in (self.path / _BEST_FOLDER).glob("*") if path not in kept])

    def load_best(self, step: int, weights: Tensors) -> None:
        path = self._best_file(step)
        with explained(f"read {path}"), safetensors.safe_open(path, "pt") as file, torch.no_grad():
            for name, weight in weights.items():
                weight.copy_(file.get_tensor(name))
