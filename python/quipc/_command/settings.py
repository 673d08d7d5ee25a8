"""The command's options and their defaults. It imports nothing heavy, so help and mistakes come at once."""

import argparse
import dataclasses
import datetime
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from quipc._command.option_file import read_option_file

DEFAULT_LENGTH = 1024
DEFAULT_HELD_OUT_SHARE, MOST_DEFAULT_HELD_OUT = 0.05, 128

_Number = TypeVar("_Number", int, float)


@dataclasses.dataclass(frozen=True)
class Settings:
    """None leaves a value to the model, the data or the devices."""

    model: str
    data: list[str]
    columns: dict[str, str]
    out: Path | None
    tokenizer: str | None
    chat_template: Path | None
    date: datetime.date | None
    seq_len: int | None
    pack: bool
    buckets: list[int] | None
    shuffle: bool
    steps: int | None
    epochs: float
    batch_size: int
    optimizer: str
    lr: float
    schedule: str
    warmup: float
    weight_decay: float
    clip_grad_norm: float
    seed: int
    lora: int | None
    lora_alpha: float | None
    lora_dropout: float | None
    lora_targets: list[str] | None
    quantize: str | None
    merge: bool
    allow_unused: bool
    teacher: str | None
    validation: float | None
    validation_data: list[str] | None
    validate_every: int | None
    keep_best: bool | None
    early_stop: int | None
    devices: str | None
    gpu: str | None
    memory_budget: list[str] | None
    micro_batches: int | None
    precision: str | None
    dtype: str | None
    deterministic: bool
    save_every: int
    resume: bool
    overwrite: bool
    tensorboard: bool
    dry_run: bool
    verify: bool


_DEFAULTS: dict[str, Any] = {
    "epochs": 1.0,
    "batch_size": 8,
    "lr": 2e-5,
    "schedule": "cosine",
    "warmup": 0.03,
    "weight_decay": 0.0,
    "clip_grad_norm": 1.0,
}
_LORA_DEFAULTS = {**_DEFAULTS, "lr": 2e-4}
_QUIP_RECIPE = {
    **_DEFAULTS,
    "epochs": 8.0,
    "batch_size": 2,
    "lr": 1e-5,
    "schedule": "constant",
    "warmup": 0.0,
    "clip_grad_norm": 0.0,
}
QUIP_EARLY_STOP = 3


