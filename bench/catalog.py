"""Every workload with its peers, and the form in which the command line asks for one."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from peers import images, layerwise, quip, unsloth, whole
from peers.base import Peer
from workloads.base import LEAST, Description, Workload
from workloads.classifiers import Bert, Mlp, ResNet18
from workloads.coded import Coded
from workloads.decoders import ALL_LINEAR, ATTENTION_ONLY, Decoder, Shape
from workloads.images import Seeing
from workloads.quip import Quip
from workloads.stored import Chats, Stored
from workloads.trl_runs import TrlRun


@dataclasses.dataclass(frozen=True)
class CommandVariant:
    """A peer of `quipc finetune`: the same command, on other rows or with other flags."""

    full_rows: bool = False
    flags: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class TrainerVariant:
    """A peer of a TRL script with `quipc.attach`: the same script with other settings."""

    attaches: bool = False
    padding_free: bool = False
    liger: bool = False


@dataclasses.dataclass(frozen=True)
class Entry:
    description: Description
    # The first is the default.
    peers: Mapping[str, Peer | CommandVariant | TrainerVariant]
    # False if eager PyTorch cannot hold it on one card.
    is_verifiable: bool = True

    def __call__(self, **sizes: Any) -> Workload:
        return replace(self.description, **sizes).build()


def _model(family: str, shape: Shape, layers: int, vocabulary: int, **settings: Any) -> dict[str, Any]:
    return {"family": family, "shape": shape, "layers": layers, "vocabulary": vocabulary, "settings": settings}


_SMOL_135M = _model("llama", Shape(576, 1536, 9, 3, 64), 30, 49152, tie_word_embeddings=True)
_GPT2_124M = _model("gpt2", Shape(768, 3072, 12, 12, 64), 12, 50304, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
_LLAMA_1B = _model("llama", Shape(2048, 8192, 32, 8, 64), 16, 128256, tie_word_embeddings=True)
_LLAMA_8B = _model("llama", Shape(4096, 14336, 32, 8, 128), 32, 128256)
_QWEN3_600M = _model("qwen3", Shape(1024, 3072, 16, 8, 128), 28, 151936, tie_word_embeddings=True)
_GEMMA2_2B = _model("gemma2", Shape(2304, 9216, 8, 4, 256), 26, 256000, sliding_window=4096)
_GEMMA3_1B = _model("gemma3_text", Shape(1152, 6912, 4, 1, 256), 26, 262144, sliding_window=512)
_QWEN3_MOE = _model(
    "qwen3_moe",
    Shape(2048, 6144, 32, 4, 128),
    layers=4,
    vocabulary=151936,
    moe_intermediate_size=768,
    num_experts=128,
    num_experts_per_tok=8,
)
_OLMOE = _model(
    "olmoe", Shape(2048, 1024, 16, 16, 128), 4, 50304, num_experts=64, num_experts_per_tok=8, eos_token_id=2
)
_GPT_OSS = _model(
    "gpt_oss",
    Shape(2880, 2880, 64, 8, 64),
    4,
    201088,
    num_local_experts=32,
    num_experts_per_tok=4,
    sliding_window=128,
    max_position_embeddings=131072,
)
_QWEN35_2B = _model(
    "qwen3_5_text",
    Shape(2048, 6144, 8, 2, 256),
    layers=24,
    vocabulary=248320,
    linear_num_key_heads=16,
    linear_num_value_heads=16,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    tie_word_embeddings=True,
)
_QWEN3_VL_2B = _model("qwen3_vl_text", Shape(2048, 6144, 16, 8, 128), 28, 151936)
_QWEN3_VL_2B |= {"tower_layers": 24, "tower_width": 1024}
_IN_LANGUAGE_MODEL = (*ATTENTION_ONLY, "gate_proj", "up_proj", "down_proj")

_LORA_1B = Decoder(**_LLAMA_1B, batch=2, length=2048, lora=ALL_LINEAR, has_own_loss=False)
_LORA_1B_PEERS: dict[str, Peer | CommandVariant] = {
    "torch": whole.DECODER,
    "torch-layers": layerwise.COMPILED,
    "fp8": layerwise.FP8,
    "liger": layerwise.LIGER,
}
_QLORA_8B = Stored(**_LLAMA_8B, batch=2, length=2048, lora=ALL_LINEAR, quantize="nf4")
_CODED_QWEN3_MOE = Coded(**_QWEN3_MOE, codec="nf4", batch=1, length=2048, lora=ATTENTION_ONLY)
_CODED_GPT_OSS = Coded(**_GPT_OSS, codec="mxfp4", batch=1, length=2048, lora=ATTENTION_ONLY)
_UNSLOTH: dict[str, Peer | CommandVariant] = {"unsloth": unsloth.KEEPING, "unsloth-checkpoint": unsloth.CHECKPOINTING}
_CHECKPOINTING_FIRST = dict(reversed(_UNSLOTH.items()))
_TRL_SFT = TrlRun(**_LLAMA_1B, batch=8, length=2048, lora=ALL_LINEAR, rows=320, method="sft")


def _large(model: dict[str, Any], batch: int, length: int, **fields: Any) -> Entry:
    peers: dict[str, Peer | CommandVariant] = {"torch": layerwise.COMPILED, "fp8": layerwise.FP8}
    if model["family"] != "olmoe":  # which Liger does not patch
        peers["liger"] = layerwise.LIGER
    return Entry(Decoder(**model, batch=batch, length=length, gib=60, **fields), peers)


# What `bench/run` times when it is given no name.
DEFAULT_WORKLOADS = {
    "mlp": Entry(Mlp(batch=128, width=256, layers=8), {"torch": whole.MLP}),
    "smol-135m": Entry(Decoder(**_SMOL_135M, batch=1, length=512, has_own_loss=False), {"torch": whole.DECODER}),
    "gpt2-124m": Entry(Decoder(**_GPT2_124M, batch=16, length=1024, has_own_loss=False), {"torch": whole.DECODER}),
    "lora-1b": Entry(_LORA_1B, _LORA_1B_PEERS),
    "lora-1b-5gib": Entry(replace(_LORA_1B, gib=5), _LORA_1B_PEERS),
    # These two get the memory that their peers take, which leaves budgets just under 20 and 30 GiB.
    "quip-7b": Entry(Quip(batch=1, gib=20.2), {"torch": quip.CODED}),
    "quip-7b-dense": Entry(Quip(batch=1, gib=30.3), {"torch": quip.DENSE}),
    "quip-7b-8gib": Entry(Quip(batch=1, gib=8, streams_targets=True), {"torch": quip.CODED}),
    "resnet18": Entry(ResNet18(batch=64, length=224, width=64), {"torch": whole.RESNET18}),
    "bert-base": Entry(Bert(batch=16, length=128, width=768, layers=12, vocabulary=30522), {"torch": whole.BERT}),
}
WORKLOADS = DEFAULT_WORKLOADS | {
    "quip-70b": Entry(
        Quip(batch=1, gib=40, layers=80, width=8192, intermediate=28672, key_value_heads=8), {}, is_verifiable=False
    ),
    "lora-8b": _large(_LLAMA_8B, 1, 4096, lora=ALL_LINEAR),
    "full-1b": _large(_LLAMA_1B, 4, 2048),
    # What an H100 of 80 GB leaves to a plan.
    "full-8b": Entry(Decoder(**_LLAMA_8B, batch=1, length=4096, gib=76), {}, is_verifiable=False),
    "qwen3-0.6b": _large(_QWEN3_600M, 4, 2048),
    "packed-16k": _large(_LLAMA_1B, 1, 16384, lora=ALL_LINEAR, documents=(200, 2000)),
    "gemma2-2b": _large(_GEMMA2_2B, 1, 4096, lora=ALL_LINEAR),
    "gemma3-1b": _large(_GEMMA3_1B, 1, 8192, lora=ALL_LINEAR),
    "moe-4l": _large(_QWEN3_MOE, 1, 2048, lora=ATTENTION_ONLY),
    "moe-full": _large(_OLMOE, 2, 4096),
    "gpt-oss-4l": _large(_GPT_OSS, 1, 4096, lora=ATTENTION_ONLY),
    "qwen3-30b-nf4": Entry(replace(_CODED_QWEN3_MOE, layers=48, rank=8, adapts_experts=True, gib=23), {}),
    "gpt-oss-20b": Entry(replace(_CODED_GPT_OSS, layers=24, gib=15), {}),
    "qwen3.5-2b": _large(_QWEN35_2B, 1, 4096, lora=ALL_LINEAR),
    "qwen3-vl-2b": Entry(
        Seeing(**_QWEN3_VL_2B, batch=4, length=1024, side=768, lora=_IN_LANGUAGE_MODEL, gib=60),
        {"torch": images.COMPILED},
    ),
    "bf16-8b": Entry(replace(_QLORA_8B, quantize=None), _UNSLOTH),
    "nf4-8b": Entry(_QLORA_8B, _UNSLOTH),
    "nf4-8b-7gib": Entry(replace(_QLORA_8B, gib=7), _CHECKPOINTING_FIRST),
    "nf4-8b-32k": Entry(replace(_QLORA_8B, batch=1, length=32768, gib=14), _CHECKPOINTING_FIRST, is_verifiable=False),
    "chats": Entry(
        Chats(**_LLAMA_1B, batch=8, length=2048, lora=ALL_LINEAR, rows=640),
        {"full-rows": CommandVariant(full_rows=True), "packed": CommandVariant(flags=("--pack",))},
    ),
    "trl-sft": Entry(_TRL_SFT, {"trl": TrainerVariant(), "trl-liger": TrainerVariant(padding_free=True, liger=True)}),
    "trl-dpo": Entry(replace(_TRL_SFT, method="dpo", batch=4, rows=160), {"trl": TrainerVariant()}),
}
# These go to quipc alone, so cases that differ in nothing else share their peers' figures.
_QUIPC_OPTIONS = ("devices", "micro_batches", "precision", "host_gib")


def _parse_value(key: str, text: str) -> int | float | str:
    if key == "precision":
        return text
    if key == "gib" and text == "least":
        return LEAST
    try:
        number = float(text) if key.endswith("gib") else int(text)
    except ValueError:
        number = math.nan
    if not (0 < number < math.inf or (key in ("seed", "host_gib") and number == 0)):
        raise ValueError(f"{key} must be a positive number, not {text!r}")
    return number


@dataclasses.dataclass(frozen=True)
class Case:
    """A workload with its changes, as in `gpt2-124m:batch=8,devices=4`."""

    name: str
    entry: Entry
    description: Description
    devices: int = 1
    micro_batches: int = 1
    precision: str = "bf16"
    host_gib: float | None = None

    @staticmethod
    def parse(text: str, *, tiny: bool = False) -> "Case":
        workload, _, changes = text.partition(":")
        if workload not in WORKLOADS:
            raise ValueError(f"unknown workload {workload!r}: choose from {', '.join(WORKLOADS)}")
        entry = WORKLOADS[workload]
        known = ("batch", *entry.description.SIZES, "seed", "gib", *_QUIPC_OPTIONS)
        values: dict[str, Any] = {}
        for key, _, value in (change.partition("=") for change in changes.split(",") if change):
            if key not in known:
                raise ValueError(f"{workload} has no {key}: it takes {', '.join(known)}")
            values[key] = _parse_value(key, value)
        options = {key: values.pop(key) for key in _QUIPC_OPTIONS if key in values}
        description = entry.description.tiny() if tiny else entry.description
        return Case(text, entry, replace(description, **values), **options)

    @property
    def peers_description(self) -> Description:
        """Without what only quipc's side has."""
        if isinstance(self.description, Quip):
            return replace(self.description, gib=None, streams_targets=False)
        return replace(self.description, gib=None)
