"""Lets transformers read a checkpoint without holding more than a tensor of it."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from quipc._errors import Error
from quipc._support import private

# Mapping a file parses its header again, which a smaller tensor does not make up for.
_LEAST_MAPPED_ELEMENTS = 2**20
# A GPU gets the first at a time, which threads read in parts of the second.
_STAGING_BYTES, _PART_BYTES = 2**25, 2**22
_UPLOADED_TO = ("cuda",)
_STORED_TYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}


class _Uploader:
    """Reads a file's tensors into pinned memory. From a mapping, CUDA would page them in and copy with one thread."""

    def __init__(self, path: str, device: torch.device, dtype: torch.dtype) -> None:
        self._path, self._device, self._dtype = Path(path), device, dtype
        with self._path.open("rb") as file:
            self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._data_start = file.tell()

    def _read(self, part: memoryview, offset: int) -> None:
        with self._path.open("rb") as file:
            file.seek(offset)
            if file.readinto(part) != len(part):
                raise Error(f"{self._path} became shorter while it was read")

    def upload(self, name: str) -> torch.Tensor:
        entry, is_pinned = self._header[name], self._device.type == "cuda"
        result = torch.empty(entry["shape"], dtype=self._dtype, device=self._device)
        staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        offset = self._data_start + entry["data_offsets"][0]
        with ThreadPoolExecutor() as threads:
            for target in result.view(-1).view(torch.uint8).split(len(staging)):
                piece, starts = staging[: len(target)], range(0, len(target), _PART_BYTES)
                parts = [piece.numpy().data[start : start + _PART_BYTES] for start in starts]
                list(threads.map(self._read, parts, [offset + start for start in starts]))
                target.copy_(piece)
                offset += len(target)
        return result


class _UploadedSlice:
    def __init__(self, unread: Any, name: str, uploader: _Uploader) -> None:
        self._unread, self._name, self._uploader = unread, name, uploader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._unread, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        tensor = self._uploader.upload(self._name)
        return tensor if index is ... else tensor[index].clone()


class _MappedSlice:
    """Has a mapping of its own, which goes with its tensor. That is ten times as fast as reading into fresh memory."""

    def __init__(self, unread: Any, name: str, map_file: Callable[[], Any], device: torch.device) -> None:
        self._unread, self._name, self._map_file, self._device = unread, name, map_file, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._unread, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        with self._map_file() as file:
            tensor: torch.Tensor = file.get_slice(self._name)[index]
        # A model on the host must not change with its files.
        return tensor.clone() if self._device.type == "cpu" else tensor


class _UnconvertedSlice:
    """FP8 weights and their scales pass for integers, which transformers gives a quantizer as they are stored."""

    def __init__(self, unread: Any) -> None:
        self._unread = unread

    def __getattr__(self, name: str) -> Any:
        return getattr(self._unread, name)

    def __getitem__(self, index: Any) -> Any:
        return self._unread[index]

    def get_dtype(self) -> str:
        return "U8"


class _Shard:
    def __init__(self, open_file: Callable[..., Any], path: str, device: torch.device, dtype: torch.dtype) -> None:
        self._file, self._device = open_file(backend="pread"), device
        self._map_file = functools.partial(open_file, backend="mmap")
        # A tensor of another type is converted on the host, where that takes none of the GPU's memory.
        self._uploaded_type = _STORED_TYPES.get(dtype) if device.type in _UPLOADED_TO else None
        self._uploader = _Uploader(path, device, dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "_Shard":
        return self

    def __exit__(self, *details: object) -> None:
        self._file.__exit__(*details)

    def get_slice(self, name: str) -> Any:
        unread = self._file.get_slice(name)
        if math.prod(unread.get_shape()) >= _LEAST_MAPPED_ELEMENTS:
            if unread.get_dtype() == self._uploaded_type:
                unread = _UploadedSlice(unread, name, self._uploader)
            else:
                unread = _MappedSlice(unread, name, self._map_file, self._device)
        is_fp8 = unread.get_dtype().startswith("F8") or name.endswith(private.FP8_SCALES_SUFFIX)
        return _UnconvertedSlice(unread) if is_fp8 else unread


@contextlib.contextmanager
def reading_one_tensor_at_a_time(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """transformers maps every shard until the last is loaded, which makes the whole model resident."""
    from transformers import modeling_utils

    safe_open = modeling_utils.safe_open

    def open_shard(path: str, *arguments: Any, **keywords: Any) -> _Shard:
        return _Shard(functools.partial(safe_open, path, *arguments, **keywords), path, device, dtype)

    with (
        mock.patch.object(modeling_utils, "safe_open", open_shard),
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
    ):
        yield
