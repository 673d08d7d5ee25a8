"""Decoding, the transforms and the layers give the outputs of QuIP#'s own code, in eager PyTorch and compiled."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from torch import nn

import eager
import quipc
from quipc._quant import e8p, nf4, nf4_format, quip_model
from quipc._quant.hadamard import ORDERS
from quipc._quant.ops import EncodedMatrix, hadamard
from quipc._quant.quip_linear import QuipLinear
from quipc._quant.quip_params import Scheme

VECTORS = Path(__file__).resolve().parents[3] / "shared" / "quip" / "vectors"
needs_vectors = pytest.mark.skipif(not VECTORS.is_dir(), reason=f"QuIP#'s test vectors are not in {VECTORS}")
ALL_CODES_SHA256 = "ea3883a85a627590ca74626320a2a691943386a8c89ac72cdb6388bfe7da5cc0"
LINEARS = ("pow2", "k12_k172_fused", "k172_k20", "rvq4b", "rvq3b")
FP32_TOLERANCE, FP16_TOLERANCE = 1e-5, 2e-3
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Probe(nn.Module):
    """Shows what a training step computes: the gradient of `dy` is the function's result."""

    def __init__(self, function, dy, x=None):
        super().__init__()
        self.function, self.dy = function, nn.Parameter(dy.clone())
        self.x = None if x is None else nn.Parameter(x.clone())

    def forward(self):
        return (self.dy * (self.function() if self.x is None else self.function(self.x))).sum()


class Decoder(nn.Module):
    def __init__(self, matrix, dtype):
        super().__init__()
        self.arguments, self.dtype = (matrix.codec, matrix.rows, matrix.columns, matrix.numbers), dtype
        for index, part in enumerate(matrix.parts):
            self.register_buffer(f"part{index}", part.clone())

    def forward(self):
        return EncodedMatrix(list(self.buffers()), *self.arguments).decode(self.dtype)


def decoding(matrix, dtype=torch.float32):
    return Probe(Decoder(matrix, dtype), torch.zeros(matrix.rows, matrix.columns))


def total(model, weight):
    return sum(probe() for probe in model.values()) * weight.sum()


@pytest.fixture(params=["eager", "compiled"])
def run(request, device):
    """Gives the gradients of named probes, which share one step."""

    def gradients(probes, precision="fp32"):
        model = nn.ModuleDict(probes).to(device)
        if request.param == "eager":
            with torch.autocast(device, torch.float16, enabled=precision == "fp16"):
                loss = total(model, torch.ones(1, device=device))
            loss.backward()
            return {name: p.grad.cpu() for name, p in model.named_parameters() if p.requires_grad}
        scale = 2.0**16 if precision == "fp16" else 1.0  # the first loss scale, for which these gradients are too large
        weight = torch.ones(1) / scale
        trainer = eager.compile_step(model, total, weight, device, precision=precision)
        return {name: gradient.cpu() * scale for name, gradient in trainer.gradients(weight).items()}

    return gradients


def read(name):
    with safe_open(VECTORS / f"{name}.safetensors", "pt") as file:
        return {key: file.get_tensor(key) for key in file.keys()}, file.metadata()  # noqa: SIM118


def encoded(codebook, words, columns):
    return EncodedMatrix([words], codebook.lower(), len(words), columns, Scheme(e8p.CODEBOOKS[codebook]).numbers())


def test_every_code_decodes_exactly(run):
    matrix = encoded("E8P12", e8p.pack(torch.arange(65536).view(512, 128)), 1024)
    results = run({str(index): decoding(matrix, dtype) for index, dtype in enumerate(DTYPES)})
    for index in range(len(DTYPES)):
        quarters = results[f"{index}.dy"] * 4
        assert torch.equal(quarters, quarters.round())
        assert hashlib.sha256(quarters.to(torch.int8).numpy().tobytes()).hexdigest() == ALL_CODES_SHA256


@needs_vectors
def test_packed_tiles_decode(run):
    tiles, _ = read("tiles")
    tile, tables = (json.loads((VECTORS / name).read_text()) for name in ("e8p_tile.json", "e8p_codes.json"))
    words = torch.tensor([[int(word, 16) for word in row] for row in tile["Qidxs_hex"]], dtype=torch.uint64).view(
        torch.int64
    )
    assert torch.equal(e8p.pack(torch.tensor(tile["codes"])), words)
    # Code 1 is a quarter throughout, and the residual codes count from 0 to 255.
    residuals = torch.arange(256, dtype=torch.uint8).view(16, 16).view(torch.int64)
    all_residuals = torch.cat([e8p.pack(torch.ones(16, 16)), residuals], dim=1)
    results = run(
        {name: decoding(encoded(name, tiles[f"{name}.Qidxs"], 128)) for name in e8p.CODEBOOKS}
        | {
            "tile": decoding(encoded("E8P12", words, 128)),
            "residuals": decoding(encoded("E8P12RVQ3B", all_residuals, 128)),
        }
    )
    assert (results["tile.dy"] * 4).tolist() == tile["W_x4"]
    for name in e8p.CODEBOOKS:
        assert (results[f"{name}.dy"] - tiles[f"{name}.W"]).abs().max() <= (0 if name == "E8P12" else 2e-3)
    expected = torch.tensor(tables["rvq3b_residual_table_x2"]).view(16, 128) / 2 / 2.04 + 0.25
    assert (results["residuals.dy"] - expected).abs().max() <= 1e-6


