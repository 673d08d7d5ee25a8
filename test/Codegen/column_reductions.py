# RUN: %python %s %t

from archive import case
from kernels import apply, finish, keep, reduce


# RUN: %shim %t/columns.pt2 --only column | FileCheck %s --check-prefix=COLUMN
# COLUMN-DAG: column 2x2 lanes=2 width=1 height=2
# COLUMN-DAG: column 37x45 lanes=1 {{.*}} ragged-rows ragged-columns
# COLUMN-DAG: column 63x136 lanes=8 {{.*}} ragged-rows ragged-columns
# COLUMN-DAG: column 16x64 lanes=8 {{.*}} steps=1 ok
# COLUMN-DAG: column 5x6 lanes=2
# COLUMN-DAG: column 7x3
# COLUMN-DAG: column 33x20 lanes=4 {{.*}} ragged-rows
# COLUMN-DAG: column 19x10 {{.*}} ragged-rows
# COLUMN-DAG: column 21x9 {{.*}} ragged-rows
# COLUMN-DAG: column 1197x33 lanes=1 width=32 height=8
# COLUMN-DAG: column 23x12
@case
def columns(g):
    for size in ("2x2xf32", "37x45xf32", "63x136xbf16", "16x64xf16", "5x6xf64", "7x3xi64"):
        keep(g, reduce(g, "sum.dim_IntList", g.input(size), 0))
    keep(g, reduce(g, "mean.dim", g.input("3x11x20xf32"), 1))
    keep(g, reduce(g, "amax", apply(g, "neg", g.input("19x10xf32")), 0), reduce(g, "amin", g.input("21x9xi32"), 0))
    # Enough bands to fill a device, so blocks are wide and threads take several rows.
    keep(g, reduce(g, "sum.dim_IntList", g.input("133x9x33xf32"), 1))
    # With a result per element.
    squashed = apply(g, "tanh", g.input("23x12xf32"))
    keep(g, squashed, reduce(g, "sum.dim_IntList", squashed, 0))
    return finish(g)


# RUN: %shim %t/split.pt2 --only column | FileCheck %s --check-prefix=SPLIT
# SPLIT-DAG: column 120x24 lanes=8
# SPLIT-DAG: column 30x24
# SPLIT-DAG: column 68x12 {{.*}} vector-guard
# SPLIT-DAG: column 144x5 {{.*}} scalar-guard
@case
def split(g):
    keep(g, reduce(g, "sum.dim_IntList", g.input("120x24xbf16"), 0))
    # Primes, whose last band is padded.
    keep(g, reduce(g, "sum.dim_IntList", g.input("67x12xf32"), 0))
    keep(g, reduce(g, "amax", apply(g, "neg", g.input("2x71x5xf32")), 1))
    return finish(g)


# RUN: quipc compile %t/both_ways.pt2 --ptx=false -o %t/both_ways.quip
# RUN: %shim %t/both_ways.pt2 --only row_column | FileCheck %s --check-prefix=BOTH
# BOTH-DAG: row_column 3x5 lanes=1 width=8 {{.*}} ragged-rows
# BOTH-DAG: row_column 80x24 lanes=8 width=4 {{.*}} ragged-rows {{.*}} kept
# BOTH-DAG: row_column 119x65 lanes=1 width=96 height=2 {{.*}} ragged-rows
# BOTH-DAG: row_column 4x1544 lanes=8 width=224 height=1
# BOTH-DAG: row_column 3x8191 lanes=1 width=512 height=1 steps=16
@case
def both_ways(g):
    for size in ("1x3x5xf32", "16x5x24xbf16", "17x7x65xf32", "1x4x1544xbf16", "1x3x8191xf32"):
        x = g.input(size)
        scaled = apply(g, "div.Tensor", x, other=reduce(g, "sum.dim_IntList", x, 2))
        keep(g, scaled, reduce(g, "sum.dim_IntList", scaled, 1))
    return finish(g)


# The two halves of a gated activation's gradient come from one walk over half the columns.
# RUN: %shim %t/gated.pt2 --only=x24 | FileCheck %s --check-prefix=GATED
# GATED: column 96x24 {{.*}} ok
@case
def gated(g):
    both = apply(g, "mul.Tensor", g.input("96x48xf32"), other=g.parameter("scale", "48xf32"))
    up, gate = (g.op("slice.Tensor", "96x24xf32", both, dim=1, start=start, end=start + 24) for start in (0, 24))
    product = apply(g, "mul.Tensor", apply(g, "silu", gate), other=up)
    return g.archive(apply(g, "mul.Tensor", product, other=g.input("96x24xf32")))


# RUN: %shim %t/wide_pieces.pt2 --only=x1536 | FileCheck %s --check-prefix=PIECES
# PIECES: column 8x1536 {{.*}} branches ok
@case
def wide_pieces(g):
    pieces = [apply(g, name, g.input("8x512xbf16")) for name in ("exp", "neg", "sqrt")]
    joined = g.op("cat", "8x1536xbf16", tensors={"as_tensors": [{"name": piece} for piece in pieces]}, dim=1)
    keep(g, joined, reduce(g, "sum.dim_IntList", joined, 0))
    return finish(g)


# RUN: quipc compile %t/large_pieces.pt2 --ptx=false -o %t/large_pieces.quip
# RUN: quipc compile %t/large_pieces.pt2 --emit=cuda | FileCheck %s --check-prefix=AHEAD
# AHEAD:         column{{[0-9]+}}_2048x4096(
# AHEAD:         if (pass + y + [[HEIGHT:[0-9]+]] <
# AHEAD-NEXT:    row = ownRow + [[HEIGHT]];
# AHEAD-COUNT-2: if (v{{[0-9]+}}) prefetch(
@case
def large_pieces(g):
    pieces = [{"name": g.input(f"2048x{width}xbf16")} for width in (1024, 3072)]
    squashed = apply(g, "tanh", g.op("cat", "2048x4096xbf16", tensors={"as_tensors": pieces}, dim=1))
    keep(g, squashed, reduce(g, "sum.dim_IntList", squashed, 0))
    return finish(g)
