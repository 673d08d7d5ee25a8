"""CTC losses have PyTorch's values and gradients."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import families
import quipc

FRAMES, CLASSES = 12, 5


def draw(frames=(12, 9, 7, 1), lengths=(6, 3, 0, 1), blank=0):
    """So few classes that labels repeat."""
    labels = torch.tensor([own for own in range(CLASSES) if own != blank])
    return {
        "x": torch.randn(len(frames), FRAMES, 8),
        "targets": labels[torch.randint(CLASSES - 1, (len(frames), 15))],
        "frames": torch.tensor(frames),
        "lengths": torch.tensor(lengths),
    }


def ctc(model, batch, normalize=True, **options):
    scores = model(batch["x"]).transpose(0, 1)
    scores = scores.log_softmax(-1) if normalize else -scores.abs()
    return F.ctc_loss(scores, batch["targets"], batch["frames"], batch["lengths"], **options)


def check(loss_fn, batches, device, model=None, **options):
    model = model or nn.Linear(8, CLASSES)
    twin, trainer = eager.twin(model, "cpu"), eager.compile_step(model, loss_fn, batches[0], device, **options)
    for batch in batches:
        loss, expected = eager.gradients(twin, loss_fn, batch)
        eager.assert_close(trainer.gradients(batch), expected)
        eager.assert_close(trainer.evaluate(batch), loss)
    return trainer


def test_the_lengths_are_data_and_rows_may_be_split(device):
    batches = [draw(), draw((5, 12, 12, 8), (2, 1, 5, 4))]
    trainer = check(ctc, batches, device, micro_batches=2)
    trainer.verify(batches[1])
    for wrong in (draw(frames=(13, 9, 7, 1)), draw(lengths=(16, 1, 1, 1)), draw() | {"targets": draw()["targets"] + 4}):
        with pytest.raises(quipc.InputError):
            float(trainer.step(wrong).loss)


def test_rows_without_an_alignment_may_count_as_zero(device):
    def loss_fn(model, batch):
        """PyTorch's gradient is not the true one for scores that are not normalized."""
        losses = ctc(model, batch, normalize=False, blank=2, reduction="none", zero_infinity=True)
        return (losses * torch.arange(1, 6, device=losses.device)).sum()

    check(loss_fn, [draw((12, 3, 12, 0, 0), (4, 4, 15, 0, 1), blank=2)], device)


def test_otherwise_they_skip_the_step(device):
    batch = draw(lengths=(6, 3, 0, 2))
    result = eager.compile_step(nn.Linear(8, CLASSES), ctc, batch, device).step(batch)
    assert result.skipped
    assert result.loss == torch.inf


def test_joined_targets_a_single_row_and_lengths_in_python(device):
    def loss_fn(model, batch):
        scores = model(batch["x"]).log_softmax(-1).transpose(0, 1)
        joined = nn.CTCLoss(reduction="sum")(scores, batch["targets"][0, :10], batch["frames"], batch["lengths"])
        return joined + F.ctc_loss(scores[:, 0], batch["targets"][1, :3], (11,), (3,))

    check(loss_fn, [draw(), draw((12, 12, 12, 12), (1, 2, 3, 4))], device)


def test_a_speech_model_of_transformers(device):
    front = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "num_conv_pos_embedding_groups": 2}
    model = families.stock("ForCTC", "wav2vec2", **families.SIZES, **front, vocab_size=CLASSES).eval()
    labels = torch.tensor([[1, 1, 3, -100], [-100, 2, -100, 4]])
    batch = {"input_values": torch.randn(2, 48), "labels": labels}
    trainer = eager.compile_step(model, lambda m, b: m(**b).loss, batch, device, allow_unused=True)
    trainer.verify(batch)
    with pytest.raises(quipc.InputError, match="vocabulary"):
        float(trainer.step(batch | {"labels": labels + 1}).loss)
