"""Owns the folder that --out names. It removes or replaces a file only if its record says that a run wrote it."""

import contextlib
import dataclasses
import fcntl
import filecmp
import itertools
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import safetensors.torch
import torch

from quipc._command.losses import Tensors
from quipc._command.metrics import METRICS_FILE, PLOT_FILE, SAMPLES_FILE, TENSORBOARD_FOLDER
from quipc._command.record import (
    ADAPTER_FOLDER,
    BEST_FOLDER,
    CHECKPOINT_FILES,
    CHECKPOINT_FOLDER,
    CHECKPOINT_MANIFEST,
    CONFIGS,
    MODEL_PATTERNS,
    RECORD_FILE,
    Record,
    fingerprint,
    read_record,
    sync,
)
from quipc._command.settings import Settings
from quipc._errors import Error, explained

# Files are written in the first. The second has a whole model, while that takes the place of the one before.
_STAGING_FOLDER, NEW_MODEL_FOLDER = ".quipc-staging", "quipc-new-model"
_SUBFOLDERS = (CHECKPOINT_FOLDER, BEST_FOLDER, TENSORBOARD_FOLDER, ADAPTER_FOLDER)
# PEFT writes one, which no loader needs.
_MODEL_CARD = "README.md"
_NAMES_SHOWN = 5


def _files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # some file systems have no links
        shutil.copyfile(source, target)
        sync(target)


