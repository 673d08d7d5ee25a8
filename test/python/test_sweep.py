"""The script that tries every model of transformers tells its outcomes apart, and what it has found stays fixed."""

import re
import sys
from pathlib import Path

import pytest
import torch

import eager
import quipc

sys.path.append(str(Path(__file__).parents[2] / "scripts/models"))

import page
import trial
from tiny_batches import loss_fn
from trial import Verdict


@pytest.mark.parametrize("name", ["images/idefics3", "images/mistral3", "images/t5gemma2", "images/minimax_m3_vl"])
def test_a_model_verifies(name, device):
    assert trial.try_model(name, device, "fp32") == Verdict(trial.VERIFIED)


def test_a_wrong_loss_and_a_refusal_are_told_apart(monkeypatch):
    monkeypatch.setattr(trial, "loss_fn", lambda *given: loss_fn(*given) * (1 + torch.compiler.is_exporting()))
    assert trial.try_model("text/llama", "cpu").outcome == trial.WRONG
    monkeypatch.setattr(trial, "loss_fn", lambda *given: (loss := loss_fn(*given)) / loss.item())
    refusal = trial.try_model("text/llama", "cpu")
    text = page.render({"text/a": Verdict(trial.VERIFIED), "text/b": refusal, "text/c": None})
    assert "1 of 2 verify: `a`." in text
    assert "| `b` | Refused: item(), float()" in text
    assert "not been tried: `c`" in text


def test_gemma_3n_trains_until_it_would_clip_a_weight(device):
    model, (example, other) = trial.build("text/gemma3n_text")
    trainer = eager.compile_step(model, loss_fn, example, device, allow_unused=True)
    trainer.verify(other)
    with torch.no_grad():
        model.model.layers[1].altup.prediction_coefs.weight[0, 0] = 121
    with pytest.raises(quipc.InputError, match="beyond altup_coef_clip"):
        _ = trainer.step(other).loss


def test_the_inverse_of_erf_is_exact_up_to_its_tails(device):
    def weighted(model, batch):
        return (model[0].erfinv() * batch).sum()

    values = torch.tensor([0, 1e-30, -1e-4, 0.3, -0.5, 0.9, 1 - 1e-4, 1e-7 - 1], dtype=torch.float64)
    model, ones = torch.nn.ParameterList([values.clone()]), torch.ones_like(values)
    _, expected = eager.gradients(model, weighted, ones)
    trainer = eager.compile_step(model, weighted, ones, device)
    torch.testing.assert_close(trainer.gradients(ones)["0"].cpu(), expected["0"], rtol=1e-8, atol=0)
    assert trainer.evaluate(values.erfinv().reciprocal().nan_to_num(posinf=0)) == pytest.approx(7)


def test_the_page_has_nine_tenths_of_the_language_models_and_none_that_is_wrong():
    text = (Path(__file__).parents[2] / "docs/models.md").read_text()
    verified, tried = map(int, re.search(r"(\d+) of (\d+) verify", text).groups())
    assert verified >= 0.9 * tried
    assert not re.search(r"\| (Wrong|Crashed):", text)
