"""Compiled steps fine-tune quantized models as the PyTorch loop does, and keep no decoded weight unasked."""

import importlib
import weakref
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import eager
import quipc
import tiny_models as tiny
from checkpoints import quip_settings, write_quip
from quipc._quant import e8p, quip_model
from quipc._quant.ops import EncodedMatrix

NARROW = {"bf16": torch.bfloat16, "fp16": torch.float16}


def student(folder, device, codebook="E8P12", **settings):
    write_quip(folder, quip_settings(codebook, **settings))
    return quipc.load_model(folder, device=device).train()


def two_groups(model):
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    scales = [trainable.pop(name) for name in list(trainable) if name.endswith((".SU", ".SV"))]
    # A large eps keeps Adam from hiding a wrong scale.
    return torch.optim.Adam(
        [{"params": scales, "lr": 1e-3}, {"params": list(trainable.values()), "lr": 1e-4}], eps=1e-3
    )


def soft_target_loss(model, batch):
    logits = model(input_ids=batch[0], use_cache=False).logits[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1).float(), batch[1].flatten(0, 1))


def sequences(count, length=16, vocabulary=tiny.VOCABULARY):
    return torch.randint(vocabulary, (count, length)), torch.randn(count, length - 1, vocabulary).mul_(3).softmax(-1)


def windows(batch, size):
    return list(zip(*(tensor.split(size) for tensor in batch), strict=True))


def train_in_pytorch(model, batches, precision):
    """The recipe, one sequence at a time. Returns the summed loss of each window."""
    optimizer, losses = two_groups(model), []
    scaler = torch.amp.GradScaler(model.device.type, enabled=precision == "fp16")
    for batch in batches:
        optimizer.zero_grad()
        losses.append(0.0)
        for sequence in windows(eager.to_device(batch, model.device), 1):
            with torch.autocast(model.device.type, NARROW.get(precision), enabled=precision in NARROW):
                loss = soft_target_loss(model, sequence)
            scaler.scale(loss).backward()
            losses[-1] += loss.item()
        scaler.step(optimizer)
        scaler.update()
    return losses


@pytest.mark.parametrize(
    ("precision", "stages", "codebook"), [("fp32", 2, "E8P12RVQ3B"), ("bf16", 1, "E8P12RVQ4B"), ("fp16", 2, "E8P12")]
)
def test_the_recipe_follows_pytorch_through_a_short_last_window(device, tmp_path, precision, stages, codebook):
    # With fewer tokens, each one's gradient would overflow fp16 at the first loss scale, in PyTorch too.
    model, batches = student(tmp_path, device, codebook, num_hidden_layers=stages), windows(sequences(5, 128), 2)
    start, exact, narrow = eager.snapshot(model), eager.twin(model, device), eager.twin(model, device)
    options = {"precision": precision, "devices": [device] * stages, "micro_batches": 2, "accumulate": "sum"}
    trainer = quipc.compile(model, soft_target_loss, batches[0], two_groups(model), **options)
    assert len(trainer.verify(batches[0]).gradients) == 10 * stages + 2
    results = [trainer.step(batch) for batch in batches]
    assert not any(result.skipped for result in results)

    def changes(trained):
        return {
            name: value - start[name]
            for name, value in eager.snapshot(trained).items()
            if name in trainer.plan.trainable
        }

    losses = train_in_pytorch(exact, batches, "fp32")
    eager.assert_close([result.loss for result in results], losses, 1e-5 if precision == "fp32" else 2**-8)
    if precision == "fp32":
        eager.assert_close(changes(model), changes(exact), 1e-3)  # the weights are 1e4 times their changes
    else:
        train_in_pytorch(narrow, batches, precision)
        # Adam magnifies the noise of a few small gradients, so the ratio for one short vector is a matter of luck.
        joined = [torch.cat([change.flatten() for change in changes(each).values()]) for each in (model, narrow, exact)]
        eager.assert_within_twice(*({"all": change} for change in joined))
    frozen = start.keys() - trainer.plan.trainable.keys()
    eager.assert_identical(*({name: state[name] for name in frozen} for state in (eager.snapshot(model), start)))

    model.save_pretrained(tmp_path, dtype=torch.float32)
    eager.assert_identical(eager.snapshot(quipc.load_model(tmp_path, device=device)), eager.snapshot(model))


