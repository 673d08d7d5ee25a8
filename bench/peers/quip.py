"""A QuIP# Llama written for speed in PyTorch, and compiled layer by layer.

It starts from the embedded tokens. Its tables and transforms are random, which costs the same as the real ones.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.nn import functional as F

from peers import attention
from peers.base import CompileOptions, Peer, Preparation, Tuned
from peers.coded_product import TABLE_ROWS, WEIGHTS_PER_CODE, coded_product
from workloads.quip import HEAD_SIZE, NORM_EPSILON, Quip, soft_target_loss

Function = Callable[..., torch.Tensor]


def _random_signs(order: int) -> nn.Buffer:
    return nn.Buffer(((torch.randint(2, (order, order)) * 2 - 1) * order**-0.5).bfloat16())


class Transform(nn.Module):
    """A Hadamard transform as the Kronecker product of two small matrices, which is two GEMMs."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.columns = 64 if size % 512 and size <= 16384 else 128
        self.rows = size // self.columns
        # An order that is no multiple of 8, such as 172, would get cuBLAS's slow kernels for unaligned operands.
        self.padding = -self.rows % 8
        self.outer, self.inner = _random_signs(self.rows + self.padding), _random_signs(self.columns)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        matrices = x.unflatten(1, (self.rows, self.columns))
        if self.padding:
            matrices = F.pad(matrices, (0, 0, 0, self.padding))
        mixed: torch.Tensor = self.outer @ (matrices @ self.inner)
        return mixed.narrow(1, 0, self.rows).flatten(1)


class CodedMatrix(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.codes = nn.Buffer(
            torch.empty(outputs, inputs // WEIGHTS_PER_CODE, dtype=torch.int16).random_(-(2**15), None)
        )
        self.table = nn.Buffer(torch.randn(TABLE_ROWS, WEIGHTS_PER_CODE, dtype=torch.bfloat16))
        self.first, self.last = Transform(inputs), Transform(outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.last(coded_product(self.first(x.to(self.table.dtype)), self.codes, self.table, True))
        return y


class DenseMatrix(nn.Module):
    """The decoded weight, with both transforms multiplied in."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.randn(outputs, inputs, dtype=torch.bfloat16))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight)


Matrix = type[CodedMatrix] | type[DenseMatrix]


class Projection(nn.Module):
    def __init__(self, matrix: Matrix, inputs: int, outputs: int) -> None:
        super().__init__()
        self.SU, self.SV = nn.Parameter(torch.ones(inputs)), nn.Parameter(torch.ones(outputs) * inputs**-0.5)
        self.matrix = matrix(inputs, outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.matrix(x * self.SU)
        return (y * self.SV).to(y.dtype)


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


class Layer(nn.Module):
    """Takes and gives [tokens, width]."""

    def __init__(self, description: Quip, matrix: Matrix) -> None:
        super().__init__()
        width, inner = description.width, description.mlp_width
        keys = description.key_value_heads * HEAD_SIZE if description.key_value_heads else width
        self.segments, self.batch = [width, keys, keys], description.batch
        self.input_layernorm = nn.RMSNorm(width, NORM_EPSILON)
        self.post_attention_layernorm = nn.RMSNorm(width, NORM_EPSILON)
        self.qkv_proj, self.o_proj = Projection(matrix, width, width + 2 * keys), Projection(matrix, width, width)
        self.upgate_proj, self.down_proj = Projection(matrix, width, 2 * inner), Projection(matrix, inner, width)

    def forward(self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        parts = self.qkv_proj(self.input_layernorm(hidden)).unflatten(0, (self.batch, -1)).split(self.segments, -1)
        query, key, value = (part.unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for part in parts)
        mixed = attention.sdpa(_rotate(query, cos, sin), _rotate(key, cos, sin), value, is_causal=True)
        hidden = hidden + self.o_proj(mixed.view_as(hidden))
        up, gate = self.upgate_proj(self.post_attention_layernorm(hidden)).chunk(2, -1)
        result: torch.Tensor = hidden + self.down_proj(up * F.silu(gate))
        return result


class Student(nn.Module):
    def __init__(self, description: Quip, matrix: Matrix) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(description, matrix) for _ in range(description.layers))
        self.norm = nn.RMSNorm(description.width, NORM_EPSILON)
        self.lm_head = nn.Linear(description.width, description.vocabulary, bias=False)
        self.embedded = nn.Buffer(torch.randn(description.batch * description.length, description.width))
        self.targets = nn.Buffer(description.targets())
        angles = torch.randn(description.length, HEAD_SIZE, dtype=torch.bfloat16)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def head_loss(self, hidden: torch.Tensor) -> torch.Tensor:
        return soft_target_loss(self.lm_head(self.norm(hidden)), self.targets)

    def loss(self, layers: Sequence[Function], head_loss: Function) -> torch.Tensor:
        hidden = self.embedded.detach().requires_grad_()  # so that the first layer shares the others' code
        for layer in layers:
            hidden = layer(hidden, self.cos, self.sin)
        return head_loss(hidden)


def _tune(description: Quip, options: CompileOptions, *, matrix: Matrix) -> Tuned:
    torch.manual_seed(description.seed)
    model = Student(description, matrix)
    compiled = [torch.compile(layer, **options) for layer in model.layers], torch.compile(model.head_loss, **options)
    parts: dict[str, tuple[Sequence[Function], Function]] = {
        "eager": (list(model.layers), model.head_loss),
        "compile": compiled,
    }
    return Tuned(model, {mode: functools.partial(model.loss, *functions) for mode, functions in parts.items()})


CODED = Peer(functools.partial(_tune, matrix=CodedMatrix), Preparation.REHEARSAL)
DENSE = Peer(functools.partial(_tune, matrix=DenseMatrix), Preparation.REHEARSAL)
