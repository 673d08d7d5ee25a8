"""A memory budget changes the plan, and nothing that the step computes."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

import eager
import quipc
import tiny_models as tiny

pytestmark = pytest.mark.usefixtures("buffers_alone")

# Another fusion rounds to bf16 at other places. A wrong mask or a lost chunk is off by tens of percent.
TOLERANCES = {"fp32": 1e-5, "bf16": 2**-6}


def least_bytes(model, loss_fn, batch, device, **options):
    with pytest.raises(quipc.MemoryBudgetError) as refusal:
        eager.compile_step(model, loss_fn, batch, device, memory_budget=1, **options)
    return refusal.value.least_bytes


def trainers_down_to_the_least(model, loss_fn, batch, device, fractions, **options):
    """Unconstrained, and then with each fraction of the memory that can be saved left in the budget."""
    free = eager.compile_step(copy.deepcopy(model), loss_fn, batch, device, **options)
    (plan,) = free.plan.devices
    assert (plan.recomputed_ops, plan.head_chunks) == (0, 1)
    yield free
    least = least_bytes(model, loss_fn, batch, device, **options)
    assert least < plan.total_bytes - plan.arena_bytes / 4
    for fraction in fractions:
        budget = least + int(fraction * (plan.total_bytes - least))
        trainer = eager.compile_step(copy.deepcopy(model), loss_fn, batch, device, memory_budget=budget, **options)
        assert trainer.plan.devices[0].total_bytes <= budget == trainer.plan.devices[0].memory_budget
        yield trainer


@pytest.mark.parametrize(
    ("build", "precision", "micro_batches"),
    [
        pytest.param(lambda: tiny.gpt2(dropout=0.2), "fp32", 2, id="gpt2-fp32"),
        pytest.param(lambda: tiny.lora(tiny.llama(attention_dropout=0.2), lora_dropout=0.2), "bf16", 1, id="lora-bf16"),
    ],
)
def test_gradients_are_the_same_at_every_budget(device, build, precision, micro_batches):
    model, batch = build(), tiny.tokens(8, 64)
    options = {"precision": precision, "micro_batches": micro_batches}
    free, *bounded = trainers_down_to_the_least(model, tiny.lm_loss, batch, device, (0.5, 0), **options)
    expected = free.gradients(batch)
    for trainer in bounded:
        assert trainer.plan.devices[0].recomputed_ops > 0
        eager.assert_close(trainer.gradients(batch), expected, TOLERANCES[precision])

    least = bounded[-1]
    budget = least.plan.devices[0].memory_budget
    eager.assert_close(least.evaluate(batch), eager.loss_of(model.eval(), tiny.lm_loss, batch), TOLERANCES[precision])
    assert least.verify(batch).dropout_disabled
    assert least.plan.devices[0].total_bytes <= budget == least.plan.devices[0].memory_budget
    for _ in range(3):
        eager.assert_close(least.step(batch).loss, free.step(batch).loss, TOLERANCES[precision])


def test_recomputation_draws_the_same_mask_after_a_transpose(device):
    def loss_fn(model, x):
        for layer in model:
            x = F.dropout(F.gelu(layer(x)).mT, 0.5)
        return x.square().mean()

    model, batch = nn.ModuleList(nn.Linear(48, 48) for _ in range(6)), torch.randn(32, 48, 48)
    free, *bounded = trainers_down_to_the_least(model, loss_fn, batch, device, (0.7, 0.3, 0))
    for _ in range(2):  # each step has masks of its own
        expected = free.gradients(batch)
        for trainer in bounded:
            assert trainer.plan.devices[0].recomputed_ops > 0
            eager.assert_close(trainer.gradients(batch), expected, TOLERANCES["fp32"])
        assert not any(trainer.step(batch).skipped for trainer in (free, *bounded))


def residual_stream(depth, width):
    layers = nn.ModuleList(nn.Linear(width, width).requires_grad_(False) for _ in range(depth))
    return nn.ModuleDict({"layers": layers, "scales": nn.ParameterList(torch.rand(width) for _ in layers)})


def residual_loss(model, x):
    for layer, scale in zip(model["layers"], model["scales"], strict=True):
        x = x + layer(F.rms_norm(x, scale.shape)) * scale
    return x.square().mean()


def test_a_deep_residual_stream_keeps_checkpoints_and_not_each_of_its_terms():
    model, batch = residual_stream(48, 32), torch.randn(2048, 32)
    free, least = trainers_down_to_the_least(model, residual_loss, batch, "cpu", (0,), precision="bf16")
    assert least.plan.devices[0].arena_bytes < 20 * batch.nbytes  # the terms alone take 24 times as much
    eager.assert_close(least.gradients(batch), free.gradients(batch), TOLERANCES["bf16"])


def test_forgetting_two_thirds_of_a_residual_stream_costs_next_to_no_time():
    model, batch = residual_stream(24, 256), torch.randn(512, 256)
    free = eager.compile_step(copy.deepcopy(model), residual_loss, batch, "cpu", precision="bf16")
    budget = free.plan.devices[0].total_bytes - 16 * batch.nbytes
    bounded = eager.compile_step(model, residual_loss, batch, "cpu", precision="bf16", memory_budget=budget)
    assert bounded.plan.predicted_ms < 1.002 * free.plan.predicted_ms
    eager.assert_close(bounded.gradients(batch), free.gradients(batch), TOLERANCES["bf16"])


def test_a_refusal_names_the_least_budget_and_leaves_the_model_alone(device):
    model, batch = tiny.mlp(), tiny.samples(512)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    least = least_bytes(model, tiny.class_loss, batch, device)
    with pytest.raises(quipc.CompileError, match=f"does not fit in .* least that would do is {least} bytes") as refusal:
        eager.compile_step(model, tiny.class_loss, batch, device, memory_budget=0.98 * least)
    assert pickle.loads(pickle.dumps(refusal.value)).least_bytes == least
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


def test_a_budget_may_be_bytes_or_text():
    model = nn.Linear(4, 4, device="meta")
    sizes = {"20GiB": 20 * 2**30, " 5 GB": 5 * 10**9, "1.5mib": 3 * 2**19, 2e9: 2 * 10**9, ("512MiB",): 2**29}
    for budget, size in sizes.items():
        plan = eager.compile_step(model, lambda m, x: m(x).sum(), torch.ones(4), "cpu", memory_budget=budget).plan
        assert plan.devices[0].memory_budget == size
    assert "512.00 MiB" in str(plan)


def test_all_programs_share_one_arena(device):
    model, batch = tiny.mlp(dropout=0.5), tiny.samples(4096)
    trainer = eager.compile_step(model, tiny.class_loss, batch, device)
    (alone,) = trainer.plan.devices
    trainer.evaluate(batch)
    trainer.verify(batch)
    (together,) = trainer.plan.devices
    assert together.memory_budget == alone.memory_budget
    assert together.total_bytes <= alone.total_bytes + 0.03 * alone.arena_bytes


WORDS, WIDTH, ROWS, LENGTH = 4096, 8, 4, 512


def mostly_head(tied=False):
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WORDS, bias=not tied))
    if tied:
        model[2].weight = model[0].weight
    return model


def head_batch(soft=False):
    tokens, labels = torch.randint(WORDS, (2, ROWS, LENGTH))
    labels = torch.randn(ROWS, LENGTH, WORDS).mul(4).softmax(-1) if soft else labels.where(labels % 7 > 0, -100)
    return tokens, labels, torch.rand(ROWS, LENGTH)


def head_loss(model, batch, **options):
    return F.cross_entropy(model(batch[0]).flatten(0, 1).float(), batch[1].flatten(0, 1), **options)


def shifted_loss(model, batch):
    return F.cross_entropy(model(batch[0])[:, :-1].flatten(0, 1), batch[1][:, 1:].flatten())


def weighted_loss(model, batch):
    return (head_loss(model, batch, reduction="none") * batch[2].flatten()).sum() / batch[2].sum()


def perplexity(model, batch):
    return head_loss(model, batch).exp()


@pytest.mark.parametrize("soft", [False, True], ids=["hard", "soft"])
def test_the_heads_error_does_not_grow_with_its_chunks(device, soft):
    def exact_loss(model, batch):
        return F.cross_entropy(model(batch[0]).flatten(0, 1), (batch[1].double() if soft else batch[1]).flatten(0, 1))

    model, batch = mostly_head(), head_batch(soft)
    _, exact = eager.gradients(copy.deepcopy(model).double(), exact_loss, batch)
    chunks, errors = [], []
    # The host's compiler takes long over 256 chunks, so the CPU goes that far only once.
    fractions = (0.3,) if soft and device == "cpu" else (0.3, 0)
    for trainer in trainers_down_to_the_least(model, head_loss, batch, device, fractions, precision="bf16"):
        gradients = trainer.gradients(batch)
        chunks.append(trainer.plan.devices[0].head_chunks)
        errors.append({name: eager.relative_error(gradients[name], exact[name]) for name in exact})
    assert 1 == chunks[0] < chunks[1] < 256
    assert chunks[2:] == [256] * fractions.count(0)
    for name, whole in errors[0].items():
        assert whole < 2**-6
        assert all(chunked[name] <= 1.1 * whole + 1e-6 for chunked in errors[1:]), (name, errors)


@pytest.mark.parametrize(
    ("loss_fn", "tied"), [(shifted_loss, False), (weighted_loss, False), (perplexity, False), (head_loss, True)]
)
def test_a_chunked_head_matches_pytorch(device, loss_fn, tied):
    model, batch = mostly_head(tied), head_batch()
    loss, expected = eager.gradients(model, loss_fn, batch)
    most_of_the_logits = 3 * ROWS * LENGTH * WORDS
    trainer = eager.compile_step(model, loss_fn, batch, device, memory_budget=most_of_the_logits)
    assert trainer.plan.devices[0].head_chunks > 1
    eager.assert_close(trainer.gradients(batch), expected)
    eager.assert_close(trainer.evaluate(batch), loss)
    eager.assert_close(trainer.step(batch).loss, loss)


def test_compiling_frees_the_old_weights_without_the_garbage_collector(device):
    model = tiny.mlp().to(device)
    storages = [StorageWeakRef(parameter.untyped_storage()) for parameter in model.parameters()]
    gc.disable()
    try:
        eager.compile_step(model, tiny.class_loss, tiny.samples(), device)
        assert all(storage.expired() for storage in storages)
    finally:
        gc.enable()


def test_the_limits_that_suit_the_largest_bucket_serve_the_others(device):
    model, options = tiny.bigram(), {"buckets": [16, 60, 64]}
    free, *bounded = trainers_down_to_the_least(
        model, tiny.bigram_loss, tiny.tokens(16, 64), device, (0.5, 0), **options
    )
    for batch in (tiny.tokens(16, length) for length in options["buckets"]):
        for trainer in bounded:
            eager.assert_close(trainer.gradients(batch), free.gradients(batch), TOLERANCES["fp32"])
