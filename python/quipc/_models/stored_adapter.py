"""Loads a LoRA adapter that PEFT has saved, so that its training can go on."""

import warnings
from typing import Any

import safetensors.torch
import transformers

from quipc._errors import Error, explained
from quipc._models.adapters import widen_trainable

_WEIGHTS_FILE = "adapter_model.safetensors"
_NAMES_SHOWN = 3
# What transformers' language models call their input embedding.
_EMBEDDINGS = {"embed_tokens", "wte", "embed_in", "embeddings", "word_embeddings", "tok_embeddings"}


def _find_weights(source: str) -> str:
    return str(transformers.utils.cached_file(source, _WEIGHTS_FILE))


def _read_config(source: str) -> Any:
    import peft

    config = peft.PeftConfig.from_pretrained(source)
    if not isinstance(config, peft.LoraConfig) or config.task_type not in (None, "CAUSAL_LM"):
        raise Error(f"{source} is no LoRA adapter of a causal language model")
    config.inference_mode, config.task_type = False, "CAUSAL_LM"
    return config


def _read_shapes(source: str) -> dict[str, list[int]]:
    with safetensors.safe_open(_find_weights(source), "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def count_tokens(source: str) -> int:
    """The least that the model must have: the adapter may hold single rows of the embedding, or all of it."""
    with explained(f"load the adapter {source}"):
        indices, shapes = _read_config(source).trainable_token_indices or [], _read_shapes(source)
    rows = [index for own in (indices.values() if isinstance(indices, dict) else [indices]) for index in own]
    paths = {name: name.replace(".base_layer", "").split(".") for name in shapes}
    whole = [shapes[name][0] for name, path in paths.items() if path[-1] == "weight" and path[-2] in _EMBEDDINGS]
    return max([0, *whole, *(row + 1 for row in rows)])


def needs_tower(source: str) -> bool:
    """Whether its names are those of a language model that lies beside a tower."""
    with explained(f"load the adapter {source}"):
        return any(".language_model." in name for name in _read_shapes(source))


def _saved_names(adapted: Any, *, with_embeddings: bool) -> set[str]:
    import peft

    with warnings.catch_warnings(action="ignore"):
        return set(peft.get_peft_model_state_dict(adapted, save_embedding_layers=with_embeddings))


def has_embeddings(source: str, adapted: Any) -> bool:
    """Whether the adapter replaces its base's frozen embedding or head, as PEFT's do after a change of their size."""
    embeddings = _saved_names(adapted, with_embeddings=True) - _saved_names(adapted, with_embeddings=False)
    return not embeddings.isdisjoint(_read_shapes(source))


def with_stored_adapter(model: Any, source: str) -> Any:
    """On the meta device, the adapter gets no values either."""
    import peft

    with explained(f"load the adapter {source}"):
        config, is_planned = _read_config(source), model.device.type == "meta"
        config.base_model_name_or_path = None  # PEFT would warn that it has moved
        adapted = peft.get_peft_model(model, config)
        widen_trainable(adapted)
        if is_planned:
            return adapted
        outcome = peft.set_peft_model_state_dict(adapted, safetensors.torch.load_file(_find_weights(source)))
    # PEFT goes on with a warning, or with none.
    trainable = {name for name, parameter in adapted.named_parameters() if parameter.requires_grad}
    problems = {
        "it lacks": trainable.intersection(outcome.missing_keys),
        "the model has no place for": outcome.unexpected_keys,
    }
    for problem, names in problems.items():
        if names:
            shown = ", ".join(sorted(names)[:_NAMES_SHOWN])
            raise Error(f"the adapter {source} does not fit {model.name_or_path}: {problem} {shown}")
    return adapted
