"""Attaches to TRL's trainers. Their losses ignore padding, so these pad without a proof."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from quipc._attach.compiled_loss import Arguments, Context, Padded
from quipc._attach.fused_head import PlainHead
from quipc._attach.joining import Joining
from quipc._attach.options import Options
from quipc._attach.reference import Reference, sharing_log_probs
from quipc._attach.rehearsal import Caller
from quipc._attach.transformers_host import TransformersHost, fills_of_scorer, pad_right
from quipc._attach.unknown import Unknown
from quipc._data.layouts import IGNORED
from quipc._errors import CompileError
from quipc._plan import Plan
from quipc._state.recording import current_recording
from quipc._support import private

Inputs = dict[str, Any]

# For the kernels of FlashAttention and its like. They have other sizes or values in each batch.
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_IS_REFERENCE = "is_reference"


def _cutting(amount: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Of the fused head's outputs, all with two dimensions have one for the positions."""
    return lambda tensor: tensor[:, : tensor.shape[1] - amount] if tensor.dim() == 2 else tensor


class _TrlHost(TransformersHost):
    # The batch's tensors with a length, each with its padding; and its other keys.
    fills: dict[str, int] = {}  # noqa: RUF012
    other_keys: tuple[str, ...] = ()

    def __init__(self, trainer: Any, compute_loss: Callable[..., Any]) -> None:
        super().__init__(trainer, compute_loss)
        self._profiling = importlib.import_module("trl.extras.profiling")
        self._counters = {name: Unknown(f"trainer.{name}") for name in private.TRL_COUNTERS if name in vars(trainer)}
        methods = [compute_loss, *(getattr(trainer, name, compute_loss) for name in private.TRL_LOSS_METHODS)]
        self._is_stock = all(str(getattr(method, "__module__", "")).startswith("trl.") for method in methods)

    def hiding_counters(self) -> Context:
        return private.replacing(self.trainer, self._counters)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        untimed = private.replacing(self._profiling, {"profiling_context": lambda *_: contextlib.nullcontext()})
        with super().tracing(), private.with_trl_head(PlainHead), untimed:
            yield

    def find_problems(self) -> dict[str, object]:
        offloads = getattr(self.trainer.args, "activation_offloading", False)
        return super().find_problems() | {"activation_offloading=True (pass memory_budget instead)": offloads}

    def pad_arguments(self, arguments: Arguments, options: Options) -> Padded:
        inputs = dict(arguments["inputs"])
        inputs |= {key: Unknown(key) for key in _BOUNDARIES if key in inputs}
        is_known = self._is_stock and inputs.keys() <= {*self.fills, *self.other_keys}
        if not is_known or self._sees_length or not self.ignores_padding(inputs):
            return Padded(arguments | {"inputs": inputs})
        return self.pad_inputs(inputs, options)._replace(arguments=arguments | {"inputs": inputs})

    def ignores_padding(self, inputs: Inputs) -> bool:
        return True

    def pad_inputs(self, inputs: Inputs, options: Options) -> Padded:
        """In place."""
        return Padded(inputs, _cutting(pad_right(inputs, self.fills, options)))


class _JoiningHost(_TrlHost):
    """Its loss gives whole rows to the fused head, and reads nothing else of the model."""

    @functools.cached_property
    def joining(self) -> Joining:
        models = [model for model in (self.model, getattr(self.trainer, "ref_model", None)) if model is not None]
        return Joining([] if self.trainer.aux_loss_enabled else models, self.precision, uses_own_loss=False)

    def find_labelled(self, inputs: Inputs) -> torch.Tensor:
        raise NotImplementedError

    def pad_inputs(self, inputs: Inputs, options: Options) -> Padded:
        tokens = None
        if "attention_mask" in inputs and "position_ids" not in inputs:
            tokens = self.joining.count_tokens(inputs["attention_mask"], self.find_labelled(inputs), options)
        return Padded(inputs, _cutting(pad_right(inputs, self.fills, options, tokens or 0)), tokens is not None)


class _SftHost(_JoiningHost):
    fills = {"input_ids": 0, "attention_mask": 0, "labels": IGNORED, "position_ids": 0, "seq_idx": -1}  # noqa: RUF012
    other_keys = _BOUNDARIES

    def ignores_padding(self, inputs: Inputs) -> bool:
        trainer = self.trainer
        has_own_loss = trainer.compute_loss_func is not None or trainer.label_smoother is not None
        # Without a mask, padding would count in the experts' loads.
        return not has_own_loss and ("attention_mask" in inputs or not trainer.aux_loss_enabled)

    def find_labelled(self, inputs: Inputs) -> torch.Tensor:
        is_labelled: torch.Tensor = inputs["labels"] != IGNORED
        return is_labelled


