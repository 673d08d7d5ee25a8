"""Fine-tunes a small pretrained language model on a made-up lighthouse log, and shows the held-out loss fall."""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import quipc

DEFAULT_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
TEXT = Path(__file__).with_name("lighthouse.txt")
ROWS, LENGTH = 2, 96
HELD_OUT_BATCHES = 2
EVALUATE_EVERY = 6


def load(names: tuple[str, ...]) -> tuple[Any, Any]:
    for name in names:
        print(f"Loading {name}", flush=True)
        try:
            return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            print(f"Could not load {name}: {error}", file=sys.stderr)
    sys.exit("No model could be loaded. Pass --model with a folder that holds a causal language model.")


def loss_fn(model: Any, tokens: torch.Tensor) -> Any:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def fine_tune(model: Any, tokenizer: Any, steps: int) -> None:
    tokens = torch.tensor(tokenizer(TEXT.read_text(encoding="utf-8"), verbose=False).input_ids)
    split = len(tokens) - HELD_OUT_BATCHES * ROWS * LENGTH
    windows, held_out = tokens[:split].unfold(0, LENGTH, 1), tokens[split:].view(-1, ROWS, LENGTH)

    def sample() -> torch.Tensor:
        return windows[torch.randint(len(windows), (ROWS,))]

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 3, 1 - step / steps))
    print("Compiling", flush=True)
    start = time.perf_counter()
    trainer = quipc.compile(model.train(), loss_fn, sample(), optimizer, clip_grad_norm=1.0)
    print(f"Compiled in {time.perf_counter() - start:.0f} s: {trainer.plan}", flush=True)
    print(f"Verified: {trainer.verify(sample())}", flush=True)

    def held_out_loss() -> float:
        return statistics.mean(map(trainer.evaluate, held_out))

    before = after = held_out_loss()
    print(f"\nstep  training loss  held-out loss  ms per step\n{0:4}  {'':13}  {before:13.3f}", flush=True)
    for first in range(0, steps, EVALUATE_EVERY):
        start, results = time.perf_counter(), []
        for _ in range(min(EVALUATE_EVERY, steps - first)):
            results.append(trainer.step(sample()))
            scheduler.step()
        training_loss = statistics.mean(result.loss for result in results)
        milliseconds = (time.perf_counter() - start) * 1e3 / len(results)
        after = held_out_loss()
        print(f"{first + len(results):4}  {training_loss:13.3f}  {after:13.3f}  {milliseconds:11.1f}", flush=True)
    if not after < before:
        sys.exit(f"The held-out loss did not fall: it went from {before:.3f} to {after:.3f}.")
    print(f"\nThe held-out loss fell from {before:.3f} to {after:.3f}.")

    # The module is always current, so it is ready to generate or to save.
    prompt = tokenizer("Log of Skerry Light, 9 December.\n", return_tensors="pt").to(model.device)
    output = model.eval().generate(**prompt, max_new_tokens=48, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    print(f"The model now writes:\n\n{tokenizer.decode(output[0], skip_special_tokens=True)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a folder or a Hugging Face name; default: {', else '.join(DEFAULT_MODELS)}")
    parser.add_argument("--steps", type=int, default=24, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    torch.manual_seed(0)
    model, tokenizer = load((arguments.model,) if arguments.model else DEFAULT_MODELS)
    try:
        fine_tune(model, tokenizer, arguments.steps)
    except quipc.Error as error:
        sys.exit(f"quipc: {error}")


if __name__ == "__main__":
    main()
