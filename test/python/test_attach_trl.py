"""`quipc.attach` on TRL's trainers."""

import itertools

import datasets
import peft
import pytest
import transformers
import trl

import attached
import quipc
import tiny_models as tiny
from quipc._attach import trl_hosts
from quipc._training import guesses
from twins import Work, counting_work

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def llama(**config):
    return tiny.llama(num_hidden_layers=1, pad_token_id=0, **config)


def maker(kind, config, model, rows, folder, device, others=None, **settings):
    def make():
        arguments = attached.arguments(config, folder, device, **settings)
        more = {key: value() for key, value in (others or {}).items()}
        return kind(model(), args=arguments, train_dataset=rows, processing_class=attached.tokenizer(), **more)

    return make


def pairs():
    return attached.texts(6, prompt=(3, 9), chosen=(3, 12), rejected=(3, 12))


@pytest.mark.parametrize("settings", [{"gradient_accumulation_steps": 2}, {"padding_free": True, "max_length": None}])
def test_sft_with_lora(tmp_path, device, settings):
    rows = attached.texts(10, prompt=(2, 9), completion=(2, 30))
    make = maker(trl.SFTTrainer, trl.SFTConfig, lambda: tiny.lora(llama()), rows, tmp_path, device, **settings)
    log, _ = attached.assert_line_changes_nothing(make)
    assert {"entropy", "mean_token_accuracy", "num_tokens", "grad_norm"} <= log[0].keys()


@pytest.fixture
def joined(monkeypatch):
    return attached.join_in_fp32(monkeypatch)


def test_sft_joins_its_rows(tmp_path, device, joined):
    rows = attached.texts(7, prompt=(2, 9), completion=(2, 20))
    make = maker(
        trl.SFTTrainer, trl.SFTConfig, lambda: tiny.lora(llama()), rows, tmp_path, device, per_device_train_batch_size=3
    )
    attached.assert_line_changes_nothing(make)
    assert joined == [True]


def test_one_trace_and_two_compiles_serve_the_buckets_around_the_first_two(tmp_path, device, joined, monkeypatch):
    monkeypatch.setattr(guesses, "_count_spare_cores", lambda: 6)
    rows = datasets.Dataset.from_list([{"text": " w5 w7" * pairs} for pairs in (10, 10, 5, 5, 25, 25)])
    # On a GPU, TRL would pad all of these to 128.
    in_order = {"train_sampling_strategy": "sequential", "pad_to_multiple_of": None}
    with counting_work() as work:
        attached.assert_line_changes_nothing(
            maker(trl.SFTTrainer, trl.SFTConfig, llama, rows, tmp_path, device, **in_order)
        )
    assert (joined, work) == ([True], Work(exports=1, compiles=2))


def test_rows_are_padded_from_the_first_batch_that_cannot_be_joined(tmp_path, device, joined, capsys):
    def collator():
        stock, batches = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0), itertools.count()

        def collate(rows):
            batch = stock(rows)
            if next(batches) == 1:
                batch["attention_mask"][0, 1] = 0
            return batch

        return collate

    rows = attached.texts(6, text=(4, 12))
    attached.assert_line_changes_nothing(
        maker(trl.SFTTrainer, trl.SFTConfig, llama, rows, tmp_path, device, {"data_collator": collator})
    )
    assert joined == [True, False]
    assert "a batch is not padded on the right" in capsys.readouterr().err


def test_a_model_that_mixes_joined_rows_gets_padded_ones(tmp_path, device, joined, capsys):
    def mixing():
        model = llama()
        model.model.register_forward_pre_hook(lambda _, args, kw: (args, kw | {"position_ids": None}), with_kwargs=True)
        return model

    rows = attached.texts(4, text=(4, 12))
    attached.assert_line_changes_nothing(maker(trl.SFTTrainer, trl.SFTConfig, mixing, rows, tmp_path, device))
    assert joined == [False]
    assert "would see each other" in capsys.readouterr().err


