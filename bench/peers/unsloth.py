"""Unsloth's LoRA and QLoRA: its fastest setting, which keeps all activations, and its default checkpointing."""

import functools
import importlib

import torch

from peers.base import CompileOptions, Peer, Preparation, Tuned
from workloads.decoders import ATTENTION_ONLY, LORA_RANK
from workloads.stored import Stored

_TARGETS = [*ATTENTION_ONLY, "gate_proj", "up_proj", "down_proj"]
_OFFLINE = {"UNSLOTH_DISABLE_STATISTICS": "1", "UNSLOTH_AUTO_INSTALL": "0", "HF_HUB_OFFLINE": "1"}


def _tune(description: Stored, _options: CompileOptions, *, checkpointing: str | bool) -> Tuned:
    loader, batch = importlib.import_module("unsloth").FastLanguageModel, description.example()
    with torch.device("cpu"):  # it places its tensors itself
        model, _ = loader.from_pretrained(
            str(description.folder),
            max_seq_length=description.length,
            dtype=torch.bfloat16,
            load_in_4bit=description.quantize == "nf4",
        )
        model = loader.get_peft_model(
            model, r=LORA_RANK, target_modules=_TARGETS, use_gradient_checkpointing=checkpointing
        )
    return Tuned(model.train(), {"eager": lambda: model(**batch).loss}, forces_cudnn=False)


KEEPING, CHECKPOINTING = (
    Peer(
        functools.partial(_tune, checkpointing=setting),
        Preparation.IMPORTS,
        needs_gpu=True,
        captures=False,
        first_import="unsloth",
        environment=_OFFLINE,
    )
    for setting in (False, "unsloth")
)
