"""What a budget moves to the host's memory changes nothing that the step computes."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import quipc
import tiny_models as tiny
from quipc._binding.views import lies_on_host
from quipc._devices.host_link import gigabytes_per_second, round_speed
from quipc._devices.host_memory import pinnable_bytes
from quipc._training import api

pytestmark = pytest.mark.usefixtures("buffers_alone")

MIB, GIB = 2**20, 2**30


def plan_of(model, loss_fn, batch, device, optimizer=eager.adamw, **options):
    """Compiles no kernel."""
    model = copy.deepcopy(model).to("meta")
    return eager.compile_step(model, loss_fn, batch, device, optimizer(model), **options).plan


def least_bytes(*arguments, **options):
    with pytest.raises(quipc.MemoryBudgetError) as refusal:
        plan_of(*arguments, memory_budget=1, **options)
    return refusal.value.least_bytes


def assert_trains_as_eager(trainer, model, optimizer, twin, loss_fn, batch, steps=3):
    twins_optimizer = eager.adamw(twin)
    eager.assert_close(trainer.gradients(batch), eager.gradients(twin, loss_fn, batch)[1])
    for _ in range(steps):
        eager.assert_close(trainer.step(batch).loss, eager.step(twin, loss_fn, batch, twins_optimizer))
    eager.assert_close(eager.snapshot(model, optimizer), eager.snapshot(twin, twins_optimizer), 1e-3)


class Residual(nn.Module):
    def __init__(self, layers=6, width=32, inner=32, words=64, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Dropout(dropout), nn.Linear(inner, width)
            )
            for _ in range(layers)
        )

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = x + layer(x)
        return x


def square_loss(model, tokens):
    return model(tokens).square().mean()


def with_frozen_weights(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.dim() == 1 and "embedding" not in name)
    return model


@pytest.mark.parametrize(("stages", "micro_batches"), [(1, 1), (1, 2), (2, 4)])
def test_activations_wait_on_the_host_below_what_recomputation_reaches(device, stages, micro_batches):
    model, batch = Residual(layers=8), torch.randint(64, (4, 192))
    options = {"stages": stages, "micro_batches": micro_batches}
    job = model, square_loss, batch, device
    without, least = least_bytes(*job, **options), least_bytes(*job, host_budget="1GiB", **options)
    assert least < 0.95 * without
    twin, optimizer = eager.twin(model, device), eager.adamw(model)
    budget = (least + without) // 2
    trainer = eager.compile_step(*job, optimizer, memory_budget=budget, host_budget="1GiB", **options)
    assert all(plan.total_bytes <= budget for plan in trainer.plan.devices)
    assert any(0 < plan.host_arena_bytes < plan.copied_bytes for plan in trainer.plan.devices)
    assert_trains_as_eager(trainer, model, optimizer, twin, square_loss, batch)


def test_parking_keeps_the_masks_of_dropout(device):
    model, batch = tiny.lora(tiny.llama(attention_dropout=0.2), lora_dropout=0.2), tiny.tokens(8, 64)
    job = tiny.lm_loss, batch, device
    free = eager.compile_step(copy.deepcopy(model), *job, precision="bf16")
    options = {"precision": "bf16", "host_budget": "1GiB"}
    budget = least_bytes(model, *job, eager.sgd, **options)
    trainer = eager.compile_step(model, *job, memory_budget=budget, **options)
    assert trainer.plan.devices[0].host_arena_bytes > 0
    eager.assert_close(trainer.gradients(batch), free.gradients(batch), 2**-6)
    assert trainer.verify(batch).dropout_disabled
    assert "host_copy" in {kernel.kind for kernel in trainer.profile(batch).kernels}


def test_the_optimizers_state_lies_on_the_host_and_stays_the_optimizers(device, tmp_path):
    model, batch = Residual(layers=2, width=128, inner=256), torch.randint(64, (2, 8))
    job = square_loss, batch, device
    (plain,) = plan_of(model, *job).devices
    options = {"memory_budget": plain.total_bytes - int(0.8 * plain.optimizer_bytes), "host_budget": "1GiB"}
    twin, optimizer = eager.twin(model, device), eager.adamw(model)
    trainer = eager.compile_step(model, *job, optimizer, **options)
    (plan,) = trainer.plan.devices
    assert plan.host_optimizer_bytes == plan.host_bytes > 0.99 * plain.optimizer_bytes
    assert "on the host" in str(plan)
    assert_trains_as_eager(trainer, model, optimizer, twin, square_loss, batch)
    moments = optimizer.state[model.embedding.weight]["exp_avg"]
    assert lies_on_host(moments)
    assert moments.device == model.embedding.weight.device

    # Neither a later program nor a profile loses it, and a checkpoint does not depend on where it lay.
    before = eager.snapshot(model, optimizer)
    trainer.evaluate(batch)
    trainer.profile(batch)
    eager.assert_identical(eager.snapshot(model, optimizer), before)
    trainer.save_checkpoint(tmp_path / "checkpoint")
    other = Residual(layers=2, width=128, inner=256)
    others_optimizer = eager.adamw(other)
    resumed = eager.compile_step(other, *job, others_optimizer)
    resumed.load_checkpoint(tmp_path / "checkpoint")
    eager.assert_identical(eager.snapshot(other, others_optimizer), before)

    for state in (optimizer.state, others_optimizer.state):
        for entry in state.values():
            entry["exp_avg"].mul_(3)
    for own in (trainer, resumed):
        own.step(batch)
    eager.assert_close(eager.snapshot(model, optimizer), eager.snapshot(other, others_optimizer))


def test_master_weights_and_a_traced_rules_state_go_there_too(device):
    def optimizer_of(model):
        return torch.optim.RMSprop(model.parameters(), lr=1e-3, momentum=0.9)

    model, batch = Residual(layers=1, width=128, inner=128).bfloat16(), torch.randint(64, (2, 8))
    job, twin = (square_loss, batch, device), copy.deepcopy(model)
    options = {"precision": "bf16", "host_budget": "1GiB"}
    free = eager.compile_step(twin, *job, optimizer_of(twin), **options)
    budget = least_bytes(model, *job, optimizer_of, **options)
    trainer = eager.compile_step(model, *job, optimizer_of(model), memory_budget=budget, **options)
    assert trainer.plan.devices[0].host_optimizer_bytes > 0.95 * free.plan.devices[0].optimizer_bytes
    for _ in range(3):
        eager.assert_close(trainer.step(batch).loss, free.step(batch).loss, 2**-6)
    eager.assert_close(eager.snapshot(model), eager.snapshot(twin), 2**-6)


def test_a_frozen_embedding_goes_first_and_remains_the_models(device):
    model, batch = with_frozen_weights(Residual(layers=2, words=8192)), torch.randint(8192, (2, 64))
    job, table = (square_loss, batch, device), model.embedding.weight
    budget = plan_of(model, *job).devices[0].total_bytes - table.nbytes // 2
    twin, optimizer = eager.twin(model, device), eager.adamw(model)
    trainer = eager.compile_step(model, *job, optimizer, memory_budget=budget, host_budget="1GiB")
    (plan,) = trainer.plan.devices
    assert (plan.host_bytes, plan.copied_bytes, plan.recomputed_ops) == (table.nbytes, 0, 0)
    assert lies_on_host(table)
    assert_trains_as_eager(trainer, model, optimizer, twin, square_loss, batch)

    def assert_follows(own):
        expected = eager.loss_of(twin, square_loss, batch)
        eager.assert_close(own.evaluate(batch), expected)
        eager.assert_close(eager.loss_of(model, square_loss, batch), expected)

    with torch.no_grad():
        for own in (model, twin):
            own.embedding.weight.mul_(2)
    assert_follows(trainer)
    kept = table.detach()
    for own in (model, twin):
        own.embedding.weight.data = own.embedding.weight.data.flip(0)
    assert_follows(trainer)
    assert torch.equal(kept.flip(0), table)
    assert_follows(eager.compile_step(model, *job))


def test_a_trainer_with_room_takes_a_weight_back_from_the_host(device):
    model, batch = with_frozen_weights(Residual(layers=1, words=8192)), torch.randint(8192, (2, 8))
    expected = eager.loss_of(model, square_loss, batch)
    eager.compile_step(model, square_loss, batch, device, memory_budget=MIB // 2, host_budget="1GiB")
    assert lies_on_host(model.embedding.weight)
    trainer = eager.compile_step(model, square_loss, batch, device)
    assert not lies_on_host(model.embedding.weight)
    eager.assert_close(trainer.step(batch).loss, expected)


@pytest.mark.parametrize(("stages", "micro_batches"), [(1, 2), (2, 2)])
def test_frozen_weights_are_copied_in_for_their_uses(device, stages, micro_batches):
    model, batch = with_frozen_weights(Residual(layers=8, width=128, inner=128)), torch.randint(64, (2, 8))
    job, options = (square_loss, batch, device), {"stages": stages, "micro_batches": micro_batches}
    budget = max(plan.total_bytes - plan.frozen_bytes // 3 for plan in plan_of(model, *job, **options).devices)
    twin, optimizer = eager.twin(model, device), eager.adamw(model)
    trainer = eager.compile_step(model, *job, optimizer, memory_budget=budget, host_budget="1GiB", **options)
    assert all(plan.total_bytes <= budget for plan in trainer.plan.devices)
    assert any(0 < plan.host_frozen_bytes < plan.copied_bytes for plan in trainer.plan.devices)
    assert_trains_as_eager(trainer, model, optimizer, twin, square_loss, batch)
    eager.assert_close(trainer.evaluate(batch), eager.loss_of(twin, square_loss, batch))


def test_quantized_weights_are_copied_in_as_codes(device, tmp_path):
    tiny.llama(num_hidden_layers=4, tie_word_embeddings=False).save_pretrained(tmp_path)
    model, batch = tiny.lora(quipc.load_model(tmp_path, device=device, quantize="nf4")).train(), tiny.tokens(1, 8)
    loss, expected = eager.gradients(model, tiny.lm_loss, batch)
    job = model, tiny.lm_loss, batch, device
    with pytest.raises(quipc.MemoryBudgetError) as refusal:
        eager.compile_step(*job, memory_budget=1, host_budget="1GiB")
    trainer = eager.compile_step(*job, memory_budget=refusal.value.least_bytes, host_budget="1GiB")
    assert trainer.plan.devices[0].host_frozen_bytes > 10 * trainer.plan.devices[0].frozen_bytes
    eager.assert_close(trainer.gradients(batch), expected)
    eager.assert_close(eager.loss_of(model, tiny.lm_loss, batch), loss)


def test_a_budget_drops_the_working_copies_without_the_host(device):
    model, batch = Residual(layers=4, width=128, inner=256), torch.randint(64, (2, 8))
    job = square_loss, batch, device
    free = eager.compile_step(copy.deepcopy(model), *job, precision="bf16")
    (plain,) = free.plan.devices
    budget = plain.total_bytes - plain.parameter_bytes // 6
    trainer = eager.compile_step(model, *job, precision="bf16", memory_budget=budget)
    (plan,) = trainer.plan.devices
    assert (plan.parameter_bytes, plan.host_bytes) == (sum(weight.nbytes for weight in model.parameters()), 0)
    for _ in range(2):
        eager.assert_close(trainer.gradients(batch), free.gradients(batch), 2**-6)
        eager.assert_close(trainer.step(batch).loss, free.step(batch).loss, 2**-6)
    eager.assert_close(trainer.evaluate(batch), free.evaluate(batch), 2**-6)


def test_mlps_run_in_chunks_that_share_their_kernels(device):
    model, batch = Residual(layers=2, width=16, inner=256), torch.randint(64, (2, 1100))
    job = square_loss, batch, device
    wide = batch.numel() * 256 * 4
    twin, optimizer = eager.twin(model, device), eager.adamw(model)
    trainer = eager.compile_step(model, *job, optimizer, memory_budget=int(1.5 * wide))
    assert trainer.plan.devices[0].row_chunks == 4
    # Three chunks of each layer have 640 rows.
    launches = Counter(kernel.name for kernel in trainer.profile(batch).kernels if kernel.kind == "kernel")
    assert max(count for name, count in launches.items() if name.endswith(f"_1x{640 * 256}")) >= 6
    assert_trains_as_eager(trainer, model, optimizer, twin, square_loss, batch)


def test_a_gated_mlp_with_adapters_keeps_its_masks_in_chunks(device):
    config = {"num_hidden_layers": 1, "intermediate_size": 512, "max_position_embeddings": 1024}
    model, batch = tiny.lora(tiny.llama(**config), lora_dropout=0.2), tiny.tokens(32, 32)
    job = tiny.lm_loss, batch, device
    free = eager.compile_step(copy.deepcopy(model), *job)
    trainer = eager.compile_step(model, *job, memory_budget=least_bytes(model, *job, eager.sgd))
    assert trainer.plan.devices[0].row_chunks == 2
    eager.assert_close(trainer.gradients(batch), free.gradients(batch))


def wide_stack(**options):
    """Its products take long enough to hide a copy."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(8192, 8192, bias=True, dtype=torch.bfloat16) for _ in range(32)))
    with_frozen_weights(model)

    def loss_fn(model, x):
        for layer in model:
            x = F.gelu(layer(x))
        return x.float().square().mean()

    batch = torch.empty(8192, 8192, dtype=torch.bfloat16, device="meta")
    return eager.compile_step(model, loss_fn, batch, "cuda:99", precision="bf16", **options).plan


