"""Changes of a model's modes, hooks and structure, and of the modules around it, are followed."""

import gc
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import quipc
from twins import Work, assert_same_loop, mlp, mse, rows


@pytest.mark.parametrize("stages", [1, 2])
def test_modes_are_followed_and_going_back_compiles_nothing(device, stages):
    def loop(run):
        model = run.start(mlp(nn.BatchNorm1d(8)), lambda m, b: mse(m, b) * (2 if m.training else 1), stages=stages)
        for _ in range(2):
            for change in (model[1].eval, model.eval, model.train):
                change()
                run.step()
                run.evaluate()

    assert assert_same_loop(loop, device) == Work(exports=3, compiles=3)


class Merging(nn.Linear):
    """As loralib's layers do."""

    def __init__(self):
        super().__init__(8, 8)
        self.delta, self.scale, self.merged = nn.Parameter(torch.randn(8, 8) / 4), 2.0, False

    def train(self, mode=True):
        self.scale = 2.0 if mode else 1.0
        if self.merged == mode:
            self.weight.data += self.delta * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return (super().forward(x) + (0 if self.merged else x @ self.delta.T)) * self.scale


def test_evaluation_runs_an_override_of_train_and_keeps_nothing_of_it():
    def loop(run):
        model = run.start(mlp(Merging()))
        for _ in range(2):
            run.step()
            run.evaluate()
            assert (model[1].merged, model[1].scale, model.training) == (False, 2.0, True)

    assert assert_same_loop(loop) == Work(exports=1, compiles=1)


def test_forward_hooks_are_followed():
    def loop(run):
        model = run.start(mlp())
        registrations = (
            lambda: model[0].register_forward_hook(lambda module, inputs, output: output * 3),
            lambda: model[2].register_forward_pre_hook(lambda module, inputs: -inputs[0]),
            lambda: nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output + 0.1),
        )
        for register in registrations:
            with register():
                run.step()
            run.step()
        model[1].forward = torch.sigmoid
        run.step()

    assert assert_same_loop(loop) == Work(exports=4, compiles=4)


def test_a_rebound_teacher_or_tensor_needs_no_export(device):
    def loop(run):
        teacher, scale = mlp().to(device), torch.ones(3, device=device)
        run.start(mlp(), lambda model, batch: F.mse_loss(model(batch[0]), teacher(batch[0]).detach() * scale))
        for _ in range(3):
            old, values = teacher, eager.snapshot(teacher)
            teacher, scale = mlp().to(device), torch.rand(3).to(device)
            run.step()
            eager.assert_identical(eager.snapshot(old), values)
        assert run.work in (None, Work())
        teacher = mlp(nn.BatchNorm1d(8)).to(device).eval()
        run.step()

    assert assert_same_loop(loop, device) == Work(exports=1, compiles=1)


def test_teachers_that_the_loop_has_dropped_are_freed():
    state, batch, weights = types.SimpleNamespace(teacher=mlp(), phase="a"), rows(), []

    def loss_fn(model, batch):
        return F.mse_loss(model(batch[0]), state.teacher(batch[0]).detach()) * len(state.phase)

    trainer = eager.compile_step(mlp(), loss_fn, batch, "cpu")
    for state.phase in "bbbbb":
        weights.append(weakref.ref(state.teacher[0].weight))
        state.teacher = mlp()
        trainer.step(batch)
    gc.collect()
    # The first one's graph is kept for a return to the first phase.
    assert [weight() is None for weight in weights[1:]] == [True] * 4


def test_starting_anew_keeps_the_random_counter_and_the_loss_scale(device):
    def run(is_restructured):
        torch.manual_seed(0)
        model, batch = mlp(nn.Dropout(0.5), nn.Identity()), rows()
        trainer = eager.compile_step(model, lambda m, b: 100 * mse(m, b), batch, device, eager.sgd(model, 0), "fp16")
        for _ in range(3):
            trainer.step(batch)
        if is_restructured:
            model[2] = nn.Identity()
        return trainer.step(batch).loss, trainer.loss_scale

    expected = run(is_restructured=False)
    assert expected[1] < 2**14
    assert run(is_restructured=True) == expected


