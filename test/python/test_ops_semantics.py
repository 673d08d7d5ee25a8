"""What a graph leaves implicit: aliasing, grad mode, autocast and type promotion."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import quipc
from eager import adamw, assert_close, compile_step, gradients, snapshot, step, twin
from op_cases import Compiled, assert_all_close, check_cases


def assign_slices(t, x, s):
    t = t * 1
    t[0] = x
    t[:, 1, 1::2] = s
    t[1, :, 0] = 2
    t[..., 2:] *= 3
    return t


def views_see_writes(x, y):
    x = x * 1
    column, flat = x.T[1], x.view(-1)
    before = column * 2
    flat[3:8].add_(y.flatten()[:5])
    column.sub_(y[:, 0])
    return x, column, flat, before


def write_through_pieces(t, v):
    t = t * 1
    first, second = t[0], t[1]
    first.narrow(1, 2, 2).neg_()
    second.diagonal().copy_(v[:3])
    t.permute(2, 0, 1).unsqueeze(0)[0, 3, 1].zero_()
    return t, first, second


def aliases_or_copies(x):
    x = x * 1
    strided = x.T * 2
    aliases = x.reshape(-1), x.contiguous(), x.double(), x.flatten(), x[:, :2].reshape(3, 2, 1), F.dropout(x, 0)
    copies = x.T.reshape(-1), x.T.contiguous(), x.clone(), x[:, :2].flatten(), strided.contiguous()
    for amount, tensor in enumerate((*aliases, *copies)):
        tensor.add_(2**amount)
    return x, strided, *aliases, *copies


def assign_indexed(x, y, v, order, mask):
    x = x * 1
    x[:, order] = y[:, :2]
    x[order] += 1
    x[mask[:, 1]] = v
    x[~mask] = -1
    return x


def in_place_ops(x, y, mask):
    total = torch.tensor(0.0, dtype=torch.float64)
    total += (x * 1).mul_(2).div_(3).clamp_(-0.5, 0.5).masked_fill_(mask, 1).tril_().sum()
    flags = mask.clone()
    flags &= y > 0
    return total, F.relu(y * 1, inplace=True), (x * 1).t_().unsqueeze_(0), flags, F.dropout(x * 1, 0, inplace=True)


def changes_its_input(x, signed):
    signed += 1
    result = x * signed.clone()
    signed -= 1
    return result


def no_grad_region(x, y):
    with torch.no_grad():
        scale, same = x.exp(), y.double()
        scale[0].add_(y[0])
        with torch.enable_grad():
            live = x * y
    return x * scale, same, live


def detached_view_sees_writes(x):
    total = torch.zeros(3, 4, dtype=torch.float64)
    detached = total.detach()
    total += x
    return detached * x


def test_mutation_and_grad_mode(device):
    smooth = [assign_slices, views_see_writes, write_through_pieces, aliases_or_copies, assign_indexed, in_place_ops]
    pytorch_only = {
        "no_grad_region": no_grad_region,
        "detached_view": detached_view_sees_writes,
        "changes_its_input": changes_its_input,
        "straight_through": lambda x: x + (x.round() - x).detach(),
    }
    check_cases(device, {function.__name__: function for function in smooth}, pytorch_only)


def test_batch_norm_updates_its_buffers(device):
    def loss_fn(model, batch):
        return model(batch).sin().mean()

    model = nn.Sequential(nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5))
    reference, batches = twin(model, device), torch.randn(3, 6, 4)
    trainer = compile_step(model, loss_fn, batches[0], device, adamw(model))
    optimizer = adamw(reference)
    for batch in batches:
        assert_close(trainer.step(batch).loss, step(reference, loss_fn, batch, optimizer))
    assert_close(snapshot(model), snapshot(reference))


def test_channel_dropout_drops_whole_channels(device):
    model = nn.ParameterList([torch.ones(8, 16, 2, 3)])
    trainer = compile_step(model, lambda model, batch: F.dropout2d(model[0] * batch).sum(), torch.ones(1), device)
    channels = trainer.gradients(torch.ones(1))["0"].flatten(2).cpu()
    assert channels.unique().tolist() == [0, 2]
    assert torch.equal(channels.amin(2), channels.amax(2))


def test_a_hidden_write_to_a_tensor_with_a_gradient_is_refused(device):
    def loss_fn(model, batch):
        hidden = model(batch)
        hidden.detach().clamp_(0, 1)
        return hidden.sum()

    with pytest.raises(quipc.CompileError, match=r"aten\.clamp_.*through detach"):
        compile_step(nn.Linear(2, 2), loss_fn, torch.ones(1, 2), device)


def half(tensor):
    return tensor.bfloat16()


def without_autocast(x, y):
    with torch.autocast(x.device.type, enabled=False):
        exact = x @ y.T
        with torch.autocast(x.device.type, torch.bfloat16):
            rounded = x @ y.T
    return exact, rounded


# Each function under CUDA autocast, and the same with its casts written out.
AUTOCAST = {
    "lower": (lambda x, y, c: F.linear(x, y, c), lambda x, y, c: F.linear(half(x), half(y), half(c))),
    "fp32": (
        lambda x: (half(x).exp(), half(x) ** 2, half(x).sum(1), half(x).softmax(1), half(x).cumsum(1)),
        lambda x: ((x := half(x).float()).exp(), x**2, x.sum(1), x.softmax(1), x.cumsum(1)),
    ),
    "fp32_layers": (
        lambda x, v, labels: (F.layer_norm(half(x), (4,), v), F.cross_entropy(half(x), labels)),
        lambda x, v, labels: (F.layer_norm(x := half(x).float(), (4,), v), F.cross_entropy(x, labels)),
    ),
    "given_dtype": (lambda x: x.softmax(1, dtype=torch.bfloat16), lambda x: half(half(x).float().softmax(1))),
    "widest": (lambda x, y: half(x).addcmul(y, half(y)), lambda x, y: half(x).float().addcmul(y, half(y).float())),
    # As in spectral_norm. Only CUDA autocast gives this product 16 bits.
    "widest_after_lower": (
        lambda x, v: x[:, 0].vdot(torch.mv(x, v)),
        lambda x, v: x[:, 0].dot(torch.mv(half(x), half(v)).float()),
    ),
    "f64_stays": (lambda x, y: (x.double() @ y.double().T).float(),) * 2,
    "rounds_once": (
        lambda x: (F.silu(half(x)), F.gelu(half(x)), half(x) * 0.1234, half(x).mean(1)),
        lambda x: (half(F.silu(x := half(x).float())), half(F.gelu(x)), half(x * 0.1234), half(x.mean(1))),
    ),
    "promotion": (
        lambda x, y, s, signed: (half(x) + y, half(x) * half(s).float(), half(x) * signed, half(x) + y.half()),
    )
    * 2,
    "in_place": (lambda x, y: (half(x).add_(y), half(x).exp_()),) * 2,
    "regions": (without_autocast, lambda x, y: (x @ y.T, half(x) @ half(y).T)),
}


def test_bf16_follows_cuda_autocast(device):
    compiled = Compiled({name: pair[0] for name, pair in AUTOCAST.items()}, device, torch.float32, "bf16")
    expected = compiled.eager_gradients({name: pair[1] for name, pair in AUTOCAST.items()})
    results = [name for name in expected if ".probes." in name]
    actual = compiled.gradients()
    # One rounding to bf16 too many or too few is an error of about 1e-3.
    assert_all_close({name: actual[name] for name in results}, {name: expected[name] for name in results}, 1e-5)
    # Backward passes round at different places: a few bf16 steps of 2^-8.
    assert_close(actual, expected, 2**-6)


def test_ops_that_are_spelled_out_take_mixed_types_under_autocast(device):
    """Eager PyTorch takes these only on a GPU."""

    def products(model, batch, widen=lambda x: x):
        x, y = model.weight, widen(half(model.weight * batch))
        return x[0].vdot(y[1]) + y[0].vdot(x[1]) + x.cross(y, 1).square().sum()

    model, batch = nn.Linear(3, 2, bias=False), torch.randn(2, 3)
    _, expected = gradients(model, lambda model, batch: products(model, batch, torch.Tensor.float), batch)
    # The cast's gradient is rounded once for each use.
    assert_close(compile_step(model, products, batch, device, precision="bf16").gradients(batch), expected, 2**-7)
