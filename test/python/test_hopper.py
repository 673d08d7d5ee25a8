"""quipc's own tensor-core kernels give what the libraries would, whichever of them the timing chooses."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import eager
from quipc._quant.ops import EncodedMatrix

pytestmark = eager.ON_HOPPER


def assert_runs_right(model, loss_fn, batch, precision, kernel):
    """Returns the trainer. Some kernel's name must contain `kernel`."""
    trainer = eager.compile_step(model, loss_fn, batch, "cuda", eager.sgd(model, 0.0), precision)
    with sdpa_kernel(SDPBackend.MATH):
        autocast, exact = (eager.gradients(model, loss_fn, batch, each)[1] for each in (precision, "fp32"))
    names = eager.kernels_of_step(trainer, batch)
    assert any(kernel in name for name in names), names
    for _ in range(2):  # the second run finds what the first left in the workspace
        eager.assert_within_twice(trainer.gradients(batch), autocast, exact)
    return trainer


def documents(batch, heads, queries, keys):
    numbers = (torch.rand(batch, queries) < 4 / queries).cumsum(1)
    return numbers[:, None, :, None] == numbers[:, None, None, :]


def padding(batch, heads, queries, keys):
    return (torch.arange(keys) < torch.randint(1, keys // 2, (batch, 1, 1, 1))).expand(-1, 1, queries, -1).clone()


def scattered(batch, heads, queries, keys):
    return torch.rand(1, heads, queries, keys) < 0.6


@pytest.mark.parametrize(
    ("batch", "heads", "key_heads", "queries", "keys", "size", "causal", "mask", "precision"),
    [
        (9, 16, 16, 515, 515, 64, True, None, "bf16"),  # several jobs for each block, in several rounds
        (5, 16, 8, 700, 700, 128, True, None, "fp16"),
        (1, 9, 3, 512, 512, 64, True, None, "fp16"),  # blocks share a tile of keys
        (1, 2, 2, 900, 333, 96, False, None, "bf16"),
        (2, 2, 1, 70, 400, 8, True, None, "bf16"),  # keys that no query sees
        (2, 2, 2, 3, 400, 128, True, None, "bf16"),
        (6, 8, 8, 1024, 1024, 64, True, documents, "bf16"),
        (6, 8, 4, 600, 600, 128, False, padding, "bf16"),
        (2, 3, 3, 131, 259, 40, False, scattered, "fp16"),
    ],
)
def test_attentions_gradients(batch, heads, key_heads, queries, keys, size, causal, mask, precision):
    def loss_fn(model, inputs):
        weights, visible = inputs[0], inputs[1] if mask else None
        if mask and causal:
            visible = visible & (torch.arange(keys, device="cuda") <= torch.arange(queries, device="cuda")[:, None])
        operands = (operand.transpose(1, 2) for operand in model)
        mixed = F.scaled_dot_product_attention(*operands, visible, is_causal=causal and not mask, enable_gqa=True)
        return (mixed * weights).sum() / 64  # so that fp16's first loss scale does not overflow

    shapes = (queries, heads), (keys, key_heads), (keys, key_heads)
    model = nn.ParameterList(torch.randn(batch, *shape, size) for shape in shapes).cuda()
    inputs = [torch.randn(batch, heads, queries, size) / 8, *([mask(batch, heads, queries, keys)] if mask else [])]
    assert_runs_right(model, loss_fn, inputs, precision, "quipc_attention_backward")


class Gated(nn.Module):
    """One product gives both halves, and the backward kernel sums columns."""

    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(520, 2 * 2176, bias=False), nn.Linear(2176, 576, bias=False)
        self.scale = nn.Parameter(torch.rand(2 * 2176) + 0.5)

    def forward(self, x):
        up, gate = (self.both(x) * self.scale).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


class Adapted(nn.Module):
    def __init__(self, inputs, outputs, rank):
        super().__init__()
        self.base = nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False))

    def forward(self, x):
        return self.base(x) + self.adapter(x) * 2


class Coded(nn.Module):
    def __init__(self, codec, inputs, outputs):
        super().__init__()
        self.codec, self.shape = codec, (outputs, inputs)
        size = outputs * inputs
        self.codes = nn.Buffer(
            torch.randint(-(2**63), 2**63 - 1, (outputs, inputs // 32))
            if codec == "e8p12"
            else torch.randint(256, (size // 2,), dtype=torch.uint8)
        )
        self.scales = nn.Buffer(torch.rand(-(-size // 64)) + 1) if codec == "nf4" else None

    def forward(self, x):
        parts = [part for part in (self.codes, self.scales) if part is not None]
        return EncodedMatrix(parts, self.codec, *self.shape, [64.0] * (len(parts) - 1)).linear(x / 32)


class CodedGate(nn.Module):
    """The backward pass sums two products, whose weights the one before them decodes."""

    def __init__(self, codec, width, inner):
        super().__init__()
        self.first = nn.Linear(520, width)
        self.gate, self.up, self.down = (
            Coded(codec, width, inner),
            Coded(codec, width, inner),
            Coded(codec, inner, width),
        )
        self.last = nn.Linear(width, 8192)

    def forward(self, x):
        x = self.first(x)
        return self.last(self.down(F.silu(self.gate(x)) * self.up(x)))


MODELS = {
    "nf4": lambda: CodedGate("nf4", 776, 2112),  # the last chunk is partial
    "e8p": lambda: CodedGate("e8p12", 768, 2112),
    "gated": Gated,
    "biased": lambda: nn.Sequential(nn.Linear(520, 2112), nn.GELU(), nn.Linear(2112, 1000)),
    "adapted": lambda: nn.Sequential(Adapted(520, 2112, 8), nn.Mish(), Adapted(2112, 1096, 40)),
}


@pytest.mark.parametrize(
    ("name", "rows", "precision"),
    [
        ("gated", 4096, "bf16"),
        ("gated", 3203, "fp16"),
        ("biased", 3300, "bf16"),
        ("adapted", 3333, "bf16"),
        ("nf4", 3333, "bf16"),
        ("e8p", 3400, "fp16"),
    ],
)
def test_each_way_to_run_products(name, rows, precision, tmp_path, monkeypatch):
    def loss_fn(model, x):
        return model(x).float().square().sum() / 2**12

    monkeypatch.setenv("QUIPC_CACHE_DIR", str(tmp_path))
    model, batch = MODELS[name]().cuda(), torch.randn(rows, 520)
    eager.compile_step(eager.twin(model, "cuda"), loss_fn, batch, "cuda", precision=precision)
    # An entry's first line that names a candidate counts.
    for choices, kernel in (("1", "quipc_products" + "_decoding" * (name in ("nf4", "e8p"))), ("2\n1", "joined_")):
        for entry in (tmp_path / "algorithms").iterdir():
            entry.write_text(choices)
        trainer = assert_runs_right(eager.twin(model, "cuda"), loss_fn, batch, precision, kernel)
    assert any(" + " in kernel.name and kernel.teraflops > 0 for kernel in trainer.profile(batch).kernels)