def test_a_critic_outside_the_model_may_be_unfrozen_and_rebound(device):
    def loop(run):
        critic = nn.Linear(3, 1).to(device).requires_grad_(False)
        run.start(mlp(), lambda model, batch: critic(model(batch[0])).square().mean())
        run.step()
        critic.requires_grad_(True)
        for _ in range(2):
            run.step()
            run.evaluate()
            run.losses.append(critic.weight.grad.clone())
            critic = nn.Linear(3, 1).to(device)
        critic.requires_grad_(False)
        run.step()
        assert critic.weight.grad is None

    assert_same_loop(loop, device)


def test_a_changed_structure_is_followed_with_the_optimizers_state(device):
    def loop(run):
        model = mlp(nn.Identity()).to(device)
        model[0].requires_grad_(False)
        run.start(model, optimizer=eager.adamw(model))
        run.step(2)
        identity, model[1] = model[1], nn.Softsign()
        run.step()
        model[1] = identity
        run.step()
        model[0].requires_grad_(True)
        run.step(2)
        model.append(nn.Linear(3, 3).to(device))
        run.optimizer.add_param_group({"params": model[-1].parameters()})
        run.step(2)
        run.evaluate()

    assert assert_same_loop(loop, device).compiles == 4


def test_a_shared_module_is_followed():
    def loop(run):
        shared = nn.LeakyReLU(0.5)
        run.start(mlp(shared, nn.Linear(8, 8), shared))
        for shared.negative_slope in (0.5, 0.1, 0.2):
            run.step()

    assert assert_same_loop(loop) == Work(exports=1, compiles=1)


def test_peft_adapters_can_be_merged_and_disabled():
    import peft

    def loop(run):
        model = peft.get_peft_model(mlp(), peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False))
        run.start(model)
        for _ in range(2):
            run.step()
            with model.disable_adapter():
                run.evaluate()
            run.evaluate()
            model.merge_adapter()
            run.evaluate()
            model.unmerge_adapter()

    assert assert_same_loop(loop).compiles <= 3


def test_an_attribute_of_a_parameter_is_followed():
    def loop(run):
        model = mlp()
        model[0].weight.decay = 0.5
        run.start(
            model, lambda m, b: mse(m, b) + sum(getattr(p, "decay", 0) * p.square().sum() for p in m.parameters())
        )
        run.step()
        model[0].weight.decay, model[2].bias.decay = 0.1, 2.0
        run.step()

    assert_same_loop(loop)


def test_a_recurrent_layer_and_weight_norm_keep_working():
    def loop(run):
        with pytest.warns(FutureWarning):
            model = nn.Sequential(nn.utils.weight_norm(nn.Linear(6, 4)), nn.GRU(4, 3))
        run.start(model, lambda m, b: F.mse_loss(m(b[0])[0], b[1]))
        for _ in range(2):
            run.step()
            run.verify()
            model(run.batch[0])

    assert assert_same_loop(loop) == Work()


@pytest.mark.parametrize("name", ["a b", 'say "no"', "é\n\\", "x'] + 1 #", "\udc80", "a\0b", "$numbers"])
def test_an_odd_name_works_or_is_refused_by_name(name):
    def loop(run):
        run.start(nn.ModuleDict({name: mlp()}), lambda model, batch: mse(model[name], batch))
        run.step()

    if "\0" in name or "\udc80" in name:
        with pytest.raises(quipc.CompileError, match="name"):
            assert_same_loop(loop)
    else:
        assert_same_loop(loop)


def test_compiling_does_not_run_writes_to_tensors_that_the_model_does_not_register(device):
    def loop(run):
        model, norm = mlp(), nn.BatchNorm1d(3, affine=False).to(device)
        average, count, twice = (torch.ones(shape, device=device) for shape in (3, (), 3))
        model.scale = torch.ones(3, device=device)

        def loss_fn(model, batch):
            output = norm(model(batch[0]))
            average.mul_(0.5).add_(output.detach()[0])
            count.add_(1)
            torch.mul(twice, 2, out=twice)
            return F.mse_loss(output * model.scale.div_(2) * count, batch[1])

        run.start(model, loss_fn)
        for _ in range(3):
            run.losses += [tensor.clone() for tensor in (average, count, twice, model.scale, *norm.buffers())]
            run.step()
            run.verify()

    assert_same_loop(loop, device)
