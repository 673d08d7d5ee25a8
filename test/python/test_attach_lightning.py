"""`quipc.attach` on Lightning's `Trainer`."""

import contextlib

import lightning
import pytest
import torch
import torchmetrics
from torch.nn import functional as F

import attached
import eager
import quipc
import tiny_models as tiny


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.accuracy = tiny.mlp(), torchmetrics.Accuracy("multiclass", num_classes=64, top_k=20)

    def forward(self, x):
        return self.body(x)

    def training_step(self, batch, batch_idx):
        x, y, names = batch
        logits = self(x)
        loss = F.cross_entropy(logits, y) * (1 + self.current_epoch)
        self.accuracy(logits, y)
        self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_epoch=True, batch_size=4)
        if batch_idx == 1:
            self.log("index", float(batch_idx))
        return {"loss": loss, "names": names}

    def configure_optimizers(self):
        optimizer = eager.adamw(self)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Recording(lightning.Callback):
    def __init__(self):
        self.log_history = []

    def on_train_batch_end(self, trainer, module, outputs, batch, _):
        assert outputs["names"] == batch[2]
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        self.log_history.append(metrics | {"step": trainer.global_step, "output": float(outputs["loss"])})


def make_trainer(device, **settings):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    return lightning.Trainer(accelerator=device, **{"devices": 1} | quiet | settings)


def fitted(device, *, attach, epochs=2, resume=None, save=None, **settings):
    torch.manual_seed(0)
    module, recording = Module(), Recording()
    rows = [(x, y, f"row {index}") for index, (x, y) in enumerate(zip(*tiny.samples(18), strict=True))]
    before = eager.snapshot(module)
    trainer = make_trainer(
        device, max_epochs=epochs, callbacks=recording, accumulate_grad_batches=2, gradient_clip_val=0.5, **settings
    )
    if attach:
        quipc.attach(trainer)
    with attached.without_eager_steps() if attach else contextlib.nullcontext():
        trainer.fit(module, torch.utils.data.DataLoader(rows, 4), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return recording.log_history, {name: value - before[name] for name, value in eager.snapshot(module).items()}


def test_steps_metrics_and_checkpoints_are_lightnings_own(tmp_path, device):
    expected, path = fitted(device, attach=False), tmp_path / "last.ckpt"
    attached.assert_same_run(fitted(device, attach=True), expected)
    fitted(device, attach=True, epochs=1, save=path)
    log, moves = fitted(device, attach=True, resume=path)
    assert log[-1]["step"] == 6
    eager.assert_close(moves, expected[1], 1e-3)


class Skipping(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(6, 3, bias=False), torch.nn.BatchNorm1d(3))

    def training_step(self, batch, batch_idx):
        if batch_idx == 0:
            return None
        x, y, weights = batch
        loss = F.cross_entropy(self.body(x), y) * weights.mean()
        return None if loss.isnan() else loss

    def configure_optimizers(self):
        return eager.adamw(self)


def test_skipped_batches_and_weight_averaging(device):
    def trained(*, attach):
        torch.manual_seed(0)
        module, weights = Skipping(), torch.ones(16).index_fill(0, torch.tensor(9), torch.nan)
        rows = torch.utils.data.TensorDataset(torch.randn(16, 6), torch.arange(16) % 3, weights)
        averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(1e-2, swa_epoch_start=1, device=None)
        trainer = make_trainer(device, max_epochs=2, callbacks=averaging)
        if attach:
            quipc.attach(trainer)
        trainer.fit(module, torch.utils.data.DataLoader(rows, 4))
        return eager.snapshot(module)

    eager.assert_close(trained(attach=True), trained(attach=False))


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 2e-2), ("bf16-true", 2e-2), ("64-true", 1e-6)])
def test_precisions(device, precision, tolerance):
    logs = [fitted(device, attach=attach, epochs=1, precision=precision)[0] for attach in (True, False)]
    eager.assert_close(*([entry["output"] for entry in log] for log in logs), tolerance)


def test_fp16_goes_through_the_trainers_own_scaler(device):
    def outputs(*, attach):
        scaler = torch.amp.GradScaler(device, init_scale=256)
        plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", device, scaler)
        return [entry["output"] for entry in fitted(device, attach=attach, epochs=1, plugins=plugin)[0]]

    eager.assert_close(outputs(attach=True), outputs(attach=False), 2e-3)


def test_what_cannot_be_honoured_is_refused_by_name():
    with pytest.raises(quipc.CompileError, match="spawns or forks"):
        quipc.attach(make_trainer("cpu", strategy="ddp_spawn"))
    trainer, module = make_trainer("cpu", max_steps=1), Module()
    module.automatic_optimization = False
    quipc.attach(trainer)
    with pytest.raises(quipc.CompileError, match="automatic_optimization=False"):
        trainer.fit(module, torch.utils.data.DataLoader(list(zip(*tiny.samples(), strict=True))))
