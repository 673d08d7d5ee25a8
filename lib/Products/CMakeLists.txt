quipc_compiler_library(QuipcProducts ChainProducts.cpp JoinProducts.cpp MergeProducts.cpp
  LINK QuipcTransforms ExecDialect)
