"""A large output head computes only the rows that have a label."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import quipc

ROWS, WIDTH, CLASSES, IGNORED = 1100, 16, 8200, -100
# Two roundings of bf16. One row too many or too few among 1,100 is an error of 3%.
TOLERANCE = 2**-7


class Head(nn.Module):
    def __init__(self, kind, classes=CLASSES):
        super().__init__()
        self.embedding, self.body = nn.Embedding(classes, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, classes, bias=kind == "biased").requires_grad_(kind != "frozen")
        if kind == "tied":
            self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.body(self.embedding(ids)))


def plain(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1).float(), batch[1].flatten())


def capped_and_shifted(model, batch):
    logits = (model(batch[0]) / 2).tanh() * 2
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), batch[1][:, 1:].flatten())


def smoothed_by_row(model, batch):
    logits = model(batch[0]).flatten(0, 1).float()
    losses = F.cross_entropy(logits, batch[1].flatten(), reduction="none", label_smoothing=0.1)
    return (losses * torch.linspace(0, 1, len(losses), device=losses.device)).mean()


def masked_with_statistics(model, batch):
    """As TRL's head, which scores label 0 in the other rows and masks each result afterwards."""
    logits, is_ignored = model(batch[0]).flatten(0, 1).float(), batch[1] == IGNORED
    labels, log_probs = batch[1].clamp(min=0).flatten(), logits.log_softmax(-1)
    by_row = (
        F.cross_entropy(logits, labels, reduction="none"),
        -(log_probs.exp() * log_probs).sum(-1),
        logits.argmax(-1),
    )
    losses, entropies, tops = (values.view_as(is_ignored).masked_fill(is_ignored, 0) for values in by_row)
    first, second = (losses * (1 + tops / CLASSES / 100) + entropies).sum(1).chunk(2)
    return (first + 2 * second).sum() / ROWS


def labelled(share, rows=2):
    ids = torch.randint(CLASSES, (rows, ROWS // 2))
    return ids, ids.roll(1, 1).where(torch.rand(ids.shape) < share, IGNORED)


@pytest.mark.parametrize(
    ("kind", "loss_fn", "options"),
    [
        ("frozen", capped_and_shifted, {}),
        ("tied", plain, {"memory_budget": "12MiB", "micro_batches": 2}),
        ("biased", smoothed_by_row, {"deterministic": True}),
        ("trained", plain, {"stages": 2}),
        ("frozen", masked_with_statistics, {}),
    ],
)
@pytest.mark.parametrize("classes", [CLASSES, CLASSES + 1], ids=["aligned", "padded"])
def test_skipping_rows_changes_no_gradient(device, buffers_alone, kind, loss_fn, options, classes):
    model, rows = Head(kind, classes), 2 * options.get("micro_batches", 1)
    twin, example, sparse = eager.twin(model, device), labelled(1, rows), labelled(0.1, rows)
    trainer = eager.compile_step(model, loss_fn, example, device, eager.sgd(model, 0), "bf16", **options)
    if device == "cpu" or torch.cuda.get_device_capability()[0] == 9:
        assert "counted" in str(trainer.profile(labelled(0, rows)).kernels)
    assert (trainer.plan.devices[-1].head_chunks > 1) == ("memory_budget" in options)
    for batch in (example, sparse):
        loss, gradients = eager.gradients(twin, loss_fn, batch)
        eager.assert_close(trainer.gradients(batch), gradients, TOLERANCE)
    eager.assert_close(trainer.step(sparse).loss, loss, 1e-3)


def dividing_by_the_logits(model, batch):
    """Padded columns get infinite values and derivatives, which a row's own factor must not see."""
    logits = model(batch[0]).float()
    inverses = logits[..., :1].abs().sqrt() / (
        logits.square() + torch.linspace(1, 2, CLASSES + 1, device=logits.device)
    )
    return inverses.log().softmax(-1).square().sum() + inverses.mean() + inverses.gather(-1, batch[0][..., None]).mean()


def test_a_padded_vocabulary_reaches_no_result(device):
    model, batch = Head("biased", CLASSES + 1), labelled(1, 1)
    twin = eager.twin(model, device)
    trainer = eager.compile_step(model, dividing_by_the_logits, batch, device, precision="bf16")
    assert "8256" in str(trainer.profile(batch).kernels)
    autocast, exact = (eager.gradients(twin, dividing_by_the_logits, batch, each)[1] for each in ("bf16", "fp32"))
    eager.assert_within_twice(trainer.gradients(batch), autocast, exact)


def test_no_label_and_no_number_in_unlabelled_rows_give_no_nan(device):
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]).float(), batch[1], reduction="sum")

    if device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("this card computes every row")
    model, x, labels = nn.Linear(WIDTH, CLASSES, bias=False), torch.randn(ROWS, WIDTH), labelled(0.2)[1].flatten()
    twin = eager.twin(model, device)
    trainer = eager.compile_step(model, loss_fn, (x, labels), device, precision="bf16")
    gradients = trainer.gradients((x.where(labels[:, None] != IGNORED, torch.nan), labels))
    eager.assert_close(gradients, eager.gradients(twin, loss_fn, (x, labels))[1], TOLERANCE)
    nothing = x, torch.full_like(labels, IGNORED)
    assert not trainer.gradients(nothing)["weight"].any()
    assert trainer.step(nothing).loss == 0


def test_whatever_else_reads_the_logits_sees_all_rows(device):
    def loss_fn(model, batch):
        logits = model(batch[0]).flatten(0, 1).float()
        return F.cross_entropy(logits, batch[1].flatten()), {"top": logits.amax(-1).mean()}

    model, batch = Head("trained"), labelled(0.3)
    expected = eager.loss_of(eager.twin(model, device), loss_fn, batch)[1]["top"]
    trainer = quipc.compile(model, loss_fn, batch, eager.sgd(model), devices=[device], precision="bf16")
    eager.assert_close(trainer.step(batch).metrics["top"], expected, 2e-3)
