"""Without a `seed`, the masks follow PyTorch's."""

import torch

import eager
import tiny_models as tiny


def test_the_default_seed_follows_manual_seed(device):
    model, batch = tiny.mlp(dropout=0.5), tiny.samples()

    def losses(before, after=None, optimizer=None, **options):
        torch.manual_seed(before)
        trainer = eager.compile_step(
            model, tiny.class_loss, batch, device, optimizer or eager.sgd(model, 0.0), **options
        )
        if after is not None:
            torch.manual_seed(after)
        return [round(trainer.step(batch).loss, 4) for _ in range(3)]

    optimizer = eager.sgd(model, 0.0)
    first, second = losses(1, optimizer=optimizer), losses(2)
    assert not set(first) & set(second)
    assert losses(2, after=1) == first
    assert losses(1, after=3, seed=2) == second
    assert not set(losses(1, optimizer=optimizer)) & set(first), "a run that is compiled again repeats its masks"
