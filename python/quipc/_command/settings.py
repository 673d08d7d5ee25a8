"""The command's options and their defaults. It imports nothing heavy, so help and mistakes come at once."""

import argparse
import dataclasses
import datetime
import json
import math
import os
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
    image_pixels: int | None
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
    dora: bool
    adapter: str | None
    new_tokens: list[str] | None
    dpo: bool
    dpo_beta: float | None
    quantize: str | None
    merge: bool
    train_tower: bool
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
    host_budget: str | None
    micro_batches: int | None
    precision: str | None
    dtype: str | None
    deterministic: bool
    save_every: int
    resume: bool
    overwrite: bool
    tensorboard: bool
    report_to: list[str]
    samples: int
    plan_page: Path | None
    dry_run: bool
    verify: bool

    @property
    def has_adapter(self) -> bool:
        return bool(self.lora or self.adapter)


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
_DPO_DEFAULTS = {**_DEFAULTS, "lr": 1e-6, "dpo_beta": 0.1}
_LORA_DPO_DEFAULTS = {**_DPO_DEFAULTS, "lr": 1e-5}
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
ADAPTER_CONFIG = "adapter_config.json"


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


def _page(text: str) -> Path:
    if Path(text).suffix.lower() not in (".html", ".htm"):
        raise argparse.ArgumentTypeError(f"must be a file whose name ends in .html, not {text!r}")
    return Path(text).expanduser()


