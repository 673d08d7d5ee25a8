"""`quipc finetune` joins a step's rows where the model allows it, and has PyTorch's gradients on the separate rows."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional as F

import finetuning
import quipc
from finetuning import finetune, logged
from quipc._command import compiling
from quipc._command.learner import Learner
from quipc._command.losses import next_token_loss
from quipc._probing import probes

WINDOWS = {"sliding_window": 8, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA_4 = {"intermediate_size_mlp": 64, "num_local_experts": 2}
JOINED = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 8},
    "gemma2": {"head_dim": 16, **WINDOWS},
    "gemma3_text": {"head_dim": 16, **WINDOWS},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "max_position_embeddings": 128},
    "gpt_neox": {},
    "phi3": {},
    "mixtral": {"num_local_experts": 4},
}
MASKED_BY_QUIPC = {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, **WINDOWS}
RESTARTED = {
    "qwen3_5_text": {"head_dim": 16, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
}
LENGTHS = [100, 2, 31, 17, 64, 9, 40, 23, 5, 77, 12]


def build(kind, **overrides):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(finetuning.config(kind, **overrides))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", JOINED)
def test_stock_models_take_joined_rows(kind, dtype):
    model = build(kind, **JOINED[kind]).to(dtype).train()
    assert probes.find_obstacle(model, 16384) is None
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bloom", {}),
        ("mpt", {}),
        ("mamba", {}),
        ("lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}),
    ],
)
def test_alibi_recurrences_and_convolutions_do_not(kind, options, dtype):
    assert probes.find_obstacle(build(kind, **options).to(dtype), 256)


@pytest.mark.parametrize(
    "options",
    [
        {"attention_chunk_size": 512},
        {"floor_scale": 512, "attn_temperature_tuning": True, "no_rope_layer_interval": 1},
    ],
)
def test_what_depends_on_the_place_in_a_long_row_is_found_in_a_short_one(options):
    model = build("llama4_text", head_dim=16, **LLAMA_4, **options)
    assert probes.find_obstacle(model, 448) is None
    ids, positions = torch.randint(320, (1, 576)), torch.arange(576)[None] % 400
    joined = model(input_ids=ids, position_ids=positions, use_cache=False).logits[:, 400:]
    # Later releases of transformers begin the chunks anew with each document.
    restarts = torch.allclose(joined, model(input_ids=ids[:, 400:]).logits, atol=1e-4)
    assert probes.find_obstacle(model, 576) == (None if restarts else "its positions do not restart with each document")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_positions_that_go_on_behind_a_right_mask_are_found(dtype):
    model = build("gpt2").to(dtype)
    table = model.transformer.wpe
    table.forward = lambda positions: table.weight[None, : positions.shape[1]]
    assert "positions do not restart" in probes.find_obstacle(model, 256)


def test_a_faint_leak_is_told_from_rounding():
    model = build("llama")
    model.lm_head.register_forward_hook(lambda *io: io[2] + 1e-5 * torch.randn_like(io[2]))
    assert probes.find_obstacle(model, 256) is None
    model.model.norm.register_forward_hook(lambda *io: io[2] + 1e-6 * io[2].cumsum(1))
    assert probes.find_obstacle(model, 256) == probes.SEE_EACH_OTHER


def test_a_leak_that_training_would_open_is_found():
    model = build("lfm2", num_hidden_layers=2, layer_types=["conv", "full_attention"])
    gate = torch.nn.init.zeros_(model.model.layers[0].conv.out_proj.weight)
    assert probes.find_obstacle(model, 256) == probes.SEE_EACH_OTHER
    assert not gate.any()
    gate.requires_grad_(False)
    assert probes.find_obstacle(model, 256) is None


def test_the_path_that_is_compiled_is_the_one_that_is_tried():
    model = build("llama")
    model.model.embed_tokens.register_forward_hook(
        lambda *io: io[2].cumsum(1) if torch.compiler.is_compiling() else None
    )
    assert probes.find_obstacle(model, 256) == probes.SEE_EACH_OTHER


def test_evaluation_shares_the_trace_only_if_it_runs_the_same_ops():
    def is_alike(model):
        return probes.evaluates_as_it_trains(model.train(), next_token_loss, model, has_positions=True)

    assert is_alike(build("llama"))
    assert not is_alike(build("llama", attention_dropout=0.1))
    assert not is_alike(build("gpt2"))
    model, count = build("llama"), torch.zeros(())
    model.lm_head.register_forward_hook(lambda head, _, logits: logits + 0 * count.add_(1) if head.training else None)
    assert not is_alike(model)
    assert count == 0


@pytest.fixture
def documents(tmp_path):
    generator = torch.Generator().manual_seed(0)
    rows = [{"input_ids": torch.randint(3, 320, (length,), generator=generator).tolist()} for length in LENGTHS]
    for row in rows[::2]:
        row["labels"] = [-100] * 3 + row["input_ids"][3:]
    finetuning.write_rows(tmp_path / "rows.jsonl", rows)
    return [{"labels": row["input_ids"], **row} for row in rows]


def mean_loss(model, documents):
    """Each document alone."""
    logits = torch.cat([model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1] for row in documents])
    return F.cross_entropy(logits, torch.tensor([label for row in documents for label in row["labels"][1:]]))


@pytest.fixture
def train(tmp_path, documents, out, device, monkeypatch):
    """Runs two steps that change no weight, compares all results with PyTorch's, and returns the steps' batches."""

    def run(kind, config, options="", precision="fp32", stages=1, change=lambda model: None):
        base, data, steps = finetuning.save_model(tmp_path / "base", kind, **config), tmp_path / "rows.jsonl", []

        def note_step(trainer, batch):
            steps.append((batch, trainer.gradients(batch)))

        finetuning.after_call(monkeypatch, quipc.Trainer, "step", note_step)
        finetuning.after_call(monkeypatch, Learner, "__init__", lambda learner, *_: change(learner.model))
        options += f" --no-shuffle --lr 0 --precision {precision} --validation-data {data}"
        assert finetune(base, data, out, options, ",".join([device] * stages)) == 0

        model, tolerance = quipc.load_model(base, device="cpu"), 1e-4 if precision == "fp32" else 0.05
        change(model)
        losses = []
        for rows, (_, found) in zip([documents[:8], documents[8:]], steps, strict=True):
            model.zero_grad()
            losses.append(mean_loss(model.train(), rows))
            losses[-1].backward()
            for name, weight in model.named_parameters():
                assert (found[name].cpu() - weight.grad).norm() <= tolerance * weight.grad.norm() + 1e-7, name
        losses = [loss.item() for loss in (*losses, mean_loss(model.eval(), documents))]
        found = [*logged(out, "loss").values(), logged(out, "validation_loss")[2]]
        np.testing.assert_allclose(found, losses, rtol=tolerance / 10)
        assert list(logged(out, "tokens").values()) == [sum(LENGTHS[:8]), sum(LENGTHS[8:])]
        return [batch for batch, _ in steps]

    return run


@pytest.mark.parametrize("kind", ["qwen3", "mistral", "gemma2", "gemma3_text", "gpt2"])
def test_joined_steps_have_the_gradients_of_their_documents(train, kind, capsys):
    batches = train(kind, JOINED[kind])
    assert [batch["input_ids"].shape for batch in batches] == [(1, 320)] * 2
    assert "rows are joined to 1 x 320 tokens" in capsys.readouterr().out


def test_a_model_that_leaves_positions_out_of_its_masks_gets_them(train):
    assert train("gpt_oss", MASKED_BY_QUIPC)[0]["input_ids"].shape == (1, 320)


@pytest.mark.parametrize("kind", RESTARTED)
def test_recurrences_and_convolutions_begin_anew_with_each_document(train, kind):
    assert train(kind, RESTARTED[kind])[0]["input_ids"].shape == (1, 320)


def test_joined_steps_on_fused_attention(train):
    assert train("llama", {}, precision="bf16")[0]["input_ids"].shape == (1, 320)


def test_joined_steps_in_micro_batches_and_stages(train):
    batches = train("llama", {"num_hidden_layers": 2}, "--micro-batches 4", stages=2)
    assert [batch["input_ids"].shape for batch in batches] == [(4, 128)] * 2


def test_a_model_that_cannot_be_joined_is_padded(train, capsys):
    batches = train("bloom", {})
    assert all(batch["input_ids"].shape == (8, 128) and "position_ids" not in batch for batch in batches)
    assert "cannot take joined rows: documents in one row would see each other" in capsys.readouterr().out


def test_a_leak_that_only_long_rows_have_is_found_in_the_compiled_step(train, capsys):
    def look_far_back(model):
        model.model.embed_tokens.register_forward_hook(lambda *io: io[2] + F.pad(io[2], (0, 0, 50, 0))[:, :-50])

    assert "position_ids" not in train("llama", {}, change=look_far_back)[0]
    assert "cannot take joined rows: documents in one row would see each other" in capsys.readouterr().out


def test_a_model_that_does_not_compile_at_the_joined_length_is_padded(train, capsys):
    def add_short_table(model):
        model.model.embed_tokens.register_forward_hook(
            lambda *io: io[2] * torch.ones(128, 1).to(io[2])[: io[2].shape[1]]
        )

    assert "position_ids" not in train("llama", {}, change=add_short_table)[0]
    assert "cannot take joined rows: they do not compile" in capsys.readouterr().out


@pytest.mark.parametrize(("precision", "head_dim"), [("bf16", 6), ("fp32", 16)])
def test_joined_steps_need_no_more_memory_than_padded_ones(tmp_path, out, precision, head_dim, monkeypatch):
    """Neither fp32 nor a head of 6 is fused, and one row of all tokens would have five times the scores."""
    base, plans = finetuning.save_model(tmp_path / "base", head_dim=head_dim), []
    data = finetuning.write_rows(tmp_path / "a.jsonl", [{"input_ids": [5] * n} for n in [256, 140, 70, 130] * 4])
    compile_step = compiling.StepCompiler.compile

    def note_plan(*given):
        compiled = compile_step(*given)
        plans.append(compiled and compiled.trainer.plan.devices[0].total_bytes)
        return compiled

    monkeypatch.setattr(compiling.StepCompiler, "compile", note_plan)
    for options in ("--buckets 256", ""):
        assert finetune(base, data, out, f"--dry-run --batch-size 16 --precision {precision} {options}") == 0
    assert plans[-1] <= plans[0]