def _number(kind: type[_Number], wanted: str, is_valid: Callable[[_Number], bool]) -> Callable[[str], _Number]:
    def parse(text: str) -> _Number:
        try:
            if math.isfinite(value := kind(text)) and is_valid(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return parse


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [parse(item.strip()) for item in text.split(",")]


_count = _number(int, "a whole number above 0", lambda value: value > 0)
_whole = _number(int, "a whole number from 0 to 2**63 - 1", lambda value: 0 <= value < 2**63)
_length = _number(int, "a whole number above 1", lambda value: value > 1)
_positive = _number(float, "a number above 0", lambda value: value > 0)
_not_negative = _number(float, "0 or more", lambda value: value >= 0)
_probability = _number(float, "0 or more, and below 1", lambda value: 0 <= value < 1)
_amount = _number(float, "a fraction below 1, or a whole number", lambda v: 0 <= v < 1 or (v > 0 and v.is_integer()))


def _pair(text: str) -> tuple[str, str]:
    field, is_pair, column = text.partition("=")
    if not (field and is_pair):
        raise argparse.ArgumentTypeError(f"must be FIELD=COLUMN, as in prompt=question, not {text!r}")
    return field, column


def _date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a date such as 2026-01-31, not {text!r}") from None


def resolve_amount(amount: float, total: int) -> int:
    """An amount below 1 is a share of the total."""
    return int(amount * total + 1e-9 if amount < 1 else amount)


def _add_data_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    files: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "SOURCE"}
    add("--data", required=True, **files, help="a file, a folder, or a Hub data set as NAME[:SUBSET][:SPLIT]")
    add(
        "--columns",
        type=_list_of(_pair),
        action="extend",
        metavar="FIELD=COLUMN,...",
        help="such as prompt=question,completion=answer; FIELD= leaves a column out",
    )
    add("--seq-len", type=_length, metavar="N", help=f"most tokens in a row (default: {DEFAULT_LENGTH})")
    add("--pack", action="store_true", help="fill each row with documents, so that an epoch has fewer steps")
    add("--buckets", type=_list_of(_length), metavar="N,N", help="pad rows to these lengths, instead of joining them")
    add("--no-shuffle", dest="shuffle", action="store_false", help="keep the files' order")
    add("--tokenizer", metavar="MODEL", help="default: the model's, or else the teacher's")
    add("--chat-template", type=Path, metavar="FILE", help="a Jinja template, in place of the tokenizer's")
    add("--date", type=_date, metavar="YYYY-MM-DD", help="for templates that write it (default: the run's first day)")

    group = parser.add_argument_group("validation")
    add, source = group.add_argument, group.add_mutually_exclusive_group().add_argument
    share = f"{DEFAULT_HELD_OUT_SHARE}, at most {MOST_DEFAULT_HELD_OUT} rows"
    source("--validation", type=_amount, metavar="X", help=f"share or number of rows to hold out (default: {share})")
    source("--validation-data", **files, help="validate with these, and hold out nothing")
    add("--validate-every", type=_count, metavar="STEPS", help="default: about ten times a run, or each epoch")
    add("--keep-best", action=argparse.BooleanOptionalAction, help="save the weights with the lowest validation loss")
    add("--early-stop", type=_whole, metavar="N", help="stop after N validations without a gain; implies --keep-best")


def _add_training_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("training")
    add, length = group.add_argument, group.add_mutually_exclusive_group().add_argument
    length("--steps", type=_count, metavar="N", help="optimizer steps")
    length("--epochs", type=_positive, metavar="X", help="passes over the data (default: 1)")
    add("--batch-size", type=_count, metavar="N", help="rows in a step, over all ranks (default: 8)")
    add("--optimizer", choices=("adamw", "adamw-8bit", "adafactor", "muon"), default="adamw", help="default: adamw")
    add("--lr", type=_not_negative, metavar="X", help="peak learning rate (default: 2e-5; 2e-4 with --lora)")
    add("--schedule", choices=("cosine", "linear", "constant"), help="default: cosine")
    add("--warmup", type=_amount, metavar="X", help="share or number of steps (default: 0.03)")
    add("--weight-decay", type=_not_negative, metavar="X", help="decoupled, on matrices only (default: 0)")
    add("--clip-grad-norm", type=_not_negative, metavar="X", help="0 for none (default: 1)")
    add("--seed", type=_whole, default=0, metavar="N", help="default: 0")

    add = parser.add_argument_group("method (default: train every weight)").add_argument
    add("--lora", type=_count, metavar="RANK", help="train a PEFT adapter")
    add("--lora-alpha", type=_positive, metavar="X", help="default: twice the rank")
    add("--lora-dropout", type=_probability, metavar="X", help="default: 0")
    add(
        "--lora-targets",
        type=_list_of(str),
        metavar="NAME,NAME",
        help="default: the linear layers that text runs through, but the head",
    )
    add("--quantize", choices=("nf4",), help="hold the base model in 4 bits, under --lora")
    add("--allow-unused", action="store_true", help="leave weights alone that text does not reach, as for images")
    add("--teacher", metavar="MODEL", help="distil a QuIP# checkpoint from this model, with that recipe's defaults")


