"""Convolution, pooling and resampling, and the layout that they keep."""

import subprocess
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import quipc
from op_cases import Compiled, assert_all_close, check_cases
from quipc._engine.files import native_file
from quipc._verifying.reference import without_tf32


def test_convolutions(device):
    smooth = {
        "plain": lambda image, filters, v: F.conv2d(image, filters[..., 0], v, (2, 1), (1, 2), (1, 2)),
        "grouped": lambda image, filters: F.conv2d(image[0], filters[:, :2, :, :, 0], groups=2, padding="same"),
        "patches": lambda image, filters, v: F.conv2d(image, filters[..., 0], v, (3, 2), 1),
        "pointwise": lambda image, filters: F.conv2d(image, filters[:, :, :1, :1, 0], None, (2, 3), (0, 1)),
        "shortcut": lambda image, filters: F.conv2d(image, filters[:, :, :1, :1, 0], None, 2),
        "line": lambda image, filters: F.conv1d(image[..., 0], filters[:, :1, :, 0, 0], None, 2, 1, 1, 4),
        "volume": lambda volume, filters, v: F.conv3d(volume, filters[:, :2], v, (2, 1, 1), (1, 0, 1), 1, 2),
        "transposed": lambda image, filters, v: F.conv_transpose2d(image, filters[..., 0], v, (2, 1), 1, 1, 1, (1, 2)),
        "transposed_volume": lambda volume, filters: F.conv_transpose3d(volume, filters[:, :1], None, 2, 1, 1, 2),
    }
    if device == "cpu":
        check_cases(device, smooth)
        return
    # cuDNN has no channels-last convolutions in f64.
    compiled = Compiled(smooth, device, torch.float32)
    with without_tf32():
        assert_all_close(compiled.gradients(), compiled.eager_gradients(), 1e-4)
    with pytest.raises(quipc.Error, match="no algorithm for this F64 convolution"):
        Compiled(smooth, device)


def test_pooling_and_what_follows_it_channels_last(device):
    def pooled(image):
        return F.max_pool2d(image, 3, 2, 1)

    smooth = {
        "max": lambda image: (pooled(image), F.max_pool2d(image, (2, 3), (3, 1), (1, 0), (1, 2), ceil_mode=True)),
        "max_positions": lambda image: (
            *F.max_pool2d(image, 3, 2, 1, return_indices=True),
            F.adaptive_max_pool2d(image, 4),
        ),
        "mean": lambda image: F.avg_pool2d(pooled(image), 3, 2, 1, ceil_mode=True, count_include_pad=False),
        "adaptive": lambda image: (F.adaptive_avg_pool2d(pooled(image), 1), F.adaptive_avg_pool2d(pooled(image), 2)),
        "resized": lambda image: (
            F.interpolate(pooled(image), scale_factor=2),
            F.interpolate(pooled(image), (5, 2), mode="bilinear"),
        ),
        "norms": lambda image, v, w: (
            F.group_norm(pooled(image), 2, v, w),
            F.batch_norm(pooled(image), None, None, v, w, training=True),
        ),
        "joined": lambda image: torch.cat([pooled(image), image[:, :1, :4, :3]], 1)[:, 1:].flatten(2).softmax(1),
    }
    pytorch_only = {
        "ties": lambda image: (
            pooled(image.relu()),
            pooled(image.relu() - 1),
            pooled(image * 0 - torch.inf).clamp(min=-1),
        )
    }
    check_cases(device, smooth, pytorch_only)


def test_the_core_aten_forms_of_layers(device):
    aten = torch.ops.aten
    smooth = {
        "softmax": lambda x: (aten._softmax(x, 0, False), aten._log_softmax(x, 1, False)),
        "group_norm": lambda image, v, w: aten.native_group_norm(image, v, w, 2, 4, 42, 2, 1e-5)[0],
        "adaptive": lambda image, volume: (
            aten._adaptive_avg_pool2d(image, [3, 2]),
            aten._adaptive_avg_pool3d(volume, [2, 2, 2]),
        ),
        "pads": lambda image: (aten.reflection_pad2d(image, [1, 2, 0, 1]), aten.replication_pad3d(image, [1] * 6)),
        "distances": lambda x, y: (aten._cdist_forward(x, y, 2, None), aten._pdist_forward(x, 3)),
        "dropout": lambda x: aten.native_dropout(x, 0.5, False),
    }
    pytorch_only = {"statistics": lambda image: aten.native_group_norm(image.detach(), None, None, 2, 4, 42, 2, 1e-5)}
    check_cases(device, smooth, pytorch_only)


class Residual(nn.Sequential):
    def forward(self, x):
        return F.relu(x + super().forward(x))


def small_resnet():
    def block():
        return Residual(nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16))

    stem = nn.Conv2d(3, 16, 7, 2, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, block(), block(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 8))


def class_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def pictures():
    return torch.randn(6, 3, 20, 20) + 3, torch.randint(8, (6,))


def test_no_activation_between_convolutions_is_channels_first(tmp_path):
    quipc.export(small_resnet(), class_loss, pictures(), tmp_path / "model.pt2", precision="bf16")
    command = [native_file("bin/quipc"), "compile", tmp_path / "model.pt2", "--target=cpu", "--emit=mlir", "-o", "-"]
    text = subprocess.check_output([*command, "--stop-after=differentiate"], text=True)
    for side in (10, 5):
        assert f"<6x{side}x{side}x16x" in text
        assert f"<6x16x{side}x{side}x" not in text


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_batch_norm_keeps_its_running_statistics_as_pytorch_does(device, precision):
    model = small_resnet()
    twin = eager.twin(model, device)
    trainer, optimizer = eager.compile_step(model, class_loss, pictures(), device, precision=precision), eager.sgd(twin)
    trainer.verify(pictures())
    for batch in (pictures() for _ in range(3)):
        trainer.step(batch)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            eager.step(twin, class_loss, batch, optimizer)
    tolerance = 1e-4 if precision == "fp32" else 2**-5
    eager.assert_close(dict(model.named_buffers()), dict(twin.named_buffers()), tolerance)
    eager.assert_close(trainer.evaluate(batch), eager.loss_of(twin.eval(), class_loss, batch), tolerance)


def test_pooling_keeps_its_gradient_across_stages_and_micro_batches(device):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3)),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 8)),
    )
    options = {"devices": [device] * 2, "placement": {"2": 1}, "micro_batches": 2, "precision": "fp32"}
    with warnings.catch_warnings(action="error", category=quipc.CompileWarning):
        trainer = quipc.compile(model, class_loss, pictures(), eager.sgd(model), **options)
    trainer.verify(pictures())
