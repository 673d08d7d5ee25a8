"""Metrics beside the loss, and profiles."""

import pytest
import torch

import eager
import quipc
import tiny_models as tiny


def loss_and_metrics(model, batch):
    logits = model(batch[0])
    counted = batch[1] >= 0
    loss = torch.nn.functional.cross_entropy(logits, batch[1])
    metrics = {"top 32": ((logits.gather(1, batch[1].clamp(0)[:, None])[:, 0] > 0) & counted).sum() / counted.sum()}
    return loss, {**metrics, "size": logits.square().mean()} if model.training else {}


@pytest.mark.parametrize(("stages", "micro_batches"), [(1, 1), (2, 4)])
def test_metrics_are_the_whole_batchs_and_take_no_gradient(device, stages, micro_batches):
    model, batches = tiny.SkippingMlp(2), [tiny.samples() for _ in range(2)]
    batches[0][1][:7] = -100
    twin = eager.twin(model, device)
    trainer = eager.compile_step(
        model, loss_and_metrics, batches[0], device, stages=stages, micro_batches=micro_batches
    )
    trainer.verify(batches[0])
    for result, batch in [(trainer.step(batch), batch) for batch in batches]:
        eager.assert_close(result.metrics, eager.loss_of(twin, loss_and_metrics, batch)[1])
        eager.assert_close(result.loss, eager.step(twin, tiny.class_loss, batch, eager.sgd(twin)))
    assert "'size'" in repr(result)
    if stages == 1:
        eager.assert_close(trainer.evaluate(batch), eager.loss_of(twin, tiny.class_loss, batch))


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        (
            lambda logits: {"rows": logits.mean(1)},
            r"the metric rows must be a scalar tensor, but it has the shape \[16\]",
        ),
        (lambda logits: {"rate": 0.5}, "the metric rate must be a scalar tensor, but it is 0.5"),
        (lambda logits: {3: logits.mean()}, "a metric's name must be printable text, not 3"),
        (lambda logits: logits, "a scalar tensor, or one and a dict of metrics, but it returned tuple"),
    ],
)
def test_a_bad_metric_is_named(metrics, message):
    with pytest.raises(quipc.CompileError, match=message):
        eager.compile_step(tiny.mlp(), lambda m, b: (m(b[0]).mean(), metrics(m(b[0]))), tiny.samples(), "cpu")


def test_a_profile_times_each_kernel_and_changes_no_state(device):
    model, batch = tiny.mlp(dropout=0.5), tiny.samples(256)
    optimizer = eager.adamw(model)
    trainer = eager.compile_step(model, tiny.class_loss, batch, device, optimizer, deterministic=True)
    assert trainer.step(batch).metrics == {}

    def state():
        return {**eager.snapshot(model, optimizer), **trainer.gradients(batch), "generator": torch.get_rng_state()}

    before, weights = state(), eager.snapshot(model)
    profile = trainer.profile(batch)
    eager.assert_identical(state(), before)
    eager.assert_identical(eager.snapshot(model), weights)
    assert len(profile.kernels) == trainer.plan.devices[0].kernels
    assert all(kernel.milliseconds > 0 and kernel.share_of_limit > 0 for kernel in profile.kernels)
    first = next(kernel for kernel in profile.kernels if kernel.kind == "matmul" and kernel.module == "0")
    assert first.teraflops * 1e9 * first.milliseconds == pytest.approx(2 * 256 * 24 * 64)
    assert "TFLOP/s" in str(profile)
    assert "GB/s" in str(profile)
