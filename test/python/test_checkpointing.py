"""PyTorch runs a checkpointed region twice, so its writes to buffers happen twice. A step does the same, or refuses."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import eager
import quipc
from twins import assert_same_loop, mse, rows

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
both_kinds = pytest.mark.parametrize("is_reentrant", [False, True])


class Model(nn.Module):
    """`middle(model, x, run)` checkpoints through `run(function, x)`."""

    def __init__(self, middle, is_reentrant):
        super().__init__()
        self.middle, self.is_reentrant = middle, is_reentrant
        self.first, self.inner, self.last = nn.Linear(6, 8, bias=False), nn.Linear(8, 8, bias=False), nn.Linear(8, 3)
        self.norm, self.bare = nn.BatchNorm1d(8), nn.BatchNorm1d(8, affine=False)
        self.instance = nn.InstanceNorm1d(2, track_running_stats=True)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.average, self.count = nn.Buffer(torch.zeros(8)), nn.Buffer(torch.zeros(()))

    def run(self, function, x):
        return checkpoint(function, x, use_reentrant=self.is_reentrant)

    def forward(self, x):
        return self.last(self.middle(self, self.first(x), self.run))


def averaged(model, x):
    with torch.no_grad():
        model.average.mul_(0.5).add_(x.mean(0), alpha=0.5)
    return model.inner(x)


FOLLOWED = {
    "batch norm": lambda m, x, run: run(lambda y: m.norm(m.inner(y).tanh()).relu_(), x),
    "one norm in several places": lambda m, x, run: m.norm(run(m.norm, run(lambda y: m.norm(y * 3 + 1), x).exp()) + 2),
    "a norm without a gradient": lambda m, x, run: run(lambda y: m.inner(m.bare(y.detach())) + y, x),
    "an unused region": lambda m, x, run: (run(m.norm, x), x)[1],
    "a region without gradients": lambda m, x, run: x + run(m.bare, x.detach()),
    "instance norm": lambda m, x, run: run(lambda y: m.inner(m.instance(y.view(8, 2, 4)).view(8, 8)), x),
    "a moving average": lambda m, x, run: run(lambda y: averaged(m, y), x),
}


@both_kinds
@pytest.mark.parametrize("name", FOLLOWED)
def test_buffers_end_as_pytorch_leaves_them(name, is_reentrant):
    def loop(run):
        run.start(Model(FOLLOWED[name], is_reentrant), allow_unused=True)
        run.step(2)

    assert_same_loop(loop)


def test_a_checkpointed_batch_norm_evaluates_verifies_and_follows_its_momentum(device):
    def loop(run):
        model = run.start(Model(FOLLOWED["batch norm"], is_reentrant=False), allow_unused=True)
        for model.norm.momentum in (0.1, 0.3, 0.5):
            run.step()
        run.evaluate()
        run.verify()
        assert model.norm.num_batches_tracked == 6

    assert_same_loop(loop, device)


def test_a_norm_outside_the_model_is_updated_twice_too():
    def loop(run):
        outside = nn.BatchNorm1d(8, affine=False)
        run.start(Model(lambda m, x, run: run(outside, x), is_reentrant=False), allow_unused=True)
        run.step(2)
        run.losses += [outside.running_mean, outside.running_var, outside.num_batches_tracked]

    assert_same_loop(loop)


def overwriting(model, x):
    model.average.add_((y := x.detach() * 2)[0])
    return model.inner(x + y.relu_())


REFUSED = {
    "would then compute with other values": lambda m, x, run: run(m.spectral, x),
    "nesting of the regions": lambda m, x, run: run(lambda y: m.inner(run(m.norm, y)), x),
    "unless it stops before that": lambda m, x, run: run(lambda y: (m.inner(y), m.count.add_(1))[0], x),
    "overwrites in place": lambda m, x, run: run(lambda y: overwriting(m, y), x),
}


@pytest.mark.parametrize("problem", REFUSED)
def test_a_write_whose_repetition_is_uncertain_is_refused(problem):
    model = Model(REFUSED[problem], is_reentrant=False)
    with pytest.raises(quipc.CompileError, match=rf"test_checkpointing\.py:\d+: .*checkpointed region.*{problem}"):
        eager.compile_step(model, mse, rows(), "cpu", allow_unused=True)


def test_a_region_that_reads_the_outside_tensor_that_it_writes_is_refused():
    scale = torch.ones(8)
    model = Model(lambda m, x, run: run(lambda y: (scale.mul_(0.5), m.inner(y * scale))[1], x), is_reentrant=False)
    with pytest.raises(quipc.CompileError, match="would then compute with other values"):
        eager.compile_step(model, mse, rows(), "cpu", allow_unused=True)
