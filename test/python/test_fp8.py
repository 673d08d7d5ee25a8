"""The precision fp8: its roundings, which products take it, and that the rest of a step goes on working."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import families
import finetuning
import quipc
import tiny_models as tiny
from quipc._experts.product import routed_product
from quipc._quant.ops import EncodedMatrix
from quipc._quant.quip_model import random_model
from quipc._training import api

has_fp8 = not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 9)
pytestmark = pytest.mark.skipif(not has_fp8, reason="this GPU has no FP8")
# A bf16 result is off by about 2^-9, and one that is not rounded to 8 bits by 2^-5.
SAME_ROUNDINGS = 2**-8
PROJECTIONS = {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}


def compile_fp8(model, loss_fn, batch, device, optimizer=None, **options):
    return eager.compile_step(model, loss_fn, batch, device, optimizer, "fp8", **options)


def to_e4m3(tensor):
    return tensor.to(torch.float8_e4m3fn).float()


def by_row(matrix):
    """The bytes and the scales."""
    matrix = matrix.detach().cpu().bfloat16().float()
    scales = (matrix.abs().amax(-1, keepdim=True) * (1 / 448)).clamp_min(2**-50)
    return to_e4m3(matrix * (1 / scales)), scales


def as_weight(matrix, step=0):
    """`step` counts only for a trainable one."""
    matrix = matrix.detach().cpu().float()
    scale = 2.0 ** math.ceil(math.log2(max(matrix.abs().max().item() / 448, 2**-50)))
    scale = torch.tensor(scale * (1 + step * 40503 % 2**16 / 2**16))
    return to_e4m3(matrix * (1 / scale)).double() * scale


def widened(matrix):
    return math.prod(part.double() for part in by_row(matrix))


def folded(x, gradient):
    """The operands of a weight's gradient, of which the second has both scales."""
    (x, x_scales), (gradient, scales) = by_row(x), by_row(gradient)
    scales = scales * x_scales
    factors = (scales / scales.max()).half()
    return x.double(), to_e4m3(gradient.half() * factors).double() * scales.max()


class Probe(nn.Module):
    """Gives `layer` exactly the batch's input and gradient, and passes on the input's gradient as `offset`'s."""

    def __init__(self, layer, x):
        super().__init__()
        self.layer, self.offset = layer, nn.Parameter(torch.zeros_like(x))


def probe_loss(model, batch):
    x, gradient, *rest = batch
    y = model.layer((x + model.offset) * torch.ones_like(x).masked_fill(x.isnan(), 2), *rest)
    # Without a product behind it, the layer would be a head.
    weighted = (y * gradient).flatten(0, -2)
    return (weighted @ weighted.new_ones(weighted.shape[1], 1)).float().sum(), {}, {"y": y}


def probe(trainer, batch):
    return {**trainer.gradients(batch), "y": trainer.step(batch).tensors["y"]}


def compile_probe(layer, batch, device, **options):
    model = Probe(layer, batch[0])
    return compile_fp8(model, probe_loss, batch, device, eager.sgd(model, 0.0), **options)


def uneven(*shape):
    """Rows of very different sizes, which bf16 holds exactly."""
    return (torch.randn(shape) * torch.randn(*shape[:-1], 1).exp()).bfloat16().float()


def expect_linear(layer, x, gradient, step=0):
    weight, (saved, scaled) = as_weight(layer.weight, step), folded(x, gradient)
    return {
        "y": widened(x) @ weight.T + layer.bias.detach().cpu().bfloat16(),
        "offset": widened(gradient) @ weight,
        "layer.weight": scaled.T @ saved,
        "layer.bias": gradient.sum(0),
    }


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(300, 272, 528), (77, 131, 150), (1, 128, 144)])
def test_all_three_passes_round_as_documented(device, rows, inputs, outputs):
    layer, batch = nn.Linear(inputs, outputs), (uneven(rows, inputs), uneven(rows, outputs))
    trainer = compile_probe(layer, batch, device)
    assert trainer.plan.fp8_weights == {"layer.weight": (outputs, inputs)}
    eager.assert_close(probe(trainer, batch), expect_linear(layer, *batch), SAME_ROUNDINGS)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_trainable_weights_rounding_error_averages_out(device, micro_batches):
    layer, batch = nn.Linear(128, 128), (torch.ones(2, 128), torch.ones(2, 128))
    model = Probe(layer, batch[0][0])
    options = {"micro_batches": micro_batches, "accumulate": "sum"}
    trainer = compile_fp8(model, lambda *given: probe_loss(*given)[0], batch, device, eager.sgd(model, 0.0), **options)
    errors = []
    for _ in range(32):
        errors.append(trainer.gradients(batch)["offset"] - 2 * layer.weight.sum(0))
        trainer.step(batch)
    assert torch.stack(errors).mean(0).norm() < 0.35 * errors[0].norm()


