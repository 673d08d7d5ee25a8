"""The benchmark's peers compute what their workloads do, and the workloads have their published shapes."""

import dataclasses
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from triton.runtime.interpreter import InterpretedFunction

sys.path.append(str(Path(__file__).parents[2] / "bench"))

import quipc
from catalog import WORKLOADS, Case
from peers import attention, coded_product, quip
from peers.base import Peer
from workloads.decoders import Decoder, Shape
from workloads.quip import Quip


def peers_for_the_cpu(is_wanted):
    """Each pair of a peer and a tiny model once."""
    pairs = {}
    for workload, entry in WORKLOADS.items():
        description = Case.parse(workload, tiny=True).peers_description if entry.peers else None
        for name, peer in entry.peers.items():
            if isinstance(peer, Peer) and not peer.needs_gpu and is_wanted(description):
                pairs.setdefault(
                    (id(peer), repr(description)), pytest.param(description, peer, id=f"{workload}/{name}")
                )
    return list(pairs.values())


@pytest.fixture(autouse=True)
def _restore_transformers():
    yield
    mock.patch.stopall()


def differentiate(model, loss):
    torch.manual_seed(1)  # for dropout
    model.zero_grad()
    value = loss()
    value.backward()
    return {"loss": value.detach(), **{n: p.grad for n, p in model.named_parameters() if p.requires_grad}}


def assert_same_in_every_mode(tuned, expected):
    whole = torch.cat([gradient.flatten() for name, gradient in expected.items() if name != "loss"]).norm()
    for loss in tuned.losses.values():
        with torch.compiler.set_stance("force_eager"):
            found = differentiate(tuned.model, loss)
        assert found.keys() == expected.keys()
        for name, value in expected.items():
            # The second term is for gradients that are zero but for rounding, such as a key bias's.
            assert (found[name] - value).norm() <= 1e-4 * value.norm() + 1e-7 * whole, name


def sharpen(model):
    """With initial weights attention is nearly uniform, and no score or logit comes near a cap."""
    with torch.no_grad():
        for name, parameter in model.float().named_parameters():
            if name.endswith(("q_proj.weight", "q_proj.base_layer.weight", "k_proj.base_layer.weight")):
                parameter *= 30
            if name.endswith("model.norm.weight"):
                parameter += 10


@pytest.mark.parametrize(("description", "peer"), peers_for_the_cpu(lambda d: not isinstance(d, Quip)))
def test_a_peer_has_the_stock_models_loss_and_gradients(description, peer):
    is_decoder = isinstance(description, Decoder)
    model, loss_fn, batch, _ = description.build("eager") if is_decoder else description.build()
    if any("experts" in name for name, _ in model.named_modules()):
        model.set_experts_implementation("eager")
    sharpen(model)
    expected = differentiate(model, lambda: loss_fn(model, batch))
    tuned = peer.tune(description, {"backend": "eager"})
    sharpen(tuned.model)
    assert_same_in_every_mode(tuned, expected)


def give_real_factors(transform, transposed):
    """U is the Kronecker product of two matrices, so each shows in a slice of it."""
    size, step = transform.rows * transform.columns, transform.columns
    matrix = torch.ops.quipc.hadamard(torch.eye(size), transposed).T
    transform.outer = nn.functional.pad(matrix[::step, ::step], (0, transform.padding) * 2)
    transform.inner = (matrix[:step, :step] / matrix[0, 0]).T


def give_real_weights(projection, layer):
    factors = torch.ones(1) if layer.fuse_scales is None else layer.fuse_scales
    weights = torch.ops.quipc.decode([layer.Qidxs], "e8p12", layer.out_features, layer.in_features, [], torch.float32)
    factors.fill_(1)  # the peer has no such factors
    projection.SU.data, projection.SV.data = layer.SU.data.clone(), layer.SV.data.clone()
    if isinstance(matrix := projection.matrix, quip.DenseMatrix):
        matrix.weight = torch.ops.quipc.hadamard(torch.ops.quipc.hadamard(weights, False).T.contiguous(), False).T
    else:
        matrix.table, codes = weights.view(-1, 8).unique(dim=0, return_inverse=True)
        matrix.codes = codes.view_as(matrix.codes).to(torch.int16)
        give_real_factors(matrix.first, True)
        give_real_factors(matrix.last, False)


