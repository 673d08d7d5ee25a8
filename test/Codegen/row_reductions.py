# RUN: %python %s %t

from archive import case
from kernels import apply, finish, keep, reduce


# RUN: %shim %t/sums.pt2 --only ^row | FileCheck %s --check-prefix=SUM
# SUM-DAG: row 2x2 lanes=2 width=1 height=32 {{.*}} ragged-rows
# SUM-DAG: row 70x3 lanes=1 width=4 {{.*}} ragged-rows ragged-columns
# SUM-DAG: row 9x24 lanes=4 width=8
# SUM-DAG: row 11x31 lanes=1 width=32
# SUM-DAG: row 3x33 lanes=1 width=64 height=4 {{.*}} ragged-rows
# SUM-DAG: row 5x776 lanes=8 width=128 height=2
# SUM-DAG: row 3x1036 lanes=4 width=160 height=1 steps=2
# SUM-DAG: row 3x70 lanes=2 width=64
# SUM-DAG: row 2x4104 {{.*}} steps=5 ragged-columns
# SUM-DAG: row 3x301 lanes=1 width=160
# SUM-DAG: row 6x48
@case
def sums(g):
    sizes = ["2x2xf32", "70x3xf32", "9x24xf32", "11x31xf32", "3x33xf32", "5x776xbf16", "3x1036xf16", "3x70xf64"]
    for size in [*sizes, "2x4104xf32", "3x301xi64"]:
        keep(g, reduce(g, "sum.dim_IntList", g.input(size), 1))
    # The reduced dimensions are not adjacent.
    keep(g, reduce(g, "sum.dim_IntList", g.input("4x6x12xf32"), 0, 2))
    return finish(g)


# RUN: quipc compile %t/extremes.pt2 --gpu-arch=80 --ptx=false -o %t/extremes.quip
# RUN: %shim %t/extremes.pt2 --only ^row | FileCheck %s --check-prefix=EXTREME
# EXTREME-DAG: row 5x7 {{.*}} ragged-columns
# EXTREME-DAG: row 3x201 {{.*}} ragged-columns
# EXTREME-DAG: row 3x67 {{.*}} ragged-columns
# EXTREME-DAG: row 6x3 {{.*}} ragged-columns
# EXTREME-DAG: row 5x11 {{.*}} ragged-columns
# EXTREME-DAG: row 3x77 {{.*}} ragged-columns
# EXTREME-DAG: row 4x5 {{.*}} ragged-columns
# EXTREME-DAG: row 9x3 {{.*}} ragged-columns
# EXTREME-DAG: row 7x45 {{.*}} ragged-columns
# EXTREME-DAG: row 40x2
@case
def extremes(g):
    # The floats are all negative or all positive, so a thread with no element must not add a zero.
    for size in ("5x7xf32", "3x201xbf16", "3x67xf64", "6x3xi32"):
        keep(g, reduce(g, "amax", apply(g, "neg", g.input(size)), 1))
    for size in ("5x11xf16", "3x77xf32", "4x5xi64", "9x3xui8"):
        keep(g, reduce(g, "amin", g.input(size), 1))
    keep(g, g.op("any.dim", "40xi1", g.input("40x2xi1"), dim=1))
    keep(g, g.op("argmax", "7xi64", g.input("7x45xf32"), dim=1))
    return finish(g)


