"""Mixtures of experts: routed products, stock models, balancing losses, and verification of their routes."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import families
import quipc
import tiny_models as tiny
from quipc._experts.product import routed_product

EXPERTS, PICKS = 5, 2


class Routed(nn.Module):
    """Two products, whose matrices lie either way round. The batch says where its rows go."""

    def __init__(self, width, inner):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(width) + 0.5)
        self.up = nn.Parameter(torch.randn(EXPERTS, inner, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, inner, width) / inner**0.5)


def routed_loss(model, batch):
    x, choices = batch
    inner = routed_product((x * model.scale)[:, None], model.up.mT, choices).tanh()
    return (routed_product(inner, model.down, choices).sum(1) - x).square().mean()


def gathered_loss(model, batch):
    x, choices = batch
    inner = torch.einsum("tw,tpiw->tpi", x * model.scale, model.up[choices]).tanh()
    return (torch.einsum("tpi,tpiw->tpw", inner, model.down[choices]).sum(1) - x).square().mean()


def count_routed_flops(trainer, batch):
    routed = [kernel for kernel in trainer.profile(batch).kernels if kernel.name.startswith("routed")]
    return sum(kernel.teraflops * kernel.milliseconds * 1e9 for kernel in routed)


def routings(tokens):
    """Even, with experts that get no token, and with one that gets all."""
    even = torch.randint(EXPERTS, (tokens, PICKS))
    return [even, even // 2 * 2, torch.full_like(even, 3), torch.full_like(even, EXPERTS - 1)]


@pytest.mark.parametrize(
    ("precision", "width", "inner", "options"),
    [
        ("fp32", 21, 134, {}),
        ("bf16", 136, 264, {"micro_batches": 2}),
        ("fp16", 72, 40, {"deterministic": True}),
        ("bf16", 21, 12, {}),
    ],
)
def test_routed_products_match_a_matrix_for_each_row(device, precision, width, inner, options):
    model, x = Routed(width, inner), torch.randn(202, width)
    twin, choices = eager.twin(model, device), routings(len(x))
    trainer = eager.compile_step(model, routed_loss, (x, choices[0]), device, precision=precision, **options)
    for batch in ((x, own) for own in choices):
        gradients, exact = trainer.gradients(batch), eager.gradients(twin, gathered_loss, batch)[1]
        if precision == "fp32":
            eager.assert_close(gradients, exact)
        else:
            eager.assert_within_twice(gradients, eager.gradients(twin, gathered_loss, batch, precision)[1], exact)
        idle = [expert for expert in range(EXPERTS) if expert not in batch[1]]
        assert not gradients["up"][idle].any()
        if options.get("deterministic"):
            eager.assert_identical(trainer.gradients(batch), gradients)


def test_grouped_mm_meets_only_each_rows_matrix(device):
    def loss_fn(model, batch):
        x, ends = batch
        return F.grouped_mm(x * model.scale, model.up.mT, offs=ends).square().mean()

    def in_pieces(model, batch):
        x, ends = batch
        pieces = (x * model.scale).tensor_split(ends.tolist())
        return sum(F.linear(*pair).square().sum() for pair in zip(pieces, model.up, strict=False)) / (len(x) * 24)

    model, x = Routed(16, 24).bfloat16(), torch.randn(40, 16).bfloat16()
    del model.down
    example, batch = ((x, torch.tensor(ends).int()) for ends in ([8, 16, 24, 32, 40], [0, 13, 13, 14, 33]))
    exact = eager.gradients(eager.twin(model, device).float(), in_pieces, (x.float(), batch[1]))[1]
    trainer = eager.compile_step(model, loss_fn, example, device, precision="bf16")
    eager.assert_close(trainer.gradients(batch), exact, 2**-6)
    assert count_routed_flops(trainer, batch) == pytest.approx(3 * 2 * 40 * 16 * 24)


@pytest.mark.cuda
def test_the_kernel_for_other_cards_matches_too(monkeypatch):
    monkeypatch.setenv("QUIPC_GPU", "A100")
    test_routed_products_match_a_matrix_for_each_row("cuda", "bf16", 136, 264, {"micro_batches": 2})


def test_a_choice_of_no_expert_is_reported(device):
    model, batch = Routed(8, 8), (torch.randn(4, 8), torch.zeros(4, PICKS, dtype=torch.int64))
    trainer = eager.compile_step(model, routed_loss, batch, device)
    before = eager.snapshot(model)
    with pytest.raises(quipc.Error, match="5"):
        _ = trainer.step((batch[0], batch[1] + EXPERTS)).loss
    eager.assert_identical(eager.snapshot(model), before)


@pytest.mark.parametrize("name", families.MIXTURES)
def test_a_stock_mixture_matches_pytorch_on_other_tokens(device, name):
    model, loss_fn, example = families.MIXTURES[name]()
    for bias in (parameter for name, parameter in model.named_parameters() if name.endswith("proj_bias")):
        nn.init.normal_(bias, std=0.1)
    twin, batch = eager.twin(model, device), families.padded()
    trainer = eager.compile_step(model, loss_fn, example, device)
    eager.assert_close(trainer.gradients(batch), eager.gradients(twin, loss_fn, batch)[1])
    assert count_routed_flops(trainer, batch) > 0


def mixtral(**config):
    return families.stock("ForCausalLM", "mixtral", **families.TOKENS | families.DECODER | config)


def test_a_mixture_costs_what_its_active_experts_do(device):
    trainer = eager.compile_step(mixtral(num_local_experts=16), tiny.uncached_lm_loss, tiny.tokens(), device)
    tokens, weights = 2 * 24, 3 * 32 * 48
    assert count_routed_flops(trainer, tiny.tokens()) == pytest.approx(3 * 2 * tokens * PICKS * weights)


def test_a_mixture_trains_in_stages_and_in_its_least_memory(device, buffers_alone):
    model, batch = mixtral(num_hidden_layers=2, num_local_experts=4), tiny.tokens(4, 48)
    expected = eager.gradients(eager.twin(model, device), tiny.uncached_lm_loss, batch)[1]
    staged = eager.compile_step(copy.deepcopy(model), tiny.uncached_lm_loss, batch, device, stages=2, micro_batches=2)
    eager.assert_close(staged.gradients(batch), expected)
    with pytest.raises(quipc.MemoryBudgetError) as refusal:
        eager.compile_step(model, tiny.uncached_lm_loss, batch, device, memory_budget=1)
    least = eager.compile_step(model, tiny.uncached_lm_loss, batch, device, memory_budget=refusal.value.least_bytes)
    assert least.plan.devices[0].recomputed_ops > 0
    eager.assert_close(least.gradients(batch), expected)


def test_a_budget_recomputes_masked_attention_and_interleaved_gates(device, buffers_alone):
    model, loss_fn, _ = families.MIXTURES["gpt-oss"]()
    batch, options = tiny.tokens(4, 64), {"precision": "bf16", "deterministic": True}
    expected = eager.compile_step(copy.deepcopy(model), loss_fn, batch, device, **options).gradients(batch)
    with pytest.raises(quipc.MemoryBudgetError) as refusal:
        eager.compile_step(model, loss_fn, batch, device, memory_budget=1, **options)
    least = eager.compile_step(model, loss_fn, batch, device, memory_budget=refusal.value.least_bytes, **options)
    assert least.plan.devices[0].fused_attentions == 2
    eager.assert_close(least.gradients(batch), expected, 2**-7)


@pytest.mark.parametrize("padding", [None, "right"])
def test_the_balancing_loss_matches_pytorch(device, padding):
    model = mixtral(num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0)
    twin, batch = eager.twin(model, device), tiny.tokens(2, 24, padding)
    loss, gradients = eager.gradients(twin, tiny.uncached_lm_loss, batch)
    trainer = eager.compile_step(model, tiny.uncached_lm_loss, batch, device)
    eager.assert_close(trainer.gradients(batch), gradients)
    eager.assert_close(trainer.step(batch).loss, loss)


def test_a_balancing_loss_is_not_split_into_a_sum_of_others():
    model = mixtral(num_local_experts=4, output_router_logits=True)
    with pytest.raises(quipc.CompileError, match="micro-batch"):
        eager.compile_step(model, tiny.uncached_lm_loss, tiny.tokens(), "cpu", micro_batches=2)


class Tied(nn.Module):
    """Its first token's two best scores are equal in the step, and a rounding apart in eager PyTorch."""

    def __init__(self, gap, fault):
        super().__init__()
        self.matrices = nn.Parameter(torch.randn(EXPERTS, 8, 8))
        self.gap, self.fault = gap, fault

    def forward(self, x, scores):
        is_step = torch.compiler.is_compiling()
        if not is_step:
            scores = scores + self.gap * F.one_hot(torch.tensor(1, device=x.device), EXPERTS)
        outputs = routed_product(x[:, None], self.matrices, scores.topk(1).indices)
        return outputs.square().mean() * (self.fault if is_step else 1.0)


