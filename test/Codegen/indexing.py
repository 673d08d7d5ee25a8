# The indices repeat, and some lie outside their tables.

# RUN: %python %s %t

from archive import case
from kernels import apply, finish, keep, reduce


# RUN: %shim %t/gathers.pt2 | FileCheck %s --check-prefix=GATHER
# GATHER-DAG: 1x216 lanes=8 {{.*}} gather
# GATHER-DAG: 1x77 lanes=1 {{.*}} gather
# GATHER-DAG: 1x60 lanes=4 {{.*}} gather
# GATHER-DAG: row 13x136 {{.*}} kept gather
@case
def gathers(g):
    for rows, width in ((9, "24xbf16"), (11, "7xf32")):
        keep(g, g.op("embedding", f"{rows}x{width}", weight=g.input(f"40x{width}"), indices=g.input(f"{rows}xi64")))
    keep(g, g.op("gather", "5x12xf32", g.input("5x40xf32"), dim=1, index=g.input("5x12xi64")))
    rows = g.op("index_select", "13x136xf32", g.input("40x136xf32"), dim=0, index=g.input("13xi64"))
    keep(g, apply(g, "div.Tensor", rows, other=reduce(g, "sum.dim_IntList", rows, 1)))
    return finish(g)


# RUN: quipc compile %t/scatters.pt2 --gpu-arch=80 --ptx=false -o %t/scatters.quip
# RUN: %shim %t/scatters.pt2 --only scatter | FileCheck %s --check-prefix=ATOMIC
# ATOMIC-DAG: scatter 101x12 {{.*}} atomic
# ATOMIC-DAG: scatter 9x300 {{.*}} atomic
# ATOMIC-DAG: scatter 33x5 {{.*}} atomic
# ATOMIC-DAG: scatter 210x1 {{.*}} atomic
# ATOMIC-DAG: scatter 74x6 {{.*}} atomic
# RUN: %shim %t/scatters.pt2 --only scatter --deterministic | FileCheck %s --check-prefix=ORDERED
# ORDERED-DAG: scatter 101x12 {{.*}} ordered owners=4
# ORDERED-DAG: scatter 9x300 {{.*}} ordered ok
# ORDERED-DAG: scatter 33x5 {{.*}} ordered owners=2
# ORDERED-DAG: scatter 210x1 {{.*}} ordered owners=3
# ORDERED-DAG: scatter 74x6 {{.*}} ordered owners=2
@case
def scatters(g):
    for rows, width in ((101, "12xf32"), (9, "300xf32"), (33, "5xf64")):
        index, source = g.input(f"{rows}xi64"), g.input(f"{rows}x{width}")
        keep(g, apply(g, "index_add", g.input(f"40x{width}"), dim=0, index=index, source=source))
    index, source = g.input("3x70xi64"), g.input("3x70xf32")
    keep(g, apply(g, "scatter_add", g.input("3x40xf32"), dim=1, index=index, src=source))
    index, source = g.input("2x37x6xi64"), g.input("2x37x6xf32")
    keep(g, apply(g, "scatter_add", g.input("2x40x6xf32"), dim=1, index=index, src=source))
    return finish(g)
