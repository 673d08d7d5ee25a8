# Every kernel of whole steps, in place where the plan says so.

# RUN: %python %s %t

from archive import case


def group(name, **options):
    return {"parameters": [name], "lr": 0.1, **options}


# RUN: %shim %t/language_model.pt2 --clip-grad-norm=1 | FileCheck %s --check-prefix=MODEL
# MODEL-DAG: row 68x24 {{.*}} random
# MODEL-DAG: row 68x41
# MODEL-DAG: row_column 68x24
# MODEL-DAG: scatter 68x24 {{.*}} atomic
# RUN: quipc compile %t/language_model.pt2 --clip-grad-norm=1 --deterministic -o %t/sm_90.quip
# RUN: quipc compile %t/language_model.pt2 --gpu-arch=80 --ptx=false -o %t/sm_80.quip
# RUN: grep -qa -e "-arch sm_90" %t/sm_90.quip
# RUN: grep -qa -e "[.]target sm_80" %t/sm_90.quip
# RUN: grep -qa -e "-arch sm_80" %t/sm_80.quip
# RUN: not grep -qa -e "-arch sm_90" -e "[.]target" %t/sm_80.quip
@case
def language_model(g):
    hidden, table = "68x24xf32", g.parameter("table", "41x24xf32")
    x = g.op("embedding", hidden, weight=table, indices=g.input("68xi64"))
    x = g.op("dropout", hidden, input=x, p=0.1, train=True)
    gain, shift = g.parameter("gain", "24xf32"), g.parameter("shift", "24xf32")
    y = g.op("layer_norm", hidden, input=x, normalized_shape=[24], weight=gain, bias=shift)
    y = g.op("linear", "68x24xbf16", input=y, weight=g.parameter("w", "24x24xf32"), bias=g.parameter("b", "24xf32"))
    x = g.op("add.Tensor", hidden, x, other=g.op("gelu", "68x24xbf16", y))
    logits = g.op("linear", "68x41xbf16", input=x, weight=table)
    g.outputs = [g.op("cross_entropy_loss", "f32", logits, target=g.input("68xi64"))]
    return g.archive(precision="bf16", micro_batches=2)


def optimize(g, kind, **groups):
    squares = []
    for name, (size, _) in groups.items():
        w = g.parameter(name, size)
        squares.append(g.op("sum", size.split("x")[-1], g.op("mul.Tensor", size, w, other=w)))
    loss = squares[0]
    for square in squares[1:]:
        loss = g.op("add.Tensor", "f64", loss, other=square)
    g.outputs = [loss]
    return g.archive(optimizer={"kind": kind, "groups": [group(name, **rule) for name, (_, rule) in groups.items()]})


# RUN: %shim %t/adam.pt2 --clip-grad-norm=1 | FileCheck %s --check-prefix=UPDATE
# UPDATE-DAG: 1x128 lanes=2 {{.*}} in-place
# UPDATE-DAG: 1x256 lanes=8 {{.*}} in-place
# UPDATE-DAG: 1x384 lanes=4 {{.*}} in-place
# RUN: quipc compile %t/adam.pt2 --gpu-arch=80 --ptx=false -o %t/adam.quip
@case
def adam(g):
    return optimize(g, "adam", a=("100xf64", {}), b=("200xf16", {"amsgrad": True}), c=("300xf32", {"maximize": True}))


# RUN: %shim %t/sgd.pt2 | FileCheck %s --check-prefix=UPDATE
@case
def sgd(g):
    nesterov = {"momentum": 0.9, "nesterov": True}
    return optimize(g, "sgd", a=("100xf64", {}), b=("200xbf16", {"momentum": 0.9}), c=("300xf32", nesterov))


# A gate of even and odd columns reads its input and writes its gradient as vectors, and stores no mask.
# RUN: %shim %t/interleaved_gate.pt2 | FileCheck %s --check-prefix=GATE
# GATE-DAG: lanes=8 {{.*}} every-other interleaved
# GATE-DAG: lanes=1 {{.*}} interleaved
# RUN: quipc compile %t/interleaved_gate.pt2 --emit=cuda | not grep "const bool [*]p0"
# RUN: quipc compile %t/interleaved_gate.pt2 --gpu-arch=80 --ptx=false -o %t/interleaved_gate.quip
@case
def interleaved_gate(g):
    sums = []
    for rows, width in ((6, 24), (3, 7)):
        half, weight = f"{rows}x{width}xbf16", g.parameter(f"w{width}", f"{2 * width}x8xbf16")
        both = g.op("linear", f"{rows}x{2 * width}xbf16", input=g.input(f"{rows}x8xbf16"), weight=weight)
        even, odd = (g.op("slice.Tensor", half, both, dim=1, start=start, end=2 * width, step=2) for start in (0, 1))
        gate = g.op("silu", half, g.op("clamp", half, even, max=1.0))
        gated = g.op("mul.Tensor", half, gate, other=odd)
        last = g.op("linear", f"{rows}x8xbf16", input=gated, weight=g.parameter(f"v{width}", f"8x{width}xbf16"))
        sums.append(g.op("sum", "bf16", g.op("mul.Tensor", f"{rows}x8xbf16", last, other=last)))
    g.outputs = [g.op("add.Tensor", "bf16", sums[0], other=sums[1])]
    return g.archive(precision="fp32")
