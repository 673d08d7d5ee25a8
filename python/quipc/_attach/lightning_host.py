"""Attaches to Lightning's `Trainer`."""

import importlib
from collections.abc import Iterator
from typing import Any

from quipc._attach.compiled_loss import Arguments, CompiledLoss, Context, Host
from quipc._attach.options import Options, refuse_settings
from quipc._attach.rehearsal import postponing
from quipc._support import private

_PRECISIONS = {
    **dict.fromkeys(("32-true", "64-true", "bf16-true", "16-true"), "fp32"),
    **{"bf16-mixed": "bf16", "16-mixed": "fp16"},
}


class _LightningHost(Host):
    def __init__(self, trainer: Any) -> None:
        self.trainer, self.model, self.device = trainer, trainer.lightning_module, trainer.strategy.root_device
        self.function, self.precision = self.model.training_step, _PRECISIONS[trainer.precision]

    def call(self, arguments: Arguments) -> Any:
        return self.function(*arguments.values())

    def progress(self) -> tuple[int, int]:
        return self.trainer.global_step, self.trainer.global_rank

    def tracing(self) -> Context:
        return postponing(self.model, "log", "log_dict", "print", "all_gather")


def _check_trainer(trainer: Any, package: str) -> None:
    strategies, plugins = (importlib.import_module(f"{package}.{name}") for name in ("strategies", "plugins"))
    strategy, plugin = trainer.strategy, trainer.precision_plugin
    known_plugins = plugins.Precision, plugins.MixedPrecision, plugins.HalfPrecision, plugins.DoublePrecision
    refuse_settings(
        trainer,
        {
            f"the strategy {type(strategy).__name__}": type(strategy)
            not in (strategies.SingleDeviceStrategy, strategies.DDPStrategy),
            'a strategy that spawns or forks (use "ddp")': private.lightning_start_method(strategy) != "popen",
            f"the device {strategy.root_device}": strategy.root_device.type not in ("cpu", "cuda"),
            f"the precision {trainer.precision} of {type(plugin).__name__}": type(plugin) not in known_plugins,
        },
    )


def attach_to_lightning(trainer: Any, package: str, options: Options) -> None:
    """`package` is "lightning.pytorch" or "pytorch_lightning"."""
    _check_trainer(trainer, package)
    strategy, teardown, run_eagerly = trainer.strategy, trainer.strategy.teardown, trainer.strategy.training_step
    losses: list[CompiledLoss] = []

    def training_step(*args: Any) -> Any:
        if private.lightning_skips_backward(trainer):  # weight averaging ends by renewing the batch norms' statistics
            return run_eagerly(*args)
        if not losses:
            module = trainer.lightning_module
            problems = {
                "automatic_optimization=False": not module.automatic_optimization,
                "a training_step that takes dataloader_iter": isinstance(args[0], Iterator),
            }
            refuse_settings(trainer, problems)
            losses.append(CompiledLoss(_LightningHost(trainer), options))
        with trainer.precision_plugin.train_step_context():
            return losses[0](dict(zip(("batch", "batch_idx"), args, strict=False)), strategy.model)

    def release() -> None:
        losses.clear()  # and with it the step's memory
        teardown()

    strategy.training_step, strategy.teardown = training_step, release
