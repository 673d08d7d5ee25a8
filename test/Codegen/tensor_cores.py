# The assembler does not make the tensor cores wait in any of the kernels for sm_90. The tool fails if it does.

# RUN: %python %s %t
# DEFINE: %{kernels} = %S/../../kernels
# RUN: cp %S/../../lib/Codegen/Prelude.inc %t/Scalars.h
# DEFINE: %{flags} = %t/code sm_90a -I%t -DQUIPC_BF16=1 -DQUIPC_ENTRY=entry -DQUIPC_SPANS=1 -DQUIPC_DROPOUT=0 \
# DEFINE:   -DQUIPC_CHANGES=1 "-DQUIPC_CHANGE=change.score = math::tanh(score);"
# DEFINE: %{small} = %{flags} -DQUIPC_KEY_SIZE=64 -DQUIPC_VALUE_SIZE=64
# DEFINE: %{middle} = %{flags} -DQUIPC_KEY_SIZE=128 -DQUIPC_VALUE_SIZE=128
# DEFINE: %{large} = %{flags} -DQUIPC_KEY_SIZE=256 -DQUIPC_VALUE_SIZE=256
# RUN: %compile_kernels %{kernels}/AttentionJoint.cu %{small} -DQUIPC_PASS=Keys
# RUN: %compile_kernels %{kernels}/AttentionJoint.cu %{middle} -DQUIPC_PASS=Keys
# RUN: %compile_kernels %{kernels}/AttentionKeys.cu %{large} -DQUIPC_PASS=Keys
# RUN: %compile_kernels %{kernels}/AttentionQueries.cu %{large} -DQUIPC_PASS=Queries -DQUIPC_ROWS=128
# RUN: %compile_kernels %{kernels}/AttentionQueries.cu %{middle} -DQUIPC_PASS=Forward -DQUIPC_ROWS=128
# RUN: %compile_kernels %{kernels}/AttentionQueries.cu %{large} -DQUIPC_PASS=Forward -DQUIPC_ROWS=128
# RUN: %compile_kernels %{kernels}/AttentionQueries.cu %{small} -DQUIPC_PASS=Forward -DQUIPC_ROWS=64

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
