"""Writes docs/models.md from the verdicts."""

import collections
import re
import textwrap

import torch
import transformers
from trial import CRASHED, IMAGES, NOT_BUILT, REFUSED, TEXT, VERIFIED, WRONG, Verdict

_TITLES = {TEXT: "Causal language models", IMAGES: "Models that see images"}
# A refusal begins with the file and the line, and the module's path. Its first sentence is the cause.
_REFUSAL = re.compile(r"(?:\S+:\d+: )?(?:error: )?(?:in \S+: )?(?P<cause>.*?)(?:[.:] |$)", re.MULTILINE)
_INTRODUCTION = (
    "`scripts/models/sweep.py` writes this page, here with transformers {transformers} and PyTorch {torch}. It builds "
    "each model with its default configuration at a tiny size, compiles `model(**batch).loss` for the CPU in fp32, and "
    "[verifies](verification.md) every gradient on a second batch, whose padding and images lie elsewhere. The names "
    "are the `model_type` in a model's `config.json`. [Supported models](import.md) has the details of some families."
)


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _cause(verdict: Verdict) -> str:
    found = _REFUSAL.match(verdict.reason)
    cause = found["cause"].replace("|", r"\|") if found else ""
    return f"{verdict.outcome.capitalize()}: {cause}"


def _section(title: str, verdicts: dict[str, Verdict | None]) -> list[str]:
    names, failures = collections.defaultdict(list), collections.defaultdict(list)
    for name, verdict in verdicts.items():
        names[verdict and verdict.outcome].append(name)
        if verdict and verdict.outcome in (REFUSED, WRONG, CRASHED):
            failures[_cause(verdict)].append(name)
    count = len(names[VERIFIED])
    tried = count + sum(map(len, failures.values()))
    blocks = [f"## {title}", _paragraph(f"{count} of {tried} verify: {_listed(names[VERIFIED])}.")]
    if failures:
        rows = (f"| {_listed(own)} | {cause} |" for cause, own in sorted(failures.items()))
        blocks.append("\n".join(["| Models | Outcome |", "|---|---|", *rows]))
    others = {NOT_BUILT: "The script cannot make these train in PyTorch itself", None: "These have not been tried"}
    return blocks + [_paragraph(f"{text}: {_listed(names[key])}.") for key, text in others.items() if names[key]]


def render(verdicts: dict[str, Verdict | None]) -> str:
    """None is for a model that has not been tried."""
    versions = {"transformers": transformers.__version__, "torch": torch.__version__.partition("+")[0]}
    blocks = ["# The models of transformers", _paragraph(_INTRODUCTION.format(**versions))]
    for kind, title in _TITLES.items():
        own = {name.partition("/")[2]: verdict for name, verdict in verdicts.items() if name.startswith(f"{kind}/")}
        blocks += _section(title, own)
    return "\n\n".join(blocks) + "\n"