class OutputFolder:
    def __init__(self, settings: Settings) -> None:
        assert settings.out
        self.path = settings.out.expanduser()
        self.checkpoint = self.path / CHECKPOINT_FOLDER
        self.record = Record()
        self._settings = settings
        self._inputs: list[Path] = []

    def read_resumed(self) -> Record:
        """For every rank."""
        manifests = (self.path / name for name in CHECKPOINT_FILES if name.endswith(CHECKPOINT_MANIFEST))
        if not any(path.exists() for path in manifests if path.parent.name != ".quipc-partial"):
            advice = "pass --overwrite instead" if self._is_used() else "leave out --resume"
            raise Error(f"{self.path} has no checkpoint to resume. To start from the beginning, {advice}")
        if not (record := read_record(self.path)):
            raise Error(f"{self.path / RECORD_FILE} is missing or damaged, so it is not known which run to resume")
        return record

    def _is_used(self) -> bool:
        return self.path.is_dir() and any(path.name != _STAGING_FOLDER for path in self.path.iterdir())

    def _find(self, *patterns: str) -> list[str]:
        return [str(path.relative_to(self.path)) for pattern in patterns for path in self.path.glob(pattern)]

    def _link_of(self, folder: str) -> str | None:
        return str((self.path / folder).resolve()) if (self.path / folder).is_symlink() else None

    def _is_own(self, name: str) -> bool:
        path, folder = self.path / name, name.partition("/")[0]
        if name in self.record.run_files and self._settings.resume:  # they may have been moved, and linked to
            return not path.is_dir() and not (name == METRICS_FILE and path.is_symlink())
        if (
            path.is_symlink()
            or not path.is_file()
            or self._link_of(folder) not in (None, self.record.links.get(folder))
        ):
            return False
        return name in self.record.run_files or fingerprint(path) in self.record.model_files.get(name, ())

    def _is_foreign(self, name: str) -> bool:
        return os.path.lexists(self.path / name) and not self._is_own(name)

    def check(self, inputs: Iterable[Path]) -> None:
        """Changes nothing. `inputs` are the files and folders that the run reads."""
        settings, path = self._settings, self.path
        self._inputs = list(inputs)
        existing = next(folder for folder in (path, *path.absolute().parents) if os.path.lexists(folder))
        if not existing.is_dir():
            raise Error(f"--out must be a folder, and {existing} is a file")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise Error(f"--out cannot be written: there is no permission for {existing}")
        record = read_record(path)
        self.record = record or Record()
        self._check_inputs()
        if self._is_used() and not settings.resume and not settings.overwrite:
            has_checkpoint = (self.checkpoint / CHECKPOINT_MANIFEST).exists()
            options = "--resume to go on with its run, or --overwrite" if has_checkpoint else "--overwrite"
            raise Error(f"{path} is not empty. Choose another --out, or pass {options} to replace an earlier run")
        best = self._find(f"{BEST_FOLDER}/step-*.safetensors")
        self._refuse_foreign(
            [*self._find(*MODEL_PATTERNS), *CHECKPOINT_FILES, METRICS_FILE, PLOT_FILE, *[RECORD_FILE] * (not record)]
            + [name for name in best if Path(name).stem.removeprefix("step-").isdecimal()]
            + [name for name in _SUBFOLDERS if not (path / name).is_dir()]
            + [SAMPLES_FILE] * bool(settings.samples)
            + [NEW_MODEL_FOLDER] * (not self._has_new_model())
            + [_STAGING_FOLDER] * (path / _STAGING_FOLDER).is_symlink()
        )

    def _check_inputs(self) -> None:
        names = [*self.record.run_files, *self.record.model_files, _STAGING_FOLDER, NEW_MODEL_FOLDER, RECORD_FILE]
        replaced = {(self.path / name).resolve() for name in names}
        for given in self._inputs:
            for source in map(Path.resolve, [given, *(given.iterdir() if given.is_dir() else ())]):
                if not replaced.isdisjoint([source, *source.parents]) or given.resolve() == self.path.resolve():
                    raise Error(
                        f"writing to {self.path} would replace {given}, which this run reads: choose another --out"
                    )

    def _refuse_foreign(self, names: Iterable[str]) -> None:
        if foreign := sorted(set(filter(self._is_foreign, names))):
            more = f" and {len(foreign) - _NAMES_SHOWN:,} more" * (len(foreign) > _NAMES_SHOWN)
            raise Error(
                f"{self.path} holds {', '.join(foreign[:_NAMES_SHOWN])}{more}, which no run of quipc finetune left "
                "there like this. It does not replace such files: move them away, or choose another --out"
            )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out, and completes the publishing of one that was killed."""
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                is_new = False
                raise Error(f"another run is writing to {self.path}") from None
            except OSError:  # network file systems cannot lock a folder
                pass
            self.check(self._inputs)
            if self._has_new_model():
                self._install_new_model()
            yield
        finally:
            if is_new and not any(self.path.iterdir()):
                self.path.rmdir()
            os.close(descriptor)

    def _remove(self, names: Iterable[str]) -> None:
        for name in list(filter(self._is_own, names)):
            (self.path / name).unlink(missing_ok=True)
            for folder in Path(name).parents[:-1]:
                with contextlib.suppress(OSError):  # it has other files
                    (self.path / folder).rmdir()

    def begin(self, run: Record) -> None:
        """An earlier model stays until there is a new one."""
        names = self.record.run_files
        if not self._settings.resume:
            self._remove(sorted(names, key=lambda name: not name.endswith(CHECKPOINT_MANIFEST)))
            names = [*CHECKPOINT_FILES, METRICS_FILE, PLOT_FILE]
        links = {name: link for name in _SUBFOLDERS if (link := self._link_of(name))}
        self.record = dataclasses.replace(run, run_files=names, model_files=self.record.model_files, links=links)
        self.record.write(self.path)

    def add_run_files(self, paths: Iterable[Path]) -> None:
        names = [str(path.relative_to(self.path)) for path in paths]
        self.record.run_files = list(dict.fromkeys([*self.record.run_files, *names]))
        self.record.write(self.path)

    def run_bytes(self) -> int:
        return sum(path.stat().st_size for name in self.record.run_files if (path := self.path / name).is_file())

    @contextlib.contextmanager
    def _staging(self) -> Iterator[Path]:
        folder = self.path / _STAGING_FOLDER
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def write_run_file(self, path: Path, write: Callable[[Path], object]) -> None:
        with explained(f"write {path}"), self._staging() as staging:
            write(staging / path.name)
            sync(staging / path.name)
            self.add_run_files([path])
            path.parent.mkdir(exist_ok=True)
            shutil.move(staging / path.name, path)  # its folder may be a link to another disk
            sync(path.parent)

    def _stage_model(self, save: Callable[[Path], object], staging: Path) -> list[str]:
        save(staging)
        for card in staging.rglob(_MODEL_CARD):
            if self._is_foreign(str(card.relative_to(staging))):
                card.unlink()
        return _files_in(staging)

    def rehearse(self, save: Callable[[Path], object]) -> int:
        """Saves the model and throws it away. Returns its size."""
        with explained(f"save the model in {self.path}, so no step was run"), self._staging() as staging:
            names = self._stage_model(save, staging)
            self._refuse_foreign(names)
            return sum((staging / name).stat().st_size for name in names)

    def publish(self, save: Callable[[Path], object]) -> list[Path]:
        """Nothing is replaced until all that replaces it is on disk. Returns the files that had to make way."""
        with explained(f"save the model in {self.path}"):
            with self._staging() as staging:
                for name in self._stage_model(save, staging):
                    self.record.model_files.setdefault(name, []).append(fingerprint(staging / name))
                for path in (*staging.rglob("*"), staging):
                    sync(path)
                self.record.write(self.path)
                staging.rename(self.path / NEW_MODEL_FOLDER)
                sync(self.path)
            return self._install_new_model()

    def _has_new_model(self) -> bool:
        folder = self.path / NEW_MODEL_FOLDER
        names = _files_in(folder) if folder.is_dir() and not folder.is_symlink() else []
        return bool(names) and all(fingerprint(folder / n) in self.record.model_files.get(n, ()) for n in names)

    def _set_aside(self, name: str) -> Path:
        """For a file that came while the run went on."""
        paths = (self.path / f"{name}.kept{number or ''}" for number in itertools.count())
        return (self.path / name).rename(next(path for path in paths if not os.path.lexists(path)))

    def _install_new_model(self) -> list[Path]:
        """Where one file differs, it is swapped. Else the folder is no model from the first change to the last."""
        new = self.path / NEW_MODEL_FOLDER
        names = _files_in(new)
        in_the_way = dict.fromkeys([*names, *self._find(*MODEL_PATTERNS)])
        kept = [self._set_aside(name) for name in in_the_way if self._is_foreign(name)]
        stale = [name for name in self.record.model_files if name not in names and self._is_own(name)]
        changed = [name for name in names if not self._has_same(name, new / name)]
        for config in (name for name in (*names, *stale) if Path(name).name in CONFIGS):
            if len(_read_with(config, changed + stale)) > 1:
                self._remove([config])
                changed = list(dict.fromkeys(changed + [config] * (config in names)))
        self._remove(stale)
        with self._staging() as staging:
            for name in sorted(changed, key=lambda name: Path(name).name in CONFIGS):
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                _link_or_copy(new / name, staging / "file")
                shutil.move(staging / "file", self.path / name)
                sync((self.path / name).parent)
            new.rename(staging / NEW_MODEL_FOLDER)
            self.record.model_files = {name: [fingerprint(self.path / name)] for name in names}
            self.record.write(self.path)
        return kept

    def _has_same(self, name: str, other: Path) -> bool:
        filecmp.clear_cache()
        return (self.path / name).exists() and filecmp.cmp(self.path / name, other, shallow=False)

    def best_file(self, step: int) -> Path:
        return self.path / BEST_FOLDER / f"step-{step}.safetensors"

    def save_best(self, step: int, weights: Tensors) -> None:
        tensors = {name: weight.detach() for name, weight in weights.items()}
        self.write_run_file(self.best_file(step), lambda path: safetensors.torch.save_file(tensors, path))

    def keep_best_of(self, *steps: int | None) -> None:
        kept = [self.best_file(step) for step in steps if step is not None]
        names = [n for n in self.record.run_files if n.startswith(f"{BEST_FOLDER}/") and self.path / n not in kept]
        if names:
            self._remove(names)
            self.record.run_files = [name for name in self.record.run_files if name not in names]
            self.record.write(self.path)

    def check_best(self, step: int, weights: Tensors) -> None:
        path = self.best_file(step)
        action = f"read {path}, which has the best weights so far (--no-keep-best goes on without them)"
        with explained(action), safetensors.safe_open(path, "pt") as file:
            for name in weights:
                file.get_slice(name)

    def load_best(self, step: int, weights: Tensors) -> None:
        path = self.best_file(step)
        with explained(f"read {path}"), safetensors.safe_open(path, "pt") as file, torch.no_grad():
            for name, weight in weights.items():
                weight.copy_(file.get_tensor(name))


def _read_with(config: str, names: Collection[str]) -> list[str]:
    """Those that belong to the same model as `config`: the adapter's, or all others."""
    prefix = f"{ADAPTER_FOLDER}/"
    return [n for n in names if n.startswith(prefix) == config.startswith(prefix) and Path(n).name != _MODEL_CARD]