# RUN: %shim %t/sweeps.pt2 --only ^row | FileCheck %s --check-prefix=SWEEPS
# SWEEPS-DAG: row 13x6 lanes=2 width=4 {{.*}} kept
# SWEEPS-DAG: row 3x520 lanes=8 width=96 height=2 {{.*}} kept
# SWEEPS-DAG: row 2x1283 lanes=1 {{.*}} steps=6
# SWEEPS-DAG: row 2x16384 {{.*}} width=512 {{.*}} kept
# SWEEPS-DAG: row 1x16384 {{.*}} width=1024 height=1 steps=4 ok
# SWEEPS-DAG: row 1x3001 lanes=1 width=1024 height=1 steps=3 ragged-columns ok
# SWEEPS-DAG: row 5x200 {{.*}} kept
# SWEEPS-DAG: row 3x48 {{.*}} kept vector-guard
@case
def sweeps(g):
    for size in ("13x6xf32", "3x520xbf16", "2x1283xf32", "2x16384xf32", "1x16384xf32", "1x3001xf32"):
        keep(g, apply(g, "softmax.int", g.input(size), dim=1))
    keep(g, g.op("layer_norm", "5x200xf32", input=g.input("5x200xf32"), normalized_shape=[200]))
    joined = g.op("cat", "3x48xf32", tensors=[g.input("3x16xf32"), g.input("3x32xf32")], dim=1)
    keep(g, apply(g, "log_softmax.int", joined, dim=1))
    keep(g, apply(g, "cumsum", g.input("2x70xf32"), dim=1))
    return finish(g)


# Each row's sum overwrites a value that other warps read in the last sweep.
# RUN: %shim %t/overwrites.pt2 --only ^row | FileCheck %s --check-prefix=OVERWRITE
# OVERWRITE: row 3x200 lanes=4 width=64 {{.*}} scalar-guard in-place
@case
def overwrites(g):
    last_total = g.buffer("last_total", "3x1xf32")
    total = reduce(g, "sum.dim_IntList", g.input("3x200xf32"), 1)
    pieces = [g.input("3x100xf32"), g.op("expand", "3x100xf32", last_total, size=[3, 100])]
    keep(g, apply(g, "div.Tensor", g.op("cat", "3x200xf32", tensors=pieces, dim=1), other=total))
    apply(g, "copy_", last_total, src=total)
    return finish(g)


# Too long to keep in registers between sweeps.
# RUN: %shim %t/long_rows.pt2 --only ^row | FileCheck %s --check-prefix=LONG
# LONG-DAG: row 32x16392 lanes=8 width=1024 height=1 steps=3 ragged-columns ok
@case
def long_rows(g):
    keep(g, apply(g, "softmax.int", g.input("32x16392xbf16"), dim=1))
    return finish(g)


# Such a row's sum is taken along with its maximum, which may stay at -inf for a thread's first vectors, or for all.
# RUN: quipc compile %t/running_sums.pt2 --emit=cuda | FileCheck %s --check-prefix=RUNNING
# RUN: %shim %t/running_sums.pt2 --only ^row | FileCheck %s --check-prefix=RUNNING-RUNS
# RUNNING: __launch_bounds__(1024, 2) row{{[0-9]+}}_32x20000(
# RUNNING: RunningSum
# RUNNING-COUNT-2: for (int step
# RUNNING-NOT: for (int step
# RUNNING: {{^}}}
# RUNNING-RUNS: row 32x20000 {{.*}} ok
@case
def running_sums(g):
    scores = g.input("32x20000xf32")
    hidden = g.op("full", "32x19000xf32", size=[32, 19000], fill_value=float("-inf"))
    last = g.op("slice.Tensor", "32x1000xf32", scores, dim=1, start=19000, end=20000)
    keep(g, apply(g, "softmax.int", g.op("cat", "32x20000xf32", tensors=[hidden, last], dim=1), dim=1))
    return finish(g)


# RUN: %shim %t/split.pt2 --only ^row | FileCheck %s --check-prefix=SPLIT
# SPLIT-DAG: row 4x10000 {{.*}} ragged-columns ok
# SPLIT-DAG: row 3x8192 lanes=4 {{.*}} scalar-guard
# SPLIT-DAG: row 6x8192 lanes=8 {{.*}} scalar-guard
@case
def split(g):
    keep(g, reduce(g, "sum.dim_IntList", g.input("2x20000xf32"), 1))
    # Primes, whose last piece is padded.
    keep(g, reduce(g, "sum.dim_IntList", g.input("1x16411xf32"), 1))
    keep(g, reduce(g, "amax", apply(g, "neg", g.input("2x16417xbf16")), 1))
    return finish(g)
