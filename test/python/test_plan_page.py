"""The memory page of a plan, in a real browser."""

import pytest
from torch import nn

import browser
import eager
import finetuning
import quipc
import tiny_models as tiny

pytestmark = pytest.mark.skipif(not browser.PROGRAM, reason="no Chromium")

HOSTILE = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with browser.tab(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def shown(size):
    unit = (size.bit_length() - 1) // 10
    return f"{size / 1024**unit:.2f} {['B', 'KiB', 'MiB', 'GiB'][unit]}"


def assert_sound(tab, path):
    """It has raised and loaded nothing, and fits a phone."""
    tab.send("Emulation.setDeviceMetricsOverride", width=380, height=700, deviceScaleFactor=1, mobile=False)
    tab.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 380
    tab.send("Emulation.clearDeviceMetricsOverride")
    assert tab.evaluate(
        "[document.images.length, /NaN|undefined/.test(document.body.innerHTML.split('<script')[0])]"
    ) == [0, False]
    assert tab.seen("Runtime.exceptionThrown", "Log.entryAdded") == []
    assert [sent["request"]["url"] for sent in tab.seen("Network.requestWillBeSent")] == [path.as_uri()]


def test_a_trainers_page_shows_its_plan_and_follows_the_pointer(tab, tmp_path):
    model, path = tiny.mlp(), tmp_path / "plan.html"
    model.add_module(HOSTILE, nn.Sequential(nn.Linear(model[-1].out_features, 512), nn.Tanh()))
    trainer = eager.compile_step(model, tiny.class_loss, tiny.samples(), "cpu", stages=2, micro_batches=2)
    trainer.save_plan_page(path)
    tab.open(path)
    assert tab.evaluate("document.querySelectorAll('#timeline rect').length") >= 4
    for index, device in enumerate(trainer.plan.devices):
        tab.choose("#device", index)
        assert tab.text("#figures").split("\n")[:2] == ["Total", shown(device.total_bytes)]
    assert HOSTILE in tab.text("#modules")

    assert tab.text("#reading").startswith("The peak, command")
    tab.point_at("#chart")
    assert tab.evaluate("getComputedStyle(document.querySelector('#chart .cursor')).visibility") == "visible"
    assert "parameters" in tab.text("#legend")
    tab.point_at("#zoom", clicks=True)
    assert "parameters" not in tab.text("#legend")
    assert_sound(tab, path)
    with pytest.raises(quipc.Error, match=r"cannot write .*absent"):
        trainer.save_plan_page(tmp_path / "absent/plan.html")


def test_a_dry_run_draws_the_page_for_a_gpu_that_is_not_there(tab, tmp_path, out, capsys):
    base, data = finetuning.save_model(tmp_path / "base"), finetuning.write_texts(tmp_path / "a.jsonl", 8)
    path = tmp_path / "plan.html"
    assert finetuning.finetune(base, data, out, f"--dry-run --gpu A100 --plan-page {path}", "cuda:0") == 0
    printed = capsys.readouterr().out
    milliseconds = float(printed.split("a step is predicted to take ")[1].split()[0])
    tab.open(path)
    assert float(tab.text("#description").split(": ")[-1].split()[0]) == pytest.approx(milliseconds, abs=0.006)
    assert tab.text("#figures").split("\n")[1] == " ".join(printed.split("  total")[1].split()[:2])
    assert not tab.evaluate("document.querySelector('#pipeline').checkVisibility()")
    rows = tab.evaluate("document.querySelectorAll('#buffers tr').length")
    tab.point_at("#buffers button", clicks=True)
    assert tab.evaluate("document.querySelectorAll('#buffers tr').length") > rows
    assert_sound(tab, path)
    assert not out.exists()