def sylvester(size):
    return torch.tensor([[(-1.0) ** (row & column).bit_count() for column in range(size)] for row in range(size)])


@needs_vectors
def test_all_twelve_factors_and_their_transposes(run):
    factors = {1: torch.ones(1, 1)}
    for order in ORDERS:
        rows = (VECTORS / "hadamard" / f"had{order}.txt").read_text().split()
        factors[order] = torch.tensor([[1.0 if sign == "+" else -1.0 for sign in row] for row in rows])
    assert len(factors) == 13
    probes, expected = {}, {}
    for index, (order, factor) in enumerate(factors.items()):
        # The gradient takes the other direction, so each probe tries both.
        name, transpose, inner = f"k{order}", index % 2 == 1, 128 if order == 1 else 2 ** (index % 5)
        x, dy = torch.randn(2, 3, order * inner)
        matrix = torch.kron(factor, sylvester(inner)).double() / (order * inner) ** 0.5
        matrix = matrix.T if transpose else matrix
        probes[name] = Probe(lambda x, transpose=transpose: hadamard(x, transpose), dy, x)
        expected |= {f"{name}.dy": x.double() @ matrix.T, f"{name}.x": dy.double() @ matrix}
    eager.assert_close(run(probes), expected, FP32_TOLERANCE)


def test_a_size_without_a_transform_is_refused():
    with pytest.raises(quipc.Error, match="no Hadamard transform of size 6"):
        hadamard(torch.ones(6), False)


def load_layer(module, tensors):
    state = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    state |= {name: state[name] * state[f"{name[:-2]}Wscale"] for name in state if name.split(".")[-1] == "SV"}
    module.load_state_dict({name: state[name] for name in module.state_dict()})
    return module


@needs_vectors
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_linear_layers_and_their_gradients(run, precision):
    probes, expected = {}, {"exact": {}, "upstream": {}}
    for name in LINEARS:
        tensors, about = read(f"linear_{name}")
        segments = tuple(json.loads(about["segments"]) or [int(about["m"])])
        layer = QuipLinear(int(about["n"]), segments, Scheme(e8p.CODEBOOKS[about["codebook"]]))
        probes[name] = Probe(load_layer(layer, tensors), tensors["dy"], tensors["x"])
        for version, results in expected.items():
            for ours, theirs in {"dy": "y", "x": "dx", "function.SU": "dSU", "function.SV": "dSV"}.items():
                results[f"{name}.{ours}"] = tensors[f"{theirs}_{version}"]
    results = run(probes, precision)
    eager.assert_close(results, expected["exact"], FP32_TOLERANCE if precision == "fp32" else FP16_TOLERANCE)
    eager.assert_close(results, expected["upstream"], FP16_TOLERANCE)


class OneLayer(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, body.norm = body.requires_grad_(False), nn.Identity()

    def forward(self, hidden):
        return self.body(inputs_embeds=hidden[None], use_cache=False).last_hidden_state[0]


@needs_vectors
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_decoder_layer(run, precision):
    tensors, _ = read("decoder_layer")
    sizes = {"hidden_size": 128, "intermediate_size": 320, "num_attention_heads": 4, "num_key_value_heads": 1}
    body = quip_model.random_model(
        transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=4, rms_norm_eps=1e-5)
    ).model
    load_layer(body.layers[0], tensors)
    result = run({"layer": Probe(OneLayer(body), torch.zeros(8, 128), tensors["h_in"])}, precision)["layer.dy"]
    eager.assert_close(result, tensors["h_out_exact"], FP32_TOLERANCE if precision == "fp32" else FP16_TOLERANCE)
    eager.assert_close(result, tensors["h_out_upstream"], FP16_TOLERANCE)


def test_compiled_nf4_equals_eager_bit_for_bit(device):
    """test_nf4.py compares the eager decoder with bitsandbytes'."""
    probes = {}
    for index, dtype in enumerate(DTYPES):
        # Blocks run across rows, and the last is short.
        plain = EncodedMatrix(nf4.quantize(torch.randn(37, 72)), "nf4", 37, 72, [nf4.BLOCK_SIZE])
        nested = nf4_format.blank(160, 256, [128, 256])
        nested.parts[:] = [(torch.rand(part.shape) * 256).to(part.dtype) for part in nested.parts]
        nested.parts[3] /= 256**2
        probes |= {f"plain{index}": decoding(plain, dtype), f"nested{index}": decoding(nested, dtype)}
    model, weight = nn.ModuleDict(probes), torch.ones(1)
    _, expected = eager.gradients(model, total, weight)
    eager.assert_identical(eager.compile_step(model, total, weight, device).gradients(weight), expected)
