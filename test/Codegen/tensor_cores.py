# The assembler does not make the tensor cores wait in any of the kernels for sm_90. The tool fails if it does.

# RUN: %python %s %t
# DEFINE: %{kernels} = %S/../../kernels
# DEFINE: %{attention} = %compile_kernels %{kernels}/Attention.cu %t/code sm_90a -DQUIPC_BF16=1
# RUN: %{attention} -DQUIPC_HEAD_SIZE=64 -DQUIPC_BIAS=0
# RUN: %{attention} -DQUIPC_HEAD_SIZE=64 -DQUIPC_BIAS=1
# RUN: %{attention} -DQUIPC_HEAD_SIZE=128 -DQUIPC_BIAS=0
# RUN: %{attention} -DQUIPC_HEAD_SIZE=128 -DQUIPC_BIAS=1

# RUN: quipc compile %t/products.pt2 --emit=mlir | sed -nE '/"quipc_products"/s/.* source = "([^"]*)".*/\1/p' \
# RUN:   | sed 's/\\0A/\n/g; s/\\22/"/g' | csplit --quiet --elide-empty-files --prefix=%t/source - /#define/ {*}
# RUN: cat %t/source00 %t/source01 | FileCheck %s
# CHECK-DAG: hopper::Depth
# CHECK-DAG: hopper::Width
# RUN: %compile_kernels %t/source00 %t/code sm_90a -I%{kernels}
# RUN: %compile_kernels %t/source01 %t/code sm_90a -I%{kernels}

from archive import case
from kernels import finish, keep


@case
def products(g):
    rows, weight = g.input("4096x4096xbf16"), g.buffer("matrix", "4096x4096xbf16")
    keep(g, g.op("linear", "4096x4096xbf16", input=rows, weight=weight))
    keep(g, g.op("mm", "4096x4096xbf16", rows, mat2=weight))
    return finish(g)