def _token(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError(f"must be a token's text, not {text!r}")
    return text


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
    add(
        "--seq-len",
        type=_length,
        metavar="N",
        help=f"most tokens in a row, beside its images' (default: {DEFAULT_LENGTH})",
    )
    add("--image-pixels", type=_count, metavar="N", help="the most of an image (default: 2**20 for Qwen, else all)")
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
    add(
        "--lr",
        type=_not_negative,
        metavar="X",
        help="peak learning rate (default: 2e-5, or 1e-6 with --dpo; tenfold for an adapter)",
    )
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
    add("--dora", action="store_true", help="let the adapter train each weight's magnitude too (DoRA)")
    add("--adapter", metavar="FOLDER", help="go on training this LoRA adapter, over MODEL or the base that it names")
    add(
        "--new-tokens",
        type=_token,
        nargs="+",
        action="extend",
        metavar="TOKEN",
        help="add special tokens; with --lora, only their rows of the embedding and the head train",
    )
    add("--dpo", action="store_true", help="learn to prefer each row's chosen reply to its rejected one")
    add("--dpo-beta", type=_positive, metavar="X", help="higher stays nearer to the initial model (default: 0.1)")
    add("--quantize", choices=("nf4",), help="hold the base model in 4 bits, under --lora")
    add("--train-tower", action="store_true", help="on images, also train or adapt the tower that encodes them")
    add("--allow-unused", action="store_true", help="leave weights alone that the loss does not depend on")
    add("--teacher", metavar="MODEL", help="distil a QuIP# checkpoint from this model, with that recipe's defaults")


def _add_running_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("devices").add_argument
    add("--devices", metavar="N|LIST", help="pipeline stages of each rank: a count, or a list such as cuda:0,cuda:1")
    add("--gpu", metavar="NAME", help="the card that --dry-run plans for, such as A100")
    add("--memory-budget", type=_list_of(str), metavar="SIZE", help="such as 20GiB; one, or one for each device")
    add("--host-budget", metavar="SIZE", help="the most pinned host memory with which to meet that; 0 for none")
    add("--micro-batches", type=_count, metavar="N", help="parts of a rank's batch (default: as few as fit)")
    add("--precision", choices=("bf16", "fp16", "fp32", "fp8"), help="default: bf16 on a GPU, fp32 on the CPU")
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
    add("--report-to", type=_list_of(str), metavar="NAME,NAME", help="accelerate's trackers, such as wandb or mlflow")
    add("--samples", type=_whole, default=0, metavar="N", help="generate for N prompts before and after training")
    add("--plan-page", type=_page, metavar="FILE", help="write a web page that plots the memory over a step")
    add("--verify", action="store_true", help="first compare the loss and every gradient with PyTorch's")
    add("--dry-run", action="store_true", help="check the data and print the plan, without loading weights")


def _find_conflict(given: argparse.Namespace) -> str | None:
    if given.model is None:
        return "the following arguments are required: MODEL"
    if given.out is None and not given.dry_run:
        return "--out is required"
    for name in ("lora", "lora_alpha", "lora_dropout", "lora_targets", "dora", "new_tokens"):
        flag, value = f"--{name.replace('_', '-')}", getattr(given, name)
        if value is not None and value is not False:
            if given.adapter:
                return f"{given.adapter} is an adapter with settings of its own, so leave out {flag}"
            if not given.lora and name != "new_tokens":
                return f"{flag} needs --lora"
    has_adapter = given.lora or given.adapter
    conflicts = {
        "--merge needs --lora or --adapter": given.merge and not has_adapter,
        "--quantize needs --lora: quantized weights cannot be trained": given.quantize and not has_adapter,
        "--teacher trains a QuIP# checkpoint's own scales, and cannot go with --lora": given.teacher and has_adapter,
        "--teacher cannot go with --dpo": given.teacher and given.dpo,
        "--dpo-beta needs --dpo": given.dpo_beta and not given.dpo,
        "--dpo takes --batch-size pairs in each step, and cannot go with --pack": given.dpo and given.pack,
        "--verify needs weights, which --dry-run does not load": given.verify and given.dry_run,
        "--gpu needs --dry-run: a real run uses the card that it finds": given.gpu and not given.dry_run,
        "--columns names a field twice": len(dict(given.columns or ())) < len(given.columns or ()),
        "--pack fills rows to one length, and cannot go with --buckets": given.pack and given.buckets,
        "the longest of --buckets must equal --seq-len": given.buckets
        and given.seq_len not in (None, max(given.buckets)),
    }
    return next((message for message, applies in conflicts.items() if applies), None)


def _separate_adapter(given: argparse.Namespace) -> None:
    """MODEL may be an adapter's folder, which names its base."""
    folder = Path(given.model or "").expanduser()
    if given.model and (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").exists():
        if given.adapter:
            raise ValueError(f"{given.model} is an adapter too, where --adapter needs its base model")
        given.model, given.adapter = None, given.model
    if given.adapter and not given.model:
        path = Path(given.adapter, ADAPTER_CONFIG).expanduser()
        try:
            given.model = os.fspath(json.loads(path.read_bytes())["base_model_name_or_path"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} does not name a base model, so pass MODEL --adapter {given.adapter}") from error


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
    listed = re.findall(r"(?:^  |(?<=\w), )(--[a-z][\w-]*)( \S)?", parser.format_help(), re.MULTILINE)
    try:
        model, stored = read_option_file(arguments, {flag: bool(value) for flag, value in listed})
        given = parser.parse_args([*stored, *arguments])
        given.model = given.model or model
        _separate_adapter(given)
    except ValueError as error:
        parser.error(str(error))
    del given.config
    if conflict := _find_conflict(given):
        parser.error(conflict)
    for_all, for_adapter = (_DPO_DEFAULTS, _LORA_DPO_DEFAULTS) if given.dpo else (_DEFAULTS, _LORA_DEFAULTS)
    defaults = _QUIP_RECIPE if given.teacher else for_adapter if given.lora or given.adapter else for_all
    trackers = dict.fromkeys(given.report_to or ())
    given.tensorboard |= "tensorboard" in trackers
    given.report_to = [name for name in trackers if name != "tensorboard"]
    given.columns = dict(given.columns or ())
    if given.buckets:
        given.buckets, given.seq_len = sorted(set(given.buckets)), max(given.buckets)
    values: dict[str, Any] = {
        name: defaults.get(name) if value is None else value for name, value in vars(given).items()
    }
    return Settings(**values)
