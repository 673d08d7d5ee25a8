"""Loads what is to be trained, and gives its loss and its optimizer."""

import copy
import functools
import hashlib
import json
import math
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from quipc._command import losses
from quipc._command.losses import Tensors
from quipc._command.optimizers import make_optimizers
from quipc._command.record import VERSION
from quipc._command.settings import Settings
from quipc._errors import Error, explained
from quipc._models import adapters, towers
from quipc._models.load import load_as, load_model
from quipc._models.stored_adapter import count_tokens, needs_tower, with_stored_adapter
from quipc._models.vocabulary import add_tokens, grow_vocabulary
from quipc._quant.encoded_linear import EncodedLinear
from quipc._quant.experts import QuantizedExperts
from quipc._support import private
from quipc._tracing.trace import LossFunction

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8": torch.bfloat16}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
# The recipe trains SU and SV at 1e-4, and the norms and the head at 1e-5.
_QUIP_SCALE_RATE = 10
# What may differ between two copies of one model.
_INCIDENTAL_CONFIG = (private.NAME_OR_PATH_KEY, "transformers_version", "dtype", "quantization_config")
_FINGERPRINT_ELEMENTS = 64


def anchored(name: str) -> str:
    """An adapter records its base model's name, which must hold in any working folder."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if folder.is_dir() else name


def load_tokenizer(settings: Settings) -> Any:
    """None if there is none. A QuIP# checkpoint leaves its tokenizer to the model that it was made from."""
    names = [settings.tokenizer] if settings.tokenizer else [settings.adapter, settings.model, settings.teacher]
    for name in map(anchored, filter(None, names)):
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
    flags = {"--lora": settings.lora, "--adapter": settings.adapter, "--new-tokens": settings.new_tokens}
    for flag in (flag for flag, value in flags.items() if value and _is_quip(config)):
        raise Error(f"a QuIP# checkpoint trains its own scales, norms and head: leave out {flag}")
    if getattr(config, "quantization_config", None) and not settings.has_adapter:
        raise Error(f"{settings.model} is quantized, so its weights cannot be trained: pass --lora")
    if settings.teacher:
        sizes = [load_model(settings.teacher, device="meta").config.get_text_config().vocab_size, config.vocab_size]
        if sizes[0] != sizes[1]:
            raise Error(f"the teacher has {sizes[0]} tokens, but the model has {sizes[1]}")
    return config


def extend_vocabulary(settings: Settings, config: Any, tokenizer: Any) -> list[int]:
    """Adds the new tokens, and returns their ids. The configuration gets room for them, or for the adapter's."""
    text, ids = config.get_text_config(), []
    if settings.new_tokens:
        if tokenizer is None:
            raise Error("--new-tokens needs a tokenizer, and the model has none. Name one with --tokenizer")
        ids = add_tokens(tokenizer, settings.new_tokens)
        # PEFT gives the model as many rows as the tokenizer has tokens, with random values where the adapter has none.
        ids = sorted({*ids, *range(text.vocab_size, len(tokenizer))})
        text.vocab_size = max(text.vocab_size, len(tokenizer))
    elif settings.adapter:
        text.vocab_size = max(text.vocab_size, count_tokens(anchored(settings.adapter)))
    return ids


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


def _fingerprint(parameters: Iterable[torch.Tensor]) -> str:
    """Of the start of each weight, in a type that they all can be loaded in."""
    digest = hashlib.sha256()
    for parameter in parameters:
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


def _frozen_copy(model: nn.Module, *, will_train: Collection[torch.Tensor]) -> nn.Module:
    """It shares all other weights with the model."""
    changing = set(map(id, will_train))
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers()) if id(tensor) not in changing}
    return copy.deepcopy(model, shared).requires_grad_(False).eval()


def _load_base(
    settings: Settings, config: Any, device: torch.device, precision: str, version: int, *, with_tower: bool = False
) -> Any:
    """`config` has the number of tokens that the model is to have."""
    # Weights that train are kept and saved whole, as 16 bits would round small updates away.
    default = None if _is_quip(config) else DTYPES[precision] if settings.has_adapter else torch.float32
    dtype = DTYPES[settings.dtype] if settings.dtype else default
    model = load_as(
        anchored(settings.model),
        device=device,
        dtype=dtype,
        quantize=settings.quantize,
        with_experts=version > 1,
        with_tower=with_tower,
    )
    if device.type == "meta":  # which reads only the model's configuration
        model.generation_config.eos_token_id = read_stops(settings, config)
    grow_vocabulary(model, config.get_text_config().vocab_size)
    return with_stored_adapter(model, anchored(settings.adapter)) if settings.adapter else model


