"""Hooks that a compiled step would not run are refused, also when they come after compiling."""

import pytest
import torch
from torch import nn

import eager
import quipc
from twins import mlp, mse, refusal, rows


def halve(*gradients):
    return gradients[0] / 2


LATE_HOOKS = {
    "tensor": lambda model: model[0].weight.register_hook(halve),
    "accumulated": lambda model: model[0].bias.register_post_accumulate_grad_hook(halve),
    "node": lambda model: torch.autograd.graph.get_gradient_edge(model[2].bias).node.register_prehook(halve),
    "module": lambda model: model[2].register_full_backward_hook(halve),
    "all modules": lambda model: nn.modules.module.register_module_full_backward_pre_hook(halve),
}


@pytest.mark.parametrize("name", LATE_HOOKS)
def test_a_backward_hook_that_is_added_later_is_refused(name):
    handles = []

    def loop(run):
        model = run.start(mlp())
        run.step()
        handles.append(LATE_HOOKS[name](model))

    try:
        refusal(loop, "hook halve")
    finally:
        for handle in handles:
            handle.remove()


def test_hooks_on_saved_tensors_are_refused_unless_they_only_move_them():
    model, batch, hooks = mlp(), rows(), torch.autograd.graph.saved_tensors_hooks(halve, halve)

    def under(context):
        def loss_fn(model, batch):
            with context:
                return mse(model, batch)

        return loss_fn

    with pytest.raises(quipc.CompileError, match=r"hook halve .* on saved tensors"):
        eager.compile_step(model, under(hooks), batch, "cpu")
    trainer = eager.compile_step(model, under(torch.autograd.graph.save_on_cpu()), batch, "cpu")
    eager.assert_close(trainer.gradients(batch), eager.gradients(model, mse, batch)[1])
    with hooks, pytest.raises(quipc.CompileError, match="on saved tensors"):
        trainer.step(batch)


def test_a_backward_hook_on_a_module_outside_the_model_is_refused():
    critic = nn.Linear(3, 1).requires_grad_(False)
    critic.register_full_backward_hook(halve)
    with pytest.raises(quipc.CompileError, match="hook"):
        eager.compile_step(mlp(), lambda model, batch: critic(model(batch[0])).mean(), rows(), "cpu")
