"""Measures a TRL trainer with and without `quipc.attach`, by the second of two equal epochs."""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from catalog import Case, TrainerVariant
from job import Turn
from measure.orders import LEARNING_RATE, Orders
from peers import attention
from table import Row
from workloads.trl_runs import TrlRun


def _attention_for(variant: TrainerVariant, *, on_gpu: bool) -> str:
    """SDPA would give a joined row a dense mask."""
    if not variant.padding_free or not on_gpu:
        return "sdpa"
    return (
        "flash_attention_2" if transformers.utils.is_flash_attn_2_available() else attention.register(attention.joined)
    )


def measure_trl_run(case: Case, run: TrlRun, variant: TrainerVariant, orders: Orders, turn: Turn) -> Row:
    on_gpu, marks = orders.device == "cuda", []
    if variant.liger and not on_gpu:
        return {"error": "it needs a GPU"}
    if (case.devices, case.micro_batches, case.precision) != (1, 1, "bf16"):
        return {"error": "a trainer's own settings decide its devices, accumulation and precision"}

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_epoch_end(self, *_: Any, **__: Any) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            turn.take()
            marks.append(turn.seconds())

    kind = _attention_for(variant, on_gpu=on_gpu)
    # The others compile in their first epoch, and take little enough memory to do that side by side.
    if not variant.attaches and not variant.padding_free:
        turn.take()
    loader = transformers.AutoModelForCausalLM.from_pretrained
    model = run.adapted(loader(run.folder, dtype=torch.bfloat16, attn_implementation=kind).to(orders.device))
    settings = {
        **{"num_train_epochs": 2, "train_sampling_strategy": "sequential", "learning_rate": LEARNING_RATE},
        **{"bf16": True, "use_cpu": not on_gpu, "gradient_checkpointing": False, "use_liger_kernel": variant.liger},
        **{"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True},
        **({"padding_free": True} if variant.padding_free else {}),
    }
    row: Row = {"mode": kind}
    with tempfile.TemporaryDirectory() as folder:
        trainer = run.make_trainer(model, output_dir=folder, **settings)
        trainer.add_callback(Clock)
        trainer.remove_callback(transformers.PrinterCallback)
        if variant.attaches:
            import quipc

            quipc.attach(trainer, memory_budget=run.budget())
            row["package"] = str(Path(quipc.__file__).parent)
        start = turn.seconds()
        loss = trainer.train().training_loss
    if not math.isfinite(loss):
        raise RuntimeError(f"the timed steps did not train: their mean loss is {loss}")
    seconds = marks[1] - marks[0]
    return row | {
        "ms": round(seconds / math.ceil(run.rows / run.batch) * 1e3, 2),
        "tokens_per_second": round(run.real_tokens() / seconds),
        "outside_steps_s": round(marks[0] - start - seconds, 1),
        "last_loss": loss,
    }
