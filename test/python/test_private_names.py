"""Only `_support/private.py` uses private names of other packages."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import eager
import quipc


def private_names(tree):
    """Those that the source takes from anything but quipc and Python itself."""

    def is_private(name):
        return re.fullmatch(r"_[A-Za-z]\w*", name)

    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            paths = [node.attr]
        elif isinstance(node, ast.keyword):
            paths = [node.arg or ""]
        else:
            paths = [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []
        for path in paths:
            if not path.startswith("quipc"):
                yield from ((node, part) for part in path.split(".") if is_private(part))


def own_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


PYTHONS_OWN = {
    "_exit",
    "_getframe",
    "_replace",
    "_fields",
    "_asdict",
    "_frozen_importlib",
    "_frozen_importlib_external",
}
# Text that only looks like such a name.
LABELS = {
    "_bias",
    "_default",
    "_ns",
    "_values",
    "_native",
    "_py_warnings",
    "_pytest",
    "_to_copy",
    "_weight_norm_interface",
}


def foreign_names(sources):
    trees = {path: ast.parse(text) for path, text in sources.items()}
    own = {name for tree in trees.values() for name in own_names(tree)} | PYTHONS_OWN
    # A method with a private name of these classes would override it.
    theirs = {name for kind in (nn.Module(), torch.ones(1), eager.sgd(nn.Linear(1, 1))) for name in dir(kind)}
    return [
        f"{path}:{node.lineno}: {name}"
        for path, tree in trees.items()
        for node, name in private_names(tree)
        if not name.startswith("_quipc")
        and name not in LABELS
        and (name not in own or (name in theirs and not ast.unparse(node).startswith("self._")))
    ]


def test_private_names_of_other_packages_are_in_one_module():
    root = Path(quipc.__file__).parent
    # The second only hints at what others will import.
    exempt = "private.py", "largest_imports.py"
    paths = [path for path in root.rglob("*.py") if path.name not in exempt and "_native" not in path.parts]
    assert foreign_names({path.relative_to(root): path.read_text() for path in paths}) == []


@pytest.mark.parametrize(
    "source",
    ["from torch._ops import x", "import torch._C", "x._version", "f(_freeze=1)", "getattr(x, '_modules')"],
)
def test_the_search_for_private_names_finds_each_kind(source):
    assert len(foreign_names({"file": source})) == 1