def test_a_card_without_scales_for_rows_rounds_alike(device, monkeypatch):
    monkeypatch.setenv("QUIPC_GPU", "L40S")
    if device == "cpu":
        own = api.target_flags
        monkeypatch.setattr(api, "target_flags", lambda *arguments: [*own(*arguments), "--gpu=L40S"])
    layer, batch = nn.Linear(144, 160), (uneven(50, 144), uneven(50, 160))
    trainer = compile_probe(layer, batch, device)
    eager.assert_close(probe(trainer, batch), expect_linear(layer, *batch), SAME_ROUNDINGS)


def test_zeros_outliers_and_overflow(device):
    layer, (x, gradient) = nn.Linear(256, 128), (uneven(64, 256), uneven(64, 128))
    trainer = compile_probe(layer, (x, gradient), device)
    massive, holes = x.clone(), torch.arange(64)[:, None] % 3 > 0
    massive[0, 7], massive[:, 100] = 2**15, massive[:, 100] * 1024
    batches = (
        (massive, gradient),
        (x * holes, gradient * holes.roll(1)),
        (x * 0, gradient),
        (x, gradient * 0),
        (x * 2**60, gradient * 2**-30),
        (x * 2**-30, gradient * 2**40),
    )
    for step, batch in enumerate(batches):
        actual = probe(trainer, batch)
        eager.assert_close(actual, expect_linear(layer, *batch, step), SAME_ROUNDINGS)
        weight = layer.weight.detach().cpu()
        exact = {"offset": batch[1] @ weight, "layer.weight": batch[1].T @ batch[0]}
        eager.assert_close({name: actual[name] for name in exact}, exact, 0.06)

    # One row's outlier costs the others nothing.
    alone = x.clone()
    alone[0, 7] = 2**40
    expected = expect_linear(layer, x, gradient, len(batches))["y"]
    eager.assert_close(probe(trainer, (alone, gradient))["y"][1:], expected[1:], SAME_ROUNDINGS)
    for number in (math.inf, math.nan):
        alone[0, 7] = number
        result = trainer.step((alone, gradient))
        assert result.skipped
        assert not result.tensors["y"][0].isfinite().any()
        assert trainer.step((x, gradient * alone[:, :128])).skipped
    nn.init.zeros_(layer.weight)
    eager.assert_close(probe(trainer, (x, gradient)), expect_linear(layer, x, gradient), SAME_ROUNDINGS)


class Adapted(nn.Module):
    """Two frozen layers share an input, so each backward sum has terms of different scales."""

    def __init__(self, inputs, outputs, rank):
        super().__init__()
        self.bases = nn.ModuleList(nn.Linear(inputs, outputs, bias=False) for _ in range(2)).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)

    def forward(self, x):
        x = x.bfloat16()
        return torch.cat([self.bases[0](x) + self.up(self.down(x)), self.bases[1](x)], -1)


@pytest.mark.parametrize(("rank", "deterministic"), [(16, False), (128, True)])
def test_adapters_keep_their_precision_and_frozen_weights_leave_the_card(device, rank, deterministic):
    layer, x = Adapted(512, 1024, rank), uneven(2100 if device == "cuda" else 90, 512)
    gradients = uneven(len(x), 1024), uneven(len(x), 1024) / 64
    batch = x, torch.cat(gradients, -1)
    trainer = compile_probe(layer, batch, device, deterministic=deterministic)
    assert trainer.plan.fp8_weights.keys() == {"layer.bases.0.weight", "layer.bases.1.weight"}
    assert trainer.plan.devices[0].frozen_bytes == 0 or device == "cpu"
    for _ in range(2):
        first, second = (as_weight(base.weight) for base in layer.bases)
        down, up = (part.weight.detach().cpu().bfloat16().double() for part in (layer.down, layer.up))
        thin, thin_gradient = x.double() @ down.T, gradients[0].double() @ up
        expected = {
            "y": torch.cat([widened(x) @ first.T + thin @ up.T, widened(x) @ second.T], -1),
            "offset": widened(gradients[0]) @ first + widened(gradients[1]) @ second + thin_gradient @ down,
            "layer.down.weight": thin_gradient.T @ widened(x),
            "layer.up.weight": gradients[0].double().T @ thin,
        }
        eager.assert_close(probe(trainer, batch), expected, SAME_ROUNDINGS)
        layer.bases[1].weight.mul_(-5)


