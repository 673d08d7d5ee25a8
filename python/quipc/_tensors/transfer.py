"""Copies and compares tensors across devices.

A copy between two GPUs goes through the host. PyTorch would turn peer access on for it, and under some IOMMU settings
such a copy gives zeros or hangs.
"""

import ctypes
import functools
import hashlib

import torch

from quipc._tensors.tripwire import fill

# Up to this size a tensor is hashed on the host, which loads no kernel.
_HOST_HASH_BYTES = 2**20
# A fingerprint adds up rows of this many words, a block of rows at a time.
_ROW_WORDS, _BLOCK_ROWS = 2**14, 2**6


def _crosses_gpus(source: torch.device, destination: torch.device) -> bool:
    return source.type == destination.type == "cuda" and source != destination


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor.to(device)`, with its gradient taking the same way back."""
    fill(tensor)
    return (tensor.cpu() if _crosses_gpus(tensor.device, device) else tensor).to(device)


def copy(destination: torch.Tensor, source: torch.Tensor) -> None:
    fill(source)
    destination.copy_(source.cpu() if _crosses_gpus(source.device, destination.device) else source)


def update(replica: torch.Tensor, source: torch.Tensor) -> None:
    """Like `copy`, for a replica that is likely to be equal already."""
    if replica.device == source.device or fingerprint(replica) != fingerprint(source):
        copy(replica, source)


def bytes_of(tensor: torch.Tensor) -> bytes:
    host = fill(tensor).detach().contiguous().cpu()
    return ctypes.string_at(host.data_ptr(), host.nbytes)


@functools.cache
def _multipliers() -> torch.Tensor:
    stream = hashlib.shake_128(b"quipc").digest(_ROW_WORDS * torch.int64.itemsize)
    return torch.frombuffer(bytearray(stream), dtype=torch.int64)


def fingerprint(tensor: torch.Tensor) -> str:
    """Of all the tensor's bytes, and the same on any device. Little leaves a GPU for it."""
    if tensor.nbytes <= _HOST_HASH_BYTES:
        return hashlib.sha256(bytes_of(tensor)).hexdigest()[:16]
    flat = fill(tensor).detach().contiguous().view(-1).view(torch.uint8)
    row_bytes, multipliers = _ROW_WORDS * torch.int32.itemsize, _multipliers().to(tensor.device)
    whole = len(flat) // row_bytes * row_bytes
    sums = []
    for block in flat[:whole].view(-1, row_bytes).split(_BLOCK_ROWS):
        aligned = block.clone() if block.storage_offset() % torch.int32.itemsize else block
        sums.append((aligned.view(torch.int32) * multipliers).sum(1))
    return hashlib.sha256(bytes_of(torch.cat(sums)) + bytes_of(flat[whole:])).hexdigest()[:16]