def test_the_search_weighs_the_link_against_recomputing():
    budget = wide_stack(gpu="H200").devices[0].total_bytes - GIB
    fast, without = (wide_stack(gpu="H200", memory_budget=budget, host_budget=host) for host in ("64GiB", 0))
    assert without.devices[0].host_bytes == 0 < fast.devices[0].host_arena_bytes
    assert fast.devices[0].recomputed_ops < without.devices[0].recomputed_ops
    assert fast.predicted_ms < 0.99 * without.predicted_ms
    scarce = wide_stack(gpu="H200", memory_budget=budget, host_budget="600MiB").devices[0]
    assert 0 < scarce.host_bytes <= scarce.host_budget == 600 * MIB


def test_a_slow_link_gets_less_to_carry(monkeypatch):
    def copied_bytes(speed):
        with monkeypatch.context() as patch:
            flags = api.target_flags
            patch.setattr(api, "target_flags", lambda *arguments: [*flags(*arguments), f"--host-link={speed}"])
            return wide_stack(gpu="H200", memory_budget="6.5GiB", host_budget="64GiB").devices[0].copied_bytes

    assert 4 * copied_bytes(2) < copied_bytes(44)


def test_a_full_8b_model_with_adamw_fits_a_card_of_80_gb():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "tie_word_embeddings": False}
    with torch.device("meta"):
        model = tiny.llama(**sizes, num_attention_heads=32, num_key_value_heads=8)
        model.resize_token_embeddings(128256, mean_resizing=False)
    job = model, tiny.lm_loss, tiny.tokens(1, 4096), "cuda:99", eager.adamw(model), "bf16"
    (plan,) = eager.compile_step(*job, gpu="H100", host_budget="64GiB").plan.devices
    assert plan.gradient_bytes > 4 * 8e9
    assert plan.total_bytes < 79 * GIB
    assert 40 * GIB < plan.host_optimizer_bytes < 61 * GIB


