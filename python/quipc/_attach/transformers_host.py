"""Attaches to `transformers.Trainer`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from quipc._attach.compiled_loss import Arguments, CompiledLoss, Host, Padded
from quipc._attach.joining import Joining
from quipc._attach.options import Options, refuse_settings
from quipc._attach.rehearsal import Caller, postponing
from quipc._data.layouts import IGNORED
from quipc._errors import CompileError, Error
from quipc._models.towers import without_adapter
from quipc._plan import Plan
from quipc._support import private

_ACCELERATOR_METHODS = ("gather", "gather_for_metrics", "reduce", "pad_across_processes", "log", "print")
_OPAQUE_ATTENTIONS = ("flash", "flex", "paged", "/")
_TEXT_FILLS = {"input_ids": 0, "attention_mask": 0, "labels": IGNORED}


def _main_input_of(model: Any) -> str:
    return str(getattr(model, "main_input_name", "input_ids"))


def _is_stock_language_model(model: Any) -> bool:
    kind = type(without_adapter(model))
    return kind.__module__.startswith("transformers.") and kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


def fills_of_scorer(model: Any) -> dict[str, int]:
    """The padding of a decoder that scores the last token before any padding. Empty for any other model."""
    base = without_adapter(model)
    is_scorer = type(base).forward is GenericForSequenceClassification.forward
    token = base.config.get_text_config().pad_token_id if is_scorer else None
    return {} if token is None else {"input_ids": token, "attention_mask": 0}


def pad_right(inputs: dict[str, Any], fills: dict[str, int], options: Options, least: int = 0) -> int:
    """Replaces the tensors that `fills` names, and returns the positions that it has added."""
    length: int = inputs["input_ids"].shape[1]
    amount = options.round_up(max(length, least)) - length
    inputs |= {key: nn.functional.pad(inputs[key], (0, amount), value=fills[key]) for key in fills.keys() & inputs}
    return amount


class TransformersHost(Host):
    def __init__(self, trainer: Any, compute_loss: Callable[..., Any]) -> None:
        self.trainer, self.function = trainer, compute_loss
        self.model, self.device = trainer.model, trainer.args.device
        accelerator = trainer.accelerator
        self.precision = accelerator.mixed_precision if accelerator.native_amp else "fp32"
        # NEFTune divides its noise by the root of the length.
        self._sees_length = trainer.neftune_noise_alpha is not None
        # As the trainer counts them, by going through all parameters after each pass. None before the first.
        self.operations_per_token: int | None = None

    def call(self, arguments: Arguments) -> Any:
        others = dict(arguments)
        return self.function(self.model, others.pop("inputs"), **others)

    def progress(self) -> tuple[int, int]:
        return self.trainer.state.global_step, self.trainer.args.process_index

    def while_running(self) -> None:
        token = {_main_input_of(self.model): torch.empty(1)}
        self.operations_per_token = transformers.Trainer.floating_point_ops(self.trainer, token)

    @functools.cached_property
    def joining(self) -> Joining:
        return Joining([self.model] * _is_stock_language_model(self.model), self.precision, uses_own_loss=True)

    def pad(self, arguments: Arguments, options: Options) -> Padded:
        padded = self.pad_arguments(arguments, options)
        self.joining.note_batch(is_joined=padded.is_joined)
        return padded

    def pad_arguments(self, arguments: Arguments, options: Options) -> Padded:
        """The proof knows no padding but zeros, and no joined rows."""
        trainer, inputs = self.trainer, dict(arguments["inputs"])
        is_stock = getattr(self.function, "__func__", None) is transformers.Trainer.compute_loss
        if not is_stock or trainer.compute_loss_func or self._sees_length or inputs.keys() != _TEXT_FILLS.keys():
            return Padded(arguments)
        if fills := fills_of_scorer(self.model):
            pad_right(inputs, fills, options)
            return Padded(arguments | {"inputs": inputs})
        if trainer.label_smoother or arguments.get("return_outputs") or len({own.shape for own in inputs.values()}) > 1:
            return Padded(arguments)
        tokens = self.joining.count_tokens(inputs["attention_mask"], inputs["labels"] != IGNORED, options)
        if tokens is None:
            return Padded(arguments)
        pad_right(inputs, _TEXT_FILLS, options, tokens)
        return Padded(arguments | {"inputs": inputs}, is_joined=True)

    def make_caller(self, arguments: Arguments) -> Caller:
        return self.joining.caller

    def note_plan(self, plan: Plan) -> None:
        self.joining.note_plan(plan)

    def recover(self, error: CompileError) -> bool:
        return self.joining.recover(error)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        # accelerate has put autocast around the model's `forward` alone.
        with (
            torch.autocast(self.device.type, enabled=False),
            postponing(self.trainer, "log"),
            postponing(self.trainer.accelerator, *_ACCELERATOR_METHODS),
        ):
            yield

    def find_problems(self) -> dict[str, object]:
        trainer, args, accelerator = self.trainer, self.trainer.args, self.trainer.accelerator
        configs = [module.config for module in self.model.modules() if isinstance(module, transformers.PreTrainedModel)]
        attentions = {str(private.attention_implementation(config)) for config in configs}
        loops = [name for name in private.TRAINING_LOOPS if _is_overridden(trainer, name)]
        kind, parallelism = accelerator.distributed_type.value, accelerator.parallelism_config
        return {
            f"its own {' and '.join(loops)}": loops,
            "deepspeed": trainer.is_deepspeed_enabled,
            "fsdp": trainer.is_fsdp_enabled,
            f"the distributed type {kind}": kind not in ("NO", "MULTI_CPU", "MULTI_GPU", "DEEPSPEED", "FSDP"),
            "a parallelism_config beyond data parallelism": parallelism and parallelism.non_data_parallel_size > 1,
            f"{args.n_gpu} GPUs in one process (start one process for each with torchrun)": args.n_gpu > 1,
            "a device_map over several devices": len({*(getattr(self.model, "hf_device_map", None) or {}).values()})
            > 1,
            f"the device {self.device}": self.device.type not in ("cpu", "cuda"),
            f"the mixed precision {accelerator.mixed_precision}": accelerator.mixed_precision == "fp8",
            "torch_compile=True": args.torch_compile or accelerator.state.dynamo_plugin.backend.value != "NO",
            "use_liger_kernel=True": args.use_liger_kernel,
            "layers of bitsandbytes (load the model with quipc.load_model)": any(
                type(module).__module__.startswith("bitsandbytes.") for module in self.model.modules()
            ),
            "auto_find_batch_size=True (pass memory_budget instead)": args.auto_find_batch_size,
            'debug="underflow_overflow"': "underflow_overflow" in args.debug,
            "ddp_static_graph=True": args.ddp_static_graph,
            f'optim="{args.optim.value}", which updates during the backward pass': any(
                word in args.optim.value for word in ("lomo", "layerwise")
            ),
            **{
                f'attn_implementation="{name}" (use "sdpa", which quipc fuses)': True
                for name in attentions
                if any(word in name for word in _OPAQUE_ATTENTIONS)
            },
        }


def _is_overridden(trainer: Any, name: str) -> bool:
    return name in vars(trainer) or getattr(type(trainer), name, None) is not getattr(transformers.Trainer, name, None)


def _stop_checkpointing(model: Any) -> None:
    if hasattr(model, "is_activation_checkpointing"):  # from transformers 5.23 on
        if model.is_activation_checkpointing:
            model.activation_checkpointing_disable()
    elif getattr(model, "is_gradient_checkpointing", False):
        model.gradient_checkpointing_disable()


class _Attachment:
    """Has the methods that take the place of the trainer's own."""

    def __init__(self, trainer: Any, kind: type[TransformersHost], options: Options) -> None:
        self._trainer, self._kind, self._options = trainer, kind, options
        self._train, self._training_step = trainer.train, trainer.training_step
        self._compute_loss = trainer.compute_loss
        self._names = list(inspect.signature(trainer.compute_loss).parameters)[2:]
        self._loss: CompiledLoss | None = None
        self._floating_point_ops = trainer.floating_point_ops
        # Of the training step at hand. None outside one.
        self._compiled_calls: int | None = None
        self._host = self._checked_host()

    def _checked_host(self) -> TransformersHost:
        host = self._kind(self._trainer, self._compute_loss)
        refuse_settings(self._trainer, host.find_problems())
        return host

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._loss = None
        self._checked_host()
        try:
            return self._train(*args, **kwargs)
        finally:
            self._loss = None  # and with it the step's memory

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._loss is None:
            self._host = self._checked_host()
            self._loss = CompiledLoss(self._host, self._options)
            # The plan recomputes what its budget needs. TRL would switch this off and on, with new hooks each time.
            _stop_checkpointing(self._trainer.model)
        self._compiled_calls = 0
        try:
            loss = self._training_step(*args, **kwargs)
            if not self._compiled_calls:
                name = type(self._trainer).__name__
                raise Error(f"{name}.training_step does not call compute_loss, which is what quipc.attach compiles")
            return loss
        finally:
            self._compiled_calls = None

    def floating_point_ops(self, inputs: Any) -> Any:
        name, per_token = _main_input_of(self._host.model), self._host.operations_per_token
        if self._loss is None or not per_token or name not in inputs:
            return self._floating_point_ops(inputs)
        return per_token * inputs[name].numel()

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._loss is None or self._compiled_calls is None or not torch.is_grad_enabled():
            return self._compute_loss(model, inputs, *args, **kwargs)
        own = self._trainer.model
        if model is not own and not (isinstance(model, nn.parallel.DistributedDataParallel) and model.module is own):
            raise Error(f"compute_loss was given a {type(model).__name__} that is not the trainer's model")
        self._compiled_calls += 1
        return self._loss({"inputs": inputs, **dict(zip(self._names, args, strict=False)), **kwargs}, model)


def attach_to_transformers(trainer: Any, kind: type[TransformersHost], options: Options) -> None:
    attachment = _Attachment(trainer, kind, options)
    counts = ["floating_point_ops"] * (not _is_overridden(trainer, "floating_point_ops"))
    for name in ("train", "training_step", "compute_loss", *counts):
        # The trainer reads these methods' signatures.
        setattr(
            trainer,
            name,
            functools.update_wrapper(functools.partial(getattr(attachment, name)), getattr(trainer, name)),
        )
