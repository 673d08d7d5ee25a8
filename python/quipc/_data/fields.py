"""A row of data, the names that its fields may have, and the limits on its size."""

import ast
import collections
import dataclasses
import functools
import json
import math
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from quipc._errors import InputError

MOST_ROW_CHARACTERS, MOST_MESSAGES, MOST_NESTING = 64_000_000, 10_000, 100
TOO_LONG = f"it is too long: a row may have {MOST_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"it is nested too deeply: a row may have {MOST_NESTING} levels"

# A row is read by the first of these that it has.
LAYOUTS = (
    ("input_ids",),
    ("messages",),
    ("prompt", "completion"),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("instruction", "response"),
    ("text",),
)
WANTED = "text, prompt and completion, instruction and output, messages, conversations or input_ids"
PAIR_LAYOUTS = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"), ("chosen_ids", "rejected_ids"))
MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
TOKEN_FIELDS = ("labels", "attention_mask", "position_ids", "seq_lengths", *MASKS)
SYSTEM_FIELDS = ("system", "system_prompt")
CHAT_FIELDS = ("tools", "functions", "documents", "chat_template_kwargs")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
VERDICT_FIELDS = ("label", "kto_tag")
WEIGHT_FIELDS = ("weight", "loss_weight", "sample_weight")
PREFERENCE_FIELDS = ("chosen", "rejected")
MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")
FIELDS = frozenset(
    (
        *(name for layout in LAYOUTS + PAIR_LAYOUTS for name in layout),
        *("input", "context", "history", "prompt_ids"),
        *(TOKEN_FIELDS + SYSTEM_FIELDS + CHAT_FIELDS + REASONING_FIELDS),
        *(VERDICT_FIELDS + WEIGHT_FIELDS + MEDIA_FIELDS),
    )
)
# Python's parser takes some hundred times the memory of its text.
_MOST_LITERAL_CHARACTERS = 2_000_000


@dataclasses.dataclass(frozen=True)
class Row:
    place: str
    fields: dict[str, Any]
    # What was left out of the row, for the summary.
    notes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # That of its file, where the paths of its images start.
    folder: Path | None = None

    def reject(self, problem: str) -> NoReturn:
        raise InputError(f"{self.place}: {problem}")

    def string(self, name: str) -> str:
        value = self.fields[name]
        if not isinstance(value, str):
            self.reject(f"{name} must be text, not {value!r:.40}")
        return value

    def structure(self, name: str, kind: type[list[Any] | dict[str, Any]] = list) -> Any:
        """The list or object in a field, which tables hold as text. It is empty if there is none."""
        value = self.fields.get(name, "")
        if isinstance(value, str):
            value = self.parse(value) if value.strip() else kind()
        if not isinstance(value, kind):
            self.reject(f"{name} must be {'a list' if kind is list else 'an object'} in JSON, not {value!r:.40}")
        return value

    def parse(self, text: str) -> Any:
        """JSON, or the Python literal that pandas writes. Any other text is returned as it is."""
        try:
            value = json.loads(text)
        except RecursionError:
            self.reject(TOO_DEEP)
        except ValueError:
            return _parse_literal(text)
        self.check_depth(value)
        return value

    def check_depth(self, value: Any) -> None:
        level = [value]
        for _ in range(MOST_NESTING + 1):
            if not (level := [item for item in level if isinstance(item, dict | list)]):
                return
            level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
        self.reject(TOO_DEEP)


@dataclasses.dataclass(frozen=True)
class Passage:
    """A part of a plain text file, which is one document."""

    place: str
    text: str
    is_first: bool
    is_last: bool


def _parse_literal(text: str) -> Any:
    if len(text) > _MOST_LITERAL_CHARACTERS:
        return text
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(text.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


@functools.lru_cache(1024)
def column_name(spelling: str) -> str:
    """`Input IDs`, `input-ids` and `inputIds` are all `input_ids`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", spelling.strip()).lower()


def is_null(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


class Columns:
    """Which column holds which field. `mapping` is --columns, in which no column means that a field is left out."""

    def __init__(self, mapping: Mapping[str, str] | None = None, *, has_pairs: bool = False) -> None:
        self._mapping = {column_name(name): column_name(column) for name, column in (mapping or {}).items()}
        for name in sorted(self._mapping.keys() - FIELDS):
            raise InputError(
                f"--columns takes FIELD=COLUMN, and {name} is no field. The fields are {', '.join(sorted(FIELDS))}"
            )
        self._renamed = {column: name for name, column in self._mapping.items() if column}
        if len(self._renamed) < len(list(filter(None, self._mapping.values()))):
            raise InputError("--columns names one column for two fields")
        known = PAIR_LAYOUTS if has_pairs else LAYOUTS
        self._layouts = [names for names in known if set(names) & set(self._renamed.values())] or list(known)
        self._has_pairs = has_pairs
        self._missing = dict(self._renamed)
        # That of the file whose rows are being made.
        self.folder: Path | None = None

    def field(self, spelling: str) -> str | None:
        column = column_name(spelling)
        return self._renamed.get(column, None if column in self._mapping else column)

    def layouts(self, names: Iterable[str | None]) -> list[tuple[str, ...]]:
        """Those that a row with these fields has."""
        fields = set(names)
        return [layout for layout in self._layouts if fields.issuperset(layout)]

    @property
    def wanted(self) -> str:
        if not self._renamed and self._has_pairs:
            return "chosen and rejected (--columns maps other names to these)"
        if not self._renamed:
            return f"{WANTED} (--columns maps other names to these, and --dpo takes chosen and rejected)"
        columns = ([self._mapping.get(name) or name for name in layout] for layout in self._layouts)
        return " or ".join(map(" and ".join, columns))

    def make_row(self, place: str, items: Iterable[tuple[str, Any]]) -> Row:
        """Null is the same as absent."""
        row = Row(place, {}, folder=self.folder)
        for spelling, value in items:
            self._missing.pop(column_name(spelling), None)
            name = self.field(spelling)
            if name is None or is_null(value):
                continue
            if name in FIELDS:
                if name in row.fields:
                    row.reject(f"it has {name} twice")
                row.check_depth(value)
            row.fields[name] = value
        return row

    def check_all_were_found(self) -> None:
        for column, name in self._missing.items():
            raise InputError(f"--columns takes {name} from {column}, but no row has that column")
