"""Quantizes a Llama to QuIP#'s 2-bit format by rounding to the nearest point of the codebook.

QuIP#'s own quantizer also uses calibration data, and loses much less. This one only supplies a model to fine-tune,
and uses private parts of quipc to write it.
"""

import functools
from pathlib import Path
from typing import Any

import torch

from quipc._quant import e8p, quip_model
from quipc._quant.ops import hadamard
from quipc._quant.quip_params import Scheme

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "upgate_proj": ("up_proj", "gate_proj")}
# The codebook's error on normally distributed values is least near this deviation.
DEVIATION = 1.03
# The first rows of the table of magnitudes hold every permutation of each.
SYMMETRIC_ROWS = 227


class Rounder:
    """Finds the nearest of the 65,536 points. Each is a signed row of the table, with an even sum, plus or minus ¼."""

    def __init__(self, device: torch.device) -> None:
        table = e8p.magnitudes().to(device)
        self.points = e8p.points(device, torch.float32)
        # Of all the permutations of a row, the nearest has the order of x's own sizes. That leaves seven patterns.
        self.patterns = table[:SYMMETRIC_ROWS].sort(descending=True).values.unique(dim=0)
        self.others = table[SYMMETRIC_ROWS:]
        self.digits = 3.0 ** torch.arange(e8p.GROUP, device=device)
        self.row_numbers = torch.zeros(3**e8p.GROUP, dtype=torch.int64, device=device)
        self.row_numbers[(table.floor() @ self.digits).long()] = torch.arange(len(table), device=device)
        self.sign_values = 1 << torch.tensor(e8p.SIGN_BITS, device=device)

    @staticmethod
    def best_row(
        rows: torch.Tensor, size: torch.Tensor, minus_signs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Half of what the best row takes off the squared distance, and that row."""
        size = size.T.contiguous()
        # The sum is even if the minus signs have the parity of the row's sum. If not, the cheapest sign must yield.
        must_flip = (rows.sum(dim=1, keepdim=True) % 2 - minus_signs % 2).abs()
        cheapest = functools.reduce(torch.minimum, map(torch.outer, rows.T, size))
        gains = rows @ size - rows.square().sum(dim=1, keepdim=True) / 2
        gain, index = gains.addcmul_(must_flip, cheapest, value=-2).T.contiguous().max(dim=1)
        return gain, rows[index]

    def codes_of_parity(self, x: torch.Tensor, parity: int) -> torch.Tensor:
        x = x + (0.25 if parity else -0.25)
        size, negative = x.abs(), x < 0
        minus_signs, (ordered, order) = negative.sum(dim=1), size.sort(descending=True)
        gain, pattern = self.best_row(self.patterns, ordered, minus_signs)
        other_gain, other = self.best_row(self.others, size, minus_signs)
        row = torch.where((gain >= other_gain)[:, None], pattern.scatter(1, order, pattern), other)
        odd = row.sum(dim=1).long() & 1
        flip = (odd ^ minus_signs & 1) * self.sign_values[(row * size).argmin(dim=1)]
        signs = (negative * self.sign_values).sum(dim=1) ^ flip ^ parity ^ odd << 7
        return self.row_numbers[(row.floor() @ self.digits).long()] << 8 | signs

    def __call__(self, vectors: torch.Tensor) -> torch.Tensor:
        """The code for each row of eight values."""
        chosen = []
        for x in vectors.split(1 << 12 if vectors.is_cpu else 1 << 20):
            candidates = [self.codes_of_parity(x, parity) for parity in (0, 1)]
            first, second = ((self.points[codes] - x).square().sum(dim=1) for codes in candidates)
            chosen.append(candidates[0].where(first <= second, candidates[1]))
        return torch.cat(chosen)


def quantize_layer(weights: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors of one layer, whose outputs are those of `weights` side by side."""
    sizes = torch.stack([weight.square().mean().sqrt() for weight in weights])
    weight = torch.cat([weight / size for weight, size in zip(weights, sizes, strict=True)])
    after, before = (torch.randint(2, (count,)).to(weight) * 2 - 1 for count in weight.shape)
    # Random signs and the transforms spread every outlier, which leaves nearly normal values.
    rotated = hadamard(hadamard(after[:, None] * weight * before, True).T, True).T
    codes = Rounder(weight.device)(rotated.reshape(-1, e8p.GROUP) * DEVIATION).view(len(weight), -1)
    scale = sizes.mean()
    return {"Qidxs": e8p.pack(codes), "SU": before, "SV": after * scale / DEVIATION, "fuse_scales": sizes / scale}


@torch.no_grad()
def quantize(original: Any, folder: Path) -> None:
    """Writes a QuIP# checkpoint of an fp32 transformers model."""
    model, tensors = quip_model.skeleton(original.config, Scheme(e8p.CODEBOOKS["E8P12"])), original.state_dict()
    for name in model.state_dict():
        if name.endswith(".Qidxs"):
            parent, module, _ = name.rsplit(".", 2)
            layer = quantize_layer([tensors[f"{parent}.{part}.weight"] for part in FUSED.get(module, (module,))])
            tensors |= {f"{parent}.{module}.{key}": tensor for key, tensor in layer.items()}
    quip_model.fill(model, original.device, lambda name, _: tensors[name]).save_pretrained(folder)
