"""What `quipc finetune` tells beside its own log: trackers and samples."""

import json
import sys
from unittest import mock

import accelerate.tracking
import torch
import transformers

import finetuning
from finetuning import finetune, logged


def test_trackers_get_the_log_and_samples_show_both_models(tmp_path, out, device, monkeypatch, capsys):
    """accelerate's own classes run, over packages that send nothing. One of them fails in every step."""
    wandb, mlflow = mock.MagicMock(), mock.MagicMock(**{"log_metrics.side_effect": OSError("no answer")})
    mlflow.utils.validation.configure_mock(MAX_PARAM_VAL_LENGTH=500, MAX_PARAMS_TAGS_PER_BATCH=100)
    monkeypatch.setattr(accelerate.tracking, "get_available_trackers", lambda: ["wandb", "mlflow"])
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setitem(sys.modules, "mlflow", mlflow)
    monkeypatch.setenv("WANDB_PROJECT", "lamps")
    base = finetuning.save_model(tmp_path / "base")
    data = finetuning.write_rows(tmp_path / "a.jsonl", [{"prompt": "the lamp", "completion": " was lit at dusk"}])
    options = "--steps 20 --batch-size 1 --lr 1e-2 --precision fp32 --report-to wandb,mlflow --samples 3"
    assert finetune(base, data, out, options, device) == 0

    wandb.init.assert_called_once_with(project="lamps")
    assert wandb.config.update.call_args.args[0]["lr"] == 1e-2
    run = wandb.init.return_value
    assert {call.kwargs["step"]: call.args[0]["loss"] for call in run.log.call_args_list} == logged(out, "loss")
    assert (run.finish.call_count, mlflow.end_run.call_count) == (1, 1)
    printed = capsys.readouterr().out
    assert printed.count("the tracker mlflow has failed") == 1

    tokenizer, model = finetuning.tokenizer(), transformers.AutoModelForCausalLM.from_pretrained(base)
    ids = torch.tensor([tokenizer.encode("the lamp")])
    before = tokenizer.decode(model.generate(ids, max_new_tokens=64, do_sample=False)[0, ids.shape[1] :])
    expected = {"prompt": "<s>the lamp", "before": before, "after": " was lit at dusk</s>"}
    assert json.loads((out / "samples.jsonl").read_text()) == expected
    assert "after: ' was lit at dusk</s>'" in printed


def test_a_tracker_that_is_unknown_or_missing_stops_the_run_at_once(out, capsys, monkeypatch):
    monkeypatch.setattr(accelerate.tracking, "get_available_trackers", list)
    for name, message in (("wandbb", "mlflow, swanlab"), ("wandb", "pip install wandb")):
        assert finetune("absent", "absent", out, f"--report-to {name}") == 1
        assert message in capsys.readouterr().err