def test_a_teacher_inside_the_loss_equals_its_stored_targets(device, tmp_path):
    model, (tokens, _) = student(tmp_path, device, num_hidden_layers=1), sequences(2)
    teacher = tiny.llama(num_hidden_layers=1, initializer_range=0.3).to(device).eval().requires_grad_(False)

    def distil(model, tokens):
        with torch.no_grad():
            targets = teacher(input_ids=tokens, use_cache=False).logits[:, :-1].float().softmax(-1)
        return soft_target_loss(model, (tokens, targets))

    stored = teacher(input_ids=tokens.to(device)).logits[:, :-1].softmax(-1)
    _, expected = eager.gradients(model, soft_target_loss, (tokens, stored))
    eager.assert_close(eager.compile_step(model, distil, tokens, device, two_groups(model)).gradients(tokens), expected)


def deep_stack(folder, device):
    """Eight layers whose weights dwarf their activations. Also the bytes of one weight."""
    whole = student(folder, device, hidden_size=256, intermediate_size=256, num_hidden_layers=8)
    return nn.Sequential(*(layer.mlp.down_proj for layer in whole.model.layers)), 256 * 256 * 4


def stack_loss(model, x):
    return model(x).square().mean()


def test_eager_pytorch_keeps_no_decoded_weight(device, tmp_path, monkeypatch):
    def recording(matrix, dtype):
        weight = decode(matrix, dtype)
        storages.append(weakref.ref(weight.untyped_storage()))
        return weight

    storages, decode = [], EncodedMatrix.decode
    monkeypatch.setattr(EncodedMatrix, "decode", recording)
    loss = eager.loss_of(deep_stack(tmp_path, device)[0], stack_loss, torch.randn(2, 2, 256), "bf16")
    assert [storage() for storage in storages] == [None] * 8
    loss.backward()
    assert len(storages) == 16


@pytest.mark.usefixtures("buffers_alone")
def test_dense_weights_are_kept_only_as_far_as_a_budget_allows(device, tmp_path):
    (model, weight_bytes), x = deep_stack(tmp_path, device), torch.randn(4, 256)
    _, expected = eager.gradients(model, stack_loss, x)

    def plan(budget):
        trainer = eager.compile_step(model, stack_loss, x, device, memory_budget=budget)
        eager.assert_close(trainer.gradients(x), expected)
        return trainer.plan.devices[0]

    lean = plan(None)
    assert lean.decoded_bytes == 0
    if device == "cpu":  # a GPU's arena also holds the libraries' workspaces
        assert lean.arena_bytes < 3 * weight_bytes
    budget = lean.total_bytes + 5 * weight_bytes
    some = plan(budget)
    assert 0 < some.decoded_bytes < 8 * weight_bytes
    assert some.total_bytes <= budget
    assert plan("1GiB").decoded_bytes == 8 * weight_bytes


@pytest.mark.parametrize(
    ("precision", "width", "inner", "key_heads", "rows"),
    [
        ("fp32", 512, 768, 2, 24),
        ("bf16", 256, 11008, 2, 9),
        ("fp32", 256, 7168, 1, 4),
        ("bf16", 1024, 8960, 2, 261),
        ("fp8", 1024, 11008, 8, 272),
    ],
)
def test_transforms_share_kernels_with_gates_and_rope(device, precision, width, inner, key_heads, rows):
    if device == "cpu" and rows > 100:
        pytest.skip("only a GPU's blocks take several rows")
    if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": key_heads}
    sizes = {"hidden_size": width, "intermediate_size": inner, "vocab_size": tiny.VOCABULARY}
    with torch.device(device):
        model = quip_model.random_model(transformers.LlamaConfig(num_hidden_layers=1, **sizes, **heads)).train()
    batch = sequences(1, rows)
    trainer = eager.compile_step(model, soft_target_loss, batch, device, precision=precision)
    assert len(trainer.verify(batch).gradients) == 12


def test_hooks_see_an_mlps_layers_and_change_nothing(tmp_path):
    model, batch, seen = student(tmp_path, "cpu"), sequences(1), []
    plain = eager.gradients(model, soft_target_loss, batch)[1]
    mlp = model.model.layers[0].mlp
    mlp.upgate_proj.register_forward_hook(lambda _, inputs, output: seen.append(output.chunk(2, dim=-1)))
    mlp.down_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    eager.assert_close(eager.gradients(model, soft_target_loss, batch)[1], plain)
    (up, gate), gated = seen
    assert torch.equal(gated, F.silu(gate) * up)


