"""Loads what is to be trained, and gives its loss and its optimizer."""

import hashlib
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional as F

from quipc._command.optimizers import make_optimizers
from quipc._command.settings import Settings
from quipc._data.layouts import IGNORED
from quipc._errors import Error, explained
from quipc._models import adapters
from quipc._models.load import load_as, load_model
from quipc._quant.encoded_linear import EncodedLinear
from quipc._quant.experts import QuantizedExperts
from quipc._support import private

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
# The recipe trains SU and SV at 1e-4, and the norms and the head at 1e-5.
_QUIP_SCALE_RATE = 10
# What may differ between two copies of one model.
_INCIDENTAL_CONFIG = (private.NAME_OR_PATH_KEY, "transformers_version", "dtype", "quantization_config")
_FINGERPRINT_ELEMENTS = 64

Tensors = dict[str, torch.Tensor]


def anchored(name: str) -> str:
    """An adapter records its base model's name, which must hold in any working folder."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if folder.is_dir() else name


def load_tokenizer(settings: Settings) -> Any:
    """None if there is none. A QuIP# checkpoint leaves its tokenizer to the model that it was made from."""
    for name in map(
        anchored, filter(None, [settings.tokenizer] if settings.tokenizer else [settings.model, settings.teacher])
    ):
        with explained(f"load the tokenizer of {name}"):
            files = (transformers.utils.cached_file(name, f, **private.NONE_IF_MISSING) for f in _TOKENIZER_FILES)
            if not any(files):  # transformers would make an empty tokenizer
                continue
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not tokenizer.is_fast:
            raise Error(f"the tokenizer of {name} does not tell where its tokens lie: it needs a tokenizer.json")
        if settings.chat_template:
            with explained(f"read {settings.chat_template}"):
                tokenizer.chat_template = settings.chat_template.read_text("utf-8-sig")
        return tokenizer
    if settings.tokenizer or settings.chat_template:
        raise Error(f"{settings.tokenizer or settings.model} has no tokenizer")
    return None


def _is_quip(config: Any) -> bool:
    return bool(getattr(config, "quip_params", None))


def read_config(settings: Settings) -> Any:
    """Refuses a method that does not suit the model, before any weight is read."""
    config = load_model(anchored(settings.model), device="meta").config
    if settings.teacher and not _is_quip(config):
        raise Error(f"--teacher is for a QuIP# checkpoint, and the config.json of {settings.model} has no quip_params")
    if settings.lora and _is_quip(config):
        raise Error("a QuIP# checkpoint trains its own scales, norms and head: leave out --lora")
    if getattr(config, "quantization_config", None) and not settings.lora:
        raise Error(f"{settings.model} is quantized, so its weights cannot be trained: pass --lora")
    if settings.teacher:
        sizes = [load_model(settings.teacher, device="meta").config.get_text_config().vocab_size, config.vocab_size]
        if sizes[0] != sizes[1]:
            raise Error(f"the teacher has {sizes[0]} tokens, but the model has {sizes[1]}")
    return config


def listed(tokens: int | list[int] | None) -> list[int]:
    return [] if tokens is None else [tokens] if isinstance(tokens, int) else list(tokens)


def read_stops(settings: Settings, config: Any) -> list[int]:
    """The tokens at which the model's generation ends."""
    try:
        generation = transformers.GenerationConfig.from_pretrained(anchored(settings.model))
    except OSError:  # there is no such file
        generation = transformers.GenerationConfig.from_model_config(config)
    return [token for token in listed(generation.eos_token_id) if 0 <= token < config.get_text_config().vocab_size]


def describe_config(config: Any) -> dict[str, Any]:
    settings = json.loads(config.to_json_string(use_diff=False))
    return {name: value for name, value in settings.items() if name not in _INCIDENTAL_CONFIG}


def _logits(model: nn.Module, batch: Tensors) -> torch.Tensor:
    inputs = {name: tensor for name, tensor in batch.items() if name != "targets"}
    logits: torch.Tensor = model(**inputs, use_cache=False).logits
    return logits.flatten(0, 1).float()


def _next_token_loss(model: nn.Module, batch: Tensors) -> torch.Tensor:
    return F.cross_entropy(_logits(model, batch), batch["targets"].flatten(), ignore_index=IGNORED)


