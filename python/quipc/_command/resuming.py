"""Says of every option whether a resumed run may change it."""

import json
from typing import Any

from quipc._command.record import Record
from quipc._command.settings import Settings
from quipc._errors import Error

# These decide what a step's number and the saved state mean.
FIXED = (
    *("lora", "lora_alpha", "lora_dropout", "lora_targets", "dora", "new_tokens", "quantize", "dpo", "dpo_beta"),
    *("batch_size", "pack", "shuffle", "seed", "optimizer", "weight_decay", "train_tower", "image_pixels"),
)
# What these lead to is compared: the configuration, the initial weights, the tokens and the split.
FIXED_IN_EFFECT = (
    *("model", "adapter", "teacher", "data", "columns", "tokenizer", "chat_template", "date"),
    *("seq_len", "validation", "validation_data"),
)
NOTICED = (
    *("clip_grad_norm", "dtype", "deterministic", "allow_unused", "buckets"),
    *("merge", "save_every", "tensorboard", "report_to"),
)
# These are compared once their defaults are settled.
NOTICED_IN_EFFECT = (
    *("steps", "epochs", "lr", "schedule", "warmup"),
    *("validate_every", "early_stop", "keep_best", "precision"),
)
FREE = (
    *("out", "devices", "gpu", "memory_budget", "host_budget", "micro_batches"),
    *("resume", "overwrite", "dry_run", "verify", "samples", "plan_page"),
)

_DIFFERENCES_SHOWN = 5


def as_options(values: dict[str, Any]) -> dict[str, Any]:
    return {f"--{name.replace('_', '-')}": value for name, value in values.items()}


def _describe_changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{name} was {json.dumps(before[name])} and is now {json.dumps(value)}"
        for name, value in now.items()
        if before.get(name, value) != value
    ]


class Run:
    """Gathers this run's record, and refuses to resume another as soon as a difference is known."""

    def __init__(self, settings: Settings, resumed: Record | None) -> None:
        self.resumed = resumed
        self.record = Record(options=as_options({name: getattr(settings, name) for name in NOTICED}))
        if resumed:
            self.record.first_version = resumed.first_version
        self._out = settings.out
        self.fix(as_options({name: getattr(settings, name) for name in FIXED}))
        self.fix({"the use of --teacher": bool(settings.teacher)})

    def differences(self, values: dict[str, Any]) -> list[str]:
        return _describe_changes(self.resumed.identity, values) if self.resumed else []

    def fix(self, values: dict[str, Any]) -> None:
        self.record.identity.update(values)
        if changes := self.differences(values):
            raise Error(f"the checkpoint in {self._out} is of another run: {'; '.join(changes[:_DIFFERENCES_SHOWN])}")

    def settle(self, values: dict[str, Any]) -> list[str]:
        """Takes the options whose defaults had to be settled, and returns all that changed."""
        self.record.options.update(as_options(values))
        if not self.resumed:
            return []
        if values["keep_best"] and not self.resumed.options["--keep-best"]:
            raise Error(
                f"--keep-best was false and is now true, but the run in {self._out} has not kept its best weights. "
                "Pass --no-keep-best"
            )
        return _describe_changes(self.resumed.options, self.record.options)
