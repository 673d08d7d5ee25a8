"""Every supported ATen op, and so every derivative rule, against PyTorch and against finite differences."""

import math

import torch
from torch.nn import functional as F

from op_cases import check_cases

F64 = {"dtype": torch.float64}


def test_arithmetic(device):
    smooth = {
        "add": lambda x, v: (x + v, torch.add(x, v, alpha=2.5), x + 2),
        "sub": lambda x, s: (x - s, torch.sub(x, s, alpha=3), 1.5 - x),
        "mul": lambda x, c, mask: (x * c[:, None], x * mask, -x),
        "div": lambda x, positive: (x / positive, 2 / positive, x / 3),
        "whole_division": lambda x, positive: (
            x.detach() // positive.detach(),
            x % positive,
            x.fmod(positive),
            x % -0.7,
        ),
        "truncated": lambda x: (torch.div(x, 0.3, rounding_mode="trunc"), torch.div(x, 0.3, rounding_mode="floor")),
        "rounding": lambda x: (x.floor() + x, x.ceil(), x.trunc(), x.round(), x.sign()),
        "products": lambda x: (x**0, x**1, x**2, x**3, x**4, x**5, x.square()),
        "pow": lambda positive, x: (positive**x, 2**x, positive**0.5, positive**-0.5, positive**-2, positive**1.7),
        "exp": lambda x: (x.exp(), x.expm1(), x.exp2()),
        "log": lambda positive: (positive.log(), positive.log1p(), positive.log2(), positive.log10()),
        "roots": lambda positive: (positive.sqrt(), positive.rsqrt(), positive.reciprocal()),
        "trigonometry": lambda x, unit: (x.sin(), x.cos(), unit.tan(), x.sinh(), x.cosh()),
        "erf": lambda x: (x.erf(), x.abs()),
        "extremes": lambda x, y: (torch.maximum(x, y), torch.minimum(x, y), torch.max(x, y), torch.min(x, y)),
        "ternary": lambda x, y, positive: (x.addcmul(y, positive, value=2), x.addcdiv(y, positive, value=-3)),
        "lerp": lambda x, y, unit: (x.lerp(y, unit), x.lerp(y, 0.3)),
        "logaddexp": lambda x, y, positive: (torch.logaddexp(x, y), torch.xlogy(x, positive)),
        "where": lambda x, v, mask: (torch.where(mask, x, v), torch.where(mask, x, 2.0), torch.where(mask, 1, x)),
        "masked_fill": lambda x, s, mask: (x.masked_fill(mask, -2), x.masked_fill(mask[0], s)),
        "clamp": lambda x, y: (x.clamp(-0.5, 0.5), x.clamp_min(0.1), x.clamp_max(0.1), x.clamp(y, y + 1)),
    }
    pytorch_only = {
        "ties": lambda kinks: (kinks.abs(), torch.maximum(kinks, kinks.flip(1)), torch.minimum(kinks, kinks.flip(1))),
        "bounds": lambda kinks: (kinks.clamp(-1, 3), kinks.round(), torch.logaddexp(kinks, kinks.flip(1))),
        "compare": lambda kinks: (kinks == 0, kinks != 6, kinks < 1, kinks <= 1, kinks > kinks[0], kinks >= kinks[0]),
        "logic": lambda mask: (mask & mask[0], mask | mask[1], mask ^ mask[2], ~mask, mask + mask[0], mask * mask[1]),
        "ordered_bools": lambda mask: (mask < mask[0], mask >= mask[1], mask.maximum(mask[1]), mask.amax(1)),
        "truth": lambda mask, signed: (
            mask.logical_and(signed),
            mask.logical_or(signed),
            mask.logical_xor(signed),
            signed.logical_not(),
        ),
        "integers": lambda signed: (signed // 3, signed % 3, signed % -3, signed.fmod(3), signed**3, signed.abs()),
        "bits": lambda signed: (signed & 6, signed | 2, signed ^ 3, ~signed, signed / 4, signed * 0.5, signed.sign()),
        "narrow": lambda signed: (signed.to(torch.uint8) + 250, signed.to(torch.uint8) > 9, signed.short() * 9000),
        "not_finite": lambda signed: (
            (signed / 0).nan_to_num(1, 2, 3),
            (signed / 0).isnan(),
            (signed / 0).isinf(),
            (1 / signed).isfinite(),
        ),
        "through_f32": lambda x: (x.float(), (x * 3).long(), x.bool()),
    }
    check_cases(device, smooth, pytorch_only)


def test_activations(device):
    activations = {
        "relu": F.relu,
        "relu6": F.relu6,
        "hardtanh": F.hardtanh,
        "hardsigmoid": F.hardsigmoid,
        "hardswish": F.hardswish,
        "threshold": lambda x: F.threshold(x, 1.0, -2.0),
        "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
        "elu": lambda x: F.elu(x, 0.7),
        "celu": lambda x: F.celu(x, 0.5),
        "selu": F.selu,
        "softplus": lambda x: F.softplus(x, 2, 5),
        "mish": F.mish,
        "silu": F.silu,
        "log_sigmoid": F.logsigmoid,
        "sigmoid": torch.sigmoid,
        "tanh": torch.tanh,
        "gelu": F.gelu,
        "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
        "glu": F.glu,
        "tanh_gate": lambda x: 0.5 * x * (1 + torch.tanh(x * 0.8 * (1 + 0.04 * x * x))),
        "other_tanh_gates": lambda x: x.cos() * ((x - 0.3 * x**3).tanh() + 1) + 0.5 * (1 + (x + 2).tanh()),
    }

    def hard_sigmoid(x):
        """PyTorch's own has the slope 1/6 rounded to f32, even in f64."""
        return F.relu6(x + 3) / 6

    def anywhere(function):
        return lambda x: function(2 * x)

    def at_edges(function):
        return lambda kinks, extremes: function(torch.cat([kinks, extremes[None]]))

    smooth = {name: anywhere(function) for name, function in activations.items()}
    smooth["prelu"] = lambda t, c, s: (F.prelu(t, c), F.prelu(t, s))
    edges = {f"{name}_edges": at_edges(function) for name, function in activations.items()}
    references = {"hardsigmoid": anywhere(hard_sigmoid), "hardsigmoid_edges": at_edges(hard_sigmoid)}
    check_cases(device, smooth, edges, references)


def test_views_and_factories(device):
    smooth = {
        "reshape": lambda t, x: (t.view(6, -1), t.mT.reshape(-1), t.flatten(1), t[0].view_as(x), t.mT.ravel()),
        "squeeze": lambda t: (t[:1, :, None].squeeze(), t[:1].squeeze(0), t.unsqueeze(-1), t.unflatten(2, (2, -1))),
        "transpose": lambda t, x: (
            t.permute(2, 0, 1),
            t.transpose(0, 2),
            t.movedim(0, 2),
            t.swapaxes(0, 1),
            x.t(),
            x.T,
        ),
        "expand": lambda v, t: (v.expand(3, -1), v.expand_as(t), *torch.broadcast_tensors(v, t)),
        "slice": lambda t: (t[:, 1:], t[..., 1::2], t[..., ::3], t[-1], t[:, -2:100, 0], t.narrow(2, -3, 2)),
        "split": lambda t: (*t.split(3, 2), *t.split([1, 0, 2], 1)[::2], *t.chunk(2, 1), *t.unbind()),
        "diagonal": lambda t: (t.diagonal(1, 1, 2), t.diagonal(-1, 2, 0)),
        "copy": lambda x, y: (x.clone(), x.T.contiguous(), x.type_as(y), x.to(y, copy=True)),
        "cat": lambda x, y, signed: (torch.cat([x, y[:0], y], 0), torch.cat([x[0], signed]), torch.stack([x, y], -1)),
        "repeat": lambda x: (x.repeat(2, 1, 3), x.tile(2), x.repeat_interleave(2, 0), x.repeat_interleave(3)),
        "pad": lambda t: (F.pad(t, (1, 2, 0, 1), value=3), F.pad(t, (-1, 2, 1, -2))),
        "pad_modes": lambda t: [F.pad(t, (2, 3, 1, 0), mode) for mode in ("reflect", "replicate", "circular")],
        "flip": lambda t: (t.flip(0, 2), t.roll(1, 2), t.roll((-1, 5), (1, 2)), t.roll(5)),
        "triangle": lambda t: (t.tril(), t.triu(1), t.tril(-1)),
        "filled": lambda x: (x + torch.zeros(4), x * torch.ones(3, 1), x + torch.full((4,), 2.5), x * torch.tensor(3)),
        "like": lambda x: (x + torch.zeros_like(x), x * torch.ones_like(x), x * torch.full_like(x, 0.1)),
        "new": lambda x: (x + x.new_zeros(4), x + x.new_ones(4), x * x.new_full((4,), 0.1), x.new_empty(2).fill_(1)),
        "ranges": lambda v: (
            v * torch.arange(4),
            v * torch.arange(9, 1, -2),
            v * torch.arange(0.1, 0.45, 0.1, **F64),
            v * torch.linspace(-1, 0.3, 4, **F64),
            v * torch.eye(3, 4) * torch.scalar_tensor(2),
        ),
    }
    check_cases(device, smooth)


def test_indexing(device):
    smooth = {
        "embedding": lambda x, grid: F.embedding(grid, x),
        "index": lambda t, x, rows, labels: (x[rows], t[:, rows], x[rows - 3], t[..., labels.int()]),
        "index_pairs": lambda t, grid, labels: (t[:, grid[0, :3], labels], t[grid[:, :1] % 2, :, labels]),
        "index_select": lambda t, rows: t.index_select(1, rows),
        "gather": lambda x, t, grid: (x.gather(0, grid), x.gather(1, grid[:, :3]), t.take_along_dim(grid[:, None], 1)),
        "one_hot": lambda x, labels: x * F.one_hot(labels, 4),
        "index_put": lambda x, y, v, order, rows: (x.index_put((order,), y[:2]), x.index_put((rows,), v, True)),
        "index_put_pairs": lambda t, x, order: t.index_put((order // 2, order), x[1:]),
        "index_add": lambda x, m, y, rows, order: (
            x.index_add(0, rows, m.T, alpha=2),
            x.index_copy(1, order, y[:, :2]),
        ),
        "scatter": lambda x, y, labels: (x.scatter(1, labels[:, None], y[:, :1]), x.scatter(1, labels[:2, None], 0.5)),
        "masked_scatter": lambda x, y, mask: (x.masked_scatter(mask, y), x.masked_scatter(mask[0], y)),
        "masked_scatter_of_rows": lambda t, x, u, m, positive, mask: (
            t.masked_scatter(mask[:2, :3, None], x),
            t.masked_scatter(mask[:, :1].expand_as(t), u),
            t.masked_scatter(mask[:2, :3, None], m.flatten()[:13]),
            x.masked_scatter(mask[0, 0], positive),
        ),
        "scatter_add": lambda x, y, grid: (x.scatter_add(0, grid, y[:2]), grid.scatter_add(1, grid, grid)),
    }
    check_cases(device, smooth, {"padding_idx": lambda x, grid: F.embedding(grid, x, padding_idx=1)})


def test_reductions(device):
    smooth = {
        "sum": lambda t, s, mask: (t.sum(), t.sum(1), t.sum((0, 2), keepdim=True), s.sum(0), mask.sum(1)),
        "mean": lambda t: (t.mean(), t.mean(0), t.mean((-1, 0))),
        "amax": lambda t: (t.amax(1), t.amin((0, 2)), t.max(), t.min()),
        "max_dim": lambda t: (*t.max(1), *t.min(-1, keepdim=True), t.argmax(), t.argmin(0)),
        "var": lambda t: (t.var(), t.var(1, unbiased=False), t.std((0, 2), correction=2, keepdim=True)),
        "var_mean": lambda t: (*torch.var_mean(t, 1), *torch.std_mean(t, 2)),
        "logsumexp": lambda t, mask: (t.logsumexp((0, 1)), t.masked_fill(mask, -math.inf).logsumexp(2)),
        "norm": lambda t: [t.norm(order, dim=2) for order in (0, 1, 2, 3, 0.5, math.inf, -math.inf)],
        "linalg_norm": lambda x: (x.norm(), torch.linalg.norm(x), torch.linalg.norm(x, 1, dim=0), F.normalize(x)),
        "truth": lambda mask: (mask.any(), mask.all(0), mask.any(1, keepdim=True), mask.count_nonzero(1)),
        "cumsum": lambda t, mask: (t.cumsum(1), t.cumsum(-1), mask.cumsum(0)),
        "diff": lambda x, y, mask: (x.diff(), x.diff(2, 0, prepend=y[:1], append=y), mask.diff()),
        "softmax": lambda t, mask: (
            t.softmax(-1),
            t.softmax(0),
            t.log_softmax(1),
            t.masked_fill(mask, -math.inf).softmax(2),
        ),
    }
    pytorch_only = {
        "ties": lambda kinks: (kinks.amax(1), kinks.max(), *kinks.max(1), kinks.argmax(1)),
        "negative_norm": lambda kinks: (kinks.norm(-0.5, dim=1), kinks.norm(-2, dim=1), kinks.norm(-3.5)),
        "zero_norm": lambda kinks: (kinks[0, 2:].norm(), kinks[1, 2:].std(), kinks.norm(1), kinks.norm(3)),
    }
    check_cases(device, smooth, pytorch_only)


def test_products_and_layers(device):
    attend = F.scaled_dot_product_attention
    smooth = {
        "matmul": lambda x, m, t, u: (x @ m, t @ m, t @ u.mT, x @ u.mT, t[:, None] @ u.mT, x[:, :1] @ m[:1]),
        "vectors": lambda x, v, w, c, t: (x @ v, c @ x, v @ w, c @ t, x.mv(v), v.dot(w), c.outer(v)),
        "mm": lambda x, m, t, u: (x.mm(m), t.bmm(u.mT)),
        "linear": lambda t, x, c, v: (F.linear(t, x, c), F.linear(v, x), F.linear(t, v)),
        "addmm": lambda x, y, c: (torch.addmm(c, x, y.T), torch.addmm(c[:, None], x, y.T, beta=0.5, alpha=-2)),
        "addmv": lambda c, x, v, t, u: (c.addmv(x, v), x[:, :3].baddbmm(t, u.mT), c.baddbmm(t, u.mT, beta=0)),
        "einsum": lambda t, u, x, m: (
            torch.einsum("bij,bkj->bki", t, u),
            torch.einsum("...j,jk", t, m),
            torch.einsum("bij,ij,jk->k", t, x, m),
            torch.einsum("bij->jb", t),
            torch.einsum("ij,kl->ik", x, m),
        ),
        "layer_norm": lambda t, v, w, x: (F.layer_norm(t, (4,), v, w), F.layer_norm(t, (3, 4), x, eps=0.1)),
        "rms_norm": lambda t, v: (F.rms_norm(t, (4,), v), F.rms_norm(t, (3, 4), eps=0.1)),
        "group_norm": lambda query, v, w: F.group_norm(query, 2, v, w),
        "batch_norm": lambda t, c: (
            F.batch_norm(t, None, None, c, c, training=True),
            F.batch_norm(t, torch.arange(3, **F64), torch.full((3,), 2, **F64), c),
        ),
        "no_dropout": lambda t: (
            F.dropout(t, 0),
            F.dropout(t, 0.5, training=False),
            F.dropout(t, 1),
            F.dropout1d(t, 0),
        ),
        "attention": lambda query, key, value: (attend(query, key, value), attend(query, key, value, is_causal=True)),
        "grouped": lambda query, key, value: attend(query, key[:, :2], value[:, :2, :, :3], enable_gqa=True, scale=0.3),
        "masked": lambda query, key, value, mask: attend(query, key, value, mask[:, :3] & mask[:, 3:]),
        "biased": lambda t, u, x, y: (attend(t, u, u, x[:, :3]), attend(x, y[:2], y[1:])),
    }
    check_cases(device, smooth)


def test_losses(device):
    def reductions(loss, *tensors, **options):
        return [loss(*tensors, reduction=reduction, **options) for reduction in ("none", "mean", "sum")]

    def weights():
        return torch.arange(1, 5, **F64)

    smooth = {
        "cross_entropy": lambda x, padded: reductions(F.cross_entropy, x, padded),
        "ignore_index": lambda x, labels: F.cross_entropy(x, labels, ignore_index=2),
        "class_weights": lambda x, padded: reductions(F.cross_entropy, x, padded, weights(), label_smoothing=0.2),
        "soft_targets": lambda x, unit: reductions(F.cross_entropy, x, unit, weights(), label_smoothing=0.1),
        "classes_inside": lambda t, u, v, grid, labels: (
            F.cross_entropy(t, grid, reduction="none"),
            F.cross_entropy(t, u.softmax(1)),
            F.cross_entropy(v, labels[0]),
        ),
        "nll": lambda x, t, padded, grid: (*reductions(F.nll_loss, x, padded, weights()), F.nll_loss(t, grid)),
        "mse": lambda x, y: reductions(F.mse_loss, x, y),
        "l1": lambda x, y: (F.l1_loss(x, y), F.smooth_l1_loss(x, y, beta=0.7), F.huber_loss(x, y, delta=0.7)),
        "kl": lambda x, y, unit: (
            F.kl_div(x, unit, reduction="batchmean"),
            F.kl_div(x, y, reduction="none", log_target=True),
        ),
        "bce": lambda unit, y: reductions(F.binary_cross_entropy, unit, y.sigmoid(), weights()),
        "bce_logits": lambda x, unit: F.binary_cross_entropy_with_logits(x, unit, weights(), pos_weight=weights()),
        "cosine": lambda x, t: (F.cosine_similarity(x, t, 2), F.cosine_similarity(x, t[0], 0)),
    }
    pytorch_only = {
        "kl_of_zeros": lambda x, mask: F.kl_div(x, mask.double(), reduction="sum"),
        "saturated_bce": lambda extremes, mask: F.binary_cross_entropy(extremes[::3].sigmoid(), mask[0, 1:3].double()),
        "saturated_logits": lambda extremes, kinks, mask: (
            F.binary_cross_entropy_with_logits(extremes, mask[0].double()),
            F.binary_cross_entropy_with_logits(kinks, mask.double()),
            F.cross_entropy(extremes, mask[0, 0].long()),
        ),
        "small_cosine": lambda x, y: F.cosine_similarity(x, y, eps=2),
    }
    check_cases(device, smooth, pytorch_only)
