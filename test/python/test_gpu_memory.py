"""The memory that a GPU really uses, and tensors that are too large for 32-bit offsets."""

import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import quipc
import tiny_models as tiny

pytestmark = [pytest.mark.cuda, pytest.mark.exclusive]

GIB = 2**30


def free_bytes():
    torch.cuda.synchronize()
    return torch.cuda.mem_get_info()[0]


@pytest.fixture(autouse=True)
def _nothing_left_from_earlier_tests():
    gc.collect()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("budget", [None, "2.5GiB"])
def test_the_memory_used_is_the_plans_and_stays_flat(budget):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 8, "max_position_embeddings": 1024}
    model, batch = tiny.llama(**sizes, num_attention_heads=8), tiny.tokens(16, 1024)
    before = free_bytes()
    model.cuda()
    trainer = eager.compile_step(model, tiny.lm_loss, batch, "cuda", eager.adamw(model), "bf16", memory_budget=budget)
    assert (trainer.plan.devices[0].recomputed_ops > 0) == bool(budget)
    for run in (trainer.step, trainer.evaluate):
        run(batch)
        used, (plan,) = before - free_bytes(), trainer.plan.devices
        assert 0.98 * (plan.total_bytes - plan.overhead_bytes) <= used <= plan.total_bytes <= plan.memory_budget
        for _ in range(40):
            trainer.step(batch)
            run(batch)
        assert before - free_bytes() == used


def test_the_default_budget_fits_a_card_with_no_room_for_two_copies_of_the_weights():
    def loss_fn(model, x):
        return model(x).square().mean()

    with torch.device("cuda"):
        layers = (nn.Sequential(nn.Linear(4096, 4096, bias=False), nn.LayerNorm(4096), nn.GELU()) for _ in range(16))
        model, batch = nn.Sequential(*layers), torch.randn(6144, 4096)
    with torch.no_grad():
        loss = loss_fn(model, batch).item()
    weights = eager.snapshot(model)
    torch.cuda.empty_cache()
    # Weights and gradients take 1 GiB each, and the whole step 4.25 GiB if it recomputes nothing.
    ballast = torch.empty(free_bytes() - 5 * GIB // 2, dtype=torch.uint8, device="cuda")

    with pytest.raises(quipc.Error, match="out of memory"):
        eager.compile_step(model, loss_fn, batch, "cuda", memory_budget="20GiB")
    assert all(parameter.is_cuda for parameter in model.parameters())

    trainer = eager.compile_step(model, loss_fn, batch, "cuda")
    (plan,) = trainer.plan.devices
    assert 5 * GIB // 2 < plan.total_bytes <= plan.memory_budget < 7 * GIB // 2
    assert plan.recomputed_ops > 0
    eager.assert_identical(eager.snapshot(model), weights)
    eager.assert_close(trainer.evaluate(batch), loss)
    eager.assert_close(trainer.step(batch).loss, loss)
    del ballast


def test_a_tensor_of_more_than_2_to_the_31_elements():
    def loss_fn(model, batch):
        return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * batch[2]).sum()

    if free_bytes() < 40 * GIB:
        pytest.skip("needs 40 GiB of GPU memory")
    width, rows = 4096, 2**31 // 4096 + 64
    model = nn.Sequential(nn.Linear(16, width), nn.GELU(), nn.LayerNorm(width), nn.SiLU())
    twin = eager.twin(model, "cpu")
    inputs, labels = torch.randn(rows, 16), torch.randint(width, (rows,))
    example = inputs, labels, torch.ones(rows)
    trainer = eager.compile_step(model, loss_fn, example, "cuda", memory_budget="38GiB", host_budget=0)
    assert trainer.plan.devices[0].arena_bytes > 4 * 2**31
    # Only the chosen rows count: the last, those around 2^31 elements, and those around 4 GiB.
    for end in (rows, 2**31 // width + 4, 2**30 // width + 4):
        chosen, weights = slice(end - 8, end), torch.zeros(rows)
        weights[chosen] = 1
        batch = inputs, labels, weights
        loss, expected = eager.gradients(twin, loss_fn, [tensor[chosen] for tensor in batch])
        eager.assert_close(trainer.gradients(batch), expected)
        eager.assert_close(trainer.evaluate(batch), loss)