def _add_running_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("devices").add_argument
    add("--devices", metavar="N|LIST", help="pipeline stages of each rank: a count, or a list such as cuda:0,cuda:1")
    add("--gpu", metavar="NAME", help="the card that --dry-run plans for, such as A100")
    add("--memory-budget", type=_list_of(str), metavar="SIZE", help="such as 20GiB; one, or one for each device")
    add("--micro-batches", type=_count, metavar="N", help="parts of a rank's batch (default: as few as fit)")
    add("--precision", choices=("bf16", "fp16", "fp32"), help="default: bf16 on a GPU, fp32 on the CPU")
    add(
        "--dtype",
        choices=("bf16", "fp16", "fp32"),
        help="of the model as it is loaded and saved (default: saved in fp32)",
    )
    add("--deterministic", action="store_true", help="the same bits in every run on one kind of GPU")

    group = parser.add_argument_group("output")
    add, existing = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add("--out", type=Path, metavar="DIR", help="for the model, the checkpoint and the logs")
    add("--merge", action="store_true", help="save a whole model with the adapter merged in")
    add("--save-every", type=_whole, default=500, metavar="STEPS", help="0: only when interrupted (default: 500)")
    existing("--resume", action="store_true", help="go on from the checkpoint in --out")
    existing("--overwrite", action="store_true", help="replace the files of an earlier run in --out")
    add("--tensorboard", action="store_true", help="also log to tensorboard/ in --out")
    add("--verify", action="store_true", help="first compare the loss and every gradient with PyTorch's")
    add("--dry-run", action="store_true", help="check the data and print the plan, without loading weights")


def _find_conflict(given: argparse.Namespace) -> str | None:
    if given.model is None:
        return "the following arguments are required: MODEL"
    if given.out is None and not given.dry_run:
        return "--out is required"
    for name in ("lora_alpha", "lora_dropout", "lora_targets"):
        if getattr(given, name) is not None and not given.lora:
            return f"--{name.replace('_', '-')} needs --lora"
    conflicts = {
        "--merge needs --lora": given.merge and not given.lora,
        "--quantize needs --lora: quantized weights cannot be trained": given.quantize and not given.lora,
        "--teacher trains a QuIP# checkpoint's own scales, and cannot go with --lora": given.teacher and given.lora,
        "--verify needs weights, which --dry-run does not load": given.verify and given.dry_run,
        "--gpu needs --dry-run: a real run uses the card that it finds": given.gpu and not given.dry_run,
        "--columns names a field twice": len(dict(given.columns or ())) < len(given.columns or ()),
        "--pack fills rows to one length, and cannot go with --buckets": given.pack and given.buckets,
        "the longest of --buckets must equal --seq-len": given.buckets
        and given.seq_len not in (None, max(given.buckets)),
    }
    return next((message for message, applies in conflicts.items() if applies), None)


def parse_settings(arguments: Sequence[str]) -> Settings:
    parser = argparse.ArgumentParser(
        "quipc finetune",
        usage="%(prog)s MODEL --data SOURCE --out DIR [options]",
        description="Fine-tunes a causal language model, and saves a folder that transformers or PEFT loads.",
        allow_abbrev=False,
    )
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a folder or a Hugging Face name")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of options, which the command line overrides")
    _add_data_options(parser)
    _add_training_options(parser)
    _add_running_options(parser)
    flags = set(re.findall(r"(?:^  |, )(--[a-z][\w-]*)", parser.format_help(), re.MULTILINE))
    try:
        model, stored = read_option_file(arguments, flags)
    except ValueError as error:
        parser.error(str(error))
    given = parser.parse_args([*stored, *arguments])
    given.model = given.model or model
    del given.config
    if conflict := _find_conflict(given):
        parser.error(conflict)
    defaults = _QUIP_RECIPE if given.teacher else _LORA_DEFAULTS if given.lora else _DEFAULTS
    given.columns = dict(given.columns or ())
    if given.buckets:
        given.buckets, given.seq_len = sorted(set(given.buckets)), max(given.buckets)
    values: dict[str, Any] = {
        name: defaults.get(name) if value is None else value for name, value in vars(given).items()
    }
    return Settings(**values)