class Coded(nn.Module):
    def __init__(self, codec, outputs, inputs):
        super().__init__()
        self.codec, self.shape, size = codec, (outputs, inputs), outputs * inputs
        is_e8p = codec == "e8p12"
        self.codes = nn.Buffer(
            torch.randint(-(2**63), 2**63 - 1, (outputs, inputs // 32))
            if is_e8p
            else torch.randint(256, (size // 2,)).byte()
        )
        self.scales = None if is_e8p else nn.Buffer(torch.rand(size // 64) / 50)

    def matrix(self):
        parts = [part for part in (self.codes, self.scales) if part is not None]
        return EncodedMatrix(parts, self.codec, *self.shape, [64.0] * (len(parts) - 1))

    def forward(self, x):
        return self.matrix().linear(x)


@pytest.mark.parametrize(("codec", "budget"), [("e8p12", None), ("nf4", None), ("nf4", "4GiB")])
def test_codes_are_decoded_straight_to_eight_bits(device, codec, budget):
    layer, (x, gradient) = Coded(codec, 144, 320), (uneven(40, 320), uneven(40, 144))
    exact = layer.matrix().decode(torch.float32)
    assert torch.equal(as_weight(exact), exact.double()) == (codec == "e8p12")
    trainer = compile_probe(layer, (x, gradient), device, memory_budget=budget)
    assert trainer.plan.devices[0].decoded_bytes == (2 * exact.numel() if budget else 0)
    expected = {"y": widened(x) @ as_weight(exact).T, "offset": widened(gradient) @ as_weight(exact)}
    eager.assert_close(probe(trainer, (x, gradient)), expected, SAME_ROUNDINGS)


class Experts(nn.Module):
    def __init__(self, inputs, outputs, is_transposed):
        super().__init__()
        weight = torch.randn(5, outputs, inputs) / 16
        self.weight = nn.Parameter(weight if is_transposed else weight.mT.contiguous())
        self.is_transposed = is_transposed

    def forward(self, x, choices):
        return routed_product(x, self.weight.mT if self.is_transposed else self.weight, choices)


@pytest.mark.parametrize(("picks", "is_transposed"), [(1, True), (2, False)])
def test_experts_round_as_dense_layers_do(device, picks, is_transposed):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("experts stay in bf16 on this GPU")
    layer, x, gradient = Experts(144, 336, is_transposed), uneven(202, picks, 144), uneven(202, 2, 336)
    even = torch.randint(5, (202, 2))
    trainer = compile_probe(layer, (x, gradient, even), device)
    for step, choices in enumerate((even, even // 2 * 2, torch.full_like(even, 3))):
        weight = as_weight(layer.weight if is_transposed else layer.weight.mT, step)
        saved, scaled = folded(x.expand(-1, 2, -1), gradient)
        of_weight = torch.stack([scaled[choices == group].T @ saved[choices == group] for group in range(5)])
        expected = {
            "y": torch.einsum("tpi,tpoi->tpo", widened(x).expand(-1, 2, -1), weight[choices]),
            "offset": torch.einsum("tpo,tpoi->tpi", widened(gradient), weight[choices]).sum_to_size(x.shape),
            "layer.weight": of_weight if is_transposed else of_weight.mT,
        }
        eager.assert_close(probe(trainer, (x, gradient, choices)), expected, SAME_ROUNDINGS)


def llama(layers=1):
    return tiny.llama(hidden_size=128, intermediate_size=256, num_key_value_heads=4, num_hidden_layers=layers)


def mixture():
    """Its router and its head are as large as a layer."""
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 128, "head_dim": 64, "vocab_size": 128}
    return families.stock("ForCausalLM", "qwen3_moe", **families.TOKENS | families.DECODER | sizes)


STOCK_MODELS = {
    "lora": (lambda: tiny.lora(llama().bfloat16()), PROJECTIONS),
    "gpt2": (
        lambda: families.stock("ForCausalLM", "gpt2", n_embd=128, n_layer=1, n_head=2, vocab_size=256),
        {"c_attn", "c_proj", "c_fc"},
    ),
    "quip": (lambda: random_model(llama().config).train(), {"qkv_proj", "o_proj", "upgate_proj", "down_proj"}),
    "mixture": (mixture, {"q_proj", "k_proj", "v_proj", "o_proj", "gate_up_proj", "down_proj"}),
}


@pytest.mark.parametrize("name", STOCK_MODELS)
def test_a_stock_model_verifies_and_its_plan_names_the_products(device, name):
    (build, layers), batch = STOCK_MODELS[name], tiny.tokens(2, 37)
    trainer = compile_fp8(build(), tiny.uncached_lm_loss, batch, device)
    named = {part for path in trainer.plan.fp8_weights for part in path.split(".") if "proj" in part or "c_" in part}
    assert named == layers
    assert all(any(layer in path for layer in layers) for path in trainer.plan.fp8_weights)
    assert not any("lora_" in path for path in trainer.plan.fp8_weights)
    assert f"the products of {len(trainer.plan.fp8_weights)} weights run in FP8" in str(trainer.plan)
    assert trainer.verify(batch).loss.rule.count("FP8")
    assert any("fp8" in kernel.name and kernel.share_of_limit for kernel in trainer.profile(batch).kernels)


def mlp(layers=4, dropout=0.0):
    hidden = (module for _ in range(layers) for module in (nn.Linear(128, 128), nn.GELU(), nn.Dropout(dropout)))
    return nn.Sequential(nn.Linear(24, 128), nn.LayerNorm(128), *hidden, nn.Linear(128, 64))


def test_verify_catches_a_wrong_scale_and_a_lost_gradient_through_any_noise(device, monkeypatch):
    from quipc._verifying import comparison

    fault = {"scale": 1.0}

    def loss_fn(model, batch):
        hidden, scale = model[:3](batch[0]).float(), 1.0 if torch.compiler.is_exporting() else fault["scale"]
        return F.cross_entropy(model[3:](hidden * scale + (hidden * (1 - scale)).detach()), batch[1])

    batch = tiny.samples(48)
    trainer = compile_fp8(mlp(2), loss_fn, batch, device)
    assert max(each.tolerance for each in trainer.verify(batch).gradients.values()) < 0.2
    for factor, rule in ((2, "own FP8 error"), (1000, "along PyTorch's gradient")):
        monkeypatch.setattr(comparison, "_ERROR_FACTOR", factor)
        # If PyTorch's is far larger, the step's is as good as lost.
        for fault["scale"] in (0.5, 2.0, 1e3):
            with pytest.raises(quipc.VerificationError, match=rf"6 of the loss .* first is 0\.weight.*{rule}"):
                trainer.verify(batch)


def test_stages_and_budgets_change_no_rounding(device, buffers_alone):
    model, batch, loss_fn = llama(2), tiny.tokens(4, 64), tiny.uncached_lm_loss
    whole = compile_fp8(copy.deepcopy(model), loss_fn, batch, device)
    expected = whole.gradients(batch)
    staged = compile_fp8(copy.deepcopy(model), loss_fn, batch, device, stages=2, micro_batches=2)
    # Each micro-batch folds its own scales into a weight's gradient.
    eager.assert_close(staged.gradients(batch), expected, 0.06)
    for trainer in (whole, staged):
        trainer.step(batch)
    assert staged.step(batch).loss == pytest.approx(whole.step(batch).loss, rel=2e-3)
    staged.verify(batch)
    with pytest.raises(quipc.MemoryBudgetError) as refusal:
        compile_fp8(model, loss_fn, batch, device, memory_budget=1)
    least = compile_fp8(model, loss_fn, batch, device, memory_budget=refusal.value.least_bytes)
    assert least.plan.devices[0].recomputed_ops > 0
    eager.assert_close(least.gradients(batch), expected, 0.03)


@pytest.mark.parametrize("has_adapters", [False, True])
def test_fp8_takes_less_memory_than_bf16(has_adapters):
    def plan(precision):
        with torch.device("meta"):
            model = tiny.llama(hidden_size=1024, intermediate_size=4096, num_attention_heads=8, num_hidden_layers=4)
            model = tiny.lora(model.bfloat16()) if has_adapters else model
        batch, optimizer = tiny.tokens(8, 256), eager.adamw(model)
        return quipc.compile(model, tiny.uncached_lm_loss, batch, optimizer, precision=precision, gpu="H100").plan

    fp8, bf16 = plan("fp8"), plan("bf16")
    assert fp8.devices[0].total_bytes < bf16.devices[0].total_bytes
    assert fp8.predicted_ms < bf16.predicted_ms


@pytest.mark.parametrize("kind", ["trainable", "frozen", "quantized"])
def test_sharded_weights_are_not_kept_whole_in_eight_bits(kind, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    flags = api.target_flags
    monkeypatch.setattr(api, "target_flags", lambda *arguments: [*flags(*arguments), "--sharding=weights"])
    with torch.device("meta"):
        layers = [Coded("nf4", 1024, 1024) if kind == "quantized" else nn.Linear(1024, 1024) for _ in range(48)]
        model = nn.Sequential(nn.Linear(16, 1024), nn.Sequential(*layers).requires_grad_(kind == "trainable"))
    plan = compile_fp8(model, lambda m, x: m(x).square().mean(), torch.ones(16, 16), "cpu", eager.adamw(model)).plan
    assert len(plan.fp8_weights) == 47
    assert plan.devices[0].arena_bytes + plan.devices[0].decoded_bytes < 32 << 20


def test_evaluation_measures_the_weights_in_bf16(device):
    model, batch = mlp(2), tiny.samples(48)
    model[2].requires_grad_(False)
    trainers = [
        eager.compile_step(copy.deepcopy(model), tiny.class_loss, batch, device, precision=precision)
        for precision in ("fp8", "bf16")
    ]
    assert trainers[0].evaluate(batch) == pytest.approx(trainers[1].evaluate(batch), rel=1e-6)
    assert trainers[0].plan.devices[0].derived_bytes < 3 * 128 * 128


def test_a_resumed_run_repeats_every_bit(device, tmp_path):
    def start(seed):
        torch.manual_seed(0)
        model = mlp(2, dropout=0.1)
        model[2].requires_grad_(False)
        optimizer, options = eager.adamw(model), {"seed": seed, "deterministic": True, "micro_batches": 2}
        return model, optimizer, compile_fp8(model, tiny.class_loss, tiny.samples(40), device, optimizer, **options)

    (*first, trainer), (*second, resumed) = start(1), start(2)
    batches = [(x * 4.0**step, labels) for step, (x, labels) in enumerate(tiny.samples(40) for _ in range(6))]
    for batch in batches[:3]:
        trainer.step(batch)
    trainer.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    assert [resumed.step(batch).loss for batch in batches[3:]] == [trainer.step(batch).loss for batch in batches[3:]]
    eager.assert_identical(eager.snapshot(*second), eager.snapshot(*first))


def test_a_card_without_fp8_and_a_model_without_large_layers_are_refused():
    with torch.device("meta"):
        large, small = mlp(), tiny.mlp()
    with pytest.raises(quipc.CompileError, match="the A100 has no FP8"):
        quipc.compile(large, tiny.class_loss, tiny.samples(), eager.sgd(large), precision="fp8", gpu="A100")
    with pytest.raises(quipc.CompileError, match="the precision fp8 would have no effect"):
        quipc.compile(small, tiny.class_loss, tiny.samples(), eager.sgd(small), precision="fp8", gpu="L4")


def test_a_step_may_have_variants_and_modes_without_large_layers(device):
    model, is_deep = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 4)), True

    def loss_fn(model, x):
        deep = model[0](x).tanh() if is_deep and x.shape[1] < 8 else x + model[0].bias + model[0].weight[0]
        return model[1](deep).float().square().mean()

    short, long = torch.randn(2, 2, 4, 128), torch.randn(2, 8, 128)
    trainer = compile_fp8(model, loss_fn, long, device, buckets=[4, 8])
    assert list(trainer.plan.fp8_weights) == ["0.weight"]
    trainer.verify(short[0])
    is_deep = False
    trainer.verify(short[1])


def test_finetune_trains_in_fp8(device, tmp_path, out):
    base = finetuning.save_model(tmp_path / "base", hidden_size=128, intermediate_size=128)
    texts = finetuning.write_texts(tmp_path / "texts.jsonl", 40)
    options = "--precision fp8 --lora 8 --steps 12 --batch-size 4 --lr 1e-2 --validation 4 --buckets 32"
    assert finetuning.finetune(base, texts, out, options, device) == 0
    losses = finetuning.logged(out, "loss")
    assert losses[max(losses)] < losses[min(losses)] - 0.5
    assert (out / "adapter_model.safetensors").exists()
