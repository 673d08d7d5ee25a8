# RUN: %python %s %t

from archive import case
from kernels import apply, finish, keep, reduce


# RUN: quipc compile %t/large.pt2 --emit=cuda | FileCheck %s
# RUN: quipc compile %t/large.pt2 --emit=cpp | FileCheck %s
# RUN: quipc compile %t/large.pt2 --gpu-arch=90 --ptx=false -o %t/sm_90.quip
# RUN: quipc compile %t/large.pt2 --gpu-arch=80 --ptx=false -o %t/sm_80.quip
#
# CHECK: {{row[0-9]+}}_65537x32768(
# CHECK-NEXT: typedef u64 Index;
# CHECK: {{pointwise[0-9]+}}_1x2147483648(
# CHECK-NEXT: typedef u64 Index;
# CHECK: {{pointwise[0-9]+}}_1x2147483647(
# CHECK-NEXT: typedef u32 Index;
# A small kernel needs them too, if it reads a large tensor.
# CHECK: {{pointwise[0-9]+}}_1x40(
# CHECK-NEXT: typedef u64 Index;
@case
def large(g):
    keep(g, reduce(g, "sum.dim_IntList", g.input("65537x32768xbf16"), 1))
    keep(g, apply(g, "neg", g.input(f"{2**31}xbf16")), apply(g, "neg", g.input(f"{2**31 - 1}xbf16")))
    corner = g.op("slice.Tensor", "40xbf16", g.input(f"{2**32 + 40}xbf16"), dim=0, start=2**32, end=2**32 + 40)
    keep(g, apply(g, "neg", corner))
    return finish(g)


# RUN: not quipc compile %t/too_large.pt2 -o %t/too_large.quip 2>&1 | FileCheck %s --check-prefix=BLOCKS
# BLOCKS: error: this kernel needs more blocks than a device can launch
# BLOCKS-NEXT: in huge at model.py:7
@case
def too_large(g):
    x = g.input(f"{2**42}xf32")
    g.at("model.huge", ("model.py", 7))
    keep(g, apply(g, "neg", x))
    return finish(g)
