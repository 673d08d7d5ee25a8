"""`quipc.attach` on `transformers.Trainer`."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import attached
import eager
import finetuning
import quipc
import tiny_models as tiny
from quipc._attach.joining import Joining
from quipc._tracing import repeats


def language_trainer(folder, device, kind=transformers.Trainer, model=None, **settings):
    """Its 10 rows are 5 batches, of lengths in two buckets."""
    tokenizer = attached.tokenizer()
    rows = attached.texts(10, text=(4, 44)).map(lambda row: tokenizer(row["text"]))
    return kind(
        (model or (lambda: tiny.llama(num_hidden_layers=1)))(),
        attached.arguments(transformers.TrainingArguments, folder, device, **settings),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        rows,
        rows.select(range(4)),
        compute_metrics=lambda predicted: {"largest": float(predicted.predictions.max())},
    )


class Classifier(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Linear(8, 3)
        )
        self.unused = nn.Linear(2, 2)

    def forward(self, x, labels=None):
        logits = self.layers(x)
        return {"logits": logits} | ({} if labels is None else {"loss": F.cross_entropy(logits, labels)})


def classifying(kind, folder, device, dropout=0.0, rows=24, **settings):
    def make():
        samples = [{"x": torch.randn(6), "labels": index % 3} for index in range(rows)]
        arguments = attached.arguments(
            transformers.TrainingArguments, folder, device, **{"per_device_train_batch_size": 4} | settings
        )
        return kind(Classifier(dropout), arguments, train_dataset=samples)

    return make


def with_loss(function):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return function(self, model, inputs)

    return type("Custom", (transformers.Trainer,), {"compute_loss": compute_loss})


def test_a_language_models_rows_are_joined_unless_its_loss_sees_the_padding(tmp_path, device, monkeypatch, capsys):
    def make():
        settings = {"per_device_train_batch_size": 10, "num_train_epochs": 2, "use_cache": True}
        return language_trainer(tmp_path, device, model=lambda: tiny.llama(num_hidden_layers=2), **settings)

    joined, copied = attached.join_in_fp32(monkeypatch), []
    finetuning.after_call(monkeypatch, repeats.Repeats, "_copy_nodes", lambda *_: copied.append(True))
    attached.assert_line_changes_nothing(make)
    assert joined == [True]
    assert copied, "each layer was traced by itself"

    model = tiny.llama(num_hidden_layers=1)
    plain = model.loss_function
    model.loss_function = lambda logits, **others: plain(logits, **others) + 1e-4 * logits.logsumexp(-1).square().mean()
    mask, options = torch.ones(2, 4), attached.DEFAULT_OPTIONS
    assert Joining([model], "bf16", uses_own_loss=True).count_tokens(mask, mask, options) is None
    assert "its loss is not the cross-entropy" in capsys.readouterr().err


def test_rows_of_any_length_with_a_short_last_window_and_evaluation(tmp_path, device):
    seen = []

    class Watching(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            seen.append(model.lm_head.weight.grad.clone())

    def make():
        settings = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "warmup_steps": 1}
        trainer = language_trainer(tmp_path, device, gradient_checkpointing=True, **settings)
        trainer.add_callback(Watching)
        return trainer

    log, _ = attached.assert_line_changes_nothing(make)
    assert any("eval_largest" in entry for entry in log)
    eager.assert_close(torch.stack(seen[3:]), torch.stack(seen[:3]), 1e-3)


def test_a_decoder_that_classifies_pads_with_its_own_token(tmp_path, device):
    def make():
        config = tiny.llama(num_hidden_layers=1, pad_token_id=5, num_labels=3).config
        rows = [
            {"input_ids": [7 + size] * size + [8], "attention_mask": [1] * (size + 1), "labels": size % 3}
            for size in (3, 9, 4)
        ]
        arguments = attached.arguments(transformers.TrainingArguments, tmp_path, device, per_device_train_batch_size=1)
        return transformers.Trainer(transformers.LlamaForSequenceClassification(config), arguments, train_dataset=rows)

    with mock.patch("logging.Logger.warning", autospec=True) as warning:
        attached.assert_line_changes_nothing(make)
    assert not [call for call in warning.call_args_list if call.args[0].name == "quipc"]


def test_bf16_is_as_close_to_fp32_as_the_trainers_own(tmp_path, device):
    def moves(*, attach, bf16):
        settings = {"bf16": bf16, "optim": "sgd", "max_steps": 1, "weight_decay": 0, "learning_rate": 1}
        return attached.trained(lambda: language_trainer(tmp_path, device, **settings), attach=attach)[1]

    exact, ours = moves(attach=False, bf16=False), moves(attach=True, bf16=True)
    trained = [name for name in exact if "proj" in name]
    runs = [{name: run[name] for name in trained} for run in (ours, moves(attach=False, bf16=True), exact)]
    eager.assert_within_twice(*runs)
    assert eager.relative_error(ours[trained[0]], exact[trained[0]]) > 1e-3


def test_a_loss_that_logs_counts_and_branches_does_so_once_in_each_step(tmp_path, device):
    trainers = []

    class Logging(transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.history, self.calls, self.total = [], 0, torch.zeros((), device=device)
            trainers.append(self)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            logits = model(**inputs)["logits"]
            self.calls += 1
            loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0], device=device))(logits, labels)
            loss = loss * min(1, self.calls / 4) + 0.01 * model.layers[0].weight.square().sum()
            self.total += loss.detach()
            self.history.append(loss.item())
            wrong = logits[logits.argmax(1) != labels]
            if len(wrong) > 1 and self.state.global_step % 2:
                self.log({"worst": wrong.max().item(), "total": float(self.total)})
            return loss

    log, _ = attached.assert_line_changes_nothing(classifying(Logging, tmp_path, device, rows=46, optim="adafactor"))
    assert any("worst" in entry for entry in log)
    theirs, ours = trainers
    assert ours.calls == theirs.calls == 12
    assert [*ours.history, ours.total.item()] == pytest.approx([*theirs.history, theirs.total.item()], rel=1e-3)
    assert ours.model.unused.weight.grad is None


def test_a_loss_sees_the_random_numbers_that_were_differentiated(tmp_path, device):
    pairs = []

    def noisy(trainer, model, inputs):
        noise = torch.randn(3, device=device)
        loss = (model.layers[3].bias * noise).sum() + 0 * model(inputs["x"])["logits"].sum()
        pairs.append(noise.tolist())
        return loss

    make = classifying(with_loss(noisy), tmp_path, device, optim="sgd", max_grad_norm=0, lr_scheduler_type="constant")
    _, moves = attached.trained(make, attach=True)
    assert len({tuple(noise) for noise in pairs}) == 6
    eager.assert_close(moves["layers.3.bias"], -0.01 * torch.tensor(pairs).sum(0))


def test_the_manuals_loss_works_with_evaluation_and_the_best_model(tmp_path, device):
    page, script = (
        (Path(__file__).parents[2] / "docs/attach.md").read_text(),
        {"transformers": transformers, "torch": torch},
    )
    exec(page.split("```python\n")[2].partition("```")[0], script)

    def make():
        trainer = classifying(script["Weighted"], tmp_path, device, num_train_epochs=2, save_strategy="epoch")()
        trainer.eval_dataset, trainer.args.eval_strategy = trainer.train_dataset, transformers.IntervalStrategy.EPOCH
        trainer.args.load_best_model_at_end, trainer.args.metric_for_best_model = True, "loss"
        trainer.args.greater_is_better = True  # so that it goes back
        return trainer

    attached.assert_line_changes_nothing(make)


def test_a_resumed_run_ends_where_an_unbroken_one_does_even_with_dropout(tmp_path, device):
    settings = {"save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2}
    make = classifying(transformers.Trainer, tmp_path, device, dropout=0.3, rows=32, **settings)
    _, unbroken = attached.trained(make, attach=True)
    _, resumed = attached.trained(make, attach=True, resume=str(tmp_path / "checkpoint-2"))
    eager.assert_close(resumed, unbroken)


def scaled_by_item(trainer, model, inputs):
    loss = model(**inputs)["loss"]
    return loss / loss.item()


def branching(trainer, model, inputs):
    loss = model(**inputs)["loss"]
    return loss * 2 if loss > 1 else loss


def choosing(trainer, model, inputs):
    loss = model(**inputs)["loss"]
    double = loss * 2
    return double if loss > 100 else loss


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (scaled_by_item, r"may depend on item\(\) at .*test_attach\.py:\d+"),
        (branching, r"may depend on a branch or a conversion at .*test_attach\.py:\d+"),
        (choosing, "but the compiled pass has differentiated one of"),
    ],
)
def test_a_loss_that_needs_the_host_is_refused_before_any_update(tmp_path, loss, message):
    trainer = classifying(with_loss(loss), tmp_path, "cpu")()
    before = trainer.model.layers[0].weight.detach().clone()
    quipc.attach(trainer)
    with pytest.raises(quipc.Error, match=message):
        trainer.train()
    assert torch.equal(trainer.model.layers[0].weight, before)


def test_a_training_step_that_would_stay_eager_is_refused(tmp_path):
    class Own(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            return model(**inputs)["loss"].detach()

    trainer = classifying(Own, tmp_path, "cpu")()
    quipc.attach(trainer)
    with pytest.raises(quipc.Error, match=r"Own\.training_step does not call compute_loss"):
        trainer.train()


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"auto_find_batch_size": True, "ddp_static_graph": True}, {}, "auto_find_batch_size=True.*ddp_static_graph"),
        ({"torch_compile": True}, {}, "torch_compile=True"),
        ({"debug": "underflow_overflow"}, {}, "underflow_overflow"),
        ({}, {"precision": "bf16"}, "does not take precision"),
        ({}, {"memory_budget": "much"}, "memory_budget must be"),
    ],
)
def test_settings_are_refused_by_name_at_the_call(tmp_path, settings, options, message):
    with pytest.raises(quipc.CompileError, match=message):
        quipc.attach(classifying(transformers.Trainer, tmp_path, "cpu", **settings)(), **options)


def test_two_ranks_train_as_under_ddp(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command, variables = [*launch, "--local-addr=127.0.0.1", __file__, tmp_path], {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":

    def gathering(trainer, model, inputs):
        loss = model(**inputs)["loss"]
        trainer.log({"largest": trainer.accelerator.gather(loss.detach()).max().item()})
        return loss

    for kind in (transformers.Trainer, with_loss(gathering)):
        attached.assert_line_changes_nothing(classifying(kind, sys.argv[1], "cpu", gradient_accumulation_steps=2))
    assert torch.distributed.get_world_size() == 2

    from test_attach_lightning import fitted

    attached.assert_same_run(*(fitted("cpu", attach=attach, devices=2, strategy="ddp") for attach in (True, False)))
    # Gloo may abort a rank that exits while its group is alive.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
