"""Tells apart the parts of a model that sees images: the language model, the tower, and what joins them."""

from typing import Any

from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from quipc._errors import Error


def may_see_images(config: Any) -> bool:
    """Also for the configuration of a language model that was loaded without its tower."""
    return config.model_type.removesuffix("_text") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def without_adapter(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_tower(model: Any) -> bool:
    model = without_adapter(model)
    is_of_that_class = type(model).__name__ == MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model.config.model_type)
    return is_of_that_class and model.get_decoder() not in (model, model.base_model)


def tower_of(model: Any) -> nn.Module:
    model = without_adapter(model)
    tower: nn.Module = model.get_encoder(modality="image")
    if tower in (None, model, model.base_model):
        raise Error(f"this {model.config.model_type} model has no tower for images")
    return tower


def outside_language(model: Any) -> dict[str, nn.Module]:
    """The modules that text alone does not run through."""
    model = without_adapter(model)
    parts = filter(None, (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()))
    inside = {module for part in parts for module in part.modules()}
    return {name: module for name, module in model.named_modules() if module not in inside}


def image_layers(model: Any) -> list[str]:
    """The linear layers of the tower, and those that lead from it to the text."""
    modules = outside_language(model)
    return [name for name, module in modules.items() if isinstance(module, nn.Linear) and "audio" not in name]


def freeze_all_but_language(model: Any) -> None:
    for module in outside_language(model).values():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
