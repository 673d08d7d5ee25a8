"""Trains on a text in bf16 and in FP8, and compares the validation losses.

  bench/quality gpt2 TEXT          GPT-2 124M's shapes, from random weights
  bench/quality full TEXT          SmolLM2-135M, fine-tuned in full
  bench/quality lora TEXT          the same with adapters
  bench/quality recipes TEXT       SmolLM2-135M's loss and gradient under other ways to scale

A seed decides the random weights and the order of the rows, but not which rows are held out. `evaluate` gives the
validation loss, in bf16 for every run.
"""

import argparse
import math
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers

import fp8_recipes
import quipc
from table import Row, print_table

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLUMNS = {
    "precision": "precision",
    "seed": "seed",
    "loss": "validation loss",
    "gap": "over the first",
    "training_loss": "last tenth's training loss",
    "skipped": "skipped steps",
}
WARM_UP, LAST_RATE = 0.1, 0.1


class Experiment(NamedTuple):
    tokenizer: str
    rate: float
    steps: int
    batch: int
    length: int
    validation_batches: int


EXPERIMENTS = {
    "gpt2": Experiment("openai-community/gpt2", 3e-4, 2000, 4, 512, 64),
    "full": Experiment(PRETRAINED, 5e-5, 24, 2, 128, 24),
    "lora": Experiment(PRETRAINED, 5e-4, 24, 2, 128, 24),
    "recipes": Experiment(PRETRAINED, 0, 0, 4, 256, 1),
}


def read_rows(path: Path, experiment: Experiment) -> tuple[torch.Tensor, torch.Tensor]:
    """Those to train on, and the batches to validate on."""
    tokenizer, lines = (
        transformers.AutoTokenizer.from_pretrained(experiment.tokenizer),
        path.read_text().splitlines(True),
    )
    pieces = ["".join(lines[first : first + 1000]) for first in range(0, len(lines), 1000)]
    tokens = torch.cat([torch.tensor(piece) for piece in tokenizer(pieces, verbose=False).input_ids])
    rows = tokens[: len(tokens) - len(tokens) % experiment.length].view(-1, experiment.length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out = experiment.validation_batches * experiment.batch
    if len(rows) < held_out + experiment.batch:
        raise SystemExit(f"{path} has only {len(rows)} rows of {experiment.length} tokens")
    return rows[held_out:], rows[:held_out].unflatten(0, (-1, experiment.batch))


def build_model(kind: str, seed: int) -> Any:
    torch.manual_seed(seed)
    if kind == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    dtype = torch.bfloat16 if kind == "lora" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=dtype).train()
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")) if kind == "lora" else model


def next_token_loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    loss: torch.Tensor = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    return loss


class Run:
    """Creating it compiles."""

    def __init__(self, kind: str, experiment: Experiment, precision: str, seed: int, device: str) -> None:
        self._experiment, self._seed, self._device = experiment, seed, device
        with torch.device(device):
            self._model = build_model(kind, seed)
        trainable = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(trainable, experiment.rate, betas=(0.9, 0.95))
        example = torch.zeros(experiment.batch, experiment.length, dtype=torch.int64)
        self._trainer = quipc.compile(
            self._model,
            next_token_loss,
            example,
            self._optimizer,
            precision=precision,
            devices=[device],
            clip_grad_norm=1.0,
        )

    def _rate(self, step: int) -> float:
        progress = (step + 1) / self._experiment.steps
        return min(progress / WARM_UP, LAST_RATE + (1 - LAST_RATE) * (1 + math.cos(math.pi * progress)) / 2)

    def train(self, rows: torch.Tensor) -> Row:
        steps, batch = self._experiment.steps, self._experiment.batch
        generator, epochs = torch.Generator().manual_seed(self._seed), math.ceil(steps * batch / len(rows))
        order = torch.cat([torch.randperm(len(rows), generator=generator) for _ in range(epochs)])
        results = []
        for step, tokens in enumerate(rows[order[: steps * batch]].to(self._device).split(batch)):
            self._optimizer.param_groups[0]["lr"] = self._experiment.rate * self._rate(step)
            results.append(self._trainer.step(tokens))
        last = [result.loss for result in results[-math.ceil(steps / 10) :]]
        return {
            "precision": self._trainer.plan.precision,
            "seed": self._seed,
            "training_loss": f"{sum(last) / len(last):.4f}",
            "skipped": sum(result.skipped for result in results),
        }

    def validate(self, batches: torch.Tensor) -> float:
        return sum(self._trainer.evaluate(tokens) for tokens in batches) / len(batches)


def print_runs(rows: list[Row]) -> None:
    first = rows[0]["loss"]
    print_table(
        COLUMNS, [row | {"loss": f"{row['loss']:.4f}", "gap": f"{row['loss'] / first - 1:+.2%}"} for row in rows]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("text", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--runs", default="bf16:0,bf16:1,fp8:0", help="each is PRECISION:SEED (default: %(default)s)")
    for name, kind in Experiment.__annotations__.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind)
    arguments = parser.parse_args()
    given = {name: value for name in Experiment._fields if (value := getattr(arguments, name)) is not None}
    experiment = EXPERIMENTS[arguments.experiment]._replace(**given)
    training, validation = read_rows(arguments.text, experiment)
    if arguments.experiment == "recipes":
        model, tokens = build_model("full", 0).to(arguments.device), validation.flatten(0, 1).to(arguments.device)
        print_table(fp8_recipes.COLUMNS, fp8_recipes.compare_recipes(model, tokens))
        return
    rows = []
    for precision, _, seed in (text.partition(":") for text in arguments.runs.split(",")):
        run = Run(arguments.experiment, experiment, precision, int(seed or 0), arguments.device)
        rows.append(run.train(training) | {"loss": run.validate(validation)})
        del run
    print_runs(rows)


if __name__ == "__main__":
    main()
