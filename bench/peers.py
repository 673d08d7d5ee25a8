"""Measures tuned PyTorch by the method of the peers' script, with that script's models wherever it has one."""

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

import classifiers
import workloads
from catalog import Case
from memory import bytes_outside_pytorch
from table import Row

# The model, its loss, and the function that compiles that.
Peer = tuple[Any, ...]
# The peer's figure for the memory of each of its modes. A captured step replays the compiled one's buffers.
MEMORY = {"eager": "eager_gib", "compile": "compile_gib", "compile+graph": "compile_gib"}


def _as_peer(workload: workloads.Workload) -> Peer:
    def loss() -> torch.Tensor:
        return workload.loss_fn(workload.model, workload.batch)

    return workload.model, loss, lambda mode: torch.compile(loss, mode=mode)


def _language_model(describe: Callable[..., workloads.LanguageModel], script: Any, **sizes: int) -> Any:
    kind, shape, lora, config = describe(**sizes)
    return script.hf_workload(kind, *shape, lora=lora, **config)


def _quip(script: Any, dense: bool, layers: int = 32, width: int = 4096, length: int = 4096, **others: int) -> Any:
    intermediate = others.pop("intermediate", width * 43 // 16)
    if others:
        raise ValueError(f"the QuIP# peer cannot change its {min(others)}")
    return script.quip(dense, layers=layers, d=width, ff=intermediate, seq=length)


def _resnet18(_script: Any, **sizes: int) -> Peer:
    """Channels-last from the input on, with the convolutions that cuDNN times as fastest."""
    torch.backends.cudnn.benchmark = True
    workload = classifiers.resnet18(**sizes)
    workload.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    images, labels = workload.batch
    return _as_peer(workload._replace(batch=(images.contiguous(memory_format=torch.channels_last), labels)))


def _unmasked_attention(
    _module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: object, **options: Any
) -> tuple[torch.Tensor, None]:
    """While it is traced, transformers would build a mask even for a batch without padding."""
    mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=options["dropout"], scale=options["scaling"])
    return mixed.transpose(1, 2).contiguous(), None


def _bert_base(_script: Any, **sizes: int) -> Peer:
    from transformers import AttentionInterface

    AttentionInterface.register("unmasked", _unmasked_attention)
    workload = classifiers.bert_base(**sizes)
    model: Any = workload.model
    model.set_attn_implementation("unmasked")
    return _as_peer(workload)


_BUILDERS: dict[str, Callable[..., Peer]] = {
    "mlp": lambda _script, **sizes: _as_peer(workloads.mlp(**sizes)),
    "smol-135m": functools.partial(_language_model, workloads.describe_smol_135m),
    "gpt2-124m": functools.partial(_language_model, workloads.describe_gpt2_124m),
    "lora-1b": functools.partial(_language_model, workloads.describe_lora_1b),
    "quip-7b": functools.partial(_quip, dense=False),
    "quip-7b-dense": functools.partial(_quip, dense=True),
    "resnet18": _resnet18,
    "bert-base": _bert_base,
}


def measure_peer(path: Path, case: Case, wait_for_turn: Callable[[], None]) -> Row:
    sys.dont_write_bytecode = True
    sys.path.append(str(path.resolve().parent))
    script = importlib.import_module(path.stem)
    build = script.WORKLOADS.get(str(case)) or functools.partial(_BUILDERS[case.workload], script, **dict(case.sizes))
    # Once the model is built, and after the first compiled step.
    outside: list[int] = []

    def build_and_measure() -> Any:
        peer = build()
        outside.append(bytes_outside_pytorch())
        return peer

    def measure_and_wait() -> None:
        outside.append(bytes_outside_pytorch())
        wait_for_turn()

    script.WORKLOADS[str(case)] = build_and_measure
    figures: Row = {"autotune": False}
    script.measure(str(case), figures, measure_and_wait)
    mode = min(MEMORY, key=lambda mode: figures[f"{mode}_ms"])
    return {
        "peer_ms": figures[f"{mode}_ms"],
        "peer_mode": mode,
        "peer_gib": figures[MEMORY[mode]],
        "peer_code_gib": round((outside[1] - outside[0]) / 2**30, 3),
        "peer_kernels": figures["kernels"],
        "peer_library_ms": figures["library_ms"],
        "peer_first_step_s": figures["compile_s"],
        "eager_ms": figures["eager_ms"],
        "eager_gib": figures["eager_gib"],
    }
