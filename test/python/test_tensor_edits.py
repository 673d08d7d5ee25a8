"""However a loop writes, assigns or aliases a tensor, the trainer does what PyTorch does."""

import copy
import gc
import io
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import eager
import quipc
import tiny_models as tiny
from quipc._engine.runtime import Runtime
from quipc._tensors import transfer
from quipc._tensors.aliases import Aliases

BF16_TOLERANCE = 0.02


class Net(nn.Module):
    """Has each kind of tensor: trainable, frozen with a 16-bit copy, a written buffer, and the source of a table."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(8, 16).requires_grad_(False)
        self.hidden, self.head = nn.Linear(16, 16), nn.Linear(16, 4)
        self.mean, self.angles = nn.Buffer(torch.zeros(8)), nn.Buffer(torch.rand(16))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.mean(0), 0.5)
        return self.head(self.hidden(self.frozen(x - self.mean) * self.angles.cos()).tanh())


def mse(model, batch):
    return F.mse_loss(model(batch[0]).float(), batch[1])


def samples():
    return torch.randn(8, 8) + 1, torch.randn(8, 4)


class Side:
    """One loop's objects. `step` and `evaluate` are eager until `compile`."""

    def __init__(self, model, device, precision, loss_fn=mse):
        self.model, self.device, self.precision, self.loss_fn = eager.twin(model, device), device, precision, loss_fn
        self.optimizer = torch.optim.SGD([p for p in self.model.parameters() if p.requires_grad], 0.1)
        torch.manual_seed(1)
        self.batch, self.trainer = samples(), None

    def compile(self, **options):
        self.trainer = eager.compile_step(
            self.model, self.loss_fn, self.batch, self.device, self.optimizer, self.precision, **options
        )
        return self

    def step(self):
        if self.trainer:
            return self.trainer.step(self.batch).loss
        return eager.step(self.model, self.loss_fn, self.batch, self.optimizer, self.precision)

    def evaluate(self):
        if self.trainer:
            return self.trainer.evaluate(self.batch)
        return eager.loss_of(copy.deepcopy(self.model).eval(), self.loss_fn, self.batch, self.precision).item()


def assert_like_pytorch(loop, device, precision="fp32", before=lambda side: None, model=None, **options):
    """`loop` yields losses and tensors. It also gets what `before` made ahead of compiling."""
    model, outcomes = model or Net(), []
    for is_compiled in (False, True):
        side = Side(model, device, precision)
        made = before(side)
        if is_compiled:
            side.compile(**options)
        values = {index: torch.as_tensor(value).detach().clone() for index, value in enumerate(loop(side, made))}
        outcomes.append(values | eager.snapshot(side.model))
    eager.assert_close(*reversed(outcomes), eager.FP32_TOLERANCE if precision == "fp32" else BF16_TOLERANCE)


def fused_step(tensor):
    tensor.grad = tensor.detach().clone()
    torch.optim.SGD([tensor], 3.0, fused=True).step()
    tensor.grad = None


def through_another_tensor(tensor):
    other = torch.empty(0, device=tensor.device)
    other.data = tensor
    other.mul_(-2)
    return other


# Each multiplies by -2, unseen by the version counter.
WRITES = {
    "data": lambda t: t.data.mul_(-2),
    "data of an alias": lambda t: t.detach().data.mul_(-2),
    "data of a view": lambda t: t[:].data.mul_(-2),
    "foreach": lambda t: torch._foreach_mul_([t.data], -2),
    "dlpack": lambda t: torch.from_dlpack(torch.utils.dlpack.to_dlpack(t)).mul_(-2),
    "storage": lambda t: torch.empty(0, device=t.device).set_(t.untyped_storage()).mul_(-2),
    "fused optimizer": fused_step,
    "another tensor": through_another_tensor,
    "numpy": lambda t: t.detach().numpy().__imul__(-2) if t.is_cpu else t.data.mul_(-2),
}


@pytest.mark.parametrize("stages", [1, 2])
def test_every_way_to_write_reaches_what_is_derived(device, stages):
    side = Side(Net(), device, "bf16").compile(stages=stages)
    side.optimizer.param_groups[0]["lr"] = 0.0
    model = side.model
    side.batch = side.batch[0], eager.twin(model, "cpu")(side.batch[0]).detach()  # so that any edit raises the loss
    for how, write in WRITES.items():
        for tensor in (model.head.weight, model.frozen.weight, model.angles):
            old, loss = tensor.detach().clone(), side.step()
            _alive = write(tensor)
            twin = eager.twin(model, device)
            expected = eager.loss_of(twin, mse, side.batch, "bf16").item()
            assert expected > 1.2 * loss, "a stale copy would not show"
            assert side.step() == pytest.approx(expected, rel=BF16_TOLERANCE), how
            del _alive
            tensor.data.copy_(old)