def test_noise_that_depends_on_the_length_is_not_padded(tmp_path):
    rows = attached.texts(2, text=(4, 12))
    trainer = maker(trl.SFTTrainer, trl.SFTConfig, llama, rows, tmp_path, "cpu", neftune_noise_alpha=5.0)()
    inputs, options = next(iter(trainer.get_train_dataloader())), attached.DEFAULT_OPTIONS
    padded = trl_hosts.choose_host(trainer)(trainer, trainer.compute_loss).pad({"inputs": inputs}, options)
    assert padded.arguments["inputs"]["input_ids"].shape == inputs["input_ids"].shape


def test_a_subclass_may_go_on_computing_with_trls_loss(tmp_path, device):
    class Squaring(trl.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs).square()

    rows = attached.texts(4, text=(4, 30))
    attached.assert_line_changes_nothing(maker(Squaring, trl.SFTConfig, llama, rows, tmp_path, device))


def test_dpo_against_the_model_without_its_adapter(tmp_path, device, joined):
    others = {"peft_config": lambda: peft.LoraConfig(r=4, target_modules="all-linear")}
    make = maker(trl.DPOTrainer, trl.DPOConfig, llama, pairs(), tmp_path, device, others)
    log, _ = attached.assert_line_changes_nothing(make)
    assert log[1]["rewards/margins"] != 0
    assert joined == [True]


def test_dpo_in_bf16_has_no_rewards_until_the_model_has_moved(tmp_path, device, capsys):
    others = {"peft_config": lambda: peft.LoraConfig(r=4, target_modules="all-linear")}
    make = maker(trl.DPOTrainer, trl.DPOConfig, llama, pairs(), tmp_path, device, others, bf16=True, warmup_steps=1)
    (log, _), (expected, _) = (attached.trained(make, attach=attach) for attach in (True, False))
    for entry, expected_entry in zip(log[:2], expected, strict=False):
        assert [value for key, value in entry.items() if key.startswith("rewards/")] == [0, 0, 0, 0]
        assert entry == pytest.approx(expected_entry, rel=2e-2, abs=1e-3)
    assert log[2]["rewards/margins"] != 0
    assert "instead of joining" not in capsys.readouterr().err


def test_dpo_against_another_model_with_several_losses(tmp_path, device):
    settings = {"loss_type": ["ipo", "sft"], "use_weighting": True}
    make = maker(trl.DPOTrainer, trl.DPOConfig, llama, pairs(), tmp_path, device, {"ref_model": llama}, **settings)
    attached.assert_line_changes_nothing(make)


def test_reward_modelling(tmp_path, device):
    def scorer():
        return transformers.LlamaForSequenceClassification(llama(num_labels=1).config)

    make = maker(trl.RewardTrainer, trl.RewardConfig, scorer, pairs(), tmp_path, device, center_rewards_coefficient=0.1)
    attached.assert_line_changes_nothing(make)


def grpo(folder, device, **settings):
    def reward(completion_ids, **_):
        return [sum(ids) / 100 for ids in completion_ids]

    settings = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 6} | settings
    rows, others = attached.texts(4, prompt=(2, 9)), {"reward_funcs": lambda: reward}
    return maker(trl.GRPOTrainer, trl.GRPOConfig, lambda: tiny.lora(llama()), rows, folder, device, others, **settings)


def test_grpo_generates_with_each_update(tmp_path, device):
    make = grpo(tmp_path, device, beta=0.1, num_iterations=2, temperature=0.7, learning_rate=0.05)
    log, _ = attached.assert_line_changes_nothing(make)
    assert log[2]["kl"] > 0


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    with pytest.raises(quipc.CompileError, match=r"GRPOTrainer: it has top_entropy_quantile=0\.2"):
        quipc.attach(grpo(tmp_path, "cpu", top_entropy_quantile=0.2)())
    with pytest.raises(quipc.CompileError, match=r"does not support .*RLOOTrainer"):
        quipc.attach(object.__new__(trl.RLOOTrainer))