@pytest.mark.parametrize(("description", "peer"), peers_for_the_cpu(lambda d: isinstance(d, Quip)))
def test_a_quip_peer_with_real_codes_has_the_eager_models_loss_and_gradients(description, peer):
    description = dataclasses.replace(description, batch=2, layers=1)
    model, loss_fn, (tokens, targets), _ = description.build()
    tuned = peer.tune(description, {"backend": "eager"})
    student = tuned.model.float()

    def short(name):
        return name.removeprefix("model.").replace("self_attn.", "").replace("mlp.", "")

    for name, module in model.named_modules():
        if hasattr(module, "Qidxs"):
            give_real_weights(student.get_submodule(short(name)), module)
    student.load_state_dict({short(name): tensor for name, tensor in model.named_parameters()}, strict=False)
    student.embedded, student.targets = model.model.embed_tokens(tokens).flatten(0, 1), targets
    student.cos, student.sin = model.model.rotary_emb(targets, torch.arange(description.length)[None])
    expected = differentiate(model, lambda: loss_fn(model, (tokens, targets)))
    assert_same_in_every_mode(tuned, {short(name): value for name, value in expected.items()})


def test_the_decoding_kernel_takes_codes_as_unsigned(device):
    codes = torch.randint(-(2**15), 2**15, (1024,), dtype=torch.int16, device=device)
    table, weights = torch.randn(2**16, 8, device=device), torch.empty(1024, 8, device=device)
    kernel = coded_product.look_up if device == "cuda" else InterpretedFunction(coded_product.look_up.fn)
    kernel[(2,)](codes, table, weights, 512)
    assert torch.equal(weights, table[codes.long() % 2**16])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_cpus_stand_in_gives_what_flex_attention_does():
    batch = {"input_ids": torch.zeros(1, 12), "position_ids": torch.cat([torch.arange(5), torch.arange(7)])[None]}
    operands = torch.randn(1, 4, 12, 16), torch.randn(1, 2, 12, 16), torch.randn(1, 2, 12, 16)
    options = {"scaling": 0.5, "sliding_window": 4, "softcap": 2.0, "s_aux": torch.randn(4)}
    flex, dense = (
        attention.fastest_causal(batch, 4, kernel)(None, *operands, None, **options)[0]
        for kernel in (attention.flex_kernel, attention.dense_kernel)
    )
    torch.testing.assert_close(flex, dense)


@pytest.mark.parametrize(
    ("name", "parameters"), [("smol-135m", 134_515_008), ("gpt2-124m", 124_475_904), ("qwen3-0.6b", 596_049_920)]
)
def test_a_model_has_its_published_number_of_parameters(name, parameters):
    """GPT-2's vocabulary is padded by 47 tokens."""
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in WORKLOADS[name]().model.parameters()) == parameters


def test_only_the_chunks_of_a_hybrids_head_grow_with_the_length():
    def count_kernels(length):
        with torch.device("meta"):
            model, loss_fn, batch, _ = WORKLOADS["qwen3.5-2b"](layers=4, length=length, vocabulary=8192)
        optimizer = torch.optim.AdamW(model.parameters())
        return quipc.compile(model, loss_fn, batch, optimizer, gpu="H200", precision="bf16").plan.devices[0].kernels

    # The logits of so few classes fit one chunk. Three sums over all tokens take a second kernel once they are long.
    assert count_kernels(32768) - count_kernels(4096) <= 3


@pytest.mark.parametrize("name", ["qwen3-30b-nf4", "gpt-oss-20b"])
def test_random_codes_stand_for_ordinary_initial_weights(name):
    model = Case.parse(name, tiny=True).description.base_model()
    assert model.model.layers[0].mlp.experts.decoded("down_proj").std().item() == pytest.approx(0.02, rel=0.2)
    assert model.model.rotary_emb.inv_freq[0] == 1


def test_another_width_keeps_a_layers_proportions():
    assert Shape(576, 1536, 9, 3, 64).scaled(768) == Shape(768, 2048, 12, 4, 64)
    assert Shape(2048, 8192, 32, 8, 64).scaled(384) == Shape(384, 1536, 6, 3, 64)
