# The form of a kernel that runs inside a product, a tile at a time.

# RUN: %python %s %t

from archive import case
from kernels import apply, finish, keep, reduce


def multiply(g, rows, columns, depth=512):
    weight = g.buffer(f"w{rows}", f"{columns}x{depth}xbf16")
    return g.op("linear", f"{rows}x{columns}xbf16", input=g.input(f"{rows}x{depth}xbf16"), weight=weight)


# RUN: %shim %t/joined.pt2 --only tile | FileCheck %s
# CHECK-DAG: tile_pointwise 1x6971712 lanes=8 width=32 {{.*}} kept
# CHECK-DAG: tile_pointwise 1x3276800 lanes=8 width=16 {{.*}} kept
# CHECK-DAG: tile_column 4096x1664 {{.*}} kept
# RUN: quipc compile %t/joined.pt2 --emit=mlir | grep -q joined_
# RUN: quipc compile %t/joined.pt2 --ptx=false -o %t/joined.quip
# RUN: grep -qa -e "-arch sm_90a" %t/joined.quip
# RUN: quipc compile %t/joined.pt2 --emit=mlir --deterministic | not grep joined_
# RUN: quipc compile %t/joined.pt2 --emit=mlir --gpu-arch=100 | not grep joined_
@case
def joined(g):
    keep(g, apply(g, "relu", multiply(g, 3301, 2112)))
    both = multiply(g, 3200, 2048)
    low, high = (g.op("slice.Tensor", "3200x1024xbf16", both, dim=1, start=at, end=at + 1024) for at in (0, 1024))
    keep(g, apply(g, "mul.Tensor", low, other=high))
    scaled = apply(g, "mul.Tensor", multiply(g, 4096, 1664), other=g.input("1664xbf16"))
    keep(g, scaled, reduce(g, "sum.dim_IntList", scaled, 0))
    return finish(g)


# RUN: quipc compile %t/apart.pt2 --emit=mlir | not grep joined_
@case
def apart(g):
    keep(g, apply(g, "flip", multiply(g, 3200, 2048), dims=[1]))
    keep(g, apply(g, "flip", multiply(g, 3201, 2048), dims=[0]))
    keep(g, reduce(g, "amax", multiply(g, 3202, 2048), 1))
    keep(g, apply(g, "relu", multiply(g, 3203, 2048, depth=64)))
    keep(g, apply(g, "relu", multiply(g, 3204, 2056)))
    return finish(g)
