"""Adds LoRA adapters to a model, and merges them into a copy of it."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from quipc._errors import Error, explained
from quipc._experts.layer import is_experts, weight_names
from quipc._models.load import load_as
from quipc._models.towers import has_tower, image_layers
from quipc._models.vocabulary import grow_vocabulary
from quipc._quant.encoded_linear import EncodedLinear
from quipc._quant.experts import QuantizedExperts
from quipc._support import private

ALL_LINEAR = "all-linear"
_PROBE_TOKENS = 8


def _layers_in_use(model: Any, layers: dict[str, nn.Module]) -> set[str]:
    """Those that the model calls as plain linear layers on the way from text to logits.

    The others would waste an adapter: a tower for images, or a layer whose weight is read directly, as in Mamba.
    """
    probes: dict[str, torch.Tensor] = {}

    def follow(name: str, layer: nn.Module) -> None:
        def add_probe(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
            if not isinstance(output, torch.Tensor) or len(inputs) != 1:
                return output
            return output + probes.setdefault(name, output.new_zeros((), requires_grad=True))

        layer.register_forward_hook(add_probe)

    for name, layer in layers.items():
        follow(name, layer)
    with private.FakeTensorMode(allow_non_fake_inputs=True):
        ids = torch.zeros(1, _PROBE_TOKENS, dtype=torch.int64, device="meta")
        logits = model.requires_grad_(False)(input_ids=ids, use_cache=False).logits
    waiting, seen, reached = [logits.grad_fn], set(), set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            reached.add(id(getattr(node, "variable", None)))
            waiting += [following for following, _ in node.next_functions]
    return {name for name, probe in probes.items() if id(probe) in reached}


def _expert_weights(model: Any) -> list[str]:
    experts = {path: layer for path, layer in model.named_modules() if is_experts(layer)}
    return [f"{path}.{name}" for path, layer in experts.items() for name in weight_names(layer)]


def _names(target: str, paths: Iterable[str]) -> bool:
    return any(f".{path}".endswith(f".{target}") for path in paths)


def default_targets(source: str, *, with_tower: bool = False, adapts_tower: bool = False) -> list[str] | str:
    """The linear layers that an adapter can train, less the head, and the experts. It needs no weights."""
    model = load_as(source, device="meta", dtype=torch.bfloat16, quantize=None, with_tower=with_tower)
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | transformers.Conv1D) and layer is not model.get_output_embeddings()
    }
    names = set(layers)
    # A model that does not run without values cannot be compiled either, and the compiler says why.
    with contextlib.suppress(Exception):
        names = _layers_in_use(model, layers)
    names |= set(image_layers(model) if adapts_tower else ())
    names = {name for name in names if private.peft_adapts(model, name)}
    names |= set(_expert_weights(model))
    return ALL_LINEAR if names == set(layers) else sorted(names)


def first_unknown(model: Any, targets: Iterable[str]) -> str | None:
    """A target that names no module and no weight of experts. PEFT is content if any one of them does."""
    paths = [*dict(model.named_modules()), *_expert_weights(model)]
    return next((target for target in targets if not _names(target, paths)), None)


def _ends_of(model: Any) -> list[str]:
    """The embedding, and the head unless it is tied to that."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = [embedding] if head.weight is embedding.weight else [embedding, head]
    return [name for name, layer in model.named_modules() if layer in ends]


def widen_trainable(model: nn.Module) -> None:
    """PEFT does that for the low-rank matrices alone."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def with_lora(
    model: Any,
    targets: list[str] | str,
    rank: int,
    alpha: float | None = None,
    dropout: float | None = None,
    *,
    with_experts: bool = True,
    with_magnitudes: bool = False,
    tokens: Sequence[int] = (),
) -> Any:
    """Stored runs of format version 1 have no adapters on experts, whatever their targets name.

    The rows of the `tokens` in the embedding and the head train too.
    """
    import peft

    named = targets if with_experts and not isinstance(targets, str) else []
    weights = [path for path in _expert_weights(model) if any(_names(target, [path]) for target in named)]
    if weights:
        if dropout:
            raise Error("PEFT has no dropout for adapters on experts: leave out the dropout, or target other layers")
        if with_magnitudes:
            raise Error("PEFT has no DoRA for experts: leave out --dora, or name other layers in --lora-targets")
        # In full, or PEFT would take some of these names for the experts' too, and double their rank.
        modules = [path for path, _ in model.named_modules()]
        targets = [path for path in modules if any(_names(target, [path]) for target in named)]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha or 2 * rank,
        lora_dropout=dropout or 0.0,
        target_modules=targets,
        target_parameters=weights or None,
        use_dora=with_magnitudes,
        trainable_token_indices={name: list(tokens) for name in _ends_of(model)} if tokens else None,
        fan_in_fan_out=any(isinstance(module, transformers.Conv1D) for module in model.modules()),
    )
    with explained("add the adapter"):
        adapted = peft.get_peft_model(model, config)
    widen_trainable(adapted)
    if weights:  # PEFT has shortened them
        adapted.active_peft_config.target_modules = set(targets)
    return adapted


def _untie_if_adapted(model: Any, adapted: set[str]) -> None:
    """An update that is merged into the head must not reach the embedding, nor the other way round."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    names = {name for name, layer in model.named_modules() if layer is head or layer is embedding}
    if head is not None and head.weight is embedding.weight and names & adapted:
        head.weight = nn.Parameter(embedding.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def merge(trained: Any, source: str, adapter: Path, dtype: torch.dtype) -> Any:
    """The base is read anew, as the one that was trained on may be rounded. `trained` stays as it is."""
    import peft

    base = load_as(source, device="cpu", dtype=dtype, quantize=None, with_tower=has_tower(trained))
    layers = dict(trained.get_base_model().named_modules())
    if getattr(base.config, "quantization_config", None):
        base.dequantize()
    grow_vocabulary(base, trained.config.get_text_config().vocab_size)
    for name, layer in layers.items():
        if isinstance(layer, EncodedLinear):  # the adapter has learned to make up for these values
            values = layer.matrix().decode(dtype)
            weight = base.get_submodule(name.removesuffix(".base_layer")).weight
            weight.data.copy_(values.T if isinstance(layer, transformers.Conv1D) else values)
        elif isinstance(layer, QuantizedExperts):
            for own, stack in layer.encodings.items():
                weight = base.get_parameter(f"{name.replace('.base_layer', '')}.{own}")
                weight.data.copy_(stack.unstack(layer.matrix(own).decode(dtype)))
    _untie_if_adapted(base, {name for name, layer in layers.items() if hasattr(layer, "base_layer")})
    return peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu").merge_and_unload()