ALIASES = {
    "data": lambda t: t.data,
    "view": lambda t: t.data.view(-1),
    "numpy": lambda t: torch.from_numpy(t.detach().numpy()) if t.is_cpu else torch.from_dlpack(t.detach()),
}


@pytest.mark.parametrize("is_early", [True, False])
@pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
def test_a_lasting_alias_sees_the_steps_and_writes_to_the_model(device, alias, is_early):
    def take(side):
        return [alias(tensor) for tensor in (side.model.head.weight, side.model.frozen.weight, side.model.mean)]

    def loop(side, aliases):
        aliases = aliases or take(side)
        for index in range(3):
            yield side.step()
            yield from aliases
            aliases[index].mul_(-2)
        aliases.clear()
        yield from (side.step() for _ in range(2))

    assert_like_pytorch(loop, device, "bf16", take if is_early else lambda side: None)


def test_memory_that_numpy_or_a_storage_object_holds_is_followed():
    def before(side):
        arrays = [tensor.detach().numpy().copy() for tensor in (side.model.head.weight, side.model.frozen.weight)]
        side.model.head.weight.data, side.model.frozen.weight.data = map(torch.from_numpy, arrays)
        return [*arrays, side.model.angles.untyped_storage()]

    def loop(side, held):
        for array in held[:2]:
            yield side.step()
            array *= -2
        yield side.step()
        held[2].fill_(0)
        yield from (side.step(), held[0])
        side.model.share_memory()
        yield from (side.step() for _ in range(2))

    assert_like_pytorch(loop, "cpu", "bf16", before)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_swapping_averages_in_by_assignment_loses_nothing(device, precision):
    def loop(side, _):
        tensors = [*side.model.parameters(), *side.model.buffers()]
        shadow = [tensor.data * 0.5 for tensor in tensors]
        for trains_the_shadow in (False, True, False):
            yield from (side.step() for _ in range(2))
            backup = [tensor.data for tensor in tensors]
            for tensor, average in zip(tensors, shadow, strict=True):
                tensor.data = average
            yield side.step() if trains_the_shadow else side.evaluate()
            yield from (*shadow, *backup)
            for tensor, kept in zip(tensors, backup, strict=True):
                tensor.data = kept
        yield side.step()

    assert_like_pytorch(loop, device, precision)


@pytest.mark.parametrize("spelling", ["assign", "copy"])
def test_an_evaluation_with_other_weights_leaves_the_master_copies_alone(device, spelling):
    def train(swaps):
        side = Side(model, device, "bf16", lambda m, b: mse(m, (b[0].bfloat16(), b[1]))).compile(deterministic=True)
        side.optimizer.param_groups[0]["lr"] = 1e-3
        weight = side.model.head.weight
        for _ in range(20):
            side.step()
            if swaps and spelling == "assign":
                backup, weight.data = weight.data, weight.data * 3
                side.evaluate()
                weight.data = backup
            elif swaps:
                backup = weight.data.clone()
                weight.data.mul_(3)
                side.evaluate()
                weight.data.copy_(backup)
        return eager.snapshot(side.model)

    model = Net().bfloat16()
    eager.assert_identical(train(swaps=True), train(swaps=False))


def test_a_replaced_buffer_or_frozen_tensor_is_never_written(device):
    def loop(side, _):
        model, replaced = side.model, []
        for _ in range(3):
            yield side.step()
            replaced += [model.mean, model.angles, model.frozen.weight]
            model.mean, model.angles = model.mean + 1, model.angles * 2
            model.frozen.weight = nn.Parameter(model.frozen.weight * -1, requires_grad=False)
        yield side.step()
        yield from replaced

    assert_like_pytorch(loop, device, "bf16")


def test_weights_may_become_views_of_a_vector_of_each_other_or_of_themselves(device):
    def loop(side, _):
        hidden, trainable = side.model.hidden.weight, side.optimizer.param_groups[0]["params"]
        vector = nn.utils.parameters_to_vector(trainable).detach() * 2
        nn.utils.vector_to_parameters(vector, trainable)
        yield from (side.step(), vector)
        del vector
        yield side.step()
        hidden.data = hidden.data.T
        yield side.step()
        upright = hidden.data
        hidden.data = upright.T
        yield from (side.step(), upright)
        side.model.angles.data = side.model.hidden.bias.data
        yield from (side.step() for _ in range(3))

    assert_like_pytorch(loop, device)


