"""The docs' examples run, their output is real, and what they name exists."""

import dataclasses
import doctest
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from markdown_it import MarkdownIt
from torch import nn

import quipc

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks(page, language):
    return [token.content for token in parse(page) if token.type == "fence" and token.info == language]


def inline(page, kind):
    return [child for token in parse(page) for child in token.children or () if child.type == kind]


def anchors(page):
    tokens = parse(page)
    headings = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run_command(line, folder=None):
    command = [sys.executable, "-m", *shlex.split(line)]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_every_link_leads_somewhere_and_every_page_is_linked():
    broken, reached = [], set()
    for page in PAGES:
        for link in (token.attrs["href"] for token in inline(page, "link_open")):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page.resolve()
            reached.add(target)
            if "://" not in link and not (target.exists() and (not anchor or anchor in anchors(target))):
                broken.append(f"{page.name}: {link}")
    assert broken == []
    assert [page.name for page in ROOT.glob("docs/**/*.md") if page.resolve() not in reached] == []


def test_the_paths_that_pages_name_exist():
    folders = "|".join(path.name for path in ROOT.iterdir() if path.is_dir() and path.name.isalpha())
    named = {token.content.split()[0] for page in PAGES for token in inline(page, "code_inline")}
    paths = [name for name in named if re.fullmatch(rf"({folders})/[\w./-]+", name) and not name.startswith("build/")]
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize(
    ("pages", "pattern", "folders"),
    [
        (["CONTRIBUTING.md"], r"\w*([a-z][A-Z]|_)\w+", ["dialects", "include", "lib", "python/quipc"]),
        (["docs/runtime.md", "docs/checkpoints.md"], r"(quipc|QUIPC)_\w+", ["include/quipc/Runtime"]),
        (["docs/internals/kernels.md", "docs/internals/providers.md"], r"(quip|qexec)-[a-z-]+", ["include/quipc"]),
    ],
    ids=["recipes", "c", "passes"],
)
def test_the_names_that_pages_take_from_the_code_exist(pages, pattern, folders):
    spans = (token.content for page in pages for token in inline(ROOT / page, "code_inline"))
    named = {span for span in spans if re.fullmatch(pattern, span)}
    files = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    code = " ".join(path.read_text() for path in files if path.suffix in {".cpp", ".h", ".py", ".td"})
    assert len(named) > 3
    assert [name for name in named if not re.search(rf"\b{name}\b", code)] == []


@pytest.mark.parametrize(
    ("pages", "commands"),
    [(["cli.md"], ["compile", "train", "inspect"]), (["finetune.md", "finetune-data.md"], ["finetune"])],
)
def test_the_flags_that_pages_name_exist(pages, commands):
    def flags(text):
        return set(re.findall(r"(?<![\w-])--[a-z][a-z\d-]*", text))

    named = flags(" ".join(token.content for page in pages for token in inline(ROOT / "docs" / page, "code_inline")))
    assert len(named) > 20
    assert named - flags(" ".join(run_command(f"quipc {command} --help") for command in commands)) == set()


def test_every_option_and_field_of_the_python_api_is_documented():
    pages = (ROOT / "docs" / name for name in ("python.md", "memory.md", "verification.md"))
    words = {
        word for page in pages for token in inline(page, "code_inline") for word in re.findall(r"\w+", token.content)
    }
    names = {
        name for call in (quipc.compile, quipc.export, quipc.load_model) for name in inspect.signature(call).parameters
    }
    names |= {
        field.name for kind in (quipc.Plan, quipc.DevicePlan, quipc.KernelTime) for field in dataclasses.fields(kind)
    }
    assert (names | set(quipc.__all__)) - words == set()


def test_the_tutorial_shows_the_compilers_real_output(tmp_path, monkeypatch):
    page = ROOT / "docs/internals/tutorial.md"
    monkeypatch.chdir(tmp_path)
    script = {}
    for code in blocks(page, "python"):
        exec(code, script)
    sessions = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", "".join(blocks(page, "console")), re.MULTILINE)
    assert len(sessions) > 5
    for line, shown in sessions:
        printed = run_command(line, tmp_path)
        is_real = doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
        assert is_real, f"{line} now prints:\n{printed}"


class Regressor(nn.Module):
    """Stands for the model of an example."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8, bias=False), nn.Linear(8, 1)

    def forward(self, x, y):
        return SimpleNamespace(loss=(self.head(self.body(x).tanh()) - y).square().mean())


# An example that names a model on the Hub is left out.
@pytest.mark.parametrize(
    "pages",
    [
        ["README.md"],
        ["docs/python.md", "docs/verification.md", "docs/checkpoints.md"],
        ["docs/memory.md"],
        ["docs/optimizers.md"],
        ["docs/state.md"],
        ["docs/tensors.md"],
    ],
    ids=lambda pages: pages[0],
)
def test_the_examples_train(pages, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, batch = Regressor(), {"x": torch.randn(8, 4), "y": torch.randn(8, 1)}
    optimizer = torch.optim.AdamW(model.parameters())
    script = {"torch": torch, "quipc": quipc, "model": model, "optimizer": optimizer}
    script |= {"loss_fn": lambda model, batch: model(**batch).loss, "batch": batch, "example_batch": batch}
    script |= {"loader": [batch] * 3, "scheduler": torch.optim.lr_scheduler.ConstantLR(optimizer)}
    before = model.body.weight.detach().clone()
    for code in (
        code for page in pages for code in blocks(ROOT / page, "python") if not re.search("load_model|SmolLM2", code)
    ):
        exec(code, script)
    assert not script["trainer"].step(batch).skipped
    assert not torch.equal(model.body.weight.cpu(), before)
