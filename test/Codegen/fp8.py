# The kernels that scale and round to FP8, on the GPU's code path against the CPU's.

# RUN: %python %s %t

from archive import case


# A norm and a gate round their own results. What they computed for a row's maximum is held for the cast.
# RUN: %shim %t/gated_block.pt2 --trainable=gain | FileCheck %s
# CHECK-DAG: row 6x128 {{.*}} held
# CHECK-DAG: row 6x2064 {{.*}} steps=2 {{.*}} held
# RUN: quipc compile %t/gated_block.pt2 --gpu-arch=89 --ptx=false -o %t/gated_block.quip
@case
def gated_block(g):
    narrow, wide = "6x128xbf16", "6x2064xbf16"

    def linear(name, x, result, weight):
        return g.op("linear", result, input=x, weight=g.parameter(name, weight))

    x = g.op("mul.Tensor", narrow, g.input(narrow), other=g.parameter("gain", "128xbf16"))
    y = g.op("layer_norm", narrow, input=x, normalized_shape=[128])
    gate, up = (linear(name, y, wide, "2064x128xbf16") for name in ("gate", "up"))
    down = linear("down", g.op("mul.Tensor", wide, g.op("silu", wide, gate), other=up), narrow, "128x2064xbf16")
    logits = linear("head", g.op("add.Tensor", narrow, x, other=down), "6x8xbf16", "8x128xbf16")
    g.outputs = [g.op("cross_entropy_loss", "f32", logits, target=g.input("6xi64"))]
    return g.archive(precision="fp8")


# So does a transform, as before a QuIP# layer.
# RUN: %shim %t/transformed.pt2 --trainable=gain --only=hadamard | FileCheck %s --check-prefix=TRANSFORM
# TRANSFORM: hadamard 4x256 {{.*}} tensor-cores ok
# RUN: quipc compile %t/transformed.pt2 --trainable=gain --emit=cuda | grep "hadamard.*_4x256(.*, e4m3 [*]"
@case
def transformed(g):
    rows = "4x256xbf16"
    x = g.op("mul.Tensor", rows, g.input(rows), other=g.parameter("gain", "256xbf16"))
    y = g._define(rows)
    g.node("quipc.hadamard.default", [y], {"x": x, "transpose": False}.items())
    for name in ("layer", "head"):
        y = g.op("linear", rows, input=y, weight=g.parameter(name, "256x256xbf16"))
    g.outputs = [g.op("cross_entropy_loss", "f32", y, target=g.input("4xi64"))]
    return g.archive(precision="fp8")