def test_a_refusal_names_the_hosts_budget_and_its_least_is_met():
    model, batch = Residual(layers=2, width=128, inner=256), torch.randint(64, (2, 8))
    job = model, square_loss, batch, "cpu"
    moment = sum(weight.nbytes for weight in model.parameters())
    options = {"host_budget": int(1.2 * moment)}
    with pytest.raises(quipc.MemoryBudgetError, match="lie on the host, whose budget is") as refusal:
        plan_of(*job, memory_budget=1, **options)
    (plan,) = plan_of(*job, memory_budget=refusal.value.least_bytes, **options).devices
    assert moment <= plan.host_bytes <= options["host_budget"]
    assert least_bytes(*job, host_budget="1GiB") < plan.total_bytes < least_bytes(*job)


@pytest.mark.parametrize("budget", [-1, -0.5, "much", True, float("nan"), [GIB]])
def test_a_bad_host_budget_is_refused(budget):
    with pytest.raises(quipc.CompileError, match="host_budget must be a number of bytes"):
        eager.compile_step(tiny.mlp(), tiny.class_loss, tiny.samples(), "cpu", host_budget=budget)


@pytest.mark.parametrize(("available", "expected"), [(120, 80), (110, 80), (50, 40), (0, 0)])
def test_the_default_is_the_same_until_the_machine_is_crowded(tmp_path, available, expected):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text(f"MemTotal: {125 * MIB} kB\nMemAvailable: {available * MIB} kB\n")
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    assert pinnable_bytes(tmp_path) == expected * GIB


def test_measurements_of_one_kind_of_link_give_one_speed():
    assert [round_speed(speed) for speed in (0.01, 12.3, 20, 26, 38, 55)] == [22 / 32, 11, 22, 22, 44, 44]


@pytest.mark.cuda
def test_the_links_speed_is_measured():
    assert 1 < gigabytes_per_second(torch.device("cuda:0")) < 1000
