# RUN: %python %s %t

from archive import case, dtype
from kernels import apply, finish, keep


# RUN: quipc compile %t/lanes.pt2 --ptx=false -o %t/lanes.quip
# RUN: %shim %t/lanes.pt2 | FileCheck %s --check-prefix=LANES
# LANES-DAG: pointwise 1x4104 lanes=8
# LANES-DAG: pointwise 1x4100 lanes=4
# LANES-DAG: pointwise 1x1032 lanes=4
# LANES-DAG: pointwise 1x1030 lanes=2
# LANES-DAG: pointwise 1x1031 lanes=1
# LANES-DAG: pointwise 1x1026 lanes=2
# LANES-DAG: pointwise 1x264 lanes=8
# LANES-DAG: pointwise 1x268 lanes=4
# LANES-DAG: pointwise 1x270 lanes=2
# LANES-DAG: pointwise 1x272 lanes=8
# LANES-DAG: pointwise 1x280 lanes=8
@case
def lanes(g):
    for size in ("4104xbf16", "4100xf16", "1030xf32", "1031xf32", "1032xf32", "1026xf64", "7xbf16", "1xf32"):
        x = g.input(size)
        keep(g, apply(g, "mul.Tensor", apply(g, "tanh", x), other=x))
    for size in ("264xui8", "268xi32", "270xi64"):
        keep(g, apply(g, "mul.Tensor", g.input(size), other=g.input(size)))
    keep(g, g.op("logical_xor", "272xi1", g.input("272xi1"), other=g.input("272xi1")))
    # The narrowest type decides, so the others move in several pieces.
    wide = g.op("where.self", "280xf64", g.input("280xf64"), condition=g.input("280xi1"), other=g.input("280xf64"))
    keep(g, wide, g.op("_to_copy", "280xbf16", wide, dtype=dtype("bf16")))
    return finish(g)


# RUN: %shim %t/views.pt2 | FileCheck %s --check-prefix=VIEWS
# VIEWS-DAG: pointwise 1x120 lanes=4
# VIEWS-DAG: pointwise 1x168 lanes=4
# VIEWS-DAG: pointwise 1x36 lanes=4
# VIEWS-DAG: pointwise 1x480 lanes=8
# VIEWS-DAG: pointwise 1x240 lanes=4
# VIEWS-DAG: pointwise 1x48 lanes=4
# VIEWS-DAG: pointwise 1x80 lanes=4
# VIEWS-DAG: pointwise 1x56 lanes=4
# VIEWS-DAG: pointwise 1x72 lanes=4
@case
def views(g):
    keep(g, apply(g, "add.Tensor", g.input("5x24xf32"), other=g.input("24xf32")))
    keep(g, apply(g, "add.Tensor", g.input("7x24xf32"), other=g.input("7x1xf32")))
    # A vector spans two rows.
    keep(g, apply(g, "add.Tensor", g.input("6x6xf32"), other=g.input("6xf32")))
    keep(g, g.op("permute", "3x4x5x8xbf16", g.input("3x5x4x8xbf16"), dims=[0, 2, 1, 3]))
    keep(g, g.op("t", "12x20xf32", g.input("20x12xf32")))
    # Adjacent but not aligned; aligned in rows that are not; strided; backwards.
    keep(g, g.op("slice.Tensor", "3x16xf32", g.input("3x20xf32"), dim=1, start=1, end=17))
    keep(g, g.op("slice.Tensor", "5x16xf32", g.input("5x18xf32"), dim=1, start=0, end=16))
    keep(g, g.op("slice.Tensor", "7x8xf32", g.input("7x16xf32"), dim=1, start=0, end=16, step=2))
    keep(g, apply(g, "flip", g.input("9x8xf32"), dims=[1]), apply(g, "tril", g.input("8x12xf32")))
    return finish(g)


# RUN: %shim %t/concats.pt2 | FileCheck %s --check-prefix=CONCAT
# CONCAT-DAG: pointwise 1x96 {{.*}} vector-guard ok
# CONCAT-DAG: pointwise 1x80 {{.*}} scalar-guard ok
# CONCAT-DAG: pointwise 1x112 {{.*}} vector-guard scalar-guard ok
# CONCAT-DAG: pointwise 1x120 lanes=8 {{.*}} vector-guard
# CONCAT-DAG: pointwise 1x84 {{.*}} vector-guard
@case
def concats(g):
    for rows, *pieces in ((3, 8, 16, 8), (5, 3, 13), (7, 8, 1, 7), (1, 12, 6, 2)):
        tensors = [g.input(f"{rows}x{piece}xf32") for piece in pieces]
        keep(g, g.op("cat", f"{rows}x{sum(pieces)}xf32", tensors=tensors, dim=1))
    keep(g, g.op("cat", "5x24xbf16", tensors=[g.input("2x24xbf16"), g.input("3x24xbf16")], dim=0))
    keep(g, g.op("constant_pad_nd", "7x12xf32", g.input("4x4xf32"), pad=[4, 4, 1, 2]))
    keep(g, apply(g, "roll", g.input("9x16xf32"), shifts=[4], dims=[1]))
    return finish(g)


# RUN: %shim %t/dropout.pt2 | FileCheck %s --check-prefix=DROPOUT
# DROPOUT-DAG: 1x360 lanes=8 {{.*}} random
# DROPOUT-DAG: 1x231 lanes=1 {{.*}} random
@case
def dropout(g):
    keep(g, g.op("dropout", "9x40xbf16", input=g.input("9x40xbf16"), p=0.5, train=True))
    transposed = g.op("t", "7x33xf32", g.input("33x7xf32"))
    keep(g, g.op("dropout", "7x33xf32", input=transposed, p=0.1, train=True))
    return finish(g)
