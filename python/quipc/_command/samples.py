"""Shows what the model says to a few prompts of the data, before and after training."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quipc._command.data import Data
from quipc._command.feedback import Feedback, abridge
from quipc._data.documents import Tokens
from quipc._data.layouts import IGNORED
from quipc._errors import Error, explained
from quipc._tracing.modes import in_modes

_NEW_TOKENS, _MOST_TOKENS_OF_TEXT, _CHARACTERS_SHOWN = 64, 32, 300


def _find_prompt(tokens: Tokens) -> list[int]:
    """All before the first label, or else the beginning of a text that is labelled throughout."""
    first = int(np.argmax(tokens[:, 1] != IGNORED))
    prompt: list[int] = tokens[: first if first > 1 else min(len(tokens) // 2, _MOST_TOKENS_OF_TEXT), 0].tolist()
    return prompt


class Samples:
    """The prompts are those of validation rows if there are any. Decoding is greedy, and runs in PyTorch."""

    def __init__(self, count: int, data: Data, tokenizer: Any, device: torch.device, feedback: Feedback) -> None:
        if count and tokenizer is None:
            raise Error("--samples needs a tokenizer, and the model has none. Name one with --tokenizer")
        rows = data.validation or data.training.rows
        self._prompts = [_find_prompt(rows[index][0]) for index in range(min(count, len(rows)))]
        self._limit, self._tokenizer, self._device, self._feedback = data.limit, tokenizer, device, feedback
        self._rows, self._images = rows, data.images
        self._texts = [{"prompt": tokenizer.decode(prompt)} for prompt in self._prompts]

    def _generate(self, model: Any, stops: list[int], moment: str) -> None:
        for number, (prompt, texts) in enumerate(zip(self._prompts, self._texts, strict=True), 1):
            ids = torch.tensor([prompt], device=self._device)
            pictures = [own for own in self._rows.pictures_of(number - 1) if own.start < len(prompt)]
            images = self._images.stock_inputs(np.array(prompt), pictures) if self._images else {}
            with (
                self._feedback.timing("samples"),
                self._feedback.bar("Generating", None),
                explained(f"generate samples {moment} training"),
                in_modes(model, None),
            ):
                (whole,) = model.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_length=min(len(prompt) + _NEW_TOKENS, self._limit + sum(own.tokens for own in pictures)),
                    max_new_tokens=None,
                    do_sample=False,
                    use_cache=True,
                    eos_token_id=stops or None,
                    pad_token_id=0,
                    **{name: tensor.to(self._device) for name, tensor in images.items()},
                )
            texts[moment] = self._tokenizer.decode(whole[len(prompt) :])
            shown = texts | {"prompt": abridge(texts["prompt"])[-_CHARACTERS_SHOWN:]}
            self._feedback.say("\n".join([f"Sample {number}", *(f"  {key}: {text!r}" for key, text in shown.items())]))

    def generate_before(self, model: Any, stops: list[int]) -> None:
        self._generate(model, stops, "before")

    def generate_after(self, model: Any, stops: list[int]) -> bool:
        """Whether there is anything to write. The model has been saved, so a failure is not the run's."""
        try:
            self._generate(model, stops, "after")
        except Error as error:
            self._feedback.warn(error)
        return bool(self._texts)

    def write(self, path: Path) -> None:
        path.write_text("".join(f"{json.dumps(texts)}\n" for texts in self._texts))
