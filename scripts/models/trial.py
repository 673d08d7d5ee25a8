"""Builds one model of transformers at a tiny size, compiles it, and compares its gradients with PyTorch's."""

import dataclasses
import traceback
from typing import Any

import torch
import transformers
from tiny_batches import Batch, image_batches, loss_fn, text_batch
from tiny_configs import tiny_config
from transformers.models.auto import modeling_auto

import quipc

TEXT, IMAGES = "text", "images"
VERIFIED, REFUSED, WRONG, CRASHED, NOT_BUILT = "verified", "refused", "wrong", "crashed", "not built"
_MOST_PARAMETERS = 30_000_000
_NOISE = 0.05


@dataclasses.dataclass(frozen=True)
class Verdict:
    outcome: str
    reason: str = ""
    details: str = ""


def list_models() -> list[str]:
    """Such as text/llama and images/llava."""
    return [
        *(f"{TEXT}/{name}" for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        *(f"{IMAGES}/{name}" for name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    ]


def build(name: str) -> tuple[Any, list[Batch]]:
    kind, model_type = name.split("/")
    auto = transformers.AutoModelForCausalLM if kind == TEXT else transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    with torch.device("meta"):
        count = auto.from_config(tiny_config(model_type)).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    model = auto.from_config(tiny_config(model_type), dtype=torch.float32).train()
    with torch.no_grad():  # a weight that starts at zero would hide all that comes before it
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) if parameter.is_floating_point() else 0, alpha=_NOISE)
    return model, [text_batch(0), text_batch(1)] if kind == TEXT else image_batches(model)


def _has_unused_weights(model: Any, batch: Batch) -> bool:
    """Raises if PyTorch itself cannot train the model."""
    loss = loss_fn(model, batch)
    gradients = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True)
    if not all(value is None or value.isfinite().all() for value in (loss, *gradients)):
        raise ValueError("its loss or a gradient is not finite")
    return any(gradient is None or not gradient.any() for gradient in gradients)


def _verdict(outcome: str, error: Exception) -> Verdict:
    return Verdict(outcome, str(error).strip() or type(error).__name__, "".join(traceback.format_exception(error)))


def try_model(name: str, device: str, precision: str | None = None) -> Verdict:
    """The batch that is verified is not the example, so nothing of the example's values may have been compiled in."""
    try:
        model, (example, other) = build(name)
        has_unused = _has_unused_weights(model, example)
    except Exception as error:  # transformers may raise anything
        return _verdict(NOT_BUILT, error)
    try:
        optimizer = torch.optim.SGD(model.parameters())
        options = {"devices": [device], "precision": precision, "allow_unused": has_unused}
        quipc.compile(model, loss_fn, example, optimizer, **options).verify(other)  # type: ignore[arg-type]
    except quipc.VerificationError as error:
        return _verdict(WRONG, error)
    except quipc.CompileError as error:
        return _verdict(CRASHED if "the compiler ended with status" in str(error) else REFUSED, error)
    except Exception as error:
        return _verdict(CRASHED, error)
    return Verdict(VERIFIED)
