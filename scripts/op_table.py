"""Writes docs/ops.md from the importer's own table. Run it after adding an op."""

import collections
import re
import textwrap
from pathlib import Path

import torch
import torchgen
import yaml
from torch._ops import OpOverload

from quipc._engine.compiler import imported_ops
from quipc._tracing.expansions import DECOMPOSED, find_expansion, is_imported

PAGE = Path(__file__).resolve().parents[1] / "docs/ops.md"
_DYNAMIC = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _with_derivative() -> set[str]:
    """The overloads for which PyTorch states a derivative."""
    text = (Path(torchgen.__file__).parent / "packaged/autograd/derivatives.yaml").read_text()
    return {
        entry["name"].partition("(")[0]
        for entry in yaml.load(text, yaml.CSafeLoader)
        if any(entry.get("output_differentiability", [True]))
        and any(formula != "non_differentiable" for key, formula in entry.items() if key != "name")
    }


def core_ops() -> list[OpOverload]:
    """The Core ATen overloads that are differentiable and whose shapes do not depend on values."""
    differentiable, ops = _with_derivative(), []
    for qualified in sorted(torch._C._dispatch_get_all_op_names()):
        space, _, name = qualified.partition("::")
        if space != "aten":
            continue
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        gives_tensors = any("Tensor" in str(result.type) for result in op._schema.returns)
        varies = gives_tensors and (name in differentiable or op._can_decompose())
        if torch.Tag.core in op.tags and varies and not _DYNAMIC.intersection(op.tags):
            ops.append(op)
    return ops


def missing_core_ops() -> list[OpOverload]:
    return [op for op in core_ops() if not is_imported(op) and not find_expansion(op)]


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names, key=lambda name: (name.strip("_"), name)))


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


def render() -> str:
    families = collections.defaultdict(list)
    for name, family in imported_ops().items():
        if not name.startswith("quipc::"):
            families[family].append(name)
    total, missing = len(core_ops()), [op.__name__.removesuffix(".default") for op in missing_core_ops()]
    version = re.match(r"\d+\.\d+", torch.__version__)
    assert version
    sections = [
        "# Supported ops",
        "`scripts/op_table.py` writes this page. See also [supported models](import.md), and "
        "[how to add an op](internals/import.md#adding-an-op).",
        "## Ops with a rule",
        "These are ATen's names. In-place variants are included, and a name without an overload stands for all.",
        "\n".join(
            [
                "| Family | Ops |",
                "|---|---|",
                *(f"| {family} | {_listed(names)} |" for family, names in families.items()),
            ]
        ),
        "## Ops that PyTorch spells out",
        _paragraph(
            "`quipc.compile` and `quipc.export` also take every composite op whose parts are supported, such as "
            "`lstm`, `tensordot`, `hstack` and `triplet_margin_loss`, the `_copy` forms of views, `erfinv`, and "
            "these through PyTorch's decompositions:"
        ),
        _paragraph(_listed(list(DECOMPOSED)) + "."),
        "## Core ATen",
        _paragraph(
            f"Of the {total} differentiable, statically shaped Core ATen overloads in PyTorch {version[0]}, "
            f"{total - len(missing)} ({1 - len(missing) / total:.0%}) are supported. Missing: {_listed(missing)}."
        ),
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
