"""Finds the image that a row names or holds, and reads it."""

import base64
import binascii
import dataclasses
import io
import os
import re
import tempfile
import threading
import urllib.parse
from pathlib import Path
from typing import Any, NoReturn

from quipc._errors import Error, InputError

# Pillow would hand some others to programs of their own.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_KEYS = ("bytes", "path", "image", "image_url", "url", "base64", "source", "data")
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")
_ADDRESS = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
# No path is made of these alone, and no image is shorter.
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{64,}={0,2}\s*")


def source_of(value: Any) -> Any:
    """The path, address or bytes in a typed part or in a cell of `datasets`. None if it only marks a place."""
    while isinstance(value, dict):
        value = next(filter(None, map(value.get, _KEYS)), None)
    return value


class Spool:
    """Keeps the images that lie inside of the data on disk, so that their number is not bound by memory."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115  # lasts as long as the run

    def add(self, data: bytes) -> range:
        try:
            with self._lock:
                start = self._file.tell()
                self._file.write(data)
                self._file.flush()
        except OSError as error:
            raise Error(
                f"cannot keep the images in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to another folder"
            ) from error
        return range(start, start + len(data))

    def read(self, place: range) -> bytes:
        return os.pread(self._file.fileno(), len(place), place.start)


@dataclasses.dataclass(frozen=True, slots=True)
class ImageFile:
    # Such as "a.jsonl, line 3, image 2".
    place: str
    where: Path | range
    spool: Spool

    def reject(self, problem: str) -> NoReturn:
        raise InputError(f"{self.place}: {self.where if isinstance(self.where, Path) else 'it'} {problem}")

    def read(self) -> bytes:
        try:
            return self.where.read_bytes() if isinstance(self.where, Path) else self.spool.read(self.where)
        except OSError as error:
            self.reject(f"cannot be read: {error.strerror}")

    def decode(self, data: bytes) -> Any:
        """Upright and in RGB, as transformers loads it for inference."""
        from PIL import Image, UnidentifiedImageError
        from transformers.image_utils import load_image

        try:
            with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
                return load_image(image)
        except UnidentifiedImageError:
            self.reject(f"is not an image in one of the formats {', '.join(_FORMATS)}")
        except Exception as error:  # each of Pillow's decoders has errors of its own
            self.reject(f"cannot be read as an image: {error}")


@dataclasses.dataclass(frozen=True, slots=True)
class Picture:
    """An image in a document."""

    file: ImageFile
    digest: bytes
    units: int
    # Where its tokens begin, and how many it has with those that the processor puts around it.
    start: int
    tokens: int


def _find_file(name: str, folder: Path | None) -> Path | None:
    spellings = dict.fromkeys((name, name.strip().replace("\\", "/")))
    paths = (base / os.path.expanduser(own) for base in (folder or Path(), Path()) for own in spellings)  # noqa: PTH111
    return next((path.absolute() for path in paths if os.path.isfile(path)), None)  # noqa: PTH113  # raises nothing


def locate(source: Any, place: str, folder: Path | None, spool: Spool) -> ImageFile:
    """A relative path starts at the data file's `folder`, or else at the working one."""
    if isinstance(source, bytes):
        return ImageFile(place, spool.add(source), spool)
    if not isinstance(source, str):
        raise InputError(f"{place}: it must be a path, or an image's bytes, not {source!r:.40}")
    if source.startswith("file://"):
        source = urllib.parse.unquote(source.removeprefix("file://"))
    if _ADDRESS.match(source):
        raise InputError(f"{place}: {source:.100} is an address, and quipc fetches none. Save it, and give its path")
    prefix = _DATA_URL.match(source)
    if path := None if prefix else _find_file(source, folder):
        return ImageFile(place, path, spool)
    if prefix or _BASE64.fullmatch(source):
        try:
            data = base64.b64decode("".join(source[prefix.end() if prefix else 0 :].split()), validate=True)
            return ImageFile(place, spool.add(data), spool)
        except (binascii.Error, ValueError) as error:
            if prefix:
                raise InputError(f"{place}: its data is not valid base64: {error}") from error
    looked = f" in {folder.absolute()} or in the working folder" if folder and not Path(source).is_absolute() else ""
    raise InputError(f"{place}: there is no file {source:.200}{looked}")
