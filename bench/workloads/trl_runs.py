"""Scripts for TRL's trainers, on rows whose lengths are like those of chat data."""

import dataclasses
from typing import Any, Literal

import torch

from workloads.stored import Chats

# The share of a row that is its prompt.
_PROMPT_SHARE = 1 / 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrlRun(Chats):
    """For "dpo", `batch` counts pairs, and a rejected reply is up to a quarter shorter than the chosen one."""

    method: Literal["sft", "dpo"]

    def tokenized_rows(self) -> list[dict[str, list[int]]]:
        generator = torch.Generator().manual_seed(self.seed)
        rows = []
        for tokens in self.draw_rows(full=False):
            cut = max(1, int(len(tokens) * _PROMPT_SHARE))
            if self.method == "sft":
                rows.append({"input_ids": tokens})
                continue
            shortening = int(torch.randint(len(tokens[cut:]) // 4 + 1, (), generator=generator))
            rejected = tokens[cut + shortening :][::-1]
            rows.append({"prompt_ids": tokens[:cut], "chosen_ids": tokens[cut:], "rejected_ids": rejected})
        return rows

    def make_trainer(self, model: Any, **settings: Any) -> Any:
        import datasets
        import transformers
        import trl

        kind, config = (trl.SFTTrainer, trl.SFTConfig) if self.method == "sft" else (trl.DPOTrainer, trl.DPOConfig)

        class OnTokens(kind):  # type: ignore[misc, valid-type]
            def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
                return dataset

        arguments = config(per_device_train_batch_size=self.batch, max_length=None, seed=self.seed, **settings)
        rows = datasets.Dataset.from_list(self.tokenized_rows())
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder)
        return OnTokens(model, args=arguments, train_dataset=rows, processing_class=tokenizer)

    def real_tokens(self) -> int:
        """Of an epoch. A pair has its prompt twice."""
        return sum(sum(map(len, row.values())) + len(row.get("prompt_ids", ())) for row in self.tokenized_rows())