@pytest.mark.parametrize(("precision", "stages"), [("fp32", 2), ("bf16", 1)])
def test_random_assignments_and_aliases_end_as_in_pytorch(device, precision, stages):
    def loop(side, _):
        model, choices = side.model, random.Random(stages)
        tensors = [model.hidden.weight, model.head.bias, model.frozen.weight, model.mean, model.angles]
        kept = [[] for _ in tensors]
        for _ in range(250):
            position, factor = choices.randrange(len(tensors)), choices.choice([-1, -0.5, 0.5, 2])
            tensor, aliases = tensors[position], kept[position]
            match choices.randrange(9):
                case 0:
                    aliases.append(tensor.data)
                case 1:
                    tensor.data = (tensor.data * factor).tanh()
                case 2 if aliases:
                    tensor.data = choices.choice(aliases)
                case 3 if aliases:
                    choices.choice(aliases).mul_(factor).tanh_()
                case 4 if aliases:
                    yield aliases.pop(choices.randrange(len(aliases))).clone()
                case 5:
                    tensor.data.mul_(factor).tanh_()
                case 6:
                    yield side.evaluate()
                case 7:
                    yield side.step()
        yield from (alias for aliases in kept for alias in aliases)

    # On several GPUs an assignment may also move a tensor, which parts it from its aliases.
    assert_like_pytorch(loop, device, precision, stages=stages if torch.cuda.device_count() < 2 else 1)


def test_tensors_that_share_what_a_step_writes_are_refused():
    model = Net()
    model.angles = torch.zeros(16)
    model.mean = model.angles[:8]
    with pytest.raises(quipc.CompileError, match="angles and mean are different tensors that share memory"):
        eager.compile_step(model, mse, samples(), "cpu")
    side = Side(Net(), "cpu", "fp32").compile()
    bias = side.model.head.bias.data
    side.model.head.bias.data = side.model.hidden.bias.data[:4]
    before = eager.snapshot(side.model)
    with pytest.raises(quipc.Error, match=r"head\.bias and hidden\.bias .* share memory"):
        side.step()
    eager.assert_identical(eager.snapshot(side.model), before)
    side.model.head.bias.data = bias
    side.trainer.verify(side.batch)


def test_a_name_with_a_nul_is_refused():
    model = nn.ModuleDict({"a\0b": Net()})
    with pytest.raises(quipc.CompileError, match="NUL"):
        eager.compile_step(model, lambda m, b: mse(m["a\0b"], b), samples(), "cpu")


def test_an_untouched_model_costs_no_refresh_and_trainable_weights_a_small_one(device, monkeypatch):
    calls = []
    for name in ("refresh", "refresh_parameters"):
        original = getattr(Runtime, name)
        monkeypatch.setattr(Runtime, name, lambda *a, name=name, original=original: (calls.append(name), original(*a)))
    side = Side(Net(), device, "bf16").compile()
    teaching = eager.compile_step(
        nn.Linear(8, 16), lambda m, b: (m(b[0]) - side.model.frozen(b[0])).square().mean(), side.batch, device
    )

    def count(action=lambda: None):
        calls.clear()
        action()
        for _ in range(3):
            side.model.zero_grad()
            side.step()
            teaching.step(side.batch)
        return calls

    count()
    assert count() == []
    assert count(lambda: side.model.head.weight.norm()) == ["refresh_parameters"]
    assert count(lambda: side.model.frozen.weight.norm()) == ["refresh"]
    assert count(lambda: side.model.mean.data.zero_()) == []


@pytest.mark.parametrize("loader", ["quipc", "transformers"])
def test_loaded_weights_have_no_alias(loader, tmp_path):
    original = tiny.llama(num_hidden_layers=1)
    original.save_pretrained(tmp_path)
    model = quipc.load_model(tmp_path, device="cpu") if loader == "quipc" else type(original).from_pretrained(tmp_path)
    assert not Aliases(dict(model.named_parameters())).bound
    kept = model.model.norm.weight.detach().numpy()
    assert Aliases(dict(model.named_parameters())).bound == {"model.norm.weight"}
    del kept


