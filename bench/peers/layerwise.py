"""Peers of large language models: `torch.compile` layer by layer, the same in torchao's FP8, and Liger's kernels."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.nn import functional as F

from peers import attention
from peers.base import CompileOptions, Peer, Preparation, Tuned
from workloads.base import Workload
from workloads.decoders import Decoder, next_token_loss

_LARGEST_CUDNN_HEAD = 128


def _build(description: Decoder, flex_kernel: attention.MaskedKernel) -> Workload:
    config, on_gpu = description.config(), torch.get_default_device().type == "cuda"
    if on_gpu and "linear_attention" in (getattr(config, "layer_types", None) or ()):
        importlib.import_module("fla.ops.gated_delta_rule")  # without it, transformers takes a path ten times slower
    window, kernel = getattr(config, "sliding_window", None), flex_kernel if on_gpu else attention.dense_kernel
    return description.build(attention.register(attention.fastest_causal(description.example(), window, kernel)))


def _grouped_product(rows: torch.Tensor, weights: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    kind = rows.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weights.dtype
    return F.grouped_mm(rows.to(dtype), weights.to(dtype), offs=offs)


def _never() -> bool:
    """Dynamo cannot trace a mock."""
    return False


def _compiled(description: Decoder, options: CompileOptions, *, in_fp8: bool) -> Tuned:
    from transformers.integrations import hub_kernels, moe

    model, _, batch, _ = _build(description, attention.flex_kernel)
    base: Any = model.get_base_model() if description.lora else model
    body, head, cap = base.model, base.lm_head, getattr(base.config, "final_logit_softcapping", None)
    if in_fp8:
        importlib.import_module("torchao.float8").convert_to_float8_training(body)
    # transformers' own ignores autocast, and under torch.compile loops over experts whose weights are fp32.
    mock.patch.object(moe, "_grouped_mm", _grouped_product).start()
    # PyTorch 2.11 takes compiling for exporting, for which transformers leaves flash-linear-attention out.
    mock.patch.object(hub_kernels, "is_torchdynamo_exporting", _never).start()
    for layer in body.layers:
        layer.compile(**options)
    targets = F.pad(batch["labels"][:, 1:], (0, 1), value=-100) if description.has_own_loss else batch["targets"]

    def head_loss(hidden: torch.Tensor) -> torch.Tensor:
        logits = head(hidden).float()
        return next_token_loss(torch.tanh(logits / cap) * cap if cap else logits, targets)

    compiled_head_loss: Callable[[torch.Tensor], torch.Tensor] = torch.compile(head_loss, **options)

    def loss() -> torch.Tensor:
        outputs = body(input_ids=batch["input_ids"], position_ids=batch.get("position_ids"), use_cache=False)
        return compiled_head_loss(outputs.last_hidden_state)

    return Tuned(model, {"compile": loss}, description.shape.head_size <= _LARGEST_CUDNN_HEAD)


def _with_liger(description: Decoder, options: CompileOptions) -> Tuned:
    """Eager, with the head and the loss in Liger's fused kernel, which needs the model's own loss."""
    patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
    patches.MODEL_TYPE_TO_APPLY_LIGER_FN[description.family]()
    with_labels = dataclasses.replace(description, has_own_loss=True)
    model, loss_fn, batch, _ = _build(with_labels, torch.compile(attention.flex_kernel, **options))
    return Tuned(model, {"eager": lambda: loss_fn(model, batch)}, description.shape.head_size <= _LARGEST_CUDNN_HEAD)


COMPILED = Peer(functools.partial(_compiled, in_fp8=False), Preparation.REHEARSAL)
FP8 = Peer(functools.partial(_compiled, in_fp8=True), Preparation.REHEARSAL, needs_gpu=True)
LIGER = Peer(_with_liger, Preparation.REHEARSAL, needs_gpu=True)
