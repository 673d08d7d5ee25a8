quipc_compiler_library(QuipcProducts ChainProducts.cpp ChooseFp8.cpp Fp8Operands.cpp LowerFixedPoint.cpp LowerFp8.cpp
  MergeProducts.cpp LINK QuipcTransforms)
