"""Tensors that a loss returns, and a reference pass with the adapter off."""

import pytest
import torch
from torch.nn import functional as F

import eager
import quipc
import tiny_models as tiny


def scored(model, batch):
    logits = model(batch["input_ids"])
    losses = F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")
    loss = losses.sum() / (batch["labels"] != -100).sum()
    tensors = {"tokens": losses, "rows": losses.sum(1), "guesses": logits.argmax(-1)}
    return loss, {"twice": 2 * loss}, tensors if model.training else {"logits": logits, "ids": batch["input_ids"]}


@pytest.mark.parametrize(("buckets", "stages"), [(None, 2), ([8, 24], 1)])
def test_steps_and_predictions_return_the_tensors_of_each_batch(device, buckets, stages):
    model = tiny.bigram()
    twin = eager.twin(model, device)
    optimizer = eager.sgd(twin)
    trainer = eager.compile_step(model, scored, tiny.tokens(), device, buckets=buckets, stages=stages)
    pairs = []
    for batch in (tiny.tokens(), tiny.tokens(length=5), tiny.tokens(length=19)):
        pairs.append((trainer.predict(batch), eager.loss_of(twin.eval(), scored, batch)))
        pairs.append((trainer.step(batch), eager.loss_of(twin.train(), scored, batch)))
        eager.step(twin, lambda *arguments: scored(*arguments)[0], batch, optimizer)
    for result, (loss, metrics, tensors) in pairs:  # later runs have left them alone
        eager.assert_close({"loss": result.loss, **result.metrics}, {"loss": loss, **metrics})
        eager.assert_close(result.tensors, tensors)
        assert [tensor.dtype for tensor in result.tensors.values()] == [tensor.dtype for tensor in tensors.values()]
    eager.assert_close(eager.snapshot(model), eager.snapshot(twin))


def test_padding_that_cannot_be_cut_off_is_not_added(device):
    def loss_fn(model, batch):
        return tiny.bigram_loss(model, batch), {}, {"flat": batch["input_ids"].flatten()}

    trainer, batch = eager.compile_step(tiny.bigram(), loss_fn, tiny.tokens(), device, buckets=[24]), tiny.tokens(2, 5)
    assert trainer.step(batch).tensors["flat"].tolist() == batch["input_ids"].flatten().tolist()


def test_results_that_cannot_be_given_are_refused(tmp_path):
    with pytest.raises(quipc.CompileError, match="returns tensors cannot be split into micro-batches"):
        eager.compile_step(tiny.bigram(), scored, tiny.tokens(), "cpu", micro_batches=2)
    with pytest.raises(quipc.CompileError, match="only Python can read the tensors"):
        quipc.export(tiny.bigram(), scored, tiny.tokens(), tmp_path / "model.pt2")

    def loss_fn(model, batch):
        loss = tiny.bigram_loss(model, batch)
        return loss, {} if model.training else {"late": loss}

    with pytest.raises(quipc.CompileError, match=r"\['late'\] only in eval mode"):
        eager.compile_step(tiny.bigram(), loss_fn, tiny.tokens(), "cpu").predict(tiny.tokens())


def test_preferences_take_their_reference_from_the_model_without_its_adapter(device):
    def score(model, ids):
        log_probs = model(input_ids=ids, use_cache=False).logits[:, :-1].log_softmax(-1)
        return log_probs.gather(-1, ids[:, 1:, None]).sum((1, 2))

    def loss_fn(model, ids):
        with torch.no_grad(), model.disable_adapter():
            reference = score(model, ids)
        chosen, rejected = (score(model, ids) - reference).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    model, ids = tiny.lora(tiny.llama(num_hidden_layers=1)), tiny.tokens(4)["input_ids"]
    _, expected = eager.gradients(eager.twin(model, device), loss_fn, ids)
    eager.assert_close(eager.compile_step(model, loss_fn, ids, device).gradients(ids), expected)


def test_a_parameter_that_is_frozen_for_a_while_gets_no_gradient_meanwhile(device):
    def loss_fn(model, batch):
        model[1].requires_grad_(False)
        first = tiny.bigram_loss(model, batch) * (1 if model[1].weight.requires_grad else 3)
        model[1].requires_grad_(True)
        return first + tiny.bigram_loss(model, batch)

    model, batch = tiny.bigram(), tiny.tokens()
    _, expected = eager.gradients(eager.twin(model, device), loss_fn, batch)
    eager.assert_close(eager.compile_step(model, loss_fn, batch, device).gradients(batch), expected)


def test_log_probabilities_and_entropy_are_computed_in_chunks(device, buffers_alone):
    def loss_fn(model, batch):
        log_probs = model(batch["input_ids"]).log_softmax(-1)
        chosen, entropy = log_probs.gather(-1, batch["labels"][..., None]), -(log_probs.exp() * log_probs).sum(-1)
        return -chosen.mean() - entropy.mean(), {}, {"chosen": chosen, "entropy": entropy}

    model = torch.nn.Sequential(torch.nn.Embedding(tiny.VOCABULARY, 16), torch.nn.Linear(16, 16384))
    twin, batch = eager.twin(model, device), tiny.tokens(8, 128)
    trainer = eager.compile_step(model, loss_fn, batch, device, memory_budget=8 * 128 * 16384 * 4)
    assert trainer.plan.devices[0].head_chunks > 1
    eager.assert_close(trainer.gradients(batch), eager.gradients(twin, lambda *a: loss_fn(*a)[0], batch)[1])
    eager.assert_close(trainer.step(batch).tensors, eager.loss_of(twin, loss_fn, batch)[2])