class _DpoHost(_JoiningHost):
    fills = {"input_ids": 0, "attention_mask": 0, "completion_mask": 0}  # noqa: RUF012
    other_keys = ("ref_chosen_logps", "ref_rejected_logps")

    def __init__(self, trainer: Any, compute_loss: Callable[..., Any]) -> None:
        super().__init__(trainer, compute_loss)
        self._reference = Reference(trainer) if self._is_stock and not trainer.precompute_ref_logps else None

    def find_labelled(self, inputs: Inputs) -> torch.Tensor:
        is_labelled: torch.Tensor = inputs["completion_mask"] != 0
        return is_labelled

    def pad(self, arguments: Arguments, options: Options) -> Padded:
        added = {_IS_REFERENCE: self._reference.compare(arguments["inputs"])} if self._reference else {}
        return super().pad(arguments | added, options)

    def make_caller(self, arguments: Arguments) -> Caller:
        caller = super().make_caller(arguments)
        return sharing_log_probs(caller, arguments.pop(_IS_REFERENCE)) if self._reference else caller

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """To switch adapters off, PEFT surveys the whole model. What it uses of that, the first pass reads too."""
        with super().tracing(), contextlib.ExitStack() as stack:
            if self._is_stock and (peft := sys.modules.get("peft.peft_model")):
                survey = functools.partial(current_recording.get().unreported, peft.get_model_status)
                stack.enter_context(private.replacing(peft, {"get_model_status": survey}))
            yield

    def note_plan(self, plan: Plan) -> None:
        super().note_plan(plan)
        if self._reference:
            self._reference.note_plan(plan)

    def replaying(self) -> Context:
        """No module runs there, and switching adapters takes longer than all else."""
        if not self._is_stock:
            return super().replaying()
        module = importlib.import_module("trl.trainer.dpo_trainer")
        return private.replacing(module, {"use_adapter": lambda *_, **__: contextlib.nullcontext()})


class _RewardHost(_TrlHost):
    other_keys = ("margin",)

    def __init__(self, trainer: Any, compute_loss: Callable[..., Any]) -> None:
        super().__init__(trainer, compute_loss)
        self.fills = fills_of_scorer(self.model)

    def ignores_padding(self, inputs: Inputs) -> bool:
        return bool(self.fills)

    def pad_inputs(self, inputs: Inputs, options: Options) -> Padded:
        return super().pad_inputs(inputs, options)._replace(cut=_cutting(0))


class _GrpoHost(_TrlHost):
    # A reference of -1e4 keeps exp(reference - own) finite for any token.
    fills = {  # noqa: RUF012
        **{"tool_mask": 0, "old_per_token_logps": 0, "sampling_per_token_logps": 0},
        "ref_per_token_logps": -10_000,
    }
    other_keys = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "advantages", "num_items_in_batch")

    def find_problems(self) -> dict[str, object]:
        args = self.trainer.args
        return super().find_problems() | {
            "use_vllm=True": args.use_vllm,
            f"top_entropy_quantile={args.top_entropy_quantile}": args.top_entropy_quantile < 1,
        }

    def ignores_padding(self, inputs: Inputs) -> bool:
        return bool(inputs["advantages"].dim() == 1)

    def pad_inputs(self, inputs: Inputs, options: Options) -> Padded:
        """Padding the prompts would move the positions. Their ends join the completions instead, and do not count."""
        prompt, completion = inputs["prompt_ids"].shape[1], inputs["completion_ids"].shape[1]
        kept = options.round_down(prompt)
        moved = prompt - kept
        amount = options.round_up(moved + completion) - moved - completion
        inputs.setdefault("tool_mask", torch.ones_like(inputs["completion_mask"]))
        for key in self.fills.keys() & inputs.keys():
            inputs[key] = functional.pad(inputs[key], (moved, amount), value=self.fills[key])
        for kind in ("ids", "mask"):
            whole = functional.pad(torch.cat([inputs[f"prompt_{kind}"], inputs[f"completion_{kind}"]], 1), (0, amount))
            inputs[f"prompt_{kind}"], inputs[f"completion_{kind}"] = whole[:, :kept], whole[:, kept:]
        return Padded(inputs, _cutting(amount))


_HOSTS: dict[str, type[TransformersHost]] = {
    "trl.trainer.sft_trainer": _SftHost,
    "trl.trainer.dpo_trainer": _DpoHost,
    "trl.trainer.reward_trainer": _RewardHost,
    "trl.trainer.grpo_trainer": _GrpoHost,
}


def choose_host(trainer: object) -> type[TransformersHost]:
    """By the nearest of TRL's classes that the trainer is an instance of."""
    kind = next((kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")), None)
    if kind is None:
        return TransformersHost
    if kind.__module__ not in _HOSTS:
        raise CompileError(
            f"quipc.attach does not support {kind.__module__}.{kind.__name__}. Of TRL's trainers it takes SFTTrainer, "
            "DPOTrainer, RewardTrainer and GRPOTrainer"
        )
    if not private.has_trl_head():
        raise CompileError("quipc.attach does not support this release of TRL: install trl 1.21")
    return _HOSTS[kind.__module__]