def test_qlora_is_planned_verified_and_trained(device, tmp_path):
    def compile_adapter(place):
        base = peft.prepare_model_for_kbit_training(quipc.load_model(tmp_path, device=place, quantize="nf4"))
        model = tiny.lora(base).train()
        return model, eager.compile_step(
            model, tiny.uncached_lm_loss, batch, device, precision="bf16", memory_budget="1GiB"
        )

    batch = tiny.tokens()
    tiny.llama(num_hidden_layers=1, attention_bias=True).bfloat16().save_pretrained(tmp_path)
    model, trainer = compile_adapter(device)
    assert compile_adapter("meta")[1].plan == trainer.plan
    assert len(trainer.verify(batch).gradients) == 14
    losses = [trainer.step(batch).loss for _ in range(3)]
    merged = model.merge_and_unload()
    assert eager.loss_of(merged, tiny.uncached_lm_loss, batch) < losses[-1] < losses[0]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "examples")
    return importlib.import_module


def test_the_examples_quantizer_finds_the_nearest_point(device, example):
    rounder, points = (
        example("quip_quantize").Rounder(torch.device(device)),
        e8p.points(torch.device(device), torch.float32),
    )
    assert torch.equal(rounder(points).cpu(), torch.arange(len(points)))
    x = (torch.randn(200, 8) * torch.linspace(0.2, 2.5, 200)[:, None]).to(device)
    distances = torch.cdist(x.double(), points.double())
    eager.assert_close(distances.gather(1, rounder(x)[:, None])[:, 0], distances.amin(dim=1), 1e-6)


def test_the_example_follows_pytorch_and_beats_training_the_head_alone(device, example):
    teacher = tiny.llama(intermediate_size=192, num_key_value_heads=1, initializer_range=0.1).to(device).eval()
    curves = example("quip_distil").compare(teacher, torch.randint(tiny.VOCABULARY, (4, 16)).repeat(3, 1), epochs=8)
    in_pytorch, compiled, head_only = zip(*curves, strict=True)
    gain = in_pytorch[0] - in_pytorch[-1]
    assert abs(compiled[-1] - in_pytorch[-1]) < gain / 10
    assert head_only[0] - head_only[-1] < gain / 2


def llama_7b(rows):
    if torch.cuda.get_device_properties(0).total_memory < 70 * 2**30:
        pytest.skip("needs a GPU of 80 GB")
    with torch.device("cuda"):
        model = quip_model.random_model(transformers.LlamaConfig(max_position_embeddings=4096)).train()
        return model, eager.to_device(sequences(rows, 4096, 32000), "cpu")


def assert_trains(trainer, batch):
    results = [trainer.step(batch) for _ in range(3)]
    print(trainer.plan, *results, sep="\n")
    assert not any(result.skipped for result in results)
    assert results[2].loss < results[1].loss < results[0].loss


@pytest.mark.cuda
@pytest.mark.exclusive
def test_llama_7b_verifies_and_trains_within_8_gib():
    """A small budget also leaves the reference room: it moves to the host what does not fit of some 65 GiB."""
    model, batch = llama_7b(rows=1)
    trainer = eager.compile_step(
        model, soft_target_loss, batch, "cuda", two_groups(model), "bf16", memory_budget="8GiB"
    )
    report = trainer.verify(batch)
    print(report)
    assert len(report.gradients) == 322
    assert_trains(trainer, batch)


@pytest.mark.cuda
@pytest.mark.exclusive
def test_llama_7b_trains_on_four_devices_in_fp16():
    """One pass of PyTorch in fp16 is a coarser reference than `verify`, and far quicker."""
    model, batch = llama_7b(rows=2)
    model.gradient_checkpointing_enable()
    scale = 2**16
    for sequence in windows(eager.to_device(batch, "cuda"), 1):
        with torch.autocast("cuda", torch.float16):
            loss = soft_target_loss(model, sequence)
        (loss * scale).backward()
    expected = {name: p.grad / scale for name, p in model.named_parameters() if p.requires_grad}
    model.zero_grad()
    model.gradient_checkpointing_disable()
    options = {"devices": ["cuda"] * 4, "precision": "fp16", "micro_batches": 2, "accumulate": "sum"}
    trainer = quipc.compile(model, soft_target_loss, batch, two_groups(model), memory_budget="8GiB", **options)
    eager.assert_close(trainer.gradients(batch), expected, 2e-2)
    assert_trains(trainer, batch)
