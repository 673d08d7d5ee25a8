# Hadamard transforms and decoders, on the GPU's code path against the CPU's.

# RUN: %python %s %t

from archive import case, dtype
from kernels import apply, finish, keep, reduce, type_of


def custom(g, name, result_type, **arguments):
    result = g._define(result_type)
    g.node(f"quipc.{name}.default", [result], arguments.items())
    return result


def hadamard(g, x, transpose=False):
    return custom(g, "hadamard", type_of(g, x), x=x, transpose=transpose)


def centered(g, tensor_type):
    """With a mean, one result would dwarf the others and set the tolerance."""
    return apply(g, "sub.Scalar", g.input(tensor_type), other=0.6)


def transform_each(g, *types):
    for number, tensor_type in enumerate(types):
        keep(g, hadamard(g, centered(g, tensor_type), number % 2 == 1))
    return finish(g)


# RUN: %shim %t/sizes.pt2 --only=hadamard | FileCheck %s --check-prefix=SIZES
# SIZES-DAG: hadamard 2x16 lanes=8 width=32 height=1 steps=1 {{.*}}tensor-cores ok
# SIZES-DAG: hadamard 2x576 {{.*}} tensor-cores sparse ok
# SIZES-DAG: hadamard 1x4096 lanes=8 width=256 height=1 steps=2 {{.*}}tensor-cores ok
# SIZES-DAG: hadamard 1x11008 {{.*}} tensor-cores sparse ok
# SIZES-DAG: hadamard 1x896 {{.*}} tensor-cores sparse ok
# SIZES-DAG: hadamard 1x2752 {{.*}} tensor-cores sparse ok
# SIZES-DAG: hadamard 1x6144 {{.*}} tensor-cores ok
# SIZES-DAG: hadamard 2x80 {{.*}} kept ok
# SIZES-DAG: hadamard 2x688 {{.*}} kept ok
# SIZES-DAG: hadamard 2x320 {{.*}} kept ok
# RUN: quipc compile %t/sizes.pt2 --gpu-arch=80 --ptx=false -o %t/sizes.quip
@case
def sizes(g):
    narrow = ("2x16xbf16", "2x576xf16", "1x4096xbf16", "1x11008xbf16", "1x896xbf16")
    return transform_each(g, *narrow, "1x2752xf32", "1x6144xf32", "2x80xbf16", "2x688xf32", "2x320xf64")


# The longest row that a block holds, and one that it must take in halves.
# RUN: quipc compile %t/long_rows.pt2 --emit=cuda | FileCheck %s --check-prefix=LONG
# LONG-DAG: <<<1, 256, 92928>>>(bf16[44032], bf16[44032])
# LONG-DAG: hadamard{{[0-9]+}}_2x28672(
@case
def long_rows(g):
    return transform_each(g, "1x44032xbf16", "1x57344xbf16")


# The work between two layers' products is one kernel.
# RUN: %shim %t/between_layers.pt2 --only=hadamard | FileCheck %s --check-prefix=FUSED
# FUSED: hadamard 64x384 {{.*}} tensor-cores column-sums ok
# FUSED-NOT: hadamard
# RUN: quipc compile %t/between_layers.pt2 -o %t/between_layers.quip
@case
def between_layers(g):
    h = apply(g, "mul.Tensor", hadamard(g, centered(g, "64x384xf32")), other=g.input("384xf32"))
    squares = apply(g, "mul.Tensor", h, other=h)
    normalized = apply(g, "div.Tensor", h, other=reduce(g, "sum.dim_IntList", squares, 1))
    keep(g, hadamard(g, normalized, True), reduce(g, "sum.dim_IntList", squares, 0))
    return finish(g)


def piece(g, x, start, end):
    rows, _, element = type_of(g, x).split("x")
    return g.op("slice.Tensor", f"{rows}x{end - start}x{element}", x, dim=1, start=start, end=end)


# So is a gated activation, which walks over half of its input.
# RUN: %shim %t/gate.pt2 --only=hadamard --gpu=A100 | FileCheck %s --check-prefix=GATE
# GATE: hadamard 2x8960 {{.*}} sparse pieces column-sums ok
# GATE-NOT: hadamard
# On sm_90 its rows stay in registers. The host runs the path that other cards take through the PTX.
# RUN: %shim %t/gate.pt2 --only=hadamard | FileCheck %s --check-prefix=GROUPS
# GROUPS: hadamard 2x8960 {{.*}} warp-groups column-sums ok
# RUN: quipc compile %t/gate.pt2 -o %t/gate.quip
@case
def gate(g):
    both = hadamard(g, centered(g, "2x17920xf16"))
    wide = g.op("_to_copy", "2x17920xf32", both, dtype=dtype("f32"))
    h = apply(g, "sub.Tensor", piece(g, wide, 0, 8960), other=piece(g, wide, 8960, 17920))
    h = apply(
        g,
        "add.Tensor",
        g.op("_to_copy", "2x8960xf32", centered(g, "2x8960xf16"), dtype=dtype("f32")),
        other=h,
        alpha=0.25,
    )
    narrow = g.op("_to_copy", "2x8960xf16", h, dtype=dtype("f16"))
    keep(g, both, hadamard(g, narrow, True), reduce(g, "sum.dim_IntList", h, 0))
    return finish(g)