def _with_teacher(
    settings: Settings, model: nn.Module, reference: nn.Module | None, device: torch.device, precision: str
) -> tuple[nn.Module, LossFunction]:
    """What the loss takes, and the loss."""
    if reference is not None:
        assert settings.dpo_beta
        loss_fn = functools.partial(losses.preference_loss, settings.dpo_beta)
        return nn.ModuleDict({"student": model, "teacher": reference}), loss_fn
    if not settings.teacher:
        return model, losses.next_token_loss
    teacher = load_model(settings.teacher, device=device, dtype=DTYPES[precision]).requires_grad_(False)
    return nn.ModuleDict({"student": model, "teacher": teacher}), losses.distillation_loss


def load_trained(
    settings: Settings, folder: Path, device: torch.device, precision: str, *, with_tower: bool
) -> tuple[nn.Module, LossFunction]:
    model = load_as(folder, device=device, dtype=None, quantize=None, with_tower=with_tower)
    reference = _load_base(settings, model.config, device, precision, VERSION).eval() if settings.dpo else None
    return _with_teacher(settings, model, reference, device, precision)


class Learner:
    """`root` is what the loss takes: the model, with its teacher or its reference if it has one."""

    def __init__(
        self,
        settings: Settings,
        config: Any,
        device: torch.device,
        precision: str,
        version: int,
        new_tokens: Sequence[int] = (),
        *,
        has_images: bool = False,
    ) -> None:
        """`version` is that of the record with which the run began."""
        self._settings = settings
        self.is_quip = _is_quip(config)
        self._with_tower = has_images or bool(settings.adapter and needs_tower(anchored(settings.adapter)))
        self.model = _load_base(settings, config, device, precision, version, with_tower=self._with_tower)
        reference = None
        if settings.dpo:
            trainable = [] if settings.lora else [weight for weight in self.model.parameters() if weight.requires_grad]
            reference = _frozen_copy(self.model, will_train=trainable)
        self.dense_elements, digested = _count_dense_elements(self.model), list(self.model.parameters())
        if settings.lora:
            self.model = self._add_adapter(version, new_tokens)
        self.root, self.loss_fn = _with_teacher(settings, self.model, reference, device, precision)
        self.fingerprint = _fingerprint(self.root.parameters() if settings.teacher else digested)
        # Dropout would be taken for a difference from the reference. Only an adapter's own is asked for.
        self.model.train(not settings.dpo)
        for name, module in self.model.named_modules():
            if name.endswith(".lora_dropout"):
                module.train()
        if has_images:
            self._prepare_tower()
        elif towers.has_tower(self.model) and not settings.allow_unused:
            towers.freeze_all_but_language(self.model)
        self.trainable: Tensors = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        if not self.trainable:
            advice = ": pass --train-tower" if has_images else ", and the data has no images"
            raise Error(f"the adapter is only on layers for images{advice}")

    def _prepare_tower(self) -> None:
        tower = towers.tower_of(self.model)
        if not self._settings.train_tower:
            tower.requires_grad_(False).eval()
        elif not any(parameter.requires_grad for parameter in tower.parameters()):
            raise Error("--train-tower has nothing to train: the adapter is on none of the tower's layers")
        elif any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in tower.modules()):
            raise Error("--train-tower cannot train batch norms, whose statistics would count the padding")

    def _add_adapter(self, version: int, new_tokens: Sequence[int]) -> Any:
        settings = self._settings
        assert settings.lora
        targets = settings.lora_targets or (
            adapters.ALL_LINEAR
            if version == 1
            else adapters.default_targets(
                anchored(settings.model), with_tower=self._with_tower, adapts_tower=settings.train_tower
            )
        )
        torch.manual_seed(settings.seed)
        if (unknown := adapters.first_unknown(self.model, settings.lora_targets or ())) is not None:
            raise Error(f"--lora-targets names {unknown!r}, but the model has no such module")
        return adapters.with_lora(
            *(self.model, targets, settings.lora, settings.lora_alpha, settings.lora_dropout),
            with_experts=version > 1,
            with_magnitudes=settings.dora,
            tokens=new_tokens,
        )

    @property
    def language_models(self) -> list[Any]:
        return [self.model] if self.root is self.model else list(self.root.children())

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