def _distillation_loss(pair: nn.ModuleDict, batch: Tensors) -> torch.Tensor:
    """Cross-entropy against the teacher's whole distribution, wherever a label follows."""
    with torch.no_grad():
        probabilities = _logits(pair["teacher"], batch).softmax(-1)
    losses = F.cross_entropy(_logits(pair["student"], batch), probabilities, reduction="none")
    counts = (batch["targets"].flatten() != IGNORED).float()
    return (losses * counts).sum() / counts.sum()


def _fingerprint(*models: nn.Module) -> str:
    """Of the start of each weight, in a type that they all can be loaded in."""
    digest = hashlib.sha256()
    for parameter in (parameter for model in models for parameter in model.parameters()):
        if parameter.is_floating_point() and not parameter.is_meta:
            start = parameter.detach().flatten()[:_FINGERPRINT_ELEMENTS]
            digest.update(start.bfloat16().view(torch.uint8).cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _count_dense_elements(model: nn.Module) -> int:
    layers = list(model.modules())
    stacks = (stack for layer in layers if isinstance(layer, QuantizedExperts) for stack in layer.encodings.values())
    quantized = (layer.weight for layer in layers if isinstance(layer, EncodedLinear))
    weights: list[Any] = [*model.parameters(), *quantized, *stacks]
    return sum(math.prod(weight.shape) for weight in weights)


def _with_teacher(
    settings: Settings, model: nn.Module, device: torch.device, precision: str
) -> tuple[nn.Module, Callable[[Any, Tensors], torch.Tensor]]:
    """What the loss takes, and the loss."""
    if not settings.teacher:
        return model, _next_token_loss
    teacher = load_model(settings.teacher, device=device, dtype=DTYPES[precision]).requires_grad_(False)
    return nn.ModuleDict({"student": model, "teacher": teacher}), _distillation_loss


def load_trained(
    settings: Settings, folder: Path, device: torch.device, precision: str
) -> tuple[nn.Module, Callable[[Any, Tensors], torch.Tensor]]:
    return _with_teacher(settings, load_model(folder, device=device), device, precision)


class Learner:
    """A model in train mode. `root` is what the loss takes: the model, with its teacher if it has one."""

    def __init__(self, settings: Settings, config: Any, device: torch.device, precision: str, version: int) -> None:
        """`version` is that of the record with which the run began."""
        self._settings = settings
        self.is_quip = _is_quip(config)
        # Weights that train are kept and saved whole, as 16 bits would round small updates away.
        default = None if self.is_quip else DTYPES[precision] if settings.lora else torch.float32
        dtype = DTYPES[settings.dtype] if settings.dtype else default
        self.model = load_as(
            anchored(settings.model), device=device, dtype=dtype, quantize=settings.quantize, with_experts=version > 1
        )
        self.root, self.loss_fn = _with_teacher(settings, self.model, device, precision)
        self.fingerprint = _fingerprint(*self.language_models)
        self.dense_elements = _count_dense_elements(self.model)
        if settings.lora:
            targets = settings.lora_targets or (
                adapters.ALL_LINEAR if version == 1 else adapters.default_targets(anchored(settings.model))
            )
            torch.manual_seed(settings.seed)
            if (unknown := adapters.first_unknown(self.model, settings.lora_targets or ())) is not None:
                raise Error(f"--lora-targets names {unknown!r}, but the model has no such module")
            self.root = self.model = adapters.with_lora(
                self.model, targets, settings.lora, settings.lora_alpha, settings.lora_dropout, with_experts=version > 1
            )
        self.model.train()
        self.trainable: Tensors = {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    @property
    def language_models(self) -> list[Any]:
        return list(self.root.children()) if self._settings.teacher else [self.model]

    def make_optimizers(self) -> list[torch.optim.Optimizer]:
        groups: dict[tuple[float, bool], list[torch.Tensor]] = {}
        for name, parameter in self.trainable.items():
            rate = _QUIP_SCALE_RATE if self.is_quip and name.endswith((".SU", ".SV")) else 1
            groups.setdefault((rate, parameter.dim() > 1), []).append(parameter)
        lr, decay = self._settings.lr, self._settings.weight_decay
        listed_groups = [
            {"params": parameters, "lr": lr * rate, "weight_decay": decay * is_matrix}
            for (rate, is_matrix), parameters in sorted(groups.items())
        ]
        return make_optimizers(self._settings.optimizer, listed_groups, self.model)
