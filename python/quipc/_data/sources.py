"""Finds the rows that a name in --data stands for: a file, a folder, or a data set on the Hugging Face Hub."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from quipc._data.fields import Columns, Passage, Row
from quipc._data.rows import is_readable, read_rows
from quipc._errors import InputError, explained

TRAINING_SPLITS, VALIDATION_SPLITS = ("train",), ("validation", "test")

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_ROWS_AT_ONCE = 1024
_FILES_SHOWN = 5
# A data set's card may set these, and only `datasets` knows what they mean.
_READING_OPTIONS = ("field", "names", "column_names", "sample_by", "filters", "skiprows")


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    files: list[Path]
    # What was chosen from a folder or a data set.
    description: str = ""
    # A `datasets.Dataset`, where the files cannot be read directly.
    table: Any = None

    def rows(self, columns: Columns) -> Iterator[Row | Passage]:
        if self.table is None:
            return itertools.chain.from_iterable(read_rows(path, columns) for path in self.files)
        from quipc._data import arrow

        table, columns.folder = self.table.with_format("arrow"), folder_of(self.name)
        return arrow.read_batches(self.name, table.column_names, lambda _: table.iter(_ROWS_AT_ONCE), columns)


def folder_of(name: str) -> Path:
    """Where the source lies if it is a folder."""
    path = Path(name).expanduser()
    return path if path.exists() else Path(name.rsplit(":", 2)[0]).expanduser()


def find_source(name: str, splits: Sequence[str]) -> Source:
    """`name` may end in :SPLIT or :SUBSET:SPLIT. Without a split, it is the first of `splits` that exists."""
    path = Path(name).expanduser()
    if not path.is_dir() and (path.exists() or is_readable(path)):
        return Source(name, [path])
    location, *choices = [name] if path.is_dir() else name.rsplit(":", 2)
    path = folder_of(name)
    # A mistyped path must not be sent to the Hub.
    is_path = path.parent.is_dir() if "/" in location else bool(path.suffix)
    if not path.is_dir() and (is_path or not _HUB_NAME.fullmatch(location)):
        raise InputError(f"{name}: there is no such file or folder")
    subset, split = ["", "", *choices][-2:]
    with explained(f"read the data set {name}", InputError):
        import datasets

        datasets.disable_progress_bars()
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return _saved_source(name, path, subset, split, splits)
        return _built_source(name, str(path.absolute()) if path.is_dir() else location, subset, split, splits)


def _choose_split(name: str, names: Sequence[str], split: str, preferred: Sequence[str]) -> str:
    for choice in [split] if split else names if len(names) == 1 else preferred:
        if choice in names:
            return choice
    raise InputError(
        f"{name} has no split {split or ' or '.join(preferred)}, but {', '.join(names)}. "
        f"Name one after a colon, as in {name.partition(':')[0]}:{names[0]}"
    )


def _saved_source(name: str, path: Path, subset: str, split: str, splits: Sequence[str]) -> Source:
    import datasets

    if subset:
        raise InputError(f"{name}: a folder from save_to_disk has no subsets")
    table = datasets.load_from_disk(str(path))
    tables = table if isinstance(table, dict) else {str(table.split or "train"): table}
    split = _choose_split(name, list(tables), split, splits)
    files = [Path(file["filename"]) for file in tables[split].cache_files]
    return Source(name, files, f"the split {split}", tables[split])


def _built_source(name: str, location: str, subset: str, split: str, splits: Sequence[str]) -> Source:
    """`datasets` finds and fetches the files. Its conversion to Arrow would change values, and lose the lines."""
    import datasets

    builder = datasets.load_dataset_builder(location, subset or None)
    found = {str(split): list(files) for split, files in (builder.config.data_files or {}).items()}
    split = _choose_split(name, list(found or builder.info.splits), split, splits)
    files = found.get(split, [])
    description = f"the split {split}{_describe_others(Path(location), found)}"
    has_options = any(getattr(builder.config, option, None) not in (None, "line") for option in _READING_OPTIONS)
    if files and not has_options and all(is_readable(Path(file)) for file in files):
        paths = list(map(Path, datasets.DownloadManager().download(files)))
        if all(map(is_readable, paths)):
            return Source(name, paths, f"{len(files):,} files of {description}")
    builder.download_and_prepare()
    return Source(name, [Path(file) for file in files], description, builder.as_dataset(split))


def _describe_others(folder: Path, found: dict[str, list[str]]) -> str:
    """`datasets` passes over files of a second format, and files whose names fit no split."""
    chosen = {Path(file) for files in found.values() for file in files}
    paths = sorted(folder.rglob("*")) if folder.is_absolute() else []
    names = [path.relative_to(folder) for path in paths if is_readable(path) and path not in chosen]
    others = [str(n) for n in names if n.name != "README.md" and not any(part.startswith(".") for part in n.parts)]
    more = f" and {len(others) - _FILES_SHOWN:,} more" * (len(others) > _FILES_SHOWN)
    return f", without {', '.join(others[:_FILES_SHOWN])}{more}" if others else ""
