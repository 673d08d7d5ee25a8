"""Compiles the demo, the benchmarks and the tested families for each kind of card, and checks each artifact.

It needs no GPU: cuDNN plans for a card that is described to it, and NVRTC compiles for any.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "bench"), str(ROOT / "test/python")]

import attention_kinds  # noqa: E402
import catalog  # noqa: E402
import families  # noqa: E402
import quipc  # noqa: E402
import tiny_models as tiny  # noqa: E402
from quipc._engine.cuda import nvrtc_flags  # noqa: E402

CAPABILITIES = [80, 86, 89, 90, 100, 120]
# Layers share their kernels and their plans, and the second has all that later ones have.
LAYERS = 2


def benchmark(name, **sizes):
    with torch.device("meta"):
        return catalog.WORKLOADS[name](**sizes)[:3]


def demo():
    model, _, _ = benchmark("smol-135m", layers=LAYERS)
    tokens = torch.zeros(2, 96, dtype=torch.long)
    return model, tiny.uncached_lm_loss, {"input_ids": tokens, "labels": tokens}


def odd_attentions():
    """Sizes and options at the edges of what the cards differ in."""
    cases = [  # batch, heads, key heads, queries, keys, size, mask, dropout
        (3, 6, 2, 70, 333, 40, False, 0.0),
        (3, 6, 2, 1024, 512, 128, False, 0.1),
        (2, 4, 4, 1, 130, 8, True, 0.0),
        (1, 2, 1, 256, 256, 256, False, 0.0),
    ]

    def loss_fn(model, masks):
        return sum(
            F.scaled_dot_product_attention(*operands, mask if has_mask else None, dropout, enable_gqa=True).mean()
            for operands, mask, (*_, has_mask, dropout) in zip(model, masks, cases, strict=True)
        )

    model = nn.ModuleList(
        nn.ParameterList(torch.empty(b, *shape, size) for shape in ((h, q), (g, k), (g, k)))
        for b, h, g, q, k, size, *_ in cases
    )
    return model, loss_fn, [torch.ones(b, 1, q, k, dtype=torch.bool) for b, _, _, q, k, *_ in cases]


MODELS = {
    "demo": demo,
    **{
        name: functools.partial(benchmark, name, layers=LAYERS)
        for name in ("smol-135m", "gpt2-124m", "lora-1b", "quip-7b", "quip-70b")
    },
    **{name: functools.partial(benchmark, name) for name in ("mlp", "resnet18", "bert-base")},
    "fp8": functools.partial(benchmark, "gpt2-124m", layers=1),
    "odd-attentions": odd_attentions,
    # Every kind, and every tiling.
    **{
        f"attention-kinds-{first}": functools.partial(attention_kinds.build, kinds, sizes)
        for first, (kinds, sizes) in enumerate(attention_kinds.spread())
    },
    **families.NAMED,
    **families.OTHERS,
    **{name: families.HYBRIDS[name] for name in ("qwen3.5", "bamba", "jamba")},
    **{name: families.MIXTURES[name] for name in ("qwen3-moe", "gpt-oss")},
}
ON_EVERY_CARD = {"demo", "gpt2-124m", "lora-1b", "resnet18", "bert-base", "odd-attentions"}
UNCHECKED = {
    # These differ from another workload in their budget alone.
    *("lora-1b-5gib", "quip-7b-dense", "quip-7b-8gib"),
    # Larger models, which would multiply the time that this takes.
    *("lora-8b", "full-1b", "qwen3-0.6b", "packed-16k", "gemma2-2b", "gemma3-1b", "qwen3.5-2b"),
    *("moe-4l", "moe-full", "gpt-oss-4l", "bf16-8b", "nf4-8b", "nf4-8b-7gib", "nf4-8b-32k", "chats"),
    *("qwen3-30b-nf4", "gpt-oss-20b", "qwen3-vl-2b", "trl-sft", "trl-dpo", "full-8b"),
}
assert catalog.WORKLOADS.keys() - MODELS.keys() <= UNCHECKED


def choose_modes(name, capability, is_quick):
    """The values of `deterministic` with which that card gets that model."""
    if name == "fp8":
        return [False] * (capability in (89, 90) if is_quick else capability >= 89)
    if not is_quick or name in ON_EVERY_CARD:
        return [False, True]
    number = list(MODELS).index(name)
    if name.startswith("attention-kinds"):  # sm_90 has kernels of its own, and all other cards share theirs
        others = [other for other in CAPABILITIES if other != 90]
        return [False, True] if capability == 90 else [False] * (capability == others[number % len(others)])
    return [number % 4 < 2] * (capability == CAPABILITIES[number % len(CAPABILITIES)])


def check_card(capability, archives, compiler, is_quick):
    """Returns whether all passed."""
    artifacts = []
    for archive in archives:
        for deterministic in choose_modes(archive.stem, capability, is_quick):
            artifacts.append(archive.with_suffix(f".sm_{capability}{'.deterministic' * deterministic}.quip"))
            flags = [f"--gpu-arch={capability}", f"--deterministic={deterministic}", "--ptx=false", "--allow-unused"]
            subprocess.run([compiler, "compile", archive, "-o", artifacts[-1], *flags, *nvrtc_flags()], check=True)
    checker = [ROOT / "build/bin/quipc-check-cards", *(artifact.name for artifact in artifacts)]
    return subprocess.run(checker, cwd=archives[0].parent, check=False).returncode == 0


def main():
    parser = argparse.ArgumentParser("scripts/check-cards", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"{', '.join(MODELS)}; default: all")
    parser.add_argument("--gpu-arch", type=int, nargs="+", default=CAPABILITIES, metavar="N")
    parser.add_argument("--compiler", type=Path, default=ROOT / "build/bin/quipc", help="another build to check")
    parser.add_argument("--quick", action="store_true", help="check most models on one card each, as CI does")
    arguments = parser.parse_args()
    if arguments.quick and (arguments.models or arguments.gpu_arch != CAPABILITIES):
        parser.error("--quick chooses the models and the cards itself")
    if unknown := set(arguments.models) - MODELS.keys():
        parser.error(f"unknown model {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        archives = [Path(folder, f"{name}.pt2") for name in arguments.models or MODELS]
        for archive in archives:
            quipc.export(*MODELS[archive.stem](), archive, precision="fp8" if archive.stem == "fp8" else "bf16")
        check = functools.partial(check_card, archives=archives, compiler=arguments.compiler, is_quick=arguments.quick)
        passed = sum(pool.map(check, arguments.gpu_arch))
    print(f"check-cards: {len(archives)} models pass on {passed} of {len(arguments.gpu_arch)} cards")
    return 0 if passed == len(arguments.gpu_arch) else 1


if __name__ == "__main__":
    sys.exit(main())
