"""Holds tokenized documents on disk, so that their number is not bound by memory."""

import array
import collections
import hashlib
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from quipc._data.documents import Document, Encoder, Tokens
from quipc._data.layouts import IGNORED
from quipc._data.sources import Source
from quipc._errors import Error, InputError

if TYPE_CHECKING:
    from quipc._data.image_files import Picture

_ROWS_BETWEEN_REPORTS = 256


class Corpus:
    """The documents that have a label within `length` tokens, and counts of what became of the rest."""

    def __init__(self, documents: Iterable[Document], length: int, report: Callable[[int], None]) -> None:
        self.layouts: collections.Counter[str] = collections.Counter()
        self.left_out: collections.Counter[str] = collections.Counter()
        self.notes: collections.Counter[str] = collections.Counter()
        self.truncated = self.label_free = self.labels_cut_off = self.labels = 0
        # Of the documents that have any.
        self.pictures: dict[int, tuple[Picture, ...]] = {}
        self._digest = hashlib.sha256()
        starts = array.array("q", [0])
        try:
            with tempfile.TemporaryFile() as file:
                for number, document in enumerate(documents):
                    if number % _ROWS_BETWEEN_REPORTS == 0:
                        report(number)
                    if (tokens := self._admit(document, length)) is not None:
                        if document.pictures:
                            self.pictures[len(starts) - 1] = document.pictures
                        file.write(tokens.data)
                        starts.append(starts[-1] + len(tokens))
                file.flush()
                self._tokens = np.asarray(np.memmap(file, np.int32, "r") if starts[-1] else []).reshape(-1, 2)
        except OSError as error:
            raise Error(
                f"cannot keep the tokenized data in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to another folder"
            ) from error
        self._starts = np.array(starts)
        self.lengths = np.diff(self._starts)
        self._digest.update(starts)

    def _admit(self, document: Document, length: int) -> Tokens | None:
        if document.layout:
            self.layouts[document.layout] += 1
        if document.left_out:
            self.left_out[document.left_out] += 1
            return None
        self.notes += document.notes
        length += sum(picture.tokens for picture in document.pictures)
        is_labelled = document.tokens[:, 1] != IGNORED
        if not is_labelled[:length].any():
            self.label_free += 1
            self.labels_cut_off += document.has_label
            return None
        self.truncated += len(document.tokens) > length
        self.labels += int(is_labelled[:length].sum())
        self._digest.update(document.tokens[:length].data)
        for picture in document.pictures:
            self._digest.update(picture.digest)
        return document.tokens[:length]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Tokens:
        return self._tokens[self._starts[index] : self._starts[index + 1]]

    @property
    def digest(self) -> str:
        """Equal for equal tokens and labels, however the files were saved."""
        return self._digest.hexdigest()[:16]

    def __str__(self) -> str:
        rows = ", ".join(f"{count:,} rows of {layout}" for layout, count in self.layouts.items())
        cut_off = f" ({self.labels_cut_off:,} of them because --seq-len cuts it off)" if self.labels_cut_off else ""
        counts = [
            rows,
            f"{self.truncated:,} truncated",
            f"{self.label_free:,} left out for having no label{cut_off}",
            *(f"{count:,} left out because {reason}" for reason, count in self.left_out.items()),
            *(f"{count:,} {note}" for note, count in self.notes.items()),
            *[f"{sum(map(len, self.pictures.values())):,} images"] * bool(self.pictures),
            f"{len(self._tokens):,} tokens with {self.labels:,} labels",
        ]
        return "; ".join(counts)


def read_corpus(sources: Sequence[Source], encoder: Encoder, length: int, report: Callable[[int], None]) -> Corpus:
    """Reads every row, so that a bad one is found before training."""
    documents = (document for source in sources for document in encoder.encode(source.rows(encoder.columns)))
    corpus = Corpus(documents, length, report)
    if not len(corpus):
        names = ", ".join(source.name for source in sources)
        if not corpus.layouts:
            raise InputError(f"{names}: there are no rows")
        if not corpus.label_free:
            raise InputError(f"{names}: all rows are left out, because {' or '.join(corpus.left_out)}")
        advice = "Raise --seq-len" if corpus.labels_cut_off else "Each is empty, or lacks a reply or a completion"
        raise InputError(f"{names}: none of the {corpus.label_free:,} rows has a label to train on. {advice}")
    return corpus
