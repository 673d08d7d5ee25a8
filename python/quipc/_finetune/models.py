"""Loads what is to be trained, and gives its loss, its optimizer and its saved form."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional as F

from quipc._errors import Error
from quipc._finetune.documents import IGNORED
from quipc._finetune.settings import Settings
from quipc._load import load_model

ADAPTER_FOLDER = "adapter"

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
# The recipe trains SU and SV at 1e-4, and the norms and the head at 1e-5.
_QUIP_SCALE_RATE = 10
# What may differ between two copies of one model.
_INCIDENTAL_CONFIG = ("_name_or_path", "transformers_version", "dtype", "quantization_config")
_FINGERPRINT_ELEMENTS = 64

Tensors = dict[str, torch.Tensor]


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """transformers, PEFT, tokenizers and safetensors share no base class of errors."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"cannot {action}: {error}") from error


def _anchored(name: str) -> str:
    """An adapter records its base model's name, which must hold in any working folder."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if folder.is_dir() else name


def load_tokenizer(settings: Settings) -> Any:
    """None if there is none. A QuIP# checkpoint leaves its tokenizer to the model that it was made from."""
    for name in map(
        _anchored, filter(None, [settings.tokenizer] if settings.tokenizer else [settings.model, settings.teacher])
    ):
        with explained(f"load the tokenizer of {name}"):
            files = (
                transformers.utils.cached_file(name, f, _raise_exceptions_for_missing_entries=False)
                for f in _TOKENIZER_FILES
            )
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
    config = load_model(_anchored(settings.model), device="meta").config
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


def _with_lora(model: Any, settings: Settings) -> Any:
    import peft

    assert settings.lora
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora,
        lora_alpha=settings.lora_alpha or 2 * settings.lora,
        lora_dropout=settings.lora_dropout or 0.0,
        target_modules=settings.lora_targets or "all-linear",
        fan_in_fan_out=any(isinstance(module, transformers.Conv1D) for module in model.modules()),
    )
    # PEFT is content if any one of them matches.
    for target in settings.lora_targets or ():
        if not any(f".{name}".endswith(f".{target}") for name, _ in model.named_modules()):
            raise Error(f"--lora-targets names {target!r}, but the model has no such module")
    with explained("add the adapter"):
        return peft.get_peft_model(model, config)


def _see_earlier_documents(model: Any) -> bool:
    """Changes the first of two documents, and compares the effect on the second with that of having no boundary."""
    ids = torch.arange(16, device=model.device)[None] % model.config.get_text_config().vocab_size
    changed = torch.cat([ids[:, :8].flip(1), ids[:, 8:]], 1)

    def effect(positions: torch.Tensor) -> float:
        first, second = (_logits(model, {"input_ids": x, "position_ids": positions})[8:] for x in (ids, changed))
        return float((first - second).abs().max())

    positions = torch.arange(16, device=model.device)[None]
    with torch.no_grad(), explained("pass position_ids to the model, which --pack needs"):
        # Not zero, as a mixture of experts rounds otherwise when its routing changes.
        return not effect(positions % 8) < 1e-3 * effect(positions)


def _fingerprint(*models: nn.Module) -> str:
    """Of the start of each weight, in a type that they all can be loaded in."""
    digest = hashlib.sha256()
    for parameter in (parameter for model in models for parameter in model.parameters()):
        if parameter.is_floating_point() and not parameter.is_meta:
            start = parameter.detach().flatten()[:_FINGERPRINT_ELEMENTS]
            digest.update(start.bfloat16().view(torch.uint8).cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


class Learner:
    """A model in train mode. `root` is what the loss takes: the model, with its teacher if it has one."""

    def __init__(self, settings: Settings, config: Any, device: torch.device, precision: str) -> None:
        self._settings = settings
        self._is_quip = _is_quip(config)
        # Weights that train are kept and saved whole, as 16 bits would round small updates away.
        default = None if self._is_quip else _DTYPES[precision] if settings.lora else torch.float32
        dtype = _DTYPES[settings.dtype] if settings.dtype else default
        self.model = load_model(_anchored(settings.model), device=device, dtype=dtype, quantize=settings.quantize)
        loaded = {"student": self.model}
        if settings.teacher:
            loaded["teacher"] = load_model(settings.teacher, device=device, dtype=_DTYPES[precision])
            loaded["teacher"].requires_grad_(False)
        self.fingerprint = _fingerprint(*loaded.values())
        if settings.pack and not settings.dry_run and any(map(_see_earlier_documents, loaded.values())):
            raise Error(
                f"documents in one row would see each other in this {config.model_type} model: leave out --pack"
            )
        if settings.lora:
            torch.manual_seed(settings.seed)
            self.model = _with_lora(self.model, settings)
        self.model.train()
        self.root: nn.Module = nn.ModuleDict(loaded) if settings.teacher else self.model
        self.loss_fn = _distillation_loss if settings.teacher else _next_token_loss
        self.trainable: Tensors = {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def make_optimizer(self) -> torch.optim.Optimizer:
        groups: dict[tuple[float, bool], list[torch.Tensor]] = {}
        for name, parameter in self.trainable.items():
            rate = _QUIP_SCALE_RATE if self._is_quip and name.endswith((".SU", ".SV")) else 1
            groups.setdefault((rate, parameter.dim() > 1), []).append(parameter)
        lr, decay = self._settings.lr, self._settings.weight_decay
        return torch.optim.AdamW(
            [
                {"params": parameters, "lr": lr * rate, "weight_decay": decay * is_matrix}
                for (rate, is_matrix), parameters in sorted(groups.items())
            ]
        )

    def save(self, folder: Path) -> None:
        """Merging ends the model's training."""
        model = self.model
        if self._settings.merge:
            model.save_pretrained(folder / ADAPTER_FOLDER)
            model = model.merge_and_unload()
            if getattr(model.config, "quantization_config", None):
                model.dequantize()
        model.save_pretrained(folder)
