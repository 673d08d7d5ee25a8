"""finetune.json: what a run was started with, and which files in its folder are its own."""

import dataclasses
import datetime
import hashlib
import json
import os
import re
from pathlib import Path, PurePath
from typing import Any

from quipc._command.metrics import METRICS_FILE, PLOT_FILE, TENSORBOARD_FOLDER
from quipc._errors import Error

RECORD_FILE, VERSION = "finetune.json", 2
CHECKPOINT_FOLDER, BEST_FOLDER, ADAPTER_FOLDER = "checkpoint", "best", "adapter"
CHECKPOINT_MANIFEST = "quipc-checkpoint.json"
# The manifest comes first, as it makes the others a checkpoint.
CHECKPOINT_FILES = tuple(
    f"{CHECKPOINT_FOLDER}/{folder}{name}"
    for folder in (".quipc-committed/", ".quipc-partial/", "")
    for name in (CHECKPOINT_MANIFEST, "weights.safetensors", "optimizer.safetensors", "extra.json")
)
# A loader starts from one of these.
CONFIGS = ("config.json", "adapter_config.json")
_TEXT_MODEL_PATTERNS = (
    *CONFIGS,
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "generation_config.json"),
    *("adapter_model.safetensors", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json"),
    *("merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    "additional_chat_templates/*.jinja",
)
# What a loader would mix with a model in the same folder.
MODEL_PATTERNS = (*_TEXT_MODEL_PATTERNS, "processor_config.json", "*preprocessor_config.json", "chat_template.json")

_SAMPLES, _SAMPLE_BYTES = 64, 1 << 16


def fingerprint(path: Path) -> str:
    """Of the size, and of all of a small file or samples from all over a large one."""
    size = path.stat().st_size
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return f"{size}:{digest.hexdigest()[:16]}"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@dataclasses.dataclass
class Record:
    # What a resumed run must find unchanged, and what it may change with a notice.
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The time that chat templates write. Version 1 left it out.
    began: str | None = None
    # The version in which the run began, whose labels and adapters it keeps.
    first_version: int = VERSION
    # The files that a run changes as it goes.
    run_files: list[str] = dataclasses.field(default_factory=list)
    # Those of the model, with their fingerprints. While it is replaced they have two.
    model_files: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    # Where the folders lead that are links.
    links: dict[str, str] = dataclasses.field(default_factory=dict)

    def write(self, folder: Path) -> None:
        path = folder / f".{RECORD_FILE}.new"
        path.unlink(missing_ok=True)
        path.write_text(json.dumps({"version": VERSION, **dataclasses.asdict(self)}, indent=2) + "\n")
        sync(path)
        path.replace(folder / RECORD_FILE)
        sync(folder)

    def possible_beginnings(self, folder: Path) -> list[datetime.datetime]:
        """Version 1 wrote its record on the day whose date it used, or just after it, in some time zone."""
        if self.began:
            return [datetime.datetime.fromisoformat(self.began)]
        written = datetime.datetime.fromtimestamp((folder / RECORD_FILE).stat().st_mtime)
        return [*(written + datetime.timedelta(days) for days in (0, -1, 1)), datetime.datetime.now()]


def _from_version_1(stored: dict[str, Any], folder: Path) -> Record:
    """It listed no files, but wrote only these."""

    def find(*patterns: str) -> list[str]:
        return [
            str(path.relative_to(folder)) for pattern in patterns for path in folder.glob(pattern) if path.is_file()
        ]

    best = [name for name in find(f"{BEST_FOLDER}/*") if re.fullmatch(r".*/step-\d+\.safetensors", name)]
    events = find(f"{TENSORBOARD_FOLDER}/events.out.tfevents.*")
    model = find(
        *_TEXT_MODEL_PATTERNS, f"{ADAPTER_FOLDER}/adapter_config.json", f"{ADAPTER_FOLDER}/adapter_model.safetensors"
    )
    names = {"decay": "--schedule"}
    schedule = {names.get(name, f"--{name.replace('_', '-')}"): value for name, value in stored["schedule"].items()}
    return Record(
        identity={name: value for name, value in stored["identity"].items() if name not in schedule},
        options=schedule,
        first_version=1,
        run_files=[*CHECKPOINT_FILES, METRICS_FILE, PLOT_FILE, *best, *events],
        model_files={name: [fingerprint(folder / name)] for name in model},
    )


def read_record(folder: Path) -> Record | None:
    """None if the folder has none, which a file of that name need not be."""
    path = folder / RECORD_FILE
    try:
        stored = json.loads(path.read_bytes())
        version, _ = stored.pop("version"), dict(stored["identity"])
        if version > VERSION:
            raise Error(f"{path} is of version {version}: upgrade quipc to use its folder")
        record = _from_version_1(stored, folder) if version == 1 else Record(**stored)
        names = list(map(PurePath, [*record.run_files, *record.model_files.keys()]))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None
    return None if any(name.is_absolute() or ".." in name.parts for name in names) else record
