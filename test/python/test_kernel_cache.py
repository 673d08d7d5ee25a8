"""What a compile takes from the build's stock of kernels, and from the user's cache."""

import os

import pytest
import torch
import transformers

import native
import quipc
import tiny_models

STOCK = native.BUILD / "lib/kernels"
# An entry's code follows its hash.
HASH_DIGITS = 64


def read_entries(folder):
    return {entry.read_bytes()[HASH_DIGITS:] for entry in folder.iterdir()}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """The artifact of a stock language model, and the cache that was empty before it."""
    folder = tmp_path_factory.mktemp("kernel_cache")
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1))
        ids = torch.zeros(4, 1024, dtype=torch.int64)
    quipc.export(model, tiny_models.lm_loss, {"input_ids": ids, "labels": ids}, folder / "model.pt2", precision="bf16")
    command = native.QUIPC, "compile", folder / "model.pt2", "-o", folder / "model.quip"
    native.run(*command, *native.nvrtc_flags(), env=os.environ | {"QUIPC_CACHE_DIR": str(folder / "cache")})
    return (folder / "model.quip").read_bytes(), read_entries(folder / "cache")


def test_a_language_model_takes_each_stock_kernel_without_compiling_it(compiled):
    artifact, cached = compiled
    stock = read_entries(STOCK)
    assert [code in artifact for code in stock] == [True] * 5
    assert not stock & cached


def test_generated_kernels_are_compiled_several_at_a_time(compiled):
    _, cached = compiled
    counts = [len({name for name in code.split(b"\0") if name.startswith(b".text.")}) for code in cached]
    assert max(counts) == 8


def test_what_only_other_cards_launch_has_no_cubin(compiled):
    artifact, _ = compiled
    assert b".entry quipc_grouped_mma" in artifact
    assert b".text.quipc_grouped_mma" not in artifact
    assert b".text.quipc_grouped_wgmma" in artifact
