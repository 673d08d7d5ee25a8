"""Lets transformers read a checkpoint without holding more than a tensor of it."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from quipc._support import private

# Mapping a file parses its header again, which a smaller tensor does not make up for.
_LEAST_MAPPED_ELEMENTS = 2**20
_STAGING_BYTES = 2**25

# Gives transformers a tensor that lies in a mapped file.
_Take = Callable[[torch.Tensor], torch.Tensor]


def _upload(mapped: torch.Tensor, device: torch.device) -> torch.Tensor:
    """CUDA would page the file in and copy it with one thread, and PyTorch does that with all."""
    result = torch.empty(mapped.shape, dtype=mapped.dtype, device=device)
    staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    sources, targets = (tensor.reshape(-1).view(torch.uint8).split(len(staging)) for tensor in (mapped, result))
    for source, target in zip(sources, targets, strict=True):
        target.copy_(staging[: len(source)].copy_(source))
    return result


def _take(device: torch.device, dtype: torch.dtype, mapped: torch.Tensor) -> torch.Tensor:
    if device.type == "cpu":  # a model on the host must not change with its files
        return mapped.clone()
    # Others are converted on the host, where that takes none of the GPU's memory.
    return _upload(mapped, device) if mapped.dtype == dtype else mapped


class _MappedSlice:
    """Has a mapping of its own, which goes with its tensor. That is ten times as fast as reading into fresh memory."""

    def __init__(self, unread: Any, name: str, map_file: Callable[[], Any], take: _Take) -> None:
        self._unread, self._name, self._map_file, self._take = unread, name, map_file, take

    def __getattr__(self, name: str) -> Any:
        return getattr(self._unread, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        with self._map_file() as file:
            tensor: torch.Tensor = file.get_slice(self._name)[index]
        return self._take(tensor)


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
    def __init__(self, open_file: Callable[..., Any], take: _Take) -> None:
        self._file, self._take = open_file(backend="pread"), take
        self._map_file = functools.partial(open_file, backend="mmap")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "_Shard":
        return self

    def __exit__(self, *details: object) -> None:
        self._file.__exit__(*details)

    def get_slice(self, name: str) -> Any:
        unread = self._file.get_slice(name)
        if math.prod(unread.get_shape()) >= _LEAST_MAPPED_ELEMENTS:
            unread = _MappedSlice(unread, name, self._map_file, self._take)
        is_fp8 = unread.get_dtype().startswith("F8") or name.endswith(private.FP8_SCALES_SUFFIX)
        return _UnconvertedSlice(unread) if is_fp8 else unread


@contextlib.contextmanager
def reading_one_tensor_at_a_time(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """transformers maps every shard until the last is loaded, which makes the whole model resident."""
    from transformers import modeling_utils

    safe_open = modeling_utils.safe_open

    def open_shard(*arguments: Any, **keywords: Any) -> _Shard:
        return _Shard(functools.partial(safe_open, *arguments, **keywords), functools.partial(_take, device, dtype))

    with (
        mock.patch.object(modeling_utils, "safe_open", open_shard),
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
    ):
        yield