# A thread may read any place of a transformed row, as RoPE does, so the next row must wait for all.
# RUN: %shim %t/rotation.pt2 --only=hadamard | FileCheck %s --check-prefix=ROTATION
# ROTATION: hadamard 4x512 {{.*}} pieces {{.*}}column-sums ok
# ROTATION-NOT: hadamard
@case
def rotation(g):
    all_three = hadamard(g, centered(g, "4x1536xf32"))
    halves = [{"name": piece(g, all_three, start, start + 256)} for start in (256, 0)]
    turned = g.op("cat", "4x512xf32", tensors={"as_tensors": halves}, dim=1)
    keep(g, turned, piece(g, all_three, 512, 1536), reduce(g, "sum.dim_IntList", turned, 0))
    return finish(g)


# Random bytes hold FP8's NaN, so that decoder is only compiled.
# RUN: %shim %t/codecs.pt2 --only='decode(?!.*x40)' | FileCheck %s --check-prefix=CODECS
# CODECS-COUNT-5: decode {{.*}} ok
# RUN: quipc compile %t/codecs.pt2 --ptx=false -o %t/codecs.quip
@case
def codecs(g):
    def decode(codec, rows, columns, element, numbers, *part_types):
        parts = [g.buffer(f"part{len(g.records)}", part_type) for part_type in part_types]
        arguments = {
            "parts": {"as_tensors": [{"name": part} for part in parts]},
            "numbers": {"as_floats": numbers},
            "dtype": dtype(element),
        }
        keep(
            g, custom(g, "decode", f"{rows}x{columns}x{element}", codec=codec, rows=rows, columns=columns, **arguments)
        )

    decode("e8p12", 48, 192, "bf16", [], "48x6xi64")
    decode("e8p12rvq3b", 32, 128, "f32", [2.04], "32x6xi64")
    decode("e8p12rvq4b", 32, 128, "f16", [3.45], "32x8xi64")
    decode("nf4", 6, 20, "bf16", [64.0], "60x1xui8", "2xf32")
    decode("nf4", 20, 32, "f32", [64.0, 4.0], "320x1xui8", "10xui8", "3xf32", "256xf32", "1xf32")
    decode("fp8_blocks", 20, 40, "bf16", [4.0, 16.0, 10.0], "20x40xui8", "6x3xf32")
    return finish(g)


def decode_nf4(g, rows, columns):
    size = rows * columns
    parts = [g.buffer(f"part{len(g.records)}", kind) for kind in (f"{size // 2}xui8", f"{size // 64}xf32")]
    tensors, numbers = {"as_tensors": [{"name": part} for part in parts]}, {"as_floats": [64.0]}
    sizes = {"codec": "nf4", "rows": rows, "columns": columns}
    return custom(g, "decode", f"{rows}x{columns}xbf16", parts=tensors, numbers=numbers, dtype=dtype("bf16"), **sizes)


# A product decodes the next one's weight, whatever its size, with the same source.
# RUN: quipc compile %t/layers.pt2 --emit=mlir | FileCheck %s --check-prefix=AHEAD
# AHEAD-LABEL: func.func @step
# AHEAD: qexec.launch @quipc_products_decoding{{.*}} outs({{.*}}, memref<8388608xbf16>)
# AHEAD: qexec.launch @quipc_products_decoding{{.*}} outs({{.*}}, memref<16777216xbf16>)
# RUN: quipc compile %t/layers.pt2 --emit=mlir | grep -o 'source = .*runChunk.*' | sort -u | count 1
# RUN: quipc compile %t/layers.pt2 --ptx=false -o %t/layers.quip
# RUN: quipc compile %t/layers.pt2 --gpu=A100 --emit=mlir | not grep decoding
@case
def layers(g):
    x = g.input("4096x4096xbf16")
    for rows, columns in ((4096, 4096), (2048, 4096), (8192, 2048), (16384, 8192)):
        x = g.op("linear", f"4096x{rows}xbf16", input=x, weight=decode_nf4(g, rows, columns))
    keep(g, x)
    return finish(g)
