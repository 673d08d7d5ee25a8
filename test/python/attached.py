"""Runs a script with and without `quipc.attach`, and compares what it logs and trains."""

import contextlib
import random
from unittest import mock

import datasets
import pytest
import tokenizers
import torch
import transformers

import eager
import quipc
import tiny_models as tiny
from quipc._attach import joining
from quipc._attach.options import check_options

DEFAULT_OPTIONS = check_options(**quipc.attach.__kwdefaults__, others={})
_TIMES = ("runtime", "per_second", "step_time")


def tokenizer():
    """Each of the words w2 to w95 is a token."""
    vocabulary = {"<pad>": 0, "<eos>": 1} | {f"w{index}": index for index in range(2, tiny.VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", model_input_names=names
    )


def texts(rows, **lengths):
    """Each column has the range of its words."""
    rng = random.Random(rows)

    def text(least, most):
        return "".join(f" w{rng.randrange(2, tiny.VOCABULARY)}" for _ in range(rng.randint(least, most)))

    return datasets.Dataset.from_list([{key: text(*own) for key, own in lengths.items()} for _ in range(rows)])


def arguments(kind, folder, device, **changes):
    settings = {
        **{"use_cpu": device == "cpu", "bf16": False, "per_device_train_batch_size": 2, "num_train_epochs": 1},
        **{"learning_rate": 1e-2, "adam_epsilon": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.5, "logging_steps": 1},
        **{"save_strategy": "no", "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False},
    }
    return kind(str(folder), **settings | changes)


def trained(make, *, attach, resume=None, **options):
    """Returns the log, and how far each weight has moved."""
    transformers.set_seed(0)
    trainer = make()
    before = eager.snapshot(trainer.model)
    if attach:
        quipc.attach(trainer, **options)
    with without_eager_steps() if attach else contextlib.nullcontext():
        trainer.train(resume_from_checkpoint=resume)
    log = [{k: v for k, v in entry.items() if not k.endswith(_TIMES)} for entry in trainer.state.log_history]
    return log, {name: tensor - before[name] for name, tensor in eager.snapshot(trainer.model).items()}


def without_eager_steps():
    """Fails if a linear layer runs eagerly for a gradient."""
    original = torch.nn.functional.linear

    def linear(*operands):
        result = original(*operands)
        assert torch.compiler.is_exporting() or not result.requires_grad
        return result

    return mock.patch.object(torch.nn.functional, "linear", linear)


def join_in_fp32(patch):
    """There a comparison can be tight. Returns a list that gets whether each compiled step joins its rows."""
    steps = []
    patch.setattr(joining, "fuses_attention", lambda *_: True)
    patch.setattr(joining.Joining, "note_plan", lambda self, _: steps.append(self.caller is joining.call_joined))
    return steps


def assert_same_run(actual, expected, tolerance=1e-3):
    (log, moves), (expected_log, expected_moves) = actual, expected
    assert len(log) == len(expected_log) > 1
    for entry, expected_entry in zip(log, expected_log, strict=True):
        assert entry == pytest.approx(expected_entry, rel=tolerance, abs=tolerance / 100)
    assert any(move.any() for move in expected_moves.values())
    eager.assert_close(moves, expected_moves, tolerance)


def assert_line_changes_nothing(make, tolerance=1e-3, **options):
    expected = trained(make, attach=False)
    assert_same_run(trained(make, attach=True, **options), expected, tolerance)
    return expected