def verify_tied(device, precision, gap, fault=1.0, **options):
    scores = torch.eye(EXPERTS)[torch.arange(12) % 3 + 2]
    scores[0] = torch.tensor([1.0, 1.0, 0.0, 0.0, 0.0])
    batch = torch.randn(12, 8), scores
    trainer = eager.compile_step(
        Tied(gap, fault), lambda model, batch: model(*batch), batch, device, precision=precision, **options
    )
    return trainer.verify(tuple(tensor[:11] for tensor in batch))


@pytest.mark.parametrize(("precision", "gap", "parts"), [("fp32", 1e-6, 1), ("bf16", 4e-3, 1), ("bf16", 4e-3, 2)])
def test_verify_follows_a_route_that_flips_by_rounding_and_no_other(device, precision, gap, parts):
    """With a short last micro-batch, the step does not report its routes."""
    options = {"micro_batches": parts, "accumulate": "sum"}
    assert "tied routes" in verify_tied(device, precision, gap, **options).gradients["matrices"].rule
    with pytest.raises(quipc.VerificationError):
        verify_tied(device, precision, gap, fault=1.05, **options)
    with pytest.raises(quipc.VerificationError):
        verify_tied(device, precision, 100 * gap, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt-oss", {"stages": 2, "micro_batches": 2, "accumulate": "average"}),
        ("deepseek-v3", {"buckets": [160], "micro_batches": 2}),
    ],
)
def test_routes_that_flip_do_not_widen_the_tolerance(device, capfd, name, options):
    """With these weights the experts make the residual, and flips are most of PyTorch's own error."""
    model, loss_fn, _ = families.MIXTURES[name]()
    model = type(model)(type(model.config)(**model.config.to_dict() | {"num_hidden_layers": 2, "layer_types": None}))
    for key, parameter in model.named_parameters():
        if ".mlp." in key and parameter.dim() > 1:
            nn.init.normal_(parameter, std=0.2)
    twin, batch = eager.twin(model, device), tiny.tokens(4, 150)
    exact, rounded = (eager.gradients(twin, loss_fn, batch, precision)[1] for precision in ("fp32", "bf16"))
    report = eager.compile_step(model, loss_fn, batch, device, precision="bf16", **options).verify(batch)
    assert "padding may change" not in capfd.readouterr().err
    key = "model.layers.1.mlp.experts.down_proj"
    assert "tied routes" in report.gradients[key].rule
    assert report.gradients[key].tolerance < eager.relative_error(rounded[key], exact[key])
