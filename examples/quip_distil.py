"""Quantizes a small Llama to 2 bits with QuIP#, and fine-tunes it to predict what the original does.

It prints three validation curves: eager PyTorch's, quipc's on two pipeline stages, and that of PyTorch training only
the head and the final norm. The last is what happens, with no error, when only the forward pass of the layers is
captured in CUDA graphs (https://github.com/pytorch/pytorch/issues/119873).
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F
from transformers import AutoTokenizer

import quipc
from quip_quantize import quantize

TEXT = Path(__file__).with_name("lighthouse.txt")
TRAINING_ROWS, VALIDATION_ROWS = 8, 4
# The sequences whose gradients are added up for one step.
WINDOW = 2
TOLERANCE = 0.01

# Tokens, and the teacher's probabilities for each next one.
Batch = tuple[torch.Tensor, torch.Tensor]


def loss_fn(model: Any, batch: Batch) -> torch.Tensor:
    logits = model(input_ids=batch[0], use_cache=False).logits[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1).float(), batch[1].flatten(0, 1))


def make_optimizer(model: Any) -> torch.optim.Adam:
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    scales = [trainable.pop(name) for name in list(trainable) if name.endswith((".SU", ".SV"))]
    return torch.optim.Adam([{"params": scales, "lr": 1e-4}, {"params": trainable.values(), "lr": 1e-5}])


class Experiment:
    def __init__(self, teacher: Any, tokens: torch.Tensor, epochs: int, folder: Path) -> None:
        self.device, self.epochs, self.folder = teacher.device, epochs, folder
        print("Quantizing", flush=True)
        quantize(teacher, folder)
        with torch.no_grad():
            windows = [
                (rows, teacher(rows.to(self.device)).logits[:, :-1].softmax(-1).cpu()) for rows in tokens.split(WINDOW)
            ]
        self.training, self.validation = windows[: TRAINING_ROWS // WINDOW], windows[TRAINING_ROWS // WINDOW :]

    def curve(self, step: Callable[[Batch], object], summed_loss: Callable[[Batch], float]) -> list[float]:
        """The validation loss of a sequence, before training and after each epoch."""
        losses = []
        for epoch in range(self.epochs + 1):
            for window in self.training if epoch else ():
                step(window)
            losses.append(statistics.mean(map(summed_loss, self.validation)) / WINDOW)
        return losses

    def with_pytorch(self, train_layers: bool) -> list[float]:
        model = quipc.load_model(self.folder, device=self.device).train()
        model.model.layers.requires_grad_(train_layers)
        optimizer = make_optimizer(model)

        def summed_loss(window: Batch) -> torch.Tensor:
            # Sequences have equal lengths, so the sum of their losses is a multiple of the window's.
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
                return WINDOW * loss_fn(model, (window[0].to(self.device), window[1].to(self.device)))

        def step(window: Batch) -> None:
            optimizer.zero_grad()
            summed_loss(window).backward()
            optimizer.step()

        return self.curve(step, torch.no_grad()(lambda window: summed_loss(window).item()))

    def with_quipc(self) -> list[float]:
        model, example = quipc.load_model(self.folder, device="cpu").train(), self.training[0]
        options: dict[str, Any] = {"devices": [self.device] * 2, "micro_batches": WINDOW, "accumulate": "sum"}
        trainer = quipc.compile(model, loss_fn, example, make_optimizer(model), **options)
        print(f"{trainer.plan}\nVerified: {trainer.verify(example)}", flush=True)
        return self.curve(trainer.step, trainer.evaluate)


def compare(teacher: Any, tokens: torch.Tensor, epochs: int) -> list[tuple[float, float, float]]:
    """For each epoch: the losses of eager PyTorch, of quipc, and of PyTorch training only the head and final norm."""
    with tempfile.TemporaryDirectory() as folder:
        experiment = Experiment(teacher, tokens, epochs, Path(folder))
        print("Training with quipc", flush=True)
        compiled = experiment.with_quipc()
        print("Training with PyTorch", flush=True)
        return list(zip(experiment.with_pytorch(True), compiled, experiment.with_pytorch(False), strict=True))


def report(curves: list[tuple[float, float, float]]) -> None:
    print("\nValidation loss\nepoch  eager PyTorch      quipc  head and final norm only")
    for epoch, (eager, compiled, head_only) in enumerate(curves):
        print(f"{epoch:5}  {eager:13.5f}  {compiled:9.5f}  {head_only:24.5f}")
    gaps = [abs(compiled / eager - 1) for eager, compiled, _ in curves]
    if not all(gap <= TOLERANCE for gap in gaps):
        sys.exit(f"quipc's loss is not within {TOLERANCE:.0%} of eager PyTorch's.")
    print(f"\nquipc's loss is within {max(gaps):.4%} of eager PyTorch's.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence; default: %(default)s")
    parser.add_argument("--epochs", type=int, default=2, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.length < 2 or arguments.epochs < 1:
        parser.error("--length must be at least 2, and --epochs at least 1")
    torch.manual_seed(0)
    try:
        teacher = quipc.load_model(arguments.model, dtype=torch.float32)
        text = AutoTokenizer.from_pretrained(arguments.model)(TEXT.read_text(encoding="utf-8"), verbose=False).input_ids
        rows = TRAINING_ROWS + VALIDATION_ROWS
        if rows * arguments.length > len(text):
            parser.error(f"the text is too short for a --length above {len(text) // rows}")
        report(compare(teacher, torch.tensor(text[: rows * arguments.length]).view(rows, -1), arguments.epochs))
    except quipc.Error as error:
        sys.exit(f"quipc: {error}")


if __name__ == "__main__":
    main()