def test_watched_tensors_behave_as_ordinary_ones(device):
    side = Side(Net(), device, "bf16").compile()
    weight, angles = side.model.head.weight, side.model.angles

    def saved_and_loaded(tensor):
        torch.save(tensor, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    for make in (copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t)), saved_and_loaded, lambda t: type(t)(t.cpu())):
        for tensor, kind in ((weight, nn.Parameter), (angles, torch.Tensor)):
            side.step()
            made = make(tensor)
            assert type(made) is kind
            assert torch.equal(made.cpu(), tensor.cpu())
    for tensor in (weight, angles):
        side.step()
        assert type(2 * tensor) is torch.Tensor
        side.step()
        assert isinstance(nn.Parameter(tensor), nn.Parameter)
    side.step()
    side.trainer = None
    gc.collect()
    assert type(weight) is nn.Parameter


@pytest.mark.parametrize("is_early", [True, False])
def test_torch_compile_runs_and_edits_the_model_between_steps(device, is_early):
    def flip(model, x):
        model.head.weight.data.mul_(-1)
        return model.hidden(x) * model.angles

    def before(side):
        torch.compiler.reset()
        graphs.clear()
        fast = torch.compile(flip, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        if is_early:
            fast(side.model, x)
        return fast

    def loop(side, fast):
        for _ in range(10):
            yield from (side.step(), fast(side.model, x))

    graphs, x = [], torch.randn(3, 16, device=device)
    assert_like_pytorch(loop, device, "bf16", before)
    assert len(graphs) <= 2


class OnGpu(torch.Tensor):
    """Stands in for a tensor on some GPU, and logs each hop."""

    hops = []  # noqa: RUF012

    @staticmethod
    def at(place):
        tensor = torch.ones(3).as_subclass(OnGpu)
        tensor.place = torch.device(place)
        return tensor

    device = property(lambda self: self.place)

    def to(self, device):
        self.hops.append((str(self.place), str(device)))
        return OnGpu.at(device)

    def cpu(self):
        return self.to("cpu")

    def copy_(self, source):
        self.hops.append((str(source.place), str(self.place)))


@pytest.mark.parametrize(
    ("source", "hops"),
    [
        ("cuda:1", [("cuda:1", "cpu"), ("cpu", "cuda:0")]),
        ("cuda:0", [("cuda:0", "cuda:0")]),
        ("cpu", [("cpu", "cuda:0")]),
    ],
)
def test_only_a_copy_between_two_gpus_goes_through_the_host(source, hops):
    for carry in (
        lambda t: transfer.move(t, torch.device("cuda:0")),
        lambda t: transfer.copy(OnGpu.at("cuda:0"), t),
    ):
        OnGpu.hops.clear()
        carry(OnGpu.at(source))
        assert OnGpu.hops == hops


@pytest.mark.cuda
def test_stages_on_two_gpus_make_no_peer_copy():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    from torch.utils._python_dispatch import TorchDispatchMode

    class NoPeerCopies(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if op in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
                assert len({t.device for t in (result, *args) if torch.is_tensor(t) and t.is_cuda}) < 2
            return result

    side = Side(Net(), "cuda", "fp32").compile(stages=2, placement={"head": 1})
    with NoPeerCopies():
        side.model.head.weight.data = torch.randn(4, 16, device="cuda:0")
        side.step()
        side.model(side.batch[0].cuda()).sum().backward()


def test_a_fingerprint_covers_every_byte_wherever_the_tensor_lies(device):
    values = torch.randn(3_000_001, dtype=torch.bfloat16)
    expected = transfer.fingerprint(values[1:].clone())
    assert transfer.fingerprint(values.to(device)[1:]) == expected
    others = [-values[1:], values[1:].flip(0)]
    for position in (0, 1_234_567, -1):
        others.append(values[1:].clone())
        others[-1].view(torch.int16)[position] ^= 1
    assert len({expected, *(transfer.fingerprint(other.to(device)) for other in others)}) == 6


@pytest.mark.cuda
@pytest.mark.parametrize("write", ["norm", "view"])
def test_a_write_to_an_outside_tensor_on_another_device_is_refused(write):
    def loss_fn(model, x):
        if write == "view":
            total[:2].add_(1)
        return (norm(model(x)) * total).square().mean()

    norm, total = nn.BatchNorm1d(4).requires_grad_(False).train(write == "norm").cuda(), torch.ones(4, device="cuda")
    with pytest.raises(quipc.CompileError, match="does not lie on cpu as the model does"):
        eager.compile_step(nn.Linear(4, 4), loss_fn, torch.randn(8, 4), "cuda")
    norm.eval()
    eager.compile_step(nn.Linear(4, 4), lambda model, x: norm(model(x)).sum(), torch.randn(8, 4), "cuda")
