"""bitsandbytes' checkpoint format: the tensors that it stores for one weight, and its `quantization_config`."""

import json
import math
from typing import Any

import torch

from quipc._errors import Error
from quipc._quant import nf4
from quipc._quant.ops import EncodedMatrix
from quipc._support.private import LOAD_IN_4BIT_KEY

_STATE = "weight.quant_state.bitsandbytes__nf4"
_PARTS = ("weight", "weight.absmax", "weight.nested_absmax", "weight.nested_quant_map")
_LEVELS = "weight.quant_map"
# Every name that a layer's weight may be stored under. No name matches the start of a later one.
NAMES = (*_PARTS[:0:-1], _LEVELS, _STATE, "weight.quant_state.bitsandbytes__fp4", "weight")
_BLOCK_SIZES = [2**power for power in range(5, 13)]


def check_settings(settings: object) -> None:
    """Refuses every `quantization_config` but that of NF4."""
    if not isinstance(settings, dict):
        raise Error(f"quantization_config must be an object, not {json.dumps(settings)}")
    method = settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else None)
    if method != "bitsandbytes":
        kind = f"the quant_method {json.dumps(method)}"
    elif not settings.get("load_in_4bit", settings.get(LOAD_IN_4BIT_KEY)):
        kind = "bitsandbytes' 8-bit format"
    elif (quant_type := settings.get("bnb_4bit_quant_type", "fp4")) != "nf4":
        kind = f"bitsandbytes' {quant_type}"
    else:
        return
    raise Error(f"it is quantized with {kind}, and only QuIP#, MXFP4, fp8 and bitsandbytes' nf4 are supported")


def settings(dtype: torch.dtype, nested: bool, dense_layers: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_quant_storage": "uint8",
        "bnb_4bit_compute_dtype": _spell(dtype),
        "bnb_4bit_use_double_quant": nested,
        "llm_int8_skip_modules": dense_layers,
    }


def _spell(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def blank(rows: int, columns: int, numbers: list[float]) -> EncodedMatrix:
    """The parts that such a matrix has, on the meta device."""
    blocks = math.ceil(rows * columns / numbers[0])
    with torch.device("meta"):
        parts = [torch.empty((rows * columns + 1) // 2, 1, dtype=torch.uint8), torch.empty(blocks, dtype=torch.float32)]
        if len(numbers) > 1:
            nested = [torch.empty(size, dtype=torch.float32) for size in (math.ceil(blocks / numbers[1]), 256, 1)]
            parts[1:] = [parts[1].byte(), *nested]
    return EncodedMatrix(parts, "nf4", rows, columns, numbers)


def default_numbers(nested: bool) -> list[float]:
    return [nf4.BLOCK_SIZE, nf4.NESTED_BLOCK_SIZE] if nested else [nf4.BLOCK_SIZE]


def _read_state(name: str, stored: torch.Tensor, shape: list[int]) -> list[float]:
    """The block size, and with double quantization the nested block size and the offset."""
    try:
        state = json.loads(bytes(stored.tolist()))
        keys = ("blocksize", "nested_blocksize", "nested_offset") if "nested_offset" in state else ("blocksize",)
        numbers, stored_shape = [float(state[key]) for key in keys], state["shape"]
    except (ValueError, KeyError, TypeError) as error:
        raise Error(f"{name} is damaged: {error!r}") from error
    if stored_shape != shape:
        raise Error(f"{name} gives the shape {stored_shape}, but config.json implies {shape}")
    if any(size not in _BLOCK_SIZES for size in numbers[:2]) or not math.isfinite(numbers[-1]):
        raise Error(f"{name} needs block sizes that are powers of two from 32 to 4096, and a finite offset: {state}")
    return numbers


def read(path: str, tensors: dict[str, torch.Tensor], rows: int, columns: int) -> EncodedMatrix:
    """`tensors` are the layer's, by their `NAMES`."""

    def take(name: str) -> torch.Tensor:
        if name not in tensors:
            raise Error(f"{path}.{name} is missing")
        return tensors[name]

    numbers = _read_state(f"{path}.{_STATE}", take(_STATE), [rows, columns])
    matrix = blank(rows, columns, numbers[:2])
    if take(_LEVELS).tolist() != list(nf4.LEVELS):
        raise Error(f"{path}.{_LEVELS} does not hold NF4's levels")
    for index, (name, expected) in enumerate(zip(_PARTS, matrix.parts, strict=False)):
        # Codes may be stored as any type, to be sharded along with other weights.
        part = take(name).view(torch.uint8) if name == "weight" else take(name)
        if (part.dtype, part.numel()) != (expected.dtype, expected.numel()):
            raise Error(
                f"{path}.{name} has {part.numel()} elements of {part.dtype}, "
                f"but should have {expected.numel()} of {expected.dtype}"
            )
        if part.is_floating_point() and not part.isfinite().all():
            raise Error(f"{path}.{name} is not finite")
        matrix.parts[index] = part.view(expected.shape)
    if offset := numbers[2:]:
        matrix.parts[-1] = matrix.parts[-2].new_tensor(offset)
    return matrix


def write(matrix: EncodedMatrix, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    block_size, *nested = matrix.numbers
    shape = [matrix.rows, matrix.columns]
    state = {"quant_type": "nf4", "blocksize": int(block_size), "dtype": _spell(dtype), "shape": shape}
    if nested:
        state |= {
            "nested_blocksize": int(nested[0]),
            "nested_dtype": "float32",
            "nested_offset": matrix.parts[-1].item(),
        }
    return dict(zip(_PARTS, matrix.parts, strict=False)) | {
        _LEVELS: nf4.levels(torch.device("cpu")),
        _STATE: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8, device="cpu"),
    }
