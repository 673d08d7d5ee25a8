"""A step on several devices computes what it does on one."""

import copy
import json

import pytest
import safetensors.torch
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import eager
import quipc
import tiny_models as tiny
from quipc._engine.artifact import Role
from quipc._engine.compiler import run_compiler
from quipc._spread import run_across_devices
from quipc._tensors.model import ModelTensors
from quipc._tracing.archive import temporary_archive
from quipc._tracing.modes import training_modes
from quipc._training.api import _objective
from quipc._training.compiler import add_graphs


def ragged_samples(rows=16):
    inputs, labels = tiny.samples(rows)
    labels[: rows // 3] = -100
    return inputs, labels


def language(build):
    return lambda layers: (build(layers), tiny.lm_loss, tiny.tokens(4, 16, "right"))


MODELS = {
    "mlp": lambda layers: (tiny.SkippingMlp(layers), tiny.class_loss, ragged_samples()),
    "llama-tied": language(lambda layers: tiny.llama(num_hidden_layers=layers)),
    "llama": language(lambda layers: tiny.llama(num_hidden_layers=layers, tie_word_embeddings=False)),
    "gpt2": language(lambda layers: tiny.gpt2(layers=layers)),
    "lora": language(lambda layers: tiny.lora(tiny.llama(num_hidden_layers=layers))),
}
STAGE_COUNTS = (1, 2, 4, 8)
# The host's compiler is slow, so the CPU takes each language model at one count.
ON_THE_CPU = {"mlp": STAGE_COUNTS, "llama-tied": [4], "llama": [8], "gpt2": [2], "lora": [2]}


@pytest.mark.parametrize(
    ("device", "kind", "stages"),
    [
        *(("cpu", kind, stages) for kind, counts in ON_THE_CPU.items() for stages in counts),
        *(pytest.param("cuda", kind, stages, marks=pytest.mark.cuda) for kind in MODELS for stages in STAGE_COUNTS),
    ],
)
def test_any_number_of_stages_gives_pytorchs_loss_gradients_and_update(device, kind, stages):
    model, loss_fn, batch = MODELS[kind](stages if kind == "mlp" else max(2, stages // 2))
    twin = eager.twin(model, device)
    loss, expected = eager.gradients(twin, loss_fn, batch)
    trainer = eager.compile_step(model, loss_fn, batch, device, stages=stages, micro_batches=4)
    assert len(trainer.plan.devices) == stages
    assert all(part.matmuls > 0 for part in trainer.plan.devices[1:])
    eager.assert_close(trainer.gradients(batch), expected, 1e-5)
    result = trainer.step(batch)
    eager.assert_close(result.loss, loss, 1e-5)
    eager.assert_close(result.grad_norm, torch.nn.utils.get_total_norm(expected.values()), 1e-5)
    eager.step(twin, loss_fn, batch, eager.sgd(twin))
    eager.assert_close(eager.snapshot(model), eager.snapshot(twin))
    trainer.verify(batch)


@pytest.mark.usefixtures("buffers_alone")
def test_dropout_and_a_budget_change_nothing_across_stages(device):
    model, batch = tiny.SkippingMlp(6, dropout=0.3), tiny.samples(1024)

    def compile_copy(**options):
        return eager.compile_step(copy.deepcopy(model), tiny.class_loss, batch, device, micro_batches=2, **options)

    alone, free = compile_copy(), compile_copy(stages=2)
    budgets = [part.total_bytes for part in free.plan.devices]
    budgets[0] -= free.plan.devices[0].arena_bytes // 8
    bounded = compile_copy(stages=2, memory_budget=budgets)
    assert [part.memory_budget for part in bounded.plan.devices] == budgets
    assert all(part.total_bytes <= part.memory_budget for part in bounded.plan.devices)
    # The default budgets share one card's memory.
    assert sum(part.memory_budget for part in free.plan.devices) < 1.1 * alone.plan.devices[0].memory_budget * len(
        set(eager.devices(device, 2))
    )
    for _ in range(2):
        expected, loss = alone.gradients(batch), alone.step(batch).loss
        for trainer in (free, bounded):
            eager.assert_close(trainer.gradients(batch), expected, 1e-5)
            eager.assert_close(trainer.step(batch).loss, loss, 1e-5)


def test_placement_can_return_to_the_first_device_and_buffers_follow(device):
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean = nn.Buffer(torch.zeros(32))

        def forward(self, x):
            if self.training:
                self.mean.mul_(0.9).add_(0.1 * x.detach().mean(0))
            return x - self.mean

    model, batch = tiny.SkippingMlp(3, dropout=0.0), tiny.samples()
    model.layers[1].append(Centred())
    model.layers[2].requires_grad_(False)
    twin = eager.twin(model, device).train()
    placement = {"layers.0": 1, "layers.2": 2, "head": 0}
    trainer = eager.compile_step(model.eval(), tiny.class_loss, batch, device, stages=3, placement=placement)
    assert [stage.device for stage in trainer.plan.stages] == [0, 1, 2, 0]
    assert "head" in trainer.plan.stages[3].modules
    assert "bubble" in str(trainer.plan)
    model.train()
    for _ in range(2):
        trainer.step(batch)
        eager.step(twin, tiny.class_loss, batch, eager.sgd(twin))
    eager.assert_close(eager.snapshot(model), eager.snapshot(twin))
    eager.assert_close(trainer.evaluate(batch), eager.loss_of(twin.eval(), tiny.class_loss, batch))
    eager.assert_close(eager.loss_of(model.eval(), tiny.class_loss, batch), trainer.evaluate(batch))


def test_the_cuts_stay_when_train_mode_makes_one_stage_costlier(device):
    class Costly(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            for _ in range(12 if self.training else 0):
                x = (x @ x.T @ x).tanh() / 64
            return x

    model = nn.Sequential(Costly(24, 64), *(nn.Linear(64, 64) for _ in range(5)))
    batch, twin = tiny.samples(512), eager.twin(model, device)
    trainer = eager.compile_step(model.eval(), tiny.class_loss, batch, device, stages=2)
    modules = [stage.modules for stage in trainer.plan.stages]
    assert modules != [
        s.modules for s in eager.compile_step(twin.to("meta"), tiny.class_loss, batch, device, stages=2).plan.stages
    ]
    model.train()
    expected = eager.loss_of(model, tiny.class_loss, batch)
    eager.assert_close(trainer.step(batch).loss, expected)
    assert [stage.modules for stage in trainer.plan.stages] == modules


def test_tied_weights_stay_identical_count_once_and_are_saved_tied(device, tmp_path):
    def build():
        model = nn.Sequential(
            nn.Embedding(tiny.VOCABULARY, 16), nn.Linear(16, 16), nn.Linear(16, tiny.VOCABULARY, False)
        )
        model[2].weight = model[0].weight
        return model

    def step_both():
        batch = tiny.tokens()
        result = trainer.step(batch)
        eager.step(twin, tiny.bigram_loss, batch, twin_optimizer)
        eager.assert_close(result.grad_norm, torch.nn.utils.get_total_norm([p.grad for p in twin.parameters()]))
        eager.assert_close(eager.snapshot(model, optimizer), eager.snapshot(twin, twin_optimizer))
        first, second = (r.cpu() for r in trainer._binding.replicas(Role.PARAMETER) if r.shape == model[0].weight.shape)
        assert torch.equal(first, second)

    model = build()
    twin = eager.twin(model, device)
    optimizer, twin_optimizer = eager.adamw(model), eager.adamw(twin)
    trainer = eager.compile_step(
        model, tiny.bigram_loss, tiny.tokens(), device, optimizer, stages=2, placement={"1": 1}, micro_batches=2
    )
    for _ in range(10):
        step_both()
    weights = build().state_dict()
    for each in (model, twin):
        each.load_state_dict(weights)
    step_both()
    for each in (model, twin):
        each[0].weight.data.mul_(0.5)
    trainer.refresh()
    step_both()
    for each, its_optimizer in ((model, optimizer), (twin, twin_optimizer)):
        its_optimizer.state[each[0].weight]["exp_avg"].zero_()
    step_both()
    assert model[2].weight is model[0].weight
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    assert safetensors.torch.load_file(tmp_path / "model.safetensors").keys() == {"0.weight", "1.weight", "1.bias"}


class Term(nn.Module):
    """Adds a term whose gradient is the input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, total, slope):
        return total + (self.weight * slope).sum()


def test_stages_clip_by_their_joint_norm_and_skip_together(device):
    def loss_fn(model, slopes):
        return model[1](model[0](0.0, slopes[0]), slopes[1])

    model = nn.ModuleList([Term(), Term()])
    options = {"stages": 2, "placement": {"1": 1}, "clip_grad_norm": 1.0}
    trainer = eager.compile_step(model, loss_fn, torch.ones(2), device, eager.sgd(model, 1.0), **options)
    assert trainer.step(torch.tensor([3.0, 4.0])).grad_norm == pytest.approx(5)
    assert [term.weight.item() for term in model] == pytest.approx([-0.6, -0.8], rel=1e-5)
    before = eager.snapshot(model)
    for slopes in ([torch.inf, 1.0], [1.0, torch.nan]):
        assert trainer.step(torch.tensor(slopes)).skipped
    eager.assert_identical(eager.snapshot(model), before)


def test_a_model_on_several_gpus_runs_eagerly():
    with FakeTensorMode():  # its devices need not exist
        model = tiny.SkippingMlp(2).requires_grad_(False)
        for index, module in enumerate([model.stem, *model.layers, model.head]):
            for parent in (m for m in module.modules() if isinstance(m, nn.Linear)):
                for name, tensor in parent.named_parameters():
                    setattr(parent, name, nn.Parameter(torch.empty(tensor.shape, device=f"cuda:{index}"), False))
        inputs = torch.empty(4, 24, device="cuda:0")
        with pytest.raises(RuntimeError, match="different devices"):
            model(inputs)
        run_across_devices(model)
        assert model(inputs).device == inputs.device


@pytest.mark.cuda
def test_a_model_that_lies_on_several_devices_compiles_and_exports(tmp_path):
    model, batch = tiny.SkippingMlp(2), tiny.samples()
    expected = eager.gradients(model, tiny.class_loss, batch)
    model.layers[1].cuda().register_forward_pre_hook(lambda module, inputs: inputs[0].to("cuda:0"))
    model.head.register_forward_pre_hook(lambda module, inputs: inputs[0].cpu())
    run_across_devices(model)
    loss, gradients = eager.gradients(model, tiny.class_loss, batch)
    eager.assert_close({"loss": loss, **gradients}, {"loss": expected[0], **expected[1]})
    quipc.export(model, tiny.class_loss, batch, tmp_path / "model.pt2", precision="fp32")
    stored = torch.export.load(tmp_path / "model.pt2").state_dict
    eager.assert_identical(stored, {f"model.{name}": tensor for name, tensor in model.state_dict().items()})
    trainer = eager.compile_step(model, tiny.class_loss, batch, "cuda", stages=2)
    eager.assert_close(trainer.gradients(batch), expected[1])
    trainer.verify(batch)


@pytest.fixture(scope="module")
def plan_llama_7b():
    """Exports once, as a micro-batch's graph is the same for any number of them."""
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "max_position_embeddings": 4096}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 32}
    with torch.device("meta"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny, "VOCABULARY", 32000)
        model, batch = tiny.llama(**sizes, **heads, tie_word_embeddings=False), tiny.tokens(1, 4096)
    objective = _objective(ModelTensors(model), tiny.uncached_lm_loss, batch, "bf16", 1, None, "average", 1)
    entries = add_graphs({}, objective, training_modes(model), objective.layout.declared_variants())

    def plan(stages, micro_batches):
        objective.layout.micro_batches = micro_batches
        entry = entries["train"]._replace(variant=entries["train"].variant._replace(micro_batches=micro_batches))
        with temporary_archive(objective, {"train": entry}, {}) as archive:
            return json.loads(run_compiler(archive, [f"--devices={stages}", "--accumulate=average", "--emit=plan"])[0])

    return plan


@pytest.mark.parametrize("stages", [4, 8])
def test_llama_7b_is_balanced_and_its_activations_stop_growing(plan_llama_7b, stages):
    full, beyond = plan_llama_7b(stages, stages), plan_llama_7b(stages, 2 * stages)
    times = [stage["predicted_ms"] for stage in full["stages"]]
    # A middle stage holds decoder layers alone, and the embedding and the head cost less than two.
    layer = sum(times) / (32 + 2)
    assert len(times) == stages
    assert max(times) - sum(times) / stages <= layer
    assert 0 < beyond["bubble"] < full["bubble"] < 1
    for few, many in zip(full["devices"], beyond["devices"], strict=True):
        assert many["arena_bytes"] + many["link_bytes"] <= 1.02 * (few["arena_bytes"] + few["link_bytes"])
